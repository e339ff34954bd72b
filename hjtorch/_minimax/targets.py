"""The convex functions that are a maximum of affine functions over a box, a ball or a simplex of weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hjtorch import convex
from hjtorch._minimax import polytopes
from hjtorch._minimax.sets import Kind, class_of, tensors_of
from hjtorch.nn import MaxPlusHJ


class Target(NamedTuple):
    """constant + the largest <weights, matrix x + offset> over the unit set of this kind.

    So a box gives the 1-norm, a ball the 2-norm and a simplex the largest entry.
    """

    kind: Kind
    matrix: Tensor  # [m, n]
    offset: Tensor  # [m]
    constant: Tensor  # []
    size: Tensor  # The absolute value of its least value, or 0 if it has none.
    squared: bool = False  # Whether the function is half the square of that.
    widths: Tensor | None = None  # For a box, how far each row may move for its size, [m].

    @property
    def floor(self) -> float:
        """A number that the function is nowhere below, which may be -infinity."""
        return -float(self.size.detach()) if self.size > 0 or self.kind != Kind.SIMPLEX else -torch.inf


def as_target(function: Any, dim: int, name: str) -> Target | None:
    """The function in this form, in float64 on the CPU, or None if it is not of a class that has one."""
    if type(function) is MaxPlusHJ and function.heads is None and function.dim == dim:
        live = function.gamma.detach().cpu() != torch.inf
        p, gamma = function.p.cpu().double()[live], function.gamma.cpu().double()[live]
        return (
            _largest_entry(p, gamma) if live.any() and p.isfinite().all() and gamma.isfinite().all() else None
        )
    if (kind := class_of(function)) is None:
        return None
    parts = tensors_of(function, dim, name)
    if kind is convex.Polytope:
        target = _largest_entry(parts["A"], parts["b"])
        if target.size > 0 and polytopes.least_value(parts["A"], parts["b"]) > 0:
            polytopes.inner_point(parts["A"], parts["b"], name)  # It raises unless that is rounding.
        return target
    if kind is convex.Box:
        return _box(parts["lower"], parts["upper"], name)

    zero = torch.zeros((), dtype=torch.float64, device="cpu")
    matrix = parts["matrix"] if "matrix" in parts else zero.new_ones(dim).diag()
    if kind in (convex.Ball, convex.Ellipsoid):
        radius = parts.get("radius", zero + 1)
        return Target(Kind.BALL, matrix, -matrix @ parts["center"], -radius, radius)
    unit = {1: Kind.BOX, 2: Kind.BALL, torch.inf: Kind.SIMPLEX}[function.ord]
    matrix = torch.cat([matrix, -matrix]) if unit == Kind.SIMPLEX else matrix
    return Target(unit, matrix, zero.new_zeros(len(matrix)), zero, zero, kind is convex.SquaredNorm)


def _largest_entry(A: Tensor, b: Tensor) -> Target:
    return Target(
        Kind.SIMPLEX, A, -b, b.new_zeros(()), polytopes.least_value(A, b).abs().nan_to_num(posinf=0)
    )


def _box(lower: Tensor, upper: Tensor, name: str) -> Target:
    identity, offset = torch.ones_like(lower).diag(), torch.cat([-upper, lower])
    if not (finite := offset.isfinite()).any():
        raise ValueError(f"{name} must have a finite bound, but has none, so every state is in it already.")
    halves, size, widths = (upper - lower) / 2, lower.new_zeros(()), None
    if halves.isfinite().any():
        size = halves.min()
    if size > 0:
        widths = halves.where(halves.isfinite(), size).repeat(2)[finite] / size
    matrix = torch.cat([identity, -identity])[finite]
    return Target(Kind.SIMPLEX, matrix, offset[finite], torch.zeros_like(size), size, widths=widths)
