"""Hopf's formula as an optimisation problem, and the form of its answer.

    S(x, t) = max over weights a in the simplex of  <p, x> - <a, gamma> - t H(p),    p = sum_i a_i p_i.

Any weights give a lower bound. For convex H any tangent plane t H(q) + <v, . - q>, or mixture of such planes,
gives the upper bound J(x - v) + <v, q> - t H(q), at the cost of one max-plus evaluation. Their difference is
the duality gap.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from hjtorch._inputs.chunks import map_chunks
from hjtorch._inputs.functions import require_finite
from hjtorch._inputs.gradients import recordable, value_and_gradient

EPS = torch.finfo(torch.float64).eps

# (momenta [B, n], times [B, N]) -> sum_k t_k H_k, [B]
WeightedSum = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Rows:
    """Tensors with one row for each point."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        if isinstance(rows, slice):
            return replace(self, **{name: part[rows] for name, part in vars(self).items()})
        rows = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows
        return replace(self, **{name: part.index_select(0, rows) for name, part in vars(self).items()})

    def updated(self, where: Tensor, other: Self) -> Self:
        """With the other's rows where the mask [B] is set."""
        changed = {name: part for name, part in vars(other).items() if part is not getattr(self, name)}
        masks = where, where[:, None]
        return replace(
            self, **{name: a.where(masks[a.ndim - 1], getattr(self, name)) for name, a in changed.items()}
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def halves(self) -> tuple[Self, Self]:
        return self[: len(self) // 2], self[len(self) // 2 :]


@dataclass
class Maximiser(Rows):
    """Weights on K neurons, and the C tangent planes that certify them. Unused places have weight 0.

    Where H is smooth there is one tangent plane, at the momentum itself.
    """

    value: Tensor  # [B], a lower bound
    gap: Tensor  # [B], from there to an upper bound
    noise: Tensor  # [B], the rounding error of the gap
    action: Tensor  # [B], |<p, x - foot>|, the size of the point's own problem
    index: Tensor  # [B, K]
    weights: Tensor  # [B, K]
    momentum: Tensor  # [B, d]
    probes: Tensor  # [B, C, d], where the planes touch
    shares: Tensor  # [B, C], their weights

    def bounds(self) -> Tensor:
        """The value, and its gap with rounding, [B, 2]."""
        return torch.stack([self.value, self.gap.abs() + self.noise], 1)


def assemble(parts: list[tuple[Tensor, Maximiser]], count: int) -> Maximiser:
    """One answer from answers for sets of rows. Where sets overlap, the later one counts."""
    whole = {}
    for name, first in vars(parts[0][1]).items():
        pieces = [getattr(part, name) for _, part in parts]
        shape = [max(sizes) for sizes in zip(*(piece.shape[1:] for piece in pieces), strict=True)]
        whole[name] = first.new_empty((count, *shape))
        for (rows, _), piece in zip(parts, pieces, strict=True):
            missing = shape[0] - piece.shape[1] if shape else 0
            if missing and name == "probes":  # H may be undefined at 0
                piece = torch.cat([piece, piece[:, :1].expand(-1, missing, -1)], 1)
            elif missing:
                piece = pad(piece, (0, missing))
            whole[name].index_copy_(0, rows, piece)
    return Maximiser(**whole)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Row by row. A product with ones is several times faster than a sum along a short axis."""
    return (a * b) @ a.new_ones(a.shape[-1])


def apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    """[B, i, j] @ [B, j] -> [B, i]."""
    return torch.bmm(vectors[:, None], matrices.mT)[:, 0]


def combine(weights: Tensor, rows: Tensor) -> Tensor:
    """[B, i] @ [B, i, j] -> [B, j]."""
    return (weights[:, :, None] * rows).sum(1)


class HopfProblem:
    """The data of Hopf's formula in float64, in d = min(n, m) coordinates.

    With more dimensions than neurons, the coordinates of a momentum are its weights: then only H itself sees
    vectors of length n.
    """

    def __init__(
        self, p: Tensor, gamma: Tensor, hamiltonian: WeightedSum, relative_aim: float | None
    ) -> None:
        self.gamma, self._energy, self.relative_aim = gamma, hamiltonian, relative_aim
        self.basis = p if p.shape[1] > len(p) else None
        self.points = p if self.basis is None else torch.eye(len(p), dtype=p.dtype, device=p.device)
        self.extent = self.points.abs().amax(0)

    def coordinates(self, x: Tensor) -> Tensor:
        return x if self.basis is None else x @ self.basis.T

    @cached_property
    def interior(self) -> Tensor:
        """Momenta [8, d] in general position in the hull."""
        draws = torch.rand(8, len(self.points), generator=torch.Generator().manual_seed(0), device="cpu")
        return (4 * draws.to(self.points)).softmax(1) @ self.points

    def aim(self, ceiling: Tensor, momentum: Tensor, slope: Tensor) -> Tensor:
        """The gap at which to stop, [B]: the ceiling, or `relative_aim` times the action if that is less."""
        if self.relative_aim is None:
            return ceiling
        # At the minimum of H the action is 0, which no gap could reach.
        return dot(momentum, slope).abs_().mul_(self.relative_aim).clamp_(1e-8 * ceiling, ceiling)

    def rounding(self, x: Tensor, slope: Tensor, score: Tensor) -> Tensor:
        """The size of the rounding errors in a score at the foot x - slope, [B]."""
        return torch.addmv(score.abs(), x.abs() + slope.abs(), self.extent, beta=16 * EPS, alpha=16 * EPS)

    def tangent(self, momentum: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """t H [B] and a subgradient of it [B, d]. Where autograd finds none, `momentum` is moved."""
        values, slopes = self._tangent(momentum, times)
        if not (values.sum() + slopes.sum()).isfinite():
            # sqrt(|p|^2) has no gradient at 0, and p log p none on the boundary, so move slightly inside.
            rows = (~(values + slopes.sum(1)).isfinite()).nonzero()[:, 0]
            inside = momentum[rows] = momentum[rows].lerp(self.interior[0], 64 * EPS)
            values, slopes = values.clone(), slopes.clone()
            values[rows], slopes[rows] = self._tangent(inside, times[rows])
            inside = inside if self.basis is None else inside @ self.basis[:, :7]
            require_finite(values[rows], inside, "hamiltonian")
            require_finite(slopes[rows], inside, "The gradient of hamiltonian")
        return values, slopes

    def _tangent(self, momentum: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        if self.basis is None:
            return value_and_gradient(lambda p: self._energy(p, times), momentum)
        basis = self.basis

        def in_weights(weights: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
            values, slopes = value_and_gradient(lambda p: self._energy(p, times), weights @ basis)
            return values, slopes @ basis.T

        # Each chunk reads all of the basis twice, so with very long rows it takes more than one of them.
        return map_chunks(in_weights, momentum, times, width=basis.shape[1] // 4, iterative=True)

    def quadratic_model(self, count: int, times: int) -> "HopfProblem | None":
        """The same problem with no vector of length n, if H is quadratic and `count` points gain by it.

        The gradient of a quadratic is affine, so its values at the neurons give it for every mixture.
        """
        neurons = len(self.points)
        if self.basis is None or self.basis.shape[1] < 256 or times * neurons > 3 * count:
            return None
        a, b = self.interior[:2]
        line, each = torch.stack([a, (a + b) / 2, b]), torch.eye(times).to(a)
        first, middle, last = self.tangent(line.repeat_interleave(times, 0), each.repeat(3, 1))[1].chunk(3)
        if (first + last - 2 * middle).abs().max() >= 1e-9 * (first - last).abs().max():
            return None
        values, slopes = zip(
            *(self.tangent(self.points.clone(), t.expand(neurons, -1)) for t in each), strict=True
        )
        model = copy(self)
        model.basis, model._energy = None, partial(_quadratic, torch.stack(values), torch.stack(slopes))
        return model


def _quadratic(values: Tensor, slopes: Tensor, weights: Tensor, times: Tensor) -> Tensor:
    """A sum of quadratics at weights [B, m], from their values [N, m] and slopes [N, m, m] at the neurons."""
    values, slopes, times = map(recordable, (values, slopes, times))
    linear = values - slopes.diagonal(dim1=1, dim2=2) / 2
    return dot(times, ((weights @ slopes / 2 + linear[:, None]) * weights).sum(2).T)
