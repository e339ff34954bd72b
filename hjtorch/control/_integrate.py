"""The transitions of y' = rate(t) y over intervals. Each is returned less I, which keeps small ones exact."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Matrix = TypeVar("Matrix", Tensor, np.ndarray)
Intervals = list[tuple[float, float]]

# An interval is split until that changes its matrix by less than this share of a step's own change. The
# error that remains is far smaller. Anything stricter would chase the rounding of a function in float32.
# That rounding halves with the interval, so the share can fall with each split, which locates a jump well.
_TOLERANCE = 1e-7
_DERIVATIVE_TOLERANCE = 1e-5
_MOST_EVALUATIONS = 2**16
# A step is first split at this irrational share. At evenly spaced times, a coefficient whose period divides
# the step, such as that of the mains, would look constant.
_FIRST_SPLIT = 0.2**0.5


def integrate(rate: Callable[[float], Tensor], times: Sequence[float], sources: Sequence[Tensor]) -> Tensor:
    """[N, m, m] for the steps between N + 1 times. Their derivatives in `sources` are accurate too."""
    return _Integrator(rate, times, sources).run()


class _Integrator:
    """An adaptive method of order four, with extrapolation."""

    def __init__(
        self, rate: Callable[[float], Tensor], times: Sequence[float], sources: Sequence[Tensor]
    ) -> None:
        self.rate, self.slope, self.sources = cache(rate), cache(self._slope), sources
        self.steps = list(pairwise(times))
        # A step's ends are evaluated just inside it, so that a jump from one step to the next costs nothing.
        self.starts = {a: a + 1e-10 * (b - a) for a, b in self.steps[1:]}
        self.ends = {b: b - 1e-10 * (b - a) for a, b in self.steps}

    def run(self) -> Tensor:
        coarse = self._estimate(self.steps)
        self.identity = torch.eye(coarse.shape[1]).to(coarse)
        self.sizes, self.slope_sizes = 0 * self.identity, coarse.new_zeros(len(self.sources))
        identities = self.identity.expand_as(coarse)
        return self._refine(self.steps, coarse, identities, identities, _TOLERANCE, _FIRST_SPLIT)

    def _refine(
        self, intervals: Intervals, coarse: Tensor, before: Tensor, after: Tensor, tolerance: float,
        split: float,
    ) -> Tensor:  # fmt: skip
        """`before` and `after` estimate the transitions over the rest of each interval's step."""
        cuts = [(1 - split) * a + split * b for a, b in intervals]
        parts = [part for (a, b), cut in zip(intervals, cuts, strict=True) for part in ((a, cut), (cut, b))]
        estimates = self._estimate(parts).unflatten(0, (-1, 2))
        fine = _compose(*estimates.unbind(1))
        result = fine + (fine - coarse) / (1 / (split**5 + (1 - split) ** 5) - 1)

        # Each entry is measured against what it and the entries that feed it reach in any step. An error in a
        # mode that decays within the step does no harm.
        self.sizes = self.sizes.maximum(fine.detach().abs().nan_to_num(0, 0).amax(0))
        error, allowed = (fine - coarse).detach(), tolerance * (self.sizes + self.sizes @ self.sizes)
        small = (torch.stack([error, after @ error @ before]).abs() <= allowed).flatten(2).all(2)
        rough = ~small.any(0) | self._rough_derivatives(intervals, parts)
        again = [part for part, redo in zip(parts, rough.repeat_interleave(2).tolist(), strict=True) if redo]
        if not again:
            return result
        if self.rate.cache_info().currsize > _MOST_EVALUATIONS or any(a == b for a, b in again):
            raise ArithmeticError(
                f"A, B and E must be smooth between a few jumps, but near t = {again[0][0]:.6g} they cannot "
                "be integrated. Remove any noise or singularity from them."
            )
        first, second = (estimates.detach()[rough] + self.identity).unbind(1)
        before = torch.stack([before[rough], first @ before[rough]], 1).flatten(0, 1)
        after = torch.stack([after[rough] @ second, after[rough]], 1).flatten(0, 1)
        tolerance = max(tolerance / 1.5, 1e-11)
        refined = self._refine(again, estimates[rough].flatten(0, 1), before, after, tolerance, 0.5)
        return result.index_put((rough,), _compose(refined[::2], refined[1::2]))

    def _estimate(self, intervals: Intervals) -> Tensor:
        return _change(self._samples(self.rate, intervals))

    def _samples(self, function: Callable[[float], Tensor], intervals: Intervals) -> Tensor:
        """The function at each interval's start, middle and end, times its length, [B, 3, ...]."""
        samples = [
            (b - a) * function(t)
            for a, b in intervals
            for t in (self.starts.get(a, a), (a + b) / 2, self.ends.get(b, b))
        ]
        return torch.stack(samples).unflatten(0, (-1, 3))

    def _rough_derivatives(self, intervals: Intervals, parts: Intervals) -> Tensor | bool:
        """Where splitting changes the integral of the rate's derivative.

        That may jump where the rate does not, as for a table of gains that are all still equal.
        """
        if not self.sources:
            return False
        samples = self._samples(self.slope, intervals + parts)
        self.slope_sizes = self.slope_sizes.maximum(samples.abs().amax((0, 1)))
        coarse, fine = ((samples.sum(1) + 3 * samples[:, 1]) / 6).tensor_split([len(intervals)])
        return ((fine[::2] + fine[1::2] - coarse).abs() > _DERIVATIVE_TOLERANCE * self.slope_sizes).any(1)

    def _slope(self, t: float) -> Tensor:
        """For each source, a fixed mixture of the derivatives of the rate's entries in its entries."""
        rate = self.rate(t)
        slopes = torch.zeros_like(self.slope_sizes)
        if rate.requires_grad:
            found = torch.autograd.grad(_mixture(rate), self.sources, retain_graph=True, allow_unused=True)
            slopes = slopes.new_tensor([0.0 if each is None else float(_mixture(each)) for each in found])
        return slopes


def _mixture(a: Tensor) -> Tensor:
    return a.flatten() @ torch.arange(a.numel(), device=a.device).cos().to(a)


def _change(rates: Tensor) -> Tensor:
    """Transitions less I, from samples [B, 3, m, m] of the rate.

    Magnus' method is exact for a constant rate, but diverges where a mode decays within the interval. There
    Lobatto's implicit method IIIC takes over.
    """
    stiff = rates[:, 1].abs().sum(2).amax(1) > 2
    if stiff.any():
        modes = torch.linalg.eigvals(rates[stiff, 1].detach())
        stiff = stiff.index_put((stiff,), -modes.real.amin(1) > modes.imag.amax(1).clamp_min(2))
    first, middle, last = rates.where(~stiff[:, None, None, None], 0).unbind(1)
    changes = exp_less_identity((first + 4 * middle + last) / 6 + (last @ first - first @ last) / 12)
    if not stiff.any():
        return changes
    tableau = rates.new_tensor([[2, -4, 2], [2, 5, -1], [2, 8, 2]]) / 12
    blocks = torch.einsum("ij,bjmn->bimjn", tableau, rates[stiff]).flatten(1, 2)
    system = torch.eye(blocks.shape[1]).to(rates) - blocks.flatten(2)
    stages = torch.linalg.solve_ex(system, blocks.sum(2))[0]
    return changes.index_put((stiff,), stages[:, -rates.shape[2] :])


def _compose(first: Matrix, second: Matrix) -> Matrix:
    """(I + second) (I + first) - I."""
    return first + second + second @ first


def exp_less_identity(matrices: Matrix) -> Matrix:
    """exp(M) - I by scaling and squaring, in torch or in NumPy.

    Without the I, a large norm costs squarings but no accuracy, so the units of the states do not matter.
    """
    squarings = max(0, math.frexp(abs(matrices).sum(-1).max().item())[1] + 4)
    result = scaled = matrices * 0.5**squarings
    for order in range(12, 1, -1):
        result = scaled + scaled @ result / order
    for _ in range(squarings):
        result = _compose(result, result)
    return result
