"""The fingerprint of a function of points. Stored state dicts depend on the points that are chosen here."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hjtorch._inputs.fingerprints import Fingerprint, ReplaceTensors, Samples, fingerprint, listed
from hjtorch._inputs.functions import Function, Held, call
from hjtorch._inputs.points import in_float64

_POINTS, _SMALLEST, _LARGEST = 80, 1e-9, 1e10
_DIMENSIONS = 1, 2, 3, 12, 129
_FLOAT32 = torch.finfo(torch.float32).eps
_OVERFLOWING = {"exp", "expm1", "cosh", "sinh", "pow", "__pow__", "__rpow__"}


def identify(function: nn.Module, dim: int | None) -> Fingerprint:
    """What a state dict records of a held function of [..., dim]. If dim is None, it tries several."""
    if type(function).__module__.startswith("hjtorch.") and [*function.parameters()]:
        return fingerprint(function, lambda _: {})  # It checks its own settings.
    found = fingerprint(function, partial(_in_dimensions, dim=dim))
    if isinstance(function, Held):
        return found._replace(name=getattr(function.function, "__name__", type(function.function).__name__))
    return found


def _in_dimensions(function: Function, dim: int | None) -> Samples:
    dims, found = list(_DIMENSIONS) if dim is None else [dim], {}
    for n in dims:
        with suppress(Exception), _FindSizes(dims if dim is None and len(dims) < 32 else []):
            found[str(n)] = _sampled(function, n)
        if dim is None and n == dims[-1] and not found:
            dims += sorted(set(range(4, 17)) - set(dims))
    if len(found) > 1 and not {"2", "3"} <= found.keys():
        found.pop("1", None)  # The function has one dimension, and accepts 1 only by broadcasting.
    return found


def _sampled(function: Function, dim: int) -> list[list[float]]:
    """The values at radii from `_SMALLEST` to `_LARGEST`, and how far rounding can move each."""
    radii = torch.logspace(
        math.log10(_SMALLEST), math.log10(_LARGEST), _POINTS, dtype=torch.float64, device="cpu"
    )
    directions = torch.arange(1, 1 + _POINTS * dim, dtype=torch.float64, device="cpu").square().sin()
    points = nn.functional.normalize(directions.view(_POINTS, dim), dim=1) * radii[:, None]

    def at(count: int) -> Tensor:
        rows = []
        for seed in range(5):
            some = points[:count].clone()
            with _Rounded(seed):
                rows.append(call(function, some, "function").detach())
        return nn.functional.pad(torch.stack(rows), (0, _POINTS - count), value=math.nan)

    try:
        rows = at(_POINTS)
    except Exception:  # The function may refuse large points, as a table does.
        rows = at(int((radii < 1).sum()))
    values, change = rows[0], (rows[1:] - rows[0]).abs().amax(0)
    # Cancellation near 0 leaves errors in proportion to the values farther out.
    least = 1e-12 * values[radii < 2].nan_to_num(0, 0, 0).abs().max()
    errors = torch.maximum(2 * change, 2 * _FLOAT32 * values.abs()) + least
    is_noise = values.isfinite() & ~(change <= 0.01 * values.abs())
    return listed(values.masked_fill(is_noise, math.nan), errors)


class _Rounded(ReplaceTensors):
    """Moves a function's tensors as far as rounding in float32 may, unless the seed is 0.

    It also turns overflow into NaN, because another spelling of the function may avoid it.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed, self.generator = seed, torch.Generator().manual_seed(seed)

    def replace(self, tensor: Tensor) -> Tensor:
        if not (self.seed and tensor.is_floating_point()):
            return tensor
        # A matrix is often computed, and so differs more from one machine to another.
        size = max(torch.finfo(tensor.dtype).eps, _FLOAT32 * (32 if tensor.ndim > 1 else 2))
        tensor = in_float64(tensor.detach()).cpu()
        noise = torch.rand(tensor.shape, generator=self.generator, dtype=torch.float64, device="cpu") - 0.5
        is_exact = (tensor == tensor.round()) & (tensor.abs() < 256)  # It may be an exponent.
        return tensor.where(is_exact, tensor * (1 + size * (noise + noise.sign() / 2)))

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = super().__torch_function__(func, types, args, kwargs), getattr(func, "__name__", "")
        if (name in _OVERFLOWING or name == "log") and isinstance(result, Tensor):
            lost = result < -700 if name == "log" else result.isinf()
            if lost.any():
                result = result.masked_fill(lost, math.nan)
                self.known[id(result)] = result, result
        return result


class _FindSizes(TorchFunctionMode):
    """Adds to a list the sizes of the tensors in each operation that fails."""

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.sizes = sizes

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError:
            tensors = (a for each in args for a in (each if type(each) in (tuple, list) else [each]))
            sizes = {size for a in tensors if isinstance(a, Tensor) for size in a.shape[-2:]}
            self.sizes += sorted(sizes - {0, *self.sizes})
            raise
