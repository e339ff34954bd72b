"""Local descent for log-sum-exp nets: Levenberg-Marquardt, with steps from preconditioned CG.

A step is a vector that holds the change of every plane, then that of log eps. The loss and its gradient come
from the fused op. With w the softmax weights, the Jacobian of a value is outer(w, z), so that a Gauss-Newton
product is two matrix products once w is known.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hjtorch.fitting._max_plus import cell_moments, lift, winners
from hjtorch.fitting._samples import Net, Samples
from hjtorch.functional import log_sum_exp

Operator = Callable[[Tensor], Tensor]

_MAX_WEIGHTS = 2**23  # softmax weights held at once; beyond that, the curvature is that of the first rows
_MAX_CG = 25


def softmax(scores: Tensor, eps: float) -> Tensor:
    """The weights, kept clear of denormal numbers, which are slow."""
    weights = (scores - scores.amax(1, keepdim=True)).div_(eps).clamp_(min=-30).exp_()
    return weights.div_(weights.sum(1, keepdim=True))


def residuals(data: Samples, planes: Tensor, eps: float) -> Tensor:
    """Value minus prediction, for max-plus too."""
    return -log_sum_exp(data.rows, *lift(planes), eps=eps) if eps else winners(data, planes)[0]


def _evaluate(data: Samples, planes: Tensor, eps: float, learn: bool) -> tuple[Net, Callable[[], Tensor]]:
    """The net, and a function that gives the gradient of half its sum of squares."""
    with torch.enable_grad():
        step = planes.new_zeros(planes.numel() + 1, requires_grad=True)
        planes = planes + step[:-1].view_as(planes)
        if data.viscous:
            planes = data.viscous.project(planes)
        rows = data.rows.detach().requires_grad_(data.gradients is not None)
        scale = eps * step[-1].exp() if learn else eps
        excess = log_sum_exp(rows, *lift(planes), eps=scale)
        errors = excess.square()
        if data.gradients is not None:
            (slope,) = torch.autograd.grad(excess.sum(), rows, create_graph=True)
            errors = errors + (slope[:, :-1] @ data.slopes - data.gradients).square().sum(1)
        total = data.weights @ errors
    net = Net(planes.detach(), eps, total.item() / len(data), -excess.detach())
    return net, lambda: torch.autograd.grad(total, step)[0] / 2


class _Curvature:
    """The Gauss-Newton matrix at a net, as a product and as an approximate inverse."""

    def __init__(self, data: Samples, net: Net, learn: bool, dense: bool) -> None:
        part = data[: max(_MAX_WEIGHTS // net.size, 8 * net.planes.numel())]
        dtype = torch.float64 if dense else torch.float32
        scores = part.z @ net.planes.T
        top, cell = scores.max(1, keepdim=True)
        gaps = (scores - top).to(dtype)
        self.w = softmax(gaps, net.eps)
        self.z = part.z.to(dtype).contiguous()
        self.weights = (part.weights * (len(data) / len(part))).to(dtype)
        self.eps, self.shape = net.eps, net.planes.shape
        self.tangent = data.viscous.jacobian(net.planes) if data.viscous else None

        # The change of each score, and of the value, with log eps.
        self.cooling = -gaps if learn else gaps.new_zeros(1)
        self.entropy = -net.eps * (self.w * self.w.log()).sum(1) if learn else torch.zeros_like(self.weights)
        self.slopes = None if data.gradients is None else data.slopes.to(dtype)
        self.momenta = (net.planes @ data.slopes).to(dtype)

        self.dense = dense
        self.matrix = self._dense() if dense else self._blocks(cell)

    def _dense(self) -> Tensor:
        (size, d), w, z, weights, entropy = self.shape, self.w, self.z, self.weights, self.entropy
        count = max(6 * size * d, 10**8 // (size * d) ** 2)
        if 2 * count < len(z):
            # Every neuron gets about as many of the rows, however rarely it is active.
            share = w @ (weights @ w).clamp(min=1).reciprocal() * weights
            marks = (torch.arange(count).to(z) + 0.5) * (share.sum() / count)
            chosen = torch.searchsorted(share.cumsum(0), marks).clamp_(max=len(z) - 1)
            weights = (weights / share)[chosen] * (share.sum() / count)
            w, z, entropy = w[chosen], z[chosen], entropy[chosen]
        root = weights.sqrt()[:, None]
        jacobian = torch.cat([((root * w)[..., None] * z[:, None]).flatten(1), root * entropy[:, None]], 1)
        matrix = jacobian.T @ jacobian
        if self.slopes is not None:
            matrix[:-1, :-1] += torch.kron((w.T * weights) @ w, self.slopes @ self.slopes.T)
        if self.tangent is not None:
            matrix = self._along(self._along(matrix, self.tangent.mT).T, self.tangent.mT)
        return matrix

    def _blocks(self, cell: Tensor) -> Tensor:
        """The diagonal blocks: exact on each neuron's cell and heaviest samples, isotropic on the rest."""
        size, d = self.shape
        squares = self.w.square().mul_(self.weights[:, None])
        mass = squares.sum(0)
        row, neuron = (squares > mass / (30 * d)).scatter_(1, cell, True).nonzero().unbind(1)
        blocks = cell_moments(self.z.index_select(0, row), squares[row, neuron], neuron, size).double()
        mass = mass.double()[:, None, None]
        blocks += (mass - blocks[:, -1:, -1:]).maximum(1e-6 * mass) * torch.eye(d).to(blocks)
        if self.slopes is not None:
            blocks += mass * (self.slopes @ self.slopes.T)
        return blocks if self.tangent is None else self.tangent.mT @ blocks @ self.tangent

    def _along(self, steps: Tensor, maps: Tensor) -> Tensor:
        """Apply one matrix to each plane of `steps` [..., m d + 1]."""
        planes = torch.einsum("mij,...mj->...mi", maps, steps[..., :-1].unflatten(-1, self.shape))
        return torch.cat([planes.flatten(-2), steps[..., -1:]], -1)

    def product(self, step: Tensor) -> Tensor:
        if self.tangent is not None:
            step = self._along(step, self.tangent)
        w, weights = self.w, self.weights
        change, heat = step[:-1].view(self.shape).to(w), step[-1].to(w)
        if self.slopes is None:
            value = weights * ((w @ change).mul_(self.z).sum(1) + heat * self.entropy)
            planes, heat = w.T @ (value[:, None] * self.z), value @ self.entropy
        else:
            scores = self.z @ change.T
            value = weights * ((w * scores).sum(1) + heat * self.entropy)
            shift = self._through_softmax(scores + heat * self.cooling)
            slope = weights[:, None] * (w @ (change @ self.slopes) + shift @ self.momenta)
            back = self._through_softmax(slope @ self.momenta.T)
            planes = (back + w * value[:, None]).T @ self.z + w.T @ slope @ self.slopes.T
            heat = value @ self.entropy + (back * self.cooling).sum()
        return self.pull_back(torch.cat([planes.flatten(), heat[None]]).double())

    def pull_back(self, gradient: Tensor) -> Tensor:
        """A gradient in the free planes, as one in the steps that keep a viscous net viscous."""
        return gradient if self.tangent is None else self._along(gradient, self.tangent.mT)

    def _through_softmax(self, scores: Tensor) -> Tensor:
        return self.w * (scores - (self.w * scores).sum(1, keepdim=True)) / self.eps

    def inverse(self, ridge: float) -> Operator:
        damped = self.matrix + ridge * torch.eye(self.matrix.shape[-1]).to(self.matrix)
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
        stiffness = self.weights @ self.entropy.square() + ridge

        def apply(vector: Tensor) -> Tensor:
            planes = mixing @ (roots @ vector[:-1].view(*self.shape, 1))[..., 0]
            return torch.cat([(roots @ planes[..., None]).flatten(), vector[-1:] / stiffness])

        return apply


def _solve(curvature: _Curvature, pull: Tensor, ridge: float) -> tuple[Tensor, float, int]:
    """The damped step, the fall in the sum of squares that it promises, and the CG iterations used."""
    inverse = curvature.inverse(ridge)
    step, rest = torch.zeros_like(pull), pull
    direction = inverse(rest)
    size, promise = float(rest @ direction), 0.0
    for iteration in range(1, _MAX_CG + 1):
        image = curvature.product(direction) + ridge * direction
        bend = float(direction @ image)
        if not (bend > 0 and size > 0):
            break
        step, rest = step + size / bend * direction, rest - size / bend * image
        promise += size**2 / bend
        smoothed = inverse(rest)
        size, before = float(rest @ smoothed), size
        if size * iteration < 0.02 * promise:
            break
        direction = smoothed + size / before * direction
    return step, promise + ridge * float(step @ step), iteration


def descend(
    data: Samples, planes: Tensor, eps: float, learn: bool, steps: int, tolerance: float, decay: float = 0.0
) -> Net:
    """Descend until three steps together gain less than the fraction `tolerance` of the loss.

    The squares of the slopes join the sum of squares, with the factor `decay` plus that of a Gaussian prior
    as wide as a typical neuron's slope. The prior stops a rarely active neuron from fitting noise with slopes
    that explode off the samples. Its weight is the loss, so it vanishes on exact data.
    """
    net, gradient = _evaluate(data, planes, eps, learn)
    unknowns = planes.numel()
    dense = unknowns <= 100
    damping, gains = 1.0, [math.inf] * 3
    while net.steps < steps and net.loss > 1e-2 * data.floor and sum(gains[-3:]) > tolerance:
        slopes = torch.nn.functional.pad(net.planes[:, :-1], (0, 1))
        typical = float(slopes.square().sum(1).median()) / max(1, data.rank - 1)
        penalty, total = decay + net.loss / max(typical, 0.25), net.loss * len(data)
        curvature, pull = _Curvature(data, net, learn, dense), -gradient()
        shrinkage = torch.nn.functional.pad(slopes.flatten(), (0, 1))
        pull -= penalty * curvature.pull_back(shrinkage)
        for _ in range(8):
            ridge = damping * net.loss + penalty + 1e-15 * len(data)
            step, promise, iterations = _solve(curvature, pull, ridge)
            if promise <= tolerance / 10 * total and damping <= 1:
                return net
            eps = net.eps * math.exp(min(max(float(step[-1]), -1.5), 1.5))
            trial, trial_gradient = _evaluate(data, net.planes + step[:-1].view_as(planes), eps, learn)
            growth = float((trial.planes[:, :-1].square() - slopes[:, :-1].square()).sum())
            gain = total - trial.loss * len(data) - penalty * growth
            if gain > 0 and promise > 0:
                damping *= max(0.2, 1 - (2 * min(gain / promise, 1) - 1) ** 3)
                net, gradient = trial._replace(steps=net.steps + 1), trial_gradient
                gains.append(gain / total)
                break
            damping = max(4 * damping, 0.3 * promise / max(float(step @ step), 1e-300) / net.loss)
        else:
            break
        # Where CG struggles, factor the whole matrix, unless that costs more than a few runs of CG.
        dense |= iterations == _MAX_CG and unknowns**2 <= 20 * max(len(data), 5000) and not decay
    return net
