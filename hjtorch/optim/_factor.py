"""Solving (AᵀA + E) x = Aᵀr + q for a diagonal E, by a Cholesky factor of the smaller Gram matrix."""

from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from hjtorch.optim._jacobian import CHUNK_ELEMENTS

EPSILON = torch.finfo(torch.float64).eps
BLOCK = 160  # rows of a Gram matrix that one product computes


def elements(height: int, width: int) -> int:
    """The numbers that are held at once: A, a Gram matrix, its damped copy and the factor."""
    return height * width + 3 * min(height, width) ** 2


def _add_gram(gram: Tensor, rows: Tensor) -> Tensor:
    """Add rows rowsᵀ to the lower triangle, in about half the time of the whole product."""
    blocks = min(16, -(-len(rows) // BLOCK))
    for top, end in pairwise(len(rows) * i // blocks for i in range(blocks + 1)):
        gram[top:end, :end].addmm_(rows[top:end], rows[:end].T)
    return gram


class Factor:
    """With fewer rows than columns it factors A E⁻¹ Aᵀ + I, the dual form."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix, self.dual = matrix, len(matrix) < matrix.shape[1]

    @cached_property
    def gram(self) -> Tensor:
        return _add_gram(self.matrix.new_zeros(2 * self.matrix.shape[1:]), self.matrix.T)

    @cached_property
    def diagonal(self) -> Tensor:
        """Of AᵀA."""
        if not self.dual:
            return self.gram.diagonal()
        chunks = self.matrix.split(max(1, CHUNK_ELEMENTS // self.matrix.shape[1]))
        return torch.stack([chunk.square().sum(0) for chunk in chunks]).sum(0)

    def factorise(self, shift: Tensor, free: Tensor | None) -> None:
        """Take E from `shift`, and hold x at zero where `free` is False.

        Rounding leaves the Gram matrix slightly indefinite, so its diagonal is raised until it factors.
        """
        self.free, self.lower = free, shift[:0]  # The last factor is freed first.
        shift = shift.maximum(EPSILON**2 * self.diagonal)
        self.shift = shift = shift.where(shift > 0, 1)
        if self.dual:
            self.inverse = 1 / shift if free is None else free / shift
            system, chunk = (
                shift.new_zeros(2 * self.matrix.shape[:1]),
                max(512, CHUNK_ELEMENTS // len(self.matrix)),
            )
            for columns, scale in zip(
                self.matrix.split(chunk, 1), self.inverse.sqrt().split(chunk), strict=True
            ):
                _add_gram(system, columns * scale)
            system.diagonal().add_(1)
        else:
            system = self.gram.clone()
            if free is not None:
                system.mul_(free).mul_(free[:, None])
            system.diagonal().add_(shift)
        for power in range(16):
            self.lower = shift[:0]
            self.lower, failed = torch.linalg.cholesky_ex(system)
            if not failed:
                break
            system.diagonal().mul_(1 + EPSILON * 10**power)

    def _substitute(self, vector: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self.lower, vector[:, None], upper=False)
        return torch.linalg.solve_triangular(self.lower.T, half, upper=True)[:, 0]

    def solve(self, r: Tensor | None, q: Tensor | None) -> Tensor:
        """x. The dual form is far more accurate for the part of the right-hand side that is given as r."""
        a = self.matrix
        if not self.dual:
            b = q if r is None else r @ a if q is None else r @ a + q
            assert b is not None
            return self._substitute(b if self.free is None else b * self.free)
        y = torch.zeros_like(self.inverse) if q is None else self.inverse * q
        left = -(a @ y) if r is None else r if q is None else r - a @ y
        return y + self.inverse * (self._substitute(left) @ a)

    def solve_accurately(self, r: Tensor | None, q: Tensor) -> Tensor:
        """x, with a step of iterative refinement in the dual form, whose rounding errors E⁻¹ magnifies."""
        x, a = self.solve(r, q), self.matrix
        if not self.dual:
            return x
        left = (-(a @ x) if r is None else r - a @ x) @ a + q - self.shift * x
        change = self.solve(None, left)
        size = (left @ change) / ((a @ change).square().sum() + change @ (self.shift * change))
        return x + size.nan_to_num(0, 0, 0) * change

    def random_residuals(self, seed: int) -> Tensor:
        """A standard normal r, the same on every rank."""
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(len(self.matrix), generator=generator, device="cpu").to(self.matrix)

    def effective_rank(self, seed: int) -> Tensor:
        """An estimate of the number of directions in which AᵀA exceeds E."""
        probe = self.random_residuals(seed)
        return probe @ (self.matrix @ self.solve(probe, None))
