"""Sets, each given by a function that is at most 0 on it."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from hjtorch._inputs.functions import Function, call, hold
from hjtorch._inputs.identify import identify
from hjtorch._inputs.points import check_floating
from hjtorch._inputs.settings import ModuleWithSettings
from hjtorch._inputs.tracing import readable
from hjtorch.convex._formulas import (
    MATRIX_SHAPES,
    dual_norm,
    leading_sums,
    norm_proximal_map,
    product,
    project_on_ellipsoid,
)
from hjtorch.convex._function import ConvexFunction, ProximalMap
from hjtorch.functional import max_plus

_VECTOR_SHAPES = {0: "a number", 1: "a vector [n]"}


def _about(center: Tensor, matrix: Tensor | None, like: Tensor) -> ProximalMap:
    """The proximal map of |M (x - center)|."""
    center, at_origin = center.to(like), norm_proximal_map(2, False, matrix, like)
    assert at_origin is not None
    return lambda x, step: center + at_origin(x - center, step)


class Ball(ConvexFunction):
    """|x - center| - radius: [..., n] -> [...]. `center` is [n], or one number for all coordinates.

    >>> ball, x = Ball([0.0, 0.0], 2.5), torch.tensor([3.0, 4.0])
    >>> ball(x).item(), ball.project(x).tolist(), ball.support(x).item()
    (2.5, [1.5, 2.0], 12.5)
    """

    center: Tensor
    radius: Tensor

    def __init__(self, center: Any, radius: Any) -> None:
        super().__init__()
        self._hold_coordinates("center", center, _VECTOR_SHAPES)
        self._hold("radius", radius, {0: "a number"})
        if readable(self.radius) and self.radius < 0:
            raise ValueError(f"radius must not be negative, got {self.radius.item():.6g}: the ball is empty.")

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        return vector_norm(x - self.center.to(x), dim=-1) - self.radius.to(x)

    def support(self, p: Tensor) -> Tensor:
        """The largest <p, x> over the set, [...]."""
        self._check(p, "p")
        return (p * self.center.to(p)).sum(-1) + self.radius.to(p) * vector_norm(p, dim=-1)

    def project(self, x: Tensor) -> Tensor:
        """The nearest point of the set, [..., n]."""
        self._check(x)
        center, radius = self.center.to(x), self.radius.to(x)
        distance = vector_norm(x - center, dim=-1, keepdim=True)
        outside = distance > radius
        return torch.where(outside, center + (x - center) * (radius / distance.where(outside, 1)), x)

    def proximal_map(self, like: Tensor) -> ProximalMap:
        return _about(self.center, None, like)


class Ellipsoid(ConvexFunction):
    """|M (x - center)| - 1: [..., n] -> [...].

    `matrix` is [m, n], or a diagonal [n] that holds the reciprocals of the semi-axes. With fewer rows than
    columns, or zeros on the diagonal, the set is a cylinder.

    >>> cylinder = Ellipsoid([0.0, 0.0, 0.0], [[0.5, 0.0, 0.0], [0.0, 1.0, 0.0]])
    >>> cylinder(torch.tensor([4.0, 0.0, 100.0])).item()
    1.0
    """

    center: Tensor
    matrix: Tensor

    def __init__(self, center: Any, matrix: Any) -> None:
        super().__init__()
        self._hold_coordinates("center", center, _VECTOR_SHAPES)
        self._hold_coordinates("matrix", matrix, MATRIX_SHAPES)

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        return vector_norm(product(self.matrix, x - self.center.to(x)), dim=-1) - 1

    def support(self, p: Tensor) -> Tensor:
        """The largest <p, x> over the set, [...]. It is infinite if the set is unbounded along p."""
        self._check(p, "p")
        return (p * self.center.to(p)).sum(-1) + dual_norm(p, 2, self.matrix)

    def project(self, x: Tensor) -> Tensor:
        """The nearest point of the set, [..., n]."""
        self._check(x)
        center = self.center.to(x)
        nearest = project_on_ellipsoid(x - center, self.matrix)
        return torch.where(nearest == x - center, x, center + nearest)  # Do not round what has not moved.

    def proximal_map(self, like: Tensor) -> ProximalMap:
        return _about(self.center, self.matrix, like)


class Box(ConvexFunction):
    """The largest of lower_i - x_i and x_i - upper_i: [..., n] -> [...].

    Each bound is [n], or one number for all coordinates. Bounds may be infinite, and may be equal.

    >>> strip, x = Box([-1.0, -math.inf], [1.0, math.inf]), torch.tensor([3.0, 50.0])
    >>> strip(x).item(), strip.project(x).tolist()
    (2.0, [1.0, 50.0])
    """

    lower: Tensor
    upper: Tensor

    def __init__(self, lower: Any, upper: Any) -> None:
        super().__init__()
        lower = self._hold_coordinates("lower", lower, _VECTOR_SHAPES, -math.inf)
        upper = self._hold_coordinates("upper", upper, _VECTOR_SHAPES, math.inf)
        if readable(lower) and (excess := lower - upper.to(lower.device)).max() > 0:
            raise ValueError(
                f"lower must not exceed upper, but does by {excess.max().item():.6g} in coordinate "
                f"{excess.argmax().item()}: the box is empty."
            )

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        return torch.maximum(self.lower.to(x) - x, x - self.upper.to(x)).amax(-1)

    def support(self, p: Tensor) -> Tensor:
        """The largest <p, x> over the set, [...]. It is infinite if the set is unbounded along p."""
        self._check(p, "p")
        corner = torch.where(p > 0, self.upper.to(p), self.lower.to(p))
        return (p * corner.where(p != 0, self.project(torch.zeros_like(p)))).sum(-1)

    def project(self, x: Tensor) -> Tensor:
        """The nearest point of the set, [..., n]."""
        self._check(x)
        return x.clamp(self.lower.to(x), self.upper.to(x))

    def proximal_map(self, like: Tensor) -> ProximalMap:
        lower, upper = self.lower.to(like), self.upper.to(like)
        least = (lower - upper).max().clamp_min(torch.finfo(like.dtype).min) / 2

        def proximal_map(x: Tensor, step: Tensor) -> Tensor:
            totals, counts = leading_sums(torch.maximum(lower - x, x - upper), x.new_ones(()))
            level = ((totals - step) / counts).amax(-1, keepdim=True).clamp_min(least)
            return x.clamp(lower - level, upper + level)

        return proximal_map


class Polytope(ConvexFunction):
    """The largest entry of A x - b, for A [m, n] and b [m]: [..., n] -> [...].

    The set A x <= b may be flat or unbounded. With rows of unit length, the value inside it is minus the
    distance to its boundary.

    >>> triangle = Polytope([[-1.0, 0.0], [0.0, -1.0], [1.0, 1.0]], [0.0, 0.0, 1.0])
    >>> triangle(torch.tensor([[0.25, 0.25], [1.0, 1.0]])).tolist()
    [-0.25, 1.0]
    """

    A: Tensor
    b: Tensor

    def __init__(self, A: Any, b: Any) -> None:
        super().__init__()
        self._hold_coordinates("A", A, {2: "a matrix [m, n]"})
        self._hold("b", b, {1: "a vector [m]"})
        if len(self.b) != len(self.A):
            raise ValueError(
                f"b must have an entry for each of the {len(self.A)} rows of A, got {len(self.b)}."
            )

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        return max_plus(x, self.A.to(x), self.b.to(x))


class Union(ModuleWithSettings):
    """The least of several functions, which is at most 0 on the union of their sets: [..., n] -> [...].

    A part is any convex function of [..., n]. The parts of a union among them become parts of this one.

    >>> two = Union(Ball([-2.0], 1.0), Box([1.0], [3.0]))
    >>> x = torch.tensor([[-2.0], [0.5]])
    >>> two(x).tolist(), two.active(x).tolist()
    ([-1.0, 0.5], [0, 1])
    """

    def __init__(self, *parts: Function) -> None:
        super().__init__()
        if not parts:
            raise ValueError("A union must have at least one part, but has none: it is empty.")
        self.parts = nn.ModuleList()
        for part in parts:
            self.parts.extend(part.parts if isinstance(part, Union) else [hold(part, "Each part of a union")])
        dims = {part.dim for part in self.parts if isinstance(part, ConvexFunction) and part.dim}
        if len(dims) > 1:
            raise ValueError(f"The parts of a union must have one dimension, but have {sorted(dims)}.")
        self.dim = dims.pop() if dims else None

    def forward(self, x: Tensor) -> Tensor:
        return self._values(x).min(-1).values

    def active(self, x: Tensor) -> Tensor:
        """The index of the least part, [...]. Of equal parts the first wins."""
        return self._values(x).argmin(-1)

    def _required_settings(self) -> dict[str, Any]:
        """The parts that are plain functions. The others have settings of their own."""
        plain = ((k, part) for k, part in enumerate(self.parts) if not isinstance(part, ModuleWithSettings))
        return {"parts": len(self.parts)} | {f"part {k}": identify(part, self.dim) for k, part in plain}

    def _values(self, x: Tensor) -> Tensor:
        check_floating(x, "x")
        values = [
            part(x)
            if isinstance(part, ConvexFunction)
            else call(part, x.reshape(-1, x.shape[-1]), "Each part of a union").reshape(x.shape[:-1])
            for part in self.parts
        ]
        return torch.stack(values, -1)
