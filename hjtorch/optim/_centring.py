"""Steps as if the inputs of a network were centred.

A first layer computes W x + b = W (x − m) + c, where m is the centre of its inputs and c = b + W m. Damping
the change of c, not that of b, lets a neuron steepen about the middle of the data. Otherwise it steepens
about the origin, which may lie in a corner or far outside. The *centred* coordinates have c in place of b.

The centre is m = μ · μ² / (μ² + σ²), for the inputs' mean μ and variance σ². It stays near the origin if a
few large inputs make up the mean. In both moments, an input counts by the squared gradient that reaches the
layer there, so masked rows do not count, and points at which the neurons are saturated hardly do.
"""

from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.optim._factor import CHUNK_ELEMENTS
from hjtorch.optim._space import wide
from hjtorch.optim._uses import Use

# Centring a constant input would leave only rounding errors, so σ / |μ| must exceed both of these.
LEAST_SPREAD, LEAST_EPSILONS = 1e-6, 100


def with_biases(uses: list[Use], gradients: list[Tensor], sizes: list[int]) -> list[Use]:
    """From each use's rows of one gradient. A bias has the same rows as the product that it is added to.

    Both must be whole parameters, of these sizes. A slice is usually one of a residual network's stacked
    layers, which all see much the same input.
    """
    whole = set(zip(accumulate([0, *sizes]), sizes, strict=False))
    pairs = zip(uses, gradients, strict=True)
    own = [(use, rows) for use, rows in pairs if (int(use.columns.min()), use.columns.numel()) in whole]
    biases = {
        id(use): bias.columns
        for use, rows in own
        if use.on_data and use.batch_axes is None and rows.any()
        for bias, others in own
        if bias.batch_axes is not None and torch.equal(rows, others)
    }
    return [use._replace(biases=biases.get(id(use))) for use in uses]


class Centring(NamedTuple):
    """Each of these has one entry for every weight whose input is centred."""

    weights: Tensor  # its column
    biases: Tensor  # the column of its bias
    centres: Tensor  # of its input

    def gradient(self, gradient: Tensor) -> Tensor:
        """Turn gradients [..., parameters] into gradients by the centred coordinates, in place."""
        for rows in torch.atleast_2d(gradient).split(max(1, CHUNK_ELEMENTS // len(self.centres))):
            rows.index_add_(1, self.weights, rows.index_select(1, self.biases).mul_(self.centres), alpha=-1)
        return gradient

    def step(self, step: Tensor) -> Tensor:
        """The change of the parameters, for this change of the centred coordinates."""
        return step.index_add(0, self.biases, step[self.weights] * self.centres, alpha=-1)


def centred(gradient: Tensor, centring: Centring | None) -> Tensor:
    """The gradient by the centred coordinates, if there are any. The argument is left as it is."""
    return centring.gradient(gradient.clone()) if centring else gradient


class Moments:
    """Sums for each weight of a first layer, which can be added up over closures and ranks."""

    def __init__(self, like: Tensor, size: int) -> None:
        self.like, self.size, self.found = like, size, False

    @cached_property
    def sums(self) -> Tensor:
        """[6, size]: weighted sums of 1, x and x², and plain sums of 1, k and k² for the bias's column k."""
        return self.like.new_zeros(6, self.size)

    def add(self, uses: list[Use], parts: list[tuple[Tensor, Tensor | None]]) -> None:
        for use, (gradients, inputs) in zip(uses, parts, strict=True):
            if use.biases is not None and inputs is not None:
                self.found, weights = True, use.columns.T if use.transposed else use.columns
                x, counts = wide(inputs), wide(gradients).square().sum(1)
                k = use.biases.to(x)
                terms = counts.sum(), counts @ x, counts @ x.square(), k**0, k, k.square()
                sums = torch.stack([term.expand(weights.shape) for term in terms]).flatten(1)
                self.sums.index_add_(1, weights.flatten().to(self.like.device), sums.to(self.like))

    def centring(self, allowed: Tensor, epsilon: float) -> Centring | None:
        """It changes only `allowed` coordinates, and leaves out a weight that has several biases."""
        sums, allowed = self.sums, allowed.to(self.like.device)
        (weights,) = (sums[3].bool() & allowed).nonzero().T
        means, squares = sums[1:3, weights] / sums[0, weights]
        columns, squared_columns = sums[4:, weights] / sums[3, weights]
        varies = squares - means**2 > (max(LEAST_SPREAD, LEAST_EPSILONS * epsilon) * means) ** 2
        biases, centres = columns.long(), means * (means**2 / squares)
        kept = varies & (squared_columns == columns**2) & allowed[biases] & (sums[3, biases] == 0)
        return Centring(weights[kept], biases[kept], centres[kept]) if kept.any() else None
