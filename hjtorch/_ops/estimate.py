"""A cheap estimate of log-sum-exp's Hessian in gamma, with which `HessianFree` preconditions its solves."""

from typing import Any

import torch
from torch import Tensor

from hjtorch._ops import formulas
from hjtorch._ops.backends import backend_of
from hjtorch._ops.chunked import lay_out
from hjtorch._ops.inputs import Inputs, accumulator, sizes_of
from hjtorch._ops.operator import Operator

POINTS_PER_NEURON = 16
MAX_NEURONS = 2048
LEAST_SHARING = 0.2  # the mean of 1 − Σ w² over the sample, below which eps is doubled
MAX_DOUBLINGS = 8
FLOOR = 1e-3  # of the mean of the diagonal, for the neighbours that the sample misses
LEAST_WEIGHT = 0.1  # times the mean weight, which a neuron must have at some point of a chunk
CHUNK = 256  # points
GOLDEN_RATIO = (5**0.5 - 1) / 2


class OffsetHessian:
    """The Hessian of Σ grad · value, for the autograd node of a log-sum-exp.

    With each point's softmax weights w, it is Σ grad (diag w − w wᵀ) / eps.

    Attributes:
        edge: where gamma is in the graph.
    """

    def __init__(self, ctx: Any) -> None:
        self.inputs, self.sizes = Operator.saved(ctx)[0], ctx.constants.sizes
        self.gamma = self.inputs.gamma
        self.edge = ctx.next_functions[sum(a is not None for a in self.inputs[:4])]
        self.count = min(self.sizes.points, POINTS_PER_NEURON * self.sizes.neurons)

    def pays(self, products: int) -> bool:
        """Whether an estimate can be made, in less time than so many products with the Hessian."""
        batches, points, heads, neurons, *_ = self.sizes
        if batches * heads != 1 or not points or not 1 < neurons <= MAX_NEURONS:
            return False
        # Both sides are in nanoseconds a neuron, on one CPU core.
        return (self.count + 8 * neurons) * 12 < products * (points + 4e5 / neurons)

    def estimate(self, grad: Tensor) -> Tensor:
        """From a sample of the points, drawn in proportion to |grad|."""
        x, t, *parameters, eps = lay_out(self.inputs, Inputs._fields, self.sizes)
        mass = grad.abs().flatten().to(accumulator(x.dtype))
        if self.count < len(mass):
            places = torch.arange(self.count, dtype=mass.dtype, device=mass.device) * GOLDEN_RATIO % 1
            rows = torch.searchsorted((sums := mass.cumsum(0))[:-1], places * sums[-1], right=True)
            x, t = x[:, rows], t if t is None else t[:, rows]
            mass = (sums[-1] / self.count).expand(self.count)

        sample = Inputs._make(a if a is None else a.to(mass).contiguous() for a in (x, t, *parameters, None))

        def weights(rows: Tensor | slice, scale: float) -> Tensor:
            times = None if t is None else sample.t[:, rows]
            scores = formulas.scores(sample._replace(x=sample.x[:, rows], t=times))[0, :, 0]
            exponents = scores.sub_(scores.amax(1, keepdim=True)).div_(scale * eps).float()
            return exponents.clamp_min_(-30).softmax(1)  # Subnormal numbers would slow the matrix product.

        # Only points between two neurons count. With a smaller eps they are fewer and each counts more, so a
        # larger eps gives nearly the same sum from more of the sample.
        for scale in (2**k for k in range(MAX_DOUBLINGS + 1)):
            if 1 - weights(slice(CHUNK), scale).square_().sum(1).mean() > LEAST_SHARING:
                break
        neurons, roots = self.sizes.neurons, (mass / mass.max()).sqrt_().float()[:, None]
        pairs = roots.new_zeros(neurons, neurons)
        # Points with the same winner have weight on the same few neurons.
        winners = backend_of(x).forward(sample, sizes_of(sample, batched=True), True, False)[1]
        for rows in winners.flatten().argsort(stable=True).split(CHUNK):
            w = weights(rows, scale)
            (active,) = (w.amax(0) > LEAST_WEIGHT / neurons).nonzero().T
            w = w.index_select(1, active).mul_(roots[rows])
            pairs.index_add_(0, active, w.new_zeros(len(active), neurons).index_copy_(1, active, w.T @ w))
        sums = (pairs := pairs.fill_diagonal_(0).to(mass)).sum(1)
        return ((sums + FLOOR * sums.mean()).diag() - pairs) * (mass.max() / eps / scale)
