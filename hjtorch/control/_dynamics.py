"""From x' = A x + B u + E d to one matrix for each step, over which u and d are held."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hjtorch._inputs.functions import ConvertTensors

_LINEAR = (
    "Only linear dynamics x' = A(t) x + B(t) u + E(t) d are supported. Linearise about a reference path, and "
    "cover the error with a disturbance; for non-linear dynamics in a few dimensions, use a grid solver."
)
# An interval is halved until that changes its matrix by less than this share of a step's own change. The
# error that remains is far smaller. Anything stricter would chase the rounding of a function in float32.
# That rounding halves with the interval, so the share can fall with each halving, which locates a jump well.
_TOLERANCE = 1e-7
_MOST_INTERVALS = 2**16


def coefficient(value: Any, name: str) -> Tensor | Callable:
    """A matrix as a tensor of its own, or as it is if it requires grad. A function of t is kept."""
    if isinstance(value, Tensor):
        return value if value.requires_grad or isinstance(value, nn.Parameter) else value.clone()
    if callable(value):
        try:
            inspect.signature(value.forward if isinstance(value, nn.Module) else value).bind(0.0)
        except TypeError:
            raise TypeError(
                f"{name} must be a matrix or a function of t alone, but takes other arguments. {_LINEAR}"
            ) from None
        except ValueError:  # A built-in function has no signature.
            pass
        return value
    try:
        return torch.tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"{name} must be a matrix or a function of t, but is a {type(value).__name__}. {_LINEAR}"
        ) from None


class Dynamics:
    """The coefficients A, B and perhaps E, in float64 on the CPU."""

    def __init__(self, coefficients: dict[str, Any], horizon: float) -> None:
        self.coefficients = coefficients
        self.varying = not all(isinstance(value, Tensor) for value in coefficients.values())
        self.time = torch.zeros((), dtype=torch.float64, device="cpu")
        self.shapes: dict[str, torch.Size] = {}
        self.shapes = {name: self._matrix(name, horizon).shape for name in coefficients}
        self.dim = self.shapes["A"][0]
        if self.shapes["A"][1] != self.dim:
            raise ValueError(f"A must be square, but has shape {list(self.shapes['A'])}.")
        for name, shape in self.shapes.items():
            if shape[0] != self.dim:
                raise ValueError(
                    f"{name} must have a row for each of the {self.dim} states of A, but has shape "
                    f"{list(shape)}. Put one input in each column."
                )

    def steps(self, times: Sequence[float]) -> Tensor:
        """For each interval, the map from (x, u, d) at its start to x at its end, [N, n, n + k + l].

        All intervals but the first have one length.
        """
        if self.varying:
            changes = self._integrate(times)
        else:
            lengths = self.time.new_tensor([times[1] - times[0], times[-1] - times[-2]])
            first, others = _exp_less_identity(lengths[:, None, None] * self._generator(0.0))
            changes = torch.cat([first[None], others.expand(len(times) - 2, -1, -1)])
        return changes[:, : self.dim] + torch.eye(self.dim, changes.shape[-1], device="cpu")

    def _matrix(self, name: str, t: float) -> Tensor:
        value, where = self.coefficients[name], ""
        if not isinstance(value, Tensor):
            where = f" at t = {t:.6g}"
            try:
                with ConvertTensors(self.time):
                    value = value(self.time + t)
                    value = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
            except (IndexError, RuntimeError, TypeError) as error:
                raise TypeError(
                    f"{name} must map a time, given as a tensor with no axes, to a matrix, but{where} it "
                    f"raised {type(error).__name__}: {error}. {_LINEAR}"
                ) from error
        if value.is_complex():
            raise TypeError(f"{name} must be real, but is {value.dtype}.")
        if value.ndim != 2 or value.numel() == 0 or value.shape != self.shapes.get(name, value.shape):
            advice = _LINEAR if where else f"For a single input, pass {name}[:, None]." * (name != "A")
            raise ValueError(
                f"{name} must be a matrix of one shape, but{where} has shape {list(value.shape)}. {advice}"
            )
        if not value.isfinite().all():
            raise ValueError(f"{name} must be finite, but{where} contains NaN or infinity.")
        return value.cpu().double()

    def _generator(self, t: float) -> Tensor:
        """The rate of (x, u, d), a square matrix."""
        rates = torch.cat([self._matrix(name, t) for name in self.coefficients], 1)
        return pad(rates, (0, 0, 0, rates.shape[1] - self.dim))

    def _integrate(self, times: Sequence[float]) -> Tensor:
        """Each interval's transition less I, by Magnus' method of order four with extrapolation."""
        generator = cache(self._generator)

        def magnus(intervals: list[tuple[float, float]]) -> Tensor:
            nodes = [(b - a) * generator(t) for a, b in intervals for t in (a, (a + b) / 2, b)]
            first, middle, last = torch.stack(nodes).unflatten(0, (-1, 3)).unbind(1)
            return _exp_less_identity((first + 4 * middle + last) / 6 + (last @ first - first @ last) / 12)

        def refine(
            intervals: list[tuple[float, float]], coarse: Tensor, sizes: Tensor, tolerance: float
        ) -> Tensor:
            pairs = [((a, (a + b) / 2), ((a + b) / 2, b)) for a, b in intervals]
            halves = magnus([half for pair in pairs for half in pair]).unflatten(0, (-1, 2))
            fine = _compose(*halves.unbind(1))
            # Each entry is measured against what it and the entries that feed it reach in any step.
            sizes = sizes.maximum(fine.detach().abs().nan_to_num(0, 0).amax(0))
            rough = ~((fine - coarse).abs() <= tolerance * (sizes + sizes @ sizes)).flatten(1).all(1)
            result = fine + (fine - coarse) / 15
            again = [half for pair, redo in zip(pairs, rough.tolist(), strict=True) if redo for half in pair]
            if not again:
                return result
            if generator.cache_info().currsize > _MOST_INTERVALS or any(a == b for a, b in again):
                raise ArithmeticError(
                    f"A, B and E must be smooth between a few jumps, but near t = {again[0][0]:.6g} they "
                    "cannot be integrated. Remove any noise or singularity from them."
                )
            parts = refine(again, halves[rough].flatten(0, 1), sizes, max(tolerance / 1.5, 1e-11))
            return result.index_put((rough,), _compose(parts[::2], parts[1::2]))

        intervals = list(zip(times[:-1], times[1:], strict=True))
        coarse = magnus(intervals)
        return refine(intervals, coarse, torch.zeros_like(coarse[0]), _TOLERANCE)


def _compose(first: Tensor, second: Tensor) -> Tensor:
    """(I + second) (I + first) - I."""
    return first + second + second @ first


def _exp_less_identity(matrices: Tensor) -> Tensor:
    """exp(M) - I by scaling and squaring.

    Without the I, a large norm costs squarings but no accuracy, so the units of the states do not matter.
    """
    norm = float(matrices.detach().abs().sum(-1).max())
    squarings = max(0, math.frexp(norm)[1] + 4)
    result = scaled = matrices * 0.5**squarings
    for order in range(12, 1, -1):
        result = torch.baddbmm(scaled, scaled, result, alpha=1 / order)
    for _ in range(squarings):
        result = _compose(result, result)
    return result
