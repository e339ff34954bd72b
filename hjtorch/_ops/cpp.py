"""The CPU backend: lays the tensors out for the kernels in csrc/, and passes their addresses and sizes."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from hjtorch._ops.backend import Gradients
from hjtorch._ops.layout import accumulator

METHODS = ("tiles", "rows", "wide", "prune", "screen", "columns")  # The bits of `Method` in call.h.
_ITEM_SIZES = {torch.float32: 4, torch.float64: 8}
_TINY = {size: torch.finfo(dtype).tiny for dtype, size in _ITEM_SIZES.items()}
_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(slots=True)
class Settings:
    """What the kernels may use, and what they have used."""

    instruction_set: int = 0
    allowed: int = 2 ** len(METHODS) - 1
    used: int = 0

    @property
    def methods_used(self) -> set[str]:
        return {name for bit, name in enumerate(METHODS) if self.used >> bit & 1}


_settings = Settings()
_built = find_spec("hjtorch._ops._cpu") is not None
if _built:
    from hjtorch._ops import _cpu

    # A symbol is also looked for in a library's dependencies, here in libtorch_cpu.
    _torch = ctypes.CDLL(torch._C.__file__)
    _functions = _torch.torch_parallel_for, _torch.torch_get_num_threads
    _cpu.use_threads(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in _functions))


def available() -> bool:
    """Whether the package was installed with its C++ kernels."""
    return _built


def instruction_sets() -> tuple[str, ...]:
    """The builds that this processor can run. The first is the best, and is the one in use."""
    return _cpu.instruction_sets() if _built else ()


@contextmanager
def using(name: str | None = None, methods: Sequence[str] = METHODS) -> Iterator[Settings]:
    """For tests and benchmarks: run all threads' calls on one instruction set, choosing among `methods`.

    "rows" is the last resort whether or not it is listed.
    """
    global _settings
    before = _settings
    chosen = instruction_sets().index(name) if name else before.instruction_set
    _settings = Settings(chosen, sum(1 << METHODS.index(method) for method in methods))
    try:
        yield _settings
    finally:
        _settings = before


def direct(x: Tensor, p: Any, gamma: Any, t: Any, theta: Any, eps: Any) -> Tensor | None:
    """A layer's value from the user's own arguments, or None unless they are valid and need no preparing.

    The caller has seen to it that the tensors hold plain memory and that no gradient is wanted.
    """
    dtype, shape = x.dtype, x.shape
    item_size = _ITEM_SIZES.get(dtype)
    if not (item_size and shape and _ready(x, dtype) and _ready(p, dtype) and _ready(gamma, dtype)):
        return None
    neurons, size = gamma.shape, x.numel()
    leading = list(shape)
    dim = leading.pop()
    if len(neurons) == 1:
        heads, count = 1, neurons[0]
        fits = p.shape == (count, dim)
    elif len(neurons) == 2:
        heads, count = neurons
        fits = p.shape == (heads, count, dim)
        leading.append(heads)
    else:
        return None
    if not (fits and size and heads and count):
        return None
    if eps is not None and not (type(eps) in (float, int) and _TINY[item_size] <= eps < math.inf):
        return None

    times = t_address = theta_address = 0
    time = 0.0
    if t is not None or theta is not None:
        if not (_ready(theta, dtype) and theta.shape == neurons):
            return None
        theta_address = theta.data_ptr()
        if type(t) is float or type(t) is int:
            time = t
        elif _ready(t, dtype) and t.shape == shape[:-1]:
            times, t_address = 1, t.data_ptr()
        else:
            return None

    value = x.new_empty(size=leading)  # By position, torch takes half as long again to read it.
    settings = _settings
    settings.used |= _cpu.run(
        settings.instruction_set, settings.allowed, item_size,
        1, size // dim, heads, count, dim, times,
        x.data_ptr(), 0, t_address, 0, p.data_ptr(), 0, theta_address, 0, gamma.data_ptr(), 0, time,
        eps is not None, eps or 0.0, 0,
        value.data_ptr(), 0, 0,
    )  # fmt: skip
    return value


def _ready(a: Any, dtype: torch.dtype) -> bool:
    return type(a) in _PLAIN and a.dtype is dtype and a.is_cpu and a.is_contiguous()


def max_plus(
    x: Tensor, t: Tensor | None, p: Tensor, theta: Tensor | None, gamma: Tensor, indexed: bool = True
) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:2], p.shape[1])
    value, index = x.new_empty(*shape, dtype=accumulator(x.dtype)), x.new_empty(*shape, dtype=torch.int64)
    _run((x, t, p, theta, gamma), None, (value, None, index if indexed else None))
    return _narrow(value, x), index


def log_sum_exp(
    x: Tensor, t: Tensor | None, p: Tensor, theta: Tensor | None, gamma: Tensor, eps: float | Tensor
) -> tuple[Tensor, Tensor]:
    value = x.new_empty((*x.shape[:2], p.shape[1]), dtype=accumulator(x.dtype))
    state = value.new_empty((*value.shape, 2))
    _run((x, t, p, theta, gamma), eps, (value, state, None))
    return _narrow(value, x), state


def max_plus_backward(
    grad: Tensor,
    index: Tensor,
    x: Tensor,
    t: Tensor | None,
    p: Tensor,
    theta: Tensor | None,
    gamma: Tensor,
    needs: Sequence[bool],
) -> Gradients:
    return _backward((x, t, p, theta, gamma), None, None, index.contiguous(), grad, (*needs, False))[:5]


def log_sum_exp_backward(
    grad: Tensor,
    state: Tensor,
    x: Tensor,
    t: Tensor | None,
    p: Tensor,
    theta: Tensor | None,
    gamma: Tensor,
    eps: float | Tensor,
    needs: Sequence[bool],
) -> Gradients:
    return _backward((x, t, p, theta, gamma), eps, state.contiguous(), None, grad, needs)


def _backward(
    inputs: Sequence[Any],
    eps: Any,
    state: Tensor | None,
    index: Tensor | None,
    grad: Tensor,
    needs: Sequence[bool],
) -> Gradients:
    wide, sources = accumulator(inputs[0].dtype), (*inputs, eps)
    gradients = [
        a.new_empty(a.shape, dtype=wide) if need and isinstance(a, Tensor) else None
        for a, need in zip(sources, needs, strict=True)
    ]
    _run(inputs, eps, (None, state, index, _packed(grad, wide), *gradients))
    return tuple([None if g is None else _narrow(g, a) for g, a in zip(gradients, sources, strict=True)])


def _run(inputs: Sequence[Any], eps: float | Tensor | None, arrays: Sequence[Tensor | None]) -> None:
    """Call the kernels on x, t, p, theta and gamma. The fields go in the order that module.cpp reads them."""
    x, t, p = inputs[:3]
    (clouds, points, _), wide = x.shape, accumulator(x.dtype)
    fields: list[float] = [wide.itemsize, clouds, points, *p.shape[1:], 0 if t is None else t.shape[2]]
    held = []  # Copies have to outlive the call.
    for a in inputs:
        if a is None:
            fields += 0, 0
            continue
        shared = clouds > 1 and a.stride(0) == 0
        held.append(packed := _packed(a[0] if shared else a, wide))
        fields += packed.data_ptr(), 0 if shared else packed.numel() // clouds
    if isinstance(eps, Tensor):
        eps = _packed(eps, wide)
        fields += 0, True, 0, eps.data_ptr()
    else:
        fields += 0, eps is not None, eps or 0, 0
    fields += [0 if a is None else a.data_ptr() for a in arrays]
    settings = _settings
    settings.used |= _cpu.run(settings.instruction_set, settings.allowed, *fields)


def _packed(a: Tensor, dtype: torch.dtype) -> Tensor:
    return a.contiguous() if a.dtype is dtype else a.to(dtype).contiguous()


def _narrow(result: Tensor, like: Tensor) -> Tensor:
    return result if result.dtype is like.dtype else result.to(like.dtype)
