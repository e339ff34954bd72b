"""The Gauss-Newton matrix of a log-sum-exp net, and the solution of its damped system by CG.

A step is a vector that holds the change of every neuron, and then that of log eps. With w the softmax
weights, the Jacobian of a value is outer(w, z), so a product with the matrix is two matrix products.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hjtorch.fitting._bounds import restrict
from hjtorch.fitting._max_plus_descent import cell_moments
from hjtorch.fitting._samples import Net, Samples, identity

MAX_CG = 25
# The most softmax weights that are stored. With more samples, the matrix is estimated from the first ones.
_MAX_WEIGHTS = 2**23


def softmax(scores: Tensor, eps: float) -> Tensor:
    """The softmax weights. The smallest are raised to exp(-30), since denormal numbers are slow."""
    weights = (scores - scores.amax(1, keepdim=True)).div_(eps).clamp_(min=-30).exp_()
    return weights.div_(weights.sum(1, keepdim=True))


class GaussNewton:
    """The matrix at a net, as a product with a step and as a preconditioner.

    With `dense`, the preconditioner factors the whole matrix in float64. Otherwise it uses the diagonal
    blocks, and the products are in float32.
    """

    def __init__(self, data: Samples, net: Net, learn_eps: bool, dense: bool) -> None:
        part = data[: max(_MAX_WEIGHTS // net.size, 8 * net.neurons.numel())]
        dtype = torch.float64 if dense else torch.float32
        scores = part.z @ net.neurons.T
        top, cell = scores.max(1, keepdim=True)
        scores = (scores - top).to(dtype)
        self.w = softmax(scores, net.eps)
        self.z = part.z.to(dtype).contiguous()
        self.weights = (part.weights * (len(data) / len(part))).to(dtype)
        self.eps, self.shape, self.dense = net.eps, net.neurons.shape, dense
        self.constraint = data.viscous.jacobian(net.neurons) if data.viscous else None

        # Derivatives in log eps: of the value, and of the scores that would give the same softmax weights.
        self.value_by_eps = torch.zeros_like(self.weights)
        self.scores_by_eps = scores.new_zeros(1)
        if learn_eps:
            self.value_by_eps, self.scores_by_eps = -net.eps * (self.w * self.w.log()).sum(1), -scores
        self.to_gradient = None if data.gradients is None else data.to_gradient.to(dtype)
        self.momenta = (net.neurons @ data.to_gradient).to(dtype)
        self.matrix = self._whole_matrix() if dense else self._diagonal_blocks(cell)

    def _whole_matrix(self) -> Tensor:
        (size, d), w, z, weights, by_eps = self.shape, self.w, self.z, self.weights, self.value_by_eps
        count = max(6 * size * d, 10**8 // (size * d) ** 2)
        if 2 * count < len(z):
            # Use `count` rows, drawn so that every neuron gets about as many, however rarely it is active.
            importance = w @ (weights @ w).clamp(min=1).reciprocal() * weights
            spacing = importance.sum() / count
            marks = (torch.arange(count, dtype=z.dtype, device=z.device) + 0.5) * spacing
            chosen = torch.searchsorted(importance.cumsum(0), marks).clamp_(max=len(z) - 1)
            weights = (weights / importance)[chosen] * spacing
            w, z, by_eps = w[chosen], z[chosen], by_eps[chosen]
        root = weights.sqrt()[:, None]
        jacobian = torch.cat([((root * w)[..., None] * z[:, None]).flatten(1), root * by_eps[:, None]], 1)
        matrix = jacobian.T @ jacobian
        if self.to_gradient is not None:
            matrix[:-1, :-1] += torch.kron((w.T * weights) @ w, self.to_gradient @ self.to_gradient.T)
        return self.pull_back(self.pull_back(matrix).T)

    def _diagonal_blocks(self, cell: Tensor) -> Tensor:
        """[m, d, d]. Samples that a neuron neither wins nor weighs much on add a multiple of the identity."""
        size, d = self.shape
        squares = self.w.square().mul_(self.weights[:, None])
        mass = squares.sum(0)
        row, neuron = (squares > mass / (30 * d)).scatter_(1, cell, True).nonzero().unbind(1)
        blocks = cell_moments(self.z.index_select(0, row), squares[row, neuron], neuron, size).double()
        mass = mass.double()[:, None, None]
        blocks += (mass - blocks[:, -1:, -1:]).maximum(1e-6 * mass) * identity(d, blocks)
        if self.to_gradient is not None:
            blocks += mass * (self.to_gradient @ self.to_gradient.T)
        return blocks if self.constraint is None else self.constraint.mT @ blocks @ self.constraint

    def _map_neurons(self, steps: Tensor, maps: Tensor) -> Tensor:
        """Apply one of `maps` [m, d, d] to each neuron of `steps` [..., m d + 1]."""
        neurons = torch.einsum("mij,...mj->...mi", maps, steps[..., :-1].unflatten(-1, self.shape))
        return torch.cat([neurons.flatten(-2), steps[..., -1:]], -1)

    def pull_back(self, gradient: Tensor) -> Tensor:
        """Turn a gradient in unconstrained neurons into one in the steps that keep a viscous net viscous."""
        return gradient if self.constraint is None else self._map_neurons(gradient, self.constraint.mT)

    def _through_softmax(self, scores: Tensor) -> Tensor:
        """The change of the softmax weights for this change of the scores."""
        return self.w * (scores - (self.w * scores).sum(1, keepdim=True)) / self.eps

    def product(self, step: Tensor) -> Tensor:
        """J^T W J step, for the Jacobian J of the values and gradients, and the samples' weights W."""
        if self.constraint is not None:
            step = self._map_neurons(step, self.constraint)
        w, weights = self.w, self.weights
        neurons, log_eps = step[:-1].view(self.shape).to(w), step[-1].to(w)
        if self.to_gradient is None:
            value = weights * ((w @ neurons).mul_(self.z).sum(1) + log_eps * self.value_by_eps)
            neurons, log_eps = w.T @ (value[:, None] * self.z), value @ self.value_by_eps
        else:
            scores = self.z @ neurons.T
            value = weights * ((w * scores).sum(1) + log_eps * self.value_by_eps)
            w_change = self._through_softmax(scores + log_eps * self.scores_by_eps)
            gradient = weights[:, None] * (w @ (neurons @ self.to_gradient) + w_change @ self.momenta)
            by_scores = self._through_softmax(gradient @ self.momenta.T)
            neurons = (by_scores + w * value[:, None]).T @ self.z + w.T @ gradient @ self.to_gradient.T
            log_eps = value @ self.value_by_eps + (by_scores * self.scores_by_eps).sum()
        return self.pull_back(torch.cat([neurons.flatten(), log_eps[None]]).double())

    def _preconditioner(self, ridge: float, free: Tensor | None) -> Callable[[Tensor], Tensor]:
        damped = self.matrix + ridge * identity(self.matrix.shape[-1], self.matrix)
        if free is not None:
            damped = restrict(damped, free if self.dense else free[:-1].view(self.shape))
        if self.dense:
            factors = torch.linalg.lu_factor_ex(damped)[:2]
            return lambda vector: torch.linalg.lu_solve(*factors, vector[:, None])[:, 0]
        # Each neuron's own block, and between neurons a Kronecker product with the overlaps of their weights.
        sizes, axes = torch.linalg.eigh(damped)
        roots = (axes * sizes.clamp(min=ridge).rsqrt()[:, None]) @ axes.mT
        overlap = ((self.w.T * self.weights) @ self.w).double()
        overlap.diagonal().mul_(1.02).add_(ridge)
        norms = overlap.diagonal().rsqrt()
        mixing = torch.linalg.inv_ex(overlap * norms * norms[:, None])[0]
        eps_curvature = self.weights @ self.value_by_eps.square() + ridge

        def apply(vector: Tensor) -> Tensor:
            neurons = mixing @ (roots @ vector[:-1].view(*self.shape, 1))[..., 0]
            return torch.cat([(roots @ neurons[..., None]).flatten(), vector[-1:] / eps_curvature])

        return apply

    def solve(self, right: Tensor, ridge: float, free: Tensor | None = None) -> tuple[Tensor, float, int]:
        """The step for (matrix + ridge) step = right, its product with `right`, and the CG iterations.

        With the mask `free`, the other entries of the step are 0 and their equations are dropped.
        """
        inverse = self._preconditioner(ridge, free)
        precondition = inverse if free is None else lambda vector: inverse(vector * free) * free
        step, rest, gain = torch.zeros_like(right), right, 0.0
        direction = precondition(rest)
        size = rest @ direction
        for iteration in range(1, MAX_CG + 1):
            image = self.product(direction) + ridge * direction
            length = size / (direction @ image)
            rest = rest - length * image
            preconditioned = precondition(rest)
            next_size = rest @ preconditioned
            # One transfer from a GPU serves all the tests of an iteration.
            alpha, before, after = torch.stack([length, size, next_size]).tolist()
            if not (0 < alpha < torch.inf and before > 0):
                break
            step, gain = step.add(direction, alpha=alpha), gain + alpha * before
            if after * iteration < 0.02 * gain:
                break
            direction, size = preconditioned.add(direction, alpha=after / before), next_size
        return step, gain, iteration
