"""The CPU backend: allocates the results, and calls the kernels in csrc/."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from hjtorch._ops.inputs import Inputs, Sizes
from hjtorch._torch_private import EXTENSION_FILE

NAME = "cpp"
METHODS = ("tiles", "rows", "wide", "prune", "screen", "columns")  # The bits of `Method` in call.h.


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


def forward(inputs: Inputs, sizes: Sizes, keep_state: bool, exact: bool) -> Sequence[Any]:
    item_size, shared, settings = inputs.x.itemsize, 0, _settings
    if narrow := item_size < 4:
        item_size, dtype = 4, inputs.x.dtype
    if narrow or sizes.batched:
        inputs, shared = _prepare(inputs, sizes)
    x, t, p, theta, gamma, eps = inputs
    value = x.new_empty(size=sizes.shape)  # torch reads a shape faster by keyword.
    index = x.new_empty(size=sizes.shape, dtype=torch.int64) if keep_state and eps is None else None
    state = x.new_empty(size=(*sizes.shape, 2)) if keep_state and eps is not None else None
    settings.used |= _cpu.run(
        settings.instruction_set, settings.allowed, item_size, shared, sizes,
        x, t, p, theta, gamma, eps, value, state, index,
    )  # fmt: skip
    return value.to(dtype) if narrow else value, state if index is None else index


def backward(inputs: Inputs, sizes: Sizes, grad: Tensor, state: Any, needs: Sequence[bool]) -> Sequence[Any]:
    narrow, state, settings = inputs.x.itemsize < 4, state.contiguous(), _settings
    operands, shared = _prepare(inputs, sizes) if narrow or sizes.batched else (inputs, 0)
    x, (state, index) = operands.x, (None, state) if inputs.eps is None else (state, None)
    gradients = [x.new_empty(size=a.shape) if need else None for a, need in zip(inputs, needs, strict=True)]
    settings.used |= _cpu.run(
        settings.instruction_set, settings.allowed, x.itemsize, shared, sizes,
        *operands, None, state, index, grad if grad.dtype is x.dtype else grad.to(x.dtype), *gradients,
    )  # fmt: skip
    if narrow:
        return [g if g is None else g.to(a.dtype) for g, a in zip(gradients, inputs, strict=True)]
    return gradients


def _prepare(inputs: Inputs, sizes: Sizes) -> tuple[Inputs, int]:
    """The inputs in float32 or better, and a bit for each that is cut to one batch as all share it."""
    prepared, shared = [], 0
    for k, a in enumerate(inputs):
        if isinstance(a, Tensor):
            if sizes.batched and a is not inputs.eps and a.stride(0) == 0:
                a, shared = a[0], shared | 1 << k
            a = a if a.itemsize >= 4 else a.float()
        prepared.append(a)
    return Inputs(*prepared), shared
