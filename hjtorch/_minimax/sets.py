"""A bounded convex set as the image of a unit set, in which form nothing depends on its units or place."""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from hjtorch import convex
from hjtorch._minimax import polytopes


class Kind(enum.IntEnum):
    """The shape of a unit set, numbered as in csrc/control/program.h."""

    BOX = 0
    BALL = 1
    POLYTOPE = 2
    SIMPLEX = 3


class UnitSet(NamedTuple):
    """The points center + axes w, for all w whose `heights` are at most 1."""

    kind: Kind
    center: Tensor  # [k]
    axes: Tensor  # [k, size]
    normals: Tensor | None = None  # [faces, size], as `polytopes.normal_form` gives them.
    vertices: Tensor | None = None  # [v, size], unless there may be too many.

    @property
    def size(self) -> int:
        return self.axes.shape[1]

    @property
    def faces(self) -> int:
        return (
            len(self.normals) if self.normals is not None else 2 * self.size if self.kind == Kind.BOX else 1
        )

    def to(self, device: torch.device) -> "UnitSet":
        return UnitSet(self.kind, *(a if a is None else a.to(device) for a in self[1:]))  # type: ignore[arg-type]

    def heights(self, w: Tensor) -> Tensor:
        """[..., size] -> [..., faces]. Those of a box are w_0, -w_0, w_1 and so on."""
        if self.normals is not None:
            return w @ self.normals.T
        if self.kind == Kind.BOX:
            return torch.stack([w, -w], -1).flatten(-2)
        return vector_norm(w, dim=-1, keepdim=True)

    def support(self, g: Tensor) -> Tensor:
        """The largest <g, w>, [..., size] -> [...]. This and the next two need a polytope's vertices."""
        if self.vertices is not None:
            return (g @ self.vertices.T).amax(-1)
        return vector_norm(g, 1 if self.kind == Kind.BOX else 2, dim=-1)

    def maximiser(self, g: Tensor) -> Tensor:
        """A w that attains it."""
        if self.vertices is not None:
            return self.vertices[(g @ self.vertices.T).argmax(-1)]
        return g.sign() if self.kind == Kind.BOX else nn.functional.normalize(g, dim=-1, eps=1e-300)

    def stretch(self, matrix: Tensor) -> Tensor:
        """At least the largest |matrix w|, [..., m, size] -> [...]. It is exact except for a box."""
        if self.vertices is not None:
            return vector_norm(matrix @ self.vertices.T, dim=-2).amax(-1)
        if self.kind == Kind.BALL:
            return torch.linalg.matrix_norm(matrix, 2)
        return (matrix.mT @ matrix).abs().sum((-2, -1)).clamp_min(1e-300).sqrt()


def class_of(function: Any) -> type | None:
    """The class of `convex` whose values the function has, if any."""
    classes = convex.Ball, convex.Ellipsoid, convex.Box, convex.Polytope, convex.Norm, convex.SquaredNorm
    return next((each for each in classes if getattr(type(function), "forward", None) is each.forward), None)


def tensors_of(function: Any, dim: int, name: str) -> dict[str, Tensor]:
    """The tensors of a `convex` function in float64 on the CPU, with numbers and diagonals written out.

    Training may have changed them since the constructor checked them.
    """
    if function.dim not in (None, dim):
        raise ValueError(f"{name} must have {dim} coordinates, but is a {function}.")
    found = {}
    for key in "center", "radius", "matrix", "lower", "upper", "A", "b":
        if (value := getattr(function, key, None)) is not None:
            value = value.cpu().double()
            infinity = {"lower": -torch.inf, "upper": torch.inf}.get(key, 0.0)
            if not (value.isfinite() | (value == infinity)).all():
                raise ValueError(f"{name}.{key} must be finite, but now contains NaN or infinity.")
            value = value.expand(dim) if value.ndim == 0 and key != "radius" else value
            found[key] = value.diag() if key == "matrix" and value.ndim == 1 else value
    if found.get("radius", 0) < 0 or "lower" in found and (found["lower"] > found["upper"]).any():
        raise ValueError(
            f"{name} must not be empty, but now has a negative radius or a lower bound above its upper one. "
            "Clamp it after each training step."
        )
    return found


def unit_set(
    function: Any, dim: int, name: str, most_vertices: int = 256, radii: Tensor | None = None
) -> UnitSet | None:
    """A set of `convex` as a unit set, or None if it is unbounded.

    `radii` [dim] cut it to a bounded part, which grows to all of it as they do.
    """
    kind = class_of(function)
    if kind not in (convex.Ball, convex.Ellipsoid, convex.Box, convex.Polytope):
        raise TypeError(
            f"{name} must be a Box, Ball, Ellipsoid or Polytope of hjtorch.convex, but is a "
            f"{type(function).__name__}. For bounds on each coordinate, pass convex.Box(lower, upper)."
        )
    parts = tensors_of(function, dim, name)
    if kind is convex.Ball:
        return UnitSet(Kind.BALL, parts["center"], parts["radius"].expand(dim).diag())
    if kind is convex.Ellipsoid:
        return _ellipsoid(parts["center"], parts["matrix"], radii)
    if kind is convex.Box:
        return _box(parts["lower"], parts["upper"], radii)
    return _polytope(parts["A"], parts["b"], radii, name, most_vertices)


def _box(lower: Tensor, upper: Tensor, radii: Tensor | None) -> UnitSet | None:
    if radii is not None:
        inside = torch.zeros_like(lower).clamp(lower, upper).detach()
        lower, upper = (
            lower.where(lower.isfinite(), inside - radii),
            upper.where(upper.isfinite(), inside + radii),
        )
    if not (upper - lower).isfinite().all():
        return None
    return UnitSet(Kind.BOX, (lower + upper) / 2, ((upper - lower) / 2).diag())


def _ellipsoid(center: Tensor, matrix: Tensor, radii: Tensor | None) -> UnitSet | None:
    if radii is not None:
        matrix = torch.cat([matrix, radii.reciprocal().diag()])
    elif torch.linalg.matrix_rank(nn.functional.normalize(matrix.detach(), dim=0, eps=1e-300)) < len(center):
        return None
    identity = torch.ones_like(center).diag()
    return UnitSet(
        Kind.BALL, center, torch.linalg.solve_triangular(torch.linalg.qr(matrix).R, identity, upper=True)
    )


def _polytope(A: Tensor, b: Tensor, radii: Tensor | None, name: str, most_vertices: int) -> UnitSet | None:
    # Which faces are flat is decided before the cut, since beside a large radius every side looks thin.
    inside, flat = polytopes.inner_point(A, b, name)
    if radii is not None:
        identity, flat = torch.ones_like(radii).diag(), nn.functional.pad(flat, (0, 2 * len(radii)))
        A, b = torch.cat([A, identity, -identity]), torch.cat([b, radii + inside, radii - inside])
    if (form := polytopes.normal_form(A, b, inside, flat)) is None:
        return None
    center, axes, normals = form
    if axes.shape[1] == 0:
        return UnitSet(Kind.BOX, center, torch.zeros_like(center[:, None]))
    few = polytopes.most_vertices(*normals.shape) <= most_vertices
    return UnitSet(Kind.POLYTOPE, center, axes, normals, polytopes.vertices(normals) if few else None)
