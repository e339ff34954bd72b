"""Norms and their squares."""

import math
from numbers import Real
from typing import Any, ClassVar

from torch import Tensor
from torch.linalg import vector_norm

from hjtorch.convex._formulas import MATRIX_SHAPES, dual_norm, norm_proximal_map, product
from hjtorch.convex._function import ConvexFunction, ProximalMap


class _OfNorm(ConvexFunction):
    """A function of |M x|."""

    ord: float
    matrix: Tensor | None
    _squared: ClassVar[bool]

    def __init__(self, ord: float = 2, *, matrix: Any = None) -> None:
        super().__init__()
        if not isinstance(ord, Real) or ord not in (1, 2, math.inf):
            raise ValueError(
                f"ord must be 1, 2 or math.inf, got {ord!r}. Write any other norm as a plain function."
            )
        self.ord = float(ord)
        if matrix is None:
            self.register_parameter("matrix", None)
        else:
            self._hold_coordinates("matrix", matrix, MATRIX_SHAPES)

    def dual_norm(self, p: Tensor) -> Tensor:
        """The largest <p, x> with |M x| <= 1, [...]. It is infinite if that set is unbounded along p."""
        self._check(p, "p")
        return dual_norm(p, self.ord, self.matrix)

    def proximal_map(self, like: Tensor) -> ProximalMap | None:
        return norm_proximal_map(self.ord, self._squared, self.matrix, like)

    def extra_repr(self) -> str:
        return f"ord={self.ord:g}" + ("" if self.matrix is None else f", matrix={list(self.matrix.shape)}")

    def _required_settings(self) -> dict[str, Any]:
        return super()._required_settings() | {"ord": self.ord}


class Norm(_OfNorm):
    """|M x|, in the 1-, 2- or infinity-norm: [..., n] -> [...].

    `matrix` is [m, n], a diagonal [n], a number, or None for the identity.

    >>> import torch
    >>> Norm(1, matrix=[1.0, 2.0])(torch.tensor([3.0, -4.0])).item()
    11.0
    >>> Norm(1).prox(torch.tensor([3.0, -0.5]), 1.0).tolist()
    [2.0, 0.0]
    """

    _squared = False

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        return vector_norm(product(self.matrix, x), self.ord, dim=-1)


class SquaredNorm(_OfNorm):
    """|M x|^2 / 2, in the 1-, 2- or infinity-norm: [..., n] -> [...].

    `matrix` is [m, n], a diagonal [n], a number, or None for the identity.

    >>> import torch
    >>> quadratic = SquaredNorm(matrix=[1.0, 2.0])
    >>> quadratic(torch.ones(2)).item(), quadratic.conjugate(torch.tensor([0.0, 4.0])).item()
    (2.5, 2.0)
    """

    _squared = True

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        y = product(self.matrix, x)
        # Without the square root, the Hessian of the quadratic is right at 0 too.
        return (y.square().sum(-1) if self.ord == 2 else vector_norm(y, self.ord, dim=-1).square()) / 2

    def conjugate(self, p: Tensor) -> Tensor:
        """The largest <p, x> - f(x), [...]: half the square of `dual_norm`."""
        return self.dual_norm(p).square() / 2
