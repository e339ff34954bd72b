"""The samples in standard coordinates, where neither units, offsets nor correlations of the columns matter.

A row is z = (whitened (x, t), 1) and a neuron is a row of `planes`, so that the scores are `z @ planes.T`.
The best affine function is taken out of the values, since adding it to every neuron puts it back.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.chunks import chunks
from hjtorch.fitting._inputs import Inputs


class Frame(NamedTuple):
    """The affine map from planes [m, d] to the coefficients (p, -theta, -gamma) of (x, t, 1)."""

    basis: Tensor  # [d, d]
    trend: Tensor  # [d]
    unit: float  # of the values
    dim: int  # of x

    def parameters(self, planes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """p [m, n], theta [m, times] and gamma [m]."""
        raw = planes @ self.basis + self.trend
        return raw[:, : self.dim], -raw[:, self.dim : -1], -raw[:, -1]


class Viscous(NamedTuple):
    """The constraint theta = -|p|^2 / 2."""

    frame: Frame
    direction: Tensor  # [d], the plane that lowers theta by 1 and keeps p and the score at the mean sample

    def project(self, planes: Tensor) -> Tensor:
        p, theta, _ = self.frame.parameters(planes)
        return planes + (theta + p.square().sum(1, keepdim=True) / 2) * self.direction

    def jacobian(self, planes: Tensor) -> Tensor:
        """T [m, d, d], such that project(planes + step) = project(planes) + T step to first order."""
        basis, dim = self.frame.basis, self.frame.dim
        normal = self.frame.parameters(planes)[0] @ basis[:, :dim].T - basis[:, dim]
        return torch.eye(len(basis)).to(basis) + self.direction[:, None] * normal[:, None]


@dataclass(frozen=True)
class Samples:
    """Rows in random order, so that the first few are a fair sample."""

    rows: Tensor  # [N, d + 1]: z, then the value
    weights: Tensor  # [N], of mean 1
    gradients: Tensor | None  # [N, n], to be matched by planes @ slopes
    slopes: Tensor  # [d, n]
    emphasis: Tensor  # [n], the factor that `gradients` and `slopes` carry beyond their first scaling
    rank: int  # of z
    floor: float  # a mean squared error that rounding alone explains
    viscous: Viscous | None = None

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
        return len(self) + (self.gradients.numel() if self.trusts_gradients else 0)  # type: ignore[union-attr]

    @property
    def trusts_gradients(self) -> bool:
        return self.gradients is not None and bool(self.emphasis.median() > 0.05)

    def with_emphasis(self, emphasis: Tensor) -> "Samples":
        factor = emphasis / self.emphasis
        gradients = None if self.gradients is None else self.gradients * factor
        return replace(self, gradients=gradients, slopes=self.slopes * factor, emphasis=emphasis)

    def chunks(self, neurons: int) -> list[slice]:
        """Runs of rows whose scores fit the cache of a CPU, or fill a GPU."""
        return chunks(self.rows, neurons)


class Net(NamedTuple):
    """A candidate, and how it fits the samples that it was last evaluated on."""

    planes: Tensor  # [m, d]
    eps: float  # 0 for max-plus
    loss: float  # weighted mean of the squared errors
    residual: Tensor  # [N], value - prediction
    steps: int = 0  # of the descent that found it

    @property
    def size(self) -> int:
        return self.planes.shape[0]


def stable_order(keys: Tensor) -> Tensor:
    """The stable argsort of narrow integers. NumPy's radix sort is ten times as fast as torch's on a CPU."""
    return torch.from_numpy(keys.numpy().argsort(kind="stable")) if keys.is_cpu else keys.argsort(stable=True)


def standardise(inputs: Inputs, viscous: bool, random: torch.Generator) -> tuple[Samples, Frame]:
    columns, values, weights = inputs.columns, inputs.values, inputs.weights / inputs.weights.mean()
    count, dim = len(values), inputs.dim

    centred = columns - columns[0]  # exact for a constant column
    offset = weights @ centred / count
    origin, centred = columns[0] + offset, centred.sub_(offset)
    covariance = (centred.T * weights) @ centred / count
    spread = covariance.diagonal().sqrt()
    constant = spread <= 2 * inputs.rounding[:-1] * origin.abs()
    spread = spread.masked_fill(constant, 1)
    scaling = ~constant / spread
    variance, axes = torch.linalg.eigh(covariance * scaling * scaling[:, None])
    blur = inputs.rounding[:-1] * (1 + origin.abs() / spread) * ~constant
    seen = variance > (blur.square() @ axes.square()).clamp(min=1e-13)
    # The symmetric root does not depend on the arbitrary signs of the axes.
    stretch = variance.where(seen, 1).rsqrt()
    whiten = (axes * stretch) @ axes.T / spread[:, None]
    to_z = (axes * stretch * seen) @ axes.T * scaling[:, None]  # the same, but 0 on directions with no data

    level = weights @ values / count
    slope = to_z @ ((weights * (values - level)) @ centred @ to_z) / count
    curved = values - level - centred @ slope
    rounding = inputs.rounding[-1] ** 2 * (weights @ values.square()) / count
    rounding += (blur * slope * spread).square().sum()
    unit = math.sqrt(max(weights @ curved.square() / count, rounding)) or 1.0
    floor = 4 * (float(rounding) / unit**2 + float(blur.square().sum())) + 1e-18

    one = values.new_ones(1)
    basis = torch.block_diag(whiten.T, one)
    basis[:-1, -1] = -origin @ whiten
    frame = Frame(unit * basis, torch.cat([slope, one * (level - origin @ slope)]), unit, dim)

    # A gradient counts as the change of value over a fraction of its column's spread.
    reach = spread[:dim] / (2 * math.sqrt(dim))
    gradients = None if inputs.gradients is None else (inputs.gradients - slope[:dim]) * reach / unit
    constraint = None
    if viscous:
        direction = torch.cat([torch.linalg.inv(whiten)[:, dim] / unit, 0 * one])
        constraint = Viscous(frame, direction)

    # Sorting by a hash of z shuffles the rows, and keeps repeated rows on one side of any split.
    direction = torch.randn(len(to_z), generator=random, dtype=torch.float64, device="cpu").to(to_z)
    order = stable_order((centred @ (to_z @ direction * 1e3)).frac_().abs_().mul_(2**15 - 1).short())
    rows = centred.index_select(0, order) @ torch.nn.functional.pad(to_z, (0, 2))
    rows[:, -2], rows[:, -1] = 1, curved.index_select(0, order) / unit
    gradients = None if gradients is None else gradients[order]
    slopes, rank = basis[:, :dim] * reach, int(seen.sum()) + 1
    return Samples(rows, weights[order], gradients, slopes, one.expand(dim), rank, floor, constraint), frame
