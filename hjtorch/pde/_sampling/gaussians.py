"""Fitting a Gaussian to the integrand by variational inference.

The Gaussian u = mean + scale z, with z standard normal, minimises E cost(u) - log det scale. That needs only
gradients of the data, so kinks do no harm. It also finds where the weight lies, which in many dimensions may
be far from where the cost is lowest.

A scale is a matrix [..., n, n], or a diagonal [..., 1, n].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.chunks import chunks
from hjtorch.pde._sampling.cost import Cost, half_square, select
from hjtorch.pde._sampling.normals import Normals, random

# Scales are matrices up to the first dimension, and up to the second if a diagonal fits badly.
_ALWAYS_DENSE, MOST_DIMENSIONS = 128, 1024
_ITERATIONS = 200
# An iteration widens a Gaussian at most this many times.
_WIDENING = 4


class Gaussians(NamedTuple):
    mean: Tensor  # [..., n]
    scale: Tensor  # [..., n or 1, n]
    log_volume: Tensor  # [...], log det scale
    log_mass: Tensor  # [...], the mean log weight of its samples: a lower bound on the log of the integral
    spread: Tensor  # [...], the variance of their log weights

    def dense(self) -> "Gaussians":
        return self._replace(scale=self.scale[..., 0, :].diag_embed()) if self.scale.shape[-2] == 1 else self

    def half_distance(self, offsets: Tensor) -> Tensor:
        """|z|^2 / 2 at offsets [B, M, n]."""
        return half_square(times(offsets - self.mean[:, None], transposed(inverse(self.scale))))


class _Measured(NamedTuple):
    """The mean cost, with its gradient and Hessian in z. Those two are given along the Hessian's axes."""

    cost: Tensor  # [B]
    gradient: Tensor  # [B, n]
    curvatures: Tensor  # [B, n]
    axes: Tensor  # [B, n or 1, n], as columns
    spread: Tensor  # [B]


def times(vectors: Tensor, scale: Tensor) -> Tensor:
    """Rows [..., M, n] times a matrix or a diagonal."""
    return vectors * scale if scale.shape[-2] == 1 else vectors @ scale


def transposed(scale: Tensor) -> Tensor:
    return scale if scale.shape[-2] == 1 else scale.mT


def inverse(scale: Tensor) -> Tensor:
    return scale.reciprocal() if scale.shape[-2] == 1 else torch.linalg.inv_ex(scale)[0]


def scale_size(dim: int) -> int:
    """The most numbers in a scale."""
    return dim * dim if dim <= MOST_DIMENSIONS else dim


def isotropic(mean: Tensor, widths: Tensor) -> Gaussians:
    """Gaussians with means [B, n] and widths [B], which have yet to be weighed."""
    dim, unknown = mean.shape[1], torch.zeros_like(widths)
    gaussians = Gaussians(mean, widths[:, None, None].repeat(1, 1, dim), dim * widths.log(), unknown, unknown)
    return gaussians.dense() if dim <= _ALWAYS_DENSE else gaussians


def fit(cost: Cost, start: Gaussians, normals: Normals, expand: bool = True) -> Gaussians:
    """The best Gaussian near each of B starts. With `expand`, a diagonal scale may become a matrix."""
    gaussians = _iterate(cost, start, normals, _ITERATIONS)
    if expand and _ALWAYS_DENSE < cost.x.shape[1] <= MOST_DIMENSIONS and gaussians.spread.max() > 0.1:
        return _iterate(cost, gaussians.dense(), normals, _ITERATIONS)
    return gaussians


def weigh(cost: Cost, gaussians: Gaussians, normals: Normals) -> Gaussians:
    """The same Gaussians, with their `log_mass` and `spread`."""
    return _iterate(cost, gaussians, normals, 0)


def _iterate(cost: Cost, start: Gaussians, normals: Normals, iterations: int) -> Gaussians:
    dim, dense = cost.x.shape[1], start.scale.shape[1] > 1
    # The same samples serve every iteration. Their moments are exact, so a quadratic takes one step.
    z = random((3 * dim + 32 if dense else 32, dim), normals.generator("fits"))
    z = (torch.linalg.qr(z)[0] if dense else z / z.norm(dim=0)) * len(z) ** 0.5
    z = torch.cat([z, -z])
    blocks = chunks(cost.x, z.numel(), iterative=True)
    parts = [_newton(cost[rows], select(start, rows), z, iterations) for rows in blocks]
    return Gaussians(*map(torch.cat, zip(*parts, strict=True)))


def _newton(cost: Cost, start: Gaussians, z: Tensor, iterations: int) -> Gaussians:
    """Newton's method with a damped step.

    Far from the minimum it stalls at kinks. It then raises the temperature, the factor on log det scale, so
    that a wider Gaussian smooths them, and lowers it in stages as an interior-point method does.
    """
    mean, scale, log_volume = (tensor.clone() for tensor in start[:3])
    dim, state = z.shape[1], _measure(cost, mean, scale, z)
    damping, temperatures = torch.ones_like(log_volume), torch.ones_like(log_volume)
    heated, rows = torch.zeros_like(log_volume, dtype=torch.bool), torch.arange(len(cost), device=z.device)
    for _ in range(iterations):
        now, share, temperature = select(state, rows), damping[rows], temperatures[rows]
        curvatures = (now.curvatures / temperature[:, None]).clamp_min(_WIDENING**-2)
        newton = now.gradient / now.curvatures.abs().clamp_min(temperature[:, None] * _WIDENING**-2)
        decrement = (newton * now.gradient).sum(1) / temperature
        gain = (decrement + (curvatures - 1 - curvatures.log()).sum(1)) / 2

        axes = times(scale[rows], now.axes)
        trial_mean = mean[rows] - times((share[:, None] * newton)[:, None], transposed(axes))[:, 0]
        factors = curvatures ** (-share[:, None] / 2)
        trial_scale, growth = times(axes * factors[:, None], transposed(now.axes)), factors.log().sum(1)
        trial = _measure(cost[rows], trial_mean, trial_scale, z)
        gained = (now.cost - trial.cost) / temperature + growth
        better = ~(gained < -1e-13 * (now.cost.abs() + dim))
        moved = rows[better]
        mean[moved], scale[moved] = trial_mean[better], trial_scale[better]
        log_volume[moved] += growth[better]
        for kept, new in zip(state, trial, strict=True):
            kept[moved] = new[better]

        poor = gained < 0.25 * share * gain
        damping[rows] = torch.where(poor, share / torch.where(better, 2, 4), (2 * share).clamp_max(1))
        heat = poor & ~heated[rows] & (decrement > 4 * dim)
        cool = ~heat & (temperature > 1) & ((gain < dim / 4) | (share < 1e-2))
        temperatures[rows] = (decrement / dim).where(
            heat, (temperature / 4).clamp_min(1).where(cool, temperature)
        )
        heated[rows[heat]], damping[rows[heat | cool]] = True, 1
        done = (gain < 1e-3 + 0.01 * now.spread.clamp_max(dim)) | (share < 4e-3)
        if len(rows := rows[~done | heat | (temperature > 1)]) == 0:
            break
    return Gaussians(mean, scale, log_volume, log_volume + dim / 2 - state.cost, state.spread)


def _measure(cost: Cost, mean: Tensor, scale: Tensor, z: Tensor) -> _Measured:
    values, slopes = cost.with_gradient(times(z, transposed(scale)).add_(mean[:, None]))
    # Where the data are infinite, the samples count as the worst of the others. Their weights will be 0.
    finite = values.isfinite()
    values = values.where(
        finite, values.where(finite, -torch.inf).amax(1, keepdim=True).nan_to_num(neginf=1e100)
    )
    slopes.clamp_(-1e100, 1e100)
    gradient = times(slopes.mean(1, keepdim=True), scale)
    # By Stein's identity, the mean of the Hessian in z is the mean of z times the gradient in z.
    if scale.shape[1] == 1:
        curvatures, axes = (slopes * z).mean(1) * scale[:, 0], torch.ones_like(scale)
    else:
        hessian = (z.T @ slopes @ scale).nan_to_num_(0, 0, 0) / (2 * len(z))
        curvatures, axes = torch.linalg.eigh(hessian + hessian.mT)
    return _Measured(
        values.mean(1), times(gradient, axes)[:, 0], curvatures, axes, (values - half_square(z)).var(1)
    )
