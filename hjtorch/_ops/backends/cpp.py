"""The CPU backend: allocates the results, and calls the kernels in csrc/."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from hjtorch._ops.inputs import Inputs, Sizes, accumulator
from hjtorch._torch_private import EXTENSION_FILE

NAME = "cpp"
METHODS = ("tiles", "rows", "wide", "prune", "screen", "columns", "pairs")  # The bits of `Method` in call.h.
_VALUE, _GRADIENT, _CURVATURE, _LAPLACIAN = range(4)  # `Pass` in call.h.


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

    _torch = ctypes.CDLL(EXTENSION_FILE)
    _cpu.use_threads(
        ctypes.cast(_torch.torch_parallel_for, ctypes.c_void_p).value or 0,
        ctypes.cast(_torch.torch_get_num_threads, ctypes.c_void_p).value or 0,
        threading.main_thread().ident or 0,
    )


def instruction_sets() -> tuple[str, ...]:
    """The builds that this processor can run, if there are any. The first is the best, and is in use."""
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


def forward(inputs: Inputs, sizes: Sizes, keep_state: bool, exact: bool, what: int = _VALUE) -> Sequence[Any]:
    item_size, shared, settings = inputs.x.itemsize, 0, _settings
    if narrow := item_size < 4:
        item_size, dtype = 4, inputs.x.dtype
    if narrow or sizes.batched:
        inputs, shared = _prepare(inputs, sizes, accumulator(inputs.x.dtype))
    x, t, p, theta, gamma, eps = inputs
    value = x.new_empty(size=sizes.shape)  # torch reads a shape faster by keyword.
    index = x.new_empty(size=sizes.shape, dtype=torch.int64) if keep_state and eps is None else None
    state = x.new_empty(size=(*sizes.shape, 2)) if keep_state and eps is not None else None
    settings.used |= _cpu.run(
        what, settings.instruction_set, settings.allowed, item_size, shared, sizes,
        x, t, p, theta, gamma, eps, value, state, index,
    )  # fmt: skip
    return value.to(dtype) if narrow else value, state if index is None else index


def backward(
    inputs: Inputs, sizes: Sizes, grad: Any, state: Any, needs: Sequence[bool], direction: Any = None
) -> Sequence[Any]:
    """With a `direction`, this is `formulas.hessian_product`, and a seventh of `needs` is for the value."""
    narrow, state, settings = inputs.x.itemsize < 4, state.contiguous(), _settings
    dtype = torch.float32 if narrow else inputs.x.dtype
    operands, shared = _prepare(inputs, sizes, dtype) if narrow or sizes.batched else (inputs, 0)
    x, (state, index) = operands.x, (None, state) if inputs.eps is None else (state, None)
    results = [x.new_empty(size=a.shape) if need else None for a, need in zip(inputs, needs, strict=False)]
    what, change, rest = _GRADIENT, None, results
    if direction:
        what, change = _CURVATURE, x.new_empty(size=sizes.shape) if needs[6] else None
        direction, shared_parts = _prepare(direction, sizes, dtype)
        rest, results = [*results, shared_parts, *direction], [*results, change]
    grad = grad if grad is None or grad.dtype is dtype else grad.to(dtype)
    settings.used |= _cpu.run(
        what, settings.instruction_set, settings.allowed, x.itemsize, shared, sizes,
        *operands, change, state, index, grad, *rest,
    )  # fmt: skip
    if narrow:
        return [g if g is None else g.to(a.dtype) for g, a in zip(results, (*inputs, inputs.x), strict=False)]
    return results


def laplacian(inputs: Inputs, sizes: Sizes) -> Sequence[Any]:
    return forward(inputs, sizes, False, True, _LAPLACIAN)[:1]


def _prepare(inputs: Sequence[Any], sizes: Sizes, dtype: torch.dtype) -> tuple[Inputs, int]:
    """The six tensors in `dtype`, and a bit for each that is cut to one batch as all share it."""
    prepared, shared = list(inputs), 0
    for k, a in enumerate(inputs):
        if a is not None and type(a) is not float:
            if sizes.batched and k < 5 and a.stride(0) == 0:
                a, shared = a[0], shared | 1 << k
            prepared[k] = a if a.dtype is dtype else a.to(dtype)
    return Inputs._make(prepared), shared
