"""The samples in standard coordinates, where neither units, offsets nor correlations of the columns matter.

A sample becomes z = (whitened (x, t), 1), of length d. A neuron becomes a row of d coefficients, so the
scores are `z @ neurons.T`. The best affine function is subtracted from the values, and later added to every
neuron. What is left of the values is scaled to a mean square of 1.

With bounds on the slopes, the columns are scaled but not decorrelated, so that a bound is on one coefficient.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.fitting._arguments import Inputs
from hjtorch.fitting._bounds import nearest_within


class Coordinates(NamedTuple):
    """The affine map from neurons [m, d] to the coefficients (p, -theta, -gamma) of the user's (x, t, 1)."""

    basis: Tensor  # [d, d]
    trend: Tensor  # [d], the affine function that was subtracted
    unit: float  # the size of 1 in the units of the user's values
    dim: int  # of x

    def parameters(self, neurons: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """p [m, n], theta [m, times] and gamma [m]."""
        raw = neurons @ self.basis + self.trend
        return raw[:, : self.dim], -raw[:, self.dim : -1], -raw[:, -1]


class Viscous(NamedTuple):
    """The constraint theta = -|p|^2 / 2."""

    coordinates: Coordinates
    direction: Tensor  # [d]: adding it to a neuron lowers theta by 1, and keeps p and the mean score

    def project(self, neurons: Tensor) -> Tensor:
        p, theta, _ = self.coordinates.parameters(neurons)
        return neurons + (theta + p.square().sum(1, keepdim=True) / 2) * self.direction

    def jacobian(self, neurons: Tensor) -> Tensor:
        """T [m, d, d], such that project(neurons + step) = project(neurons) + T step to first order."""
        basis, dim = self.coordinates.basis, self.coordinates.dim
        normal = self.coordinates.parameters(neurons)[0] @ basis[:, :dim].T - basis[:, dim]
        return identity(len(basis), basis) + self.direction[:, None] * normal[:, None]


@dataclass(frozen=True)
class Samples:
    """The samples in random order, so that any slice of them is a random subset."""

    rows: Tensor  # [N, d + 1]: z, then the value
    weights: Tensor  # [N], of mean 1
    gradients: Tensor | None  # [N, n], to be matched by neurons @ to_gradient
    to_gradient: Tensor  # [d, n]
    gradient_scale: Tensor  # [n], a factor in both of these that weighs the gradients against the values
    rank: int  # of z, and so the number of unknowns in a neuron
    rounding_loss: float  # the loss that the rounding of the user's numbers explains
    viscous: Viscous | None
    bounds: Tensor | None  # [2, d]: the least and the greatest value of each coefficient of a neuron

    def __len__(self) -> int:
        return self.rows.shape[0]

    def __getitem__(self, part: slice | Tensor) -> "Samples":
        gradients = None if self.gradients is None else self.gradients[part]
        return replace(self, rows=self.rows[part], weights=self.weights[part], gradients=gradients)

    @property
    def z(self) -> Tensor:
        return self.rows[:, :-1]

    @property
    def values(self) -> Tensor:
        return self.rows[:, -1]

    @property
    def equations(self) -> int:
        """How many numbers there are to match."""
        return len(self) * (1 + len(self.gradient_scale) * self.has_useful_gradients)

    @property
    def has_useful_gradients(self) -> bool:
        """Whether there are gradients, and they are not much noisier than the values."""
        return self.gradients is not None and bool(self.gradient_scale.median() > 0.05)

    def with_gradient_scale(self, scale: Tensor) -> "Samples":
        factor = scale / self.gradient_scale
        gradients = None if self.gradients is None else self.gradients * factor
        return replace(self, gradients=gradients, to_gradient=self.to_gradient * factor, gradient_scale=scale)


class Net(NamedTuple):
    """A candidate for the layer, and how well it fits the samples that it was last evaluated on."""

    neurons: Tensor  # [m, d]
    eps: float  # 0 for max-plus
    loss: float  # the weighted mean of the squared errors
    residual: Tensor  # [N], value - prediction
    steps: int = 0  # of the descent that found it

    @property
    def size(self) -> int:
        return self.neurons.shape[0]


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def randn(random: torch.Generator, like: Tensor, *shape: int) -> Tensor:
    """Normal numbers in the dtype and on the device of `like`. A seed gives the same ones on every device."""
    return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu").to(like, non_blocking=True)


def stable_order(keys: Tensor) -> Tensor:
    """The stable argsort of narrow integers. NumPy's radix sort is ten times as fast as torch's on a CPU."""
    return torch.from_numpy(keys.numpy().argsort(kind="stable")) if keys.is_cpu else keys.argsort(stable=True)


def _unbounded_after(bounds: Tensor, width: int) -> Tensor:
    """`bounds` [2, n] as [2, width], with infinite bounds for the other columns."""
    rest = bounds.new_full((width - bounds.shape[1],), torch.inf)
    return torch.cat([bounds, torch.stack([-rest, rest])], 1)


def standardise(
    inputs: Inputs, viscous: bool, random: torch.Generator
) -> tuple[Samples, Coordinates, Tensor]:
    """The samples in standard coordinates, the map back to the user's, and each one's index in `inputs`."""
    columns, values, weights = inputs.columns, inputs.values, inputs.weights / inputs.weights.mean()
    count, dim = len(values), inputs.dim

    centred = columns - columns[0]  # This is exact for a constant column.
    offset = weights @ centred / count
    origin, centred = columns[0] + offset, centred.sub_(offset)
    covariance = (centred.T * weights) @ centred / count
    spread = covariance.diagonal().sqrt()
    constant = spread <= 2 * inputs.rounding[:-1] * origin.abs()
    spread = spread.masked_fill(constant, 1)
    if inputs.gradients is not None:  # They give a constant column a scale that follows its units.
        implied = values.std(correction=0) / inputs.gradients.abs().mean(0)
        spread[:dim] = implied.where(constant[:dim] & implied.isfinite() & (implied > 0), spread[:dim])
    scaling = ~constant / spread
    variance, axes = torch.linalg.eigh(covariance * scaling * scaling[:, None])
    column_rounding = inputs.rounding[:-1] * (1 + origin.abs() / spread) * ~constant
    varies = variance > (column_rounding.square() @ axes.square()).clamp(min=1e-13)
    # The symmetric square root does not depend on the arbitrary signs of the axes.
    stretch = variance.where(varies & (inputs.slopes is None), 1).rsqrt()
    whiten = (axes * stretch) @ axes.T / spread[:, None] if inputs.slopes is None else torch.diag(1 / spread)
    to_z = (axes * stretch * varies) @ axes.T * scaling[:, None]  # `whiten`, but 0 where no sample varies

    mean = weights @ values / count
    inverse_root = (axes * variance.where(varies, torch.inf).rsqrt()) * scaling[:, None]
    slope = inverse_root @ ((weights * (values - mean)) @ centred @ inverse_root) / count
    if inputs.slopes is not None:
        lower, upper = _unbounded_after(inputs.slopes * spread[:dim], len(spread))
        correlation = (axes * variance.where(varies, 1e-13)) @ axes.T
        slope = nearest_within(correlation[None], (slope * spread)[None], lower, upper)[0] / spread
        slope[:dim] = slope[:dim].clamp(*inputs.slopes)
    curved = values - mean - centred @ slope
    rounding = inputs.rounding[-1] ** 2 * (weights @ values.square()) / count
    rounding += (column_rounding * slope * spread).square().sum()
    unit = math.sqrt(max(weights @ curved.square() / count, rounding)) or 1.0
    rounding_loss = 4 * (float(rounding) / unit**2 + float(column_rounding.square().sum())) + 1e-18

    one = values.new_ones(1)
    basis = torch.block_diag(whiten.T, one)
    basis[:-1, -1] = -origin @ whiten
    coordinates = Coordinates(unit * basis, torch.cat([slope, one * (mean - origin @ slope)]), unit, dim)
    constraint = bounds = None
    if inputs.slopes is not None:
        bounds = _unbounded_after((inputs.slopes - slope[:dim]) * spread[:dim] / unit, len(basis))
    if viscous:
        constraint = Viscous(coordinates, torch.cat([torch.linalg.inv(whiten)[:, dim] / unit, 0 * one]))

    # Sorting by a hash shuffles the samples, and keeps the copies of one on the same side of any split.
    mixture = 1e3 * randn(random, to_z, len(to_z) + 1)
    hashes = (centred @ (to_z @ mixture[:-1])).add_(curved * (mixture[-1] / unit))
    order = stable_order(hashes.frac_().abs_().mul_(2**15 - 1).short())
    rows = centred.index_select(0, order) @ torch.nn.functional.pad(to_z, (0, 2))
    rows[:, -2], rows[:, -1] = 1, curved.index_select(0, order) / unit

    # An error in a gradient counts as the change of value that it makes over this distance.
    distance = spread[:dim] / (2 * math.sqrt(dim))
    gradients = inputs.gradients
    if gradients is not None:
        gradients = (gradients[order] - slope[:dim]) * distance / unit
    to_gradient, rank = basis[:, :dim] * distance, int(varies.sum()) + 1
    data = Samples(
        rows, weights[order], gradients, to_gradient, one.expand(dim), rank, rounding_loss, constraint, bounds
    )
    return data, coordinates, order
