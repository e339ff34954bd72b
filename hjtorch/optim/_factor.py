"""Solving (AᵀA + E) x = Aᵀr + q for a diagonal E, by a factor of the smaller Gram matrix or of A itself."""

from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**21  # bounds the temporaries
EPSILON = torch.finfo(torch.float64).eps
FEW = 32  # Up to this many parameters, the Jacobian's columns are cheaper than finding its layout.
SMALL = 2**18  # the most entries for QR, which holds three copies of them
BLOCK = 160  # rows of a Gram matrix that one product computes


def elements(height: int, width: int) -> int:
    """The numbers that are held at once: A, a Gram matrix, the factor, and as much for temporaries."""
    return height * width + 3 * min(height, width) ** 2


def _add_gram(gram: Tensor, rows: Tensor) -> Tensor:
    """Add rows rowsᵀ to the lower triangle, in about half the time of the whole product."""
    blocks = min(16, -(-len(rows) // BLOCK))
    for top, end in pairwise(len(rows) * i // blocks for i in range(blocks + 1)):
        gram[top:end, :end].addmm_(rows[top:end], rows[:end].T)
    return gram


def substitute(lower: Tensor, vector: Tensor) -> Tensor:
    """(L Lᵀ)⁻¹ v. Unlike `torch.cholesky_solve`, it does not copy the factor."""
    half = torch.linalg.solve_triangular(lower, vector[:, None], upper=False)
    return torch.linalg.solve_triangular(lower.T, half, upper=True)[:, 0]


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
        self.shift = shift = self._positive(shift)
        if self.dual:
            self.inverse = 1 / shift if free is None else free / shift
        gram = self._dual_gram() if self.dual else self.gram
        self.lower = lower = torch.empty_like(gram)
        failed = shift.new_zeros((), dtype=torch.int32)
        for excess in 0, *(EPSILON * 10**power for power in range(15)):
            lower.copy_(gram)
            if free is not None and not self.dual:
                lower.mul_(free).mul_(free[:, None])
            lower.diagonal().add_(1 if self.dual else shift).mul_(1 + excess)
            # The transpose is laid out as LAPACK wants it, so the factor overwrites it without a copy.
            torch.linalg.cholesky_ex(lower.T, upper=True, out=(lower.T, failed))
            if not failed:
                break

    def _dual_gram(self) -> Tensor:
        """A E⁻¹ Aᵀ."""
        height = len(self.matrix)
        gram, chunk = self.matrix.new_zeros(height, height), max(512, CHUNK_ELEMENTS // height)
        for columns, scale in zip(self.matrix.split(chunk, 1), self.inverse.sqrt().split(chunk), strict=True):
            _add_gram(gram, columns * scale)
        return gram

    def _positive(self, shift: Tensor) -> Tensor:
        shift = shift.maximum(EPSILON**2 * self.diagonal)
        return shift.where(shift > 0, 1)

    def solve(self, r: Tensor | None, q: Tensor | None) -> Tensor:
        """x. The dual form is far more accurate for the part of the right-hand side that is given as r."""
        a = self.matrix
        if not self.dual:
            b = q if r is None else r @ a if q is None else r @ a + q
            assert b is not None
            return substitute(self.lower, b if self.free is None else b * self.free)
        y = torch.zeros_like(self.inverse) if q is None else self.inverse * q
        left = -(a @ y) if r is None else r if q is None else r - a @ y
        return y + self.inverse * (substitute(self.lower, left) @ a)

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


class QRFactor(Factor):
    """For a small A. Unlike a Gram matrix, the QR factors of [A; √E] do not square the condition number."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix, self.dual = matrix, False

    @cached_property
    def diagonal(self) -> Tensor:
        return self.matrix.square().sum(0)

    @cached_property
    def least_singular_value(self) -> float:
        """Of the columns that are not zero, once each has a norm of 1."""
        columns = (self.matrix * self.diagonal.rsqrt())[:, self.diagonal > 0].nan_to_num_(0, 0, 0)
        height, width = columns.shape
        return torch.linalg.svdvals(columns)[-1].item() if height >= width > 0 else 0.0

    def factorise(self, shift: Tensor, free: Tensor | None) -> None:
        roots = self._positive(shift).sqrt()
        q, upper = torch.linalg.qr(
            torch.cat([self.matrix if free is None else self.matrix * free, roots.diag()])
        )
        eye = (torch.ones_like(roots) if free is None else free.to(roots)).diag()
        self.q = q[: len(self.matrix)]
        self.inverse = torch.linalg.solve_triangular(upper, eye, upper=True, left=False)

    def solve(self, r: Tensor | None, q: Tensor | None) -> Tensor:
        parts = [x @ matrix for x, matrix in ((r, self.q), (q, self.inverse)) if x is not None]
        return self.inverse @ sum(parts[1:], parts[0])


def factor_of(matrix: Tensor) -> Factor:
    small = matrix.shape[1] <= FEW and matrix.numel() <= SMALL
    return QRFactor(matrix) if small else Factor(matrix)
