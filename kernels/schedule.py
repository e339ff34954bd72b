"""A call's allocations and launches, worked out once for its shapes and then replayed with new pointers.

Choosing tiles in Python and Triton's own dispatch take longer than many of these kernels do, and that
dispatch recompiles when a size becomes 1 or a multiple of 16. Here a kernel is specialised only on its
constants, its dtypes and the alignment of its pointers. A schedule holds no tensor, so it cannot go stale.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from hjtorch._torch_private import current_cuda_stream
from hjtorch.kernels.plan import Plan

_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
    torch.int64: "i64",
}
COMPILED: dict[tuple, CompiledKernel] = {}
_loading = threading.Lock()  # Triton exposes a kernel's launcher before it has loaded the kernel.


@dataclass(frozen=True)
class Buffer:
    """A kernel argument that each call supplies: `offset` bytes into its tensor number `slot`.

    Slot 0 is for pointers that the kernel will not follow. A dtype of None stands for a float.
    """

    dtype: Any
    slot: int = 0
    offset: int = 0
    aligned: bool = True


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple  # Buffers, ints, and named tuples of those.
    constants: tuple
    warps: int
    stages: int

    def compile(self, target: GPUTarget, device: int | None = None) -> CompiledKernel:
        """This needs no GPU. A compiled kernel belongs to the first device that runs it."""
        aligned = {}

        def describe(argument: Any, *path: int) -> Any:
            if isinstance(argument, tuple):
                return type(argument)(*(describe(item, *path, i) for i, item in enumerate(argument)))
            if not isinstance(argument, Buffer):
                return "i32" if argument < 2**30 else "i64"  # This leaves room to round up to a tile.
            if argument.dtype is None:
                return "fp64"
            if argument.aligned:
                aligned[path] = [["tt.divisibility", 16]]
            return "*" + _TYPES[argument.dtype]

        types = [describe(argument, i) for i, argument in enumerate(self.arguments)]
        key = (self.kernel.fn, target, device, self.warps, self.stages, *self.constants, *types, *aligned)
        if key not in COMPILED:
            names = self.kernel.arg_names
            signature = dict(zip(names, types + ["constexpr"] * len(self.constants), strict=True))
            constants = dict(zip(names[len(types) :], map(_constant, self.constants), strict=True))
            source = ASTSource(self.kernel, signature, constants, aligned)
            # Triton's default for fusion depends on its version.
            options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
            COMPILED[key] = triton.compile(source, target=target, options=options)
        return COMPILED[key]


def _constant(value: Any) -> Any:
    """Triton does not carry `constexpr` over from a plan to its fields."""
    if isinstance(value, Plan):
        return replace(value, **{name: tl.constexpr(field) for name, field in vars(value).items()})
    return value


def _address(argument: Any) -> Any:
    """(slot, offset), such that the argument is the slot's address plus the offset; for a tuple, a list."""
    if isinstance(argument, tuple):
        return [_address(item) for item in argument]
    return (argument.slot, argument.offset) if isinstance(argument, Buffer) else (0, argument)


class Schedule:
    """Slots count from 1: the inputs, then the results and the scratch memory as they are asked for."""

    def __init__(self, device: torch.device, inputs: int) -> None:
        self.device = device
        self.launches: list[Launch] = []
        self._first = inputs + 1
        self._allocations: list[tuple[bool, tuple[int, ...], torch.dtype]] = []
        self._arenas: dict[bool, int] = {}
        self.results: list[Buffer | None] = []

    def new(self, dtype: torch.dtype, shape: Sequence[int], zeroed: bool = False) -> Buffer:
        """A tensor of its own, which can be one of the `results`."""
        self._allocations.append((zeroed, tuple(shape), dtype))
        return Buffer(dtype, self._first + len(self._allocations) - 1)

    def scratch(self, dtype: torch.dtype, *shape: int, zeroed: bool = False) -> Buffer:
        """Memory that lasts for the call. All of it comes from one allocation, or two if some is zeroed."""
        if zeroed not in self._arenas:
            self._arenas[zeroed] = self.new(torch.float32, [0], zeroed).slot
        slot = self._arenas[zeroed]
        _, (words,), _ = self._allocations[slot - self._first]
        more = -(-math.prod(shape) * dtype.itemsize // 256) * 64
        self._allocations[slot - self._first] = zeroed, (words + more,), torch.float32
        return Buffer(dtype, slot, 4 * words)

    def add(
        self, kernel: Any, programs: int, arguments: tuple, constants: tuple, warps: int = 4, stages: int = 1
    ) -> None:
        self.launches.append(Launch(kernel, programs, arguments, constants, warps, stages))

    @cached_property
    def _loaded(self) -> list[tuple]:
        target = triton.runtime.driver.active.get_current_target()
        with _loading:
            kernels = [launch.compile(target, self.device.index) for launch in self.launches]
            return [
                (kernel.run, kernel, launch.programs, _address(launch.arguments), launch.constants)
                for kernel, launch in zip(kernels, self.launches, strict=True)
            ]

    def __call__(self, *inputs: Tensor | float | None) -> list[Any]:
        """Run on the device's current stream, and return the results."""
        device = self.device
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(*inputs)
        slots: list[Any] = [None, *inputs]
        for zeroed, shape, dtype in self._allocations:
            slots.append((torch.zeros if zeroed else torch.empty)(shape, dtype=dtype, device=device))
        if device.type == "cuda":
            bases = [0 if a is None else a if type(a) is float else a.data_ptr() for a in slots]
            stream = current_cuda_stream(device.index)
            for run, kernel, programs, addresses, constants in self._loaded:
                values = [
                    tuple([bases[slot] + offset for slot, offset in a])
                    if type(a) is list
                    else bases[a[0]] + a[1]
                    for a in addresses
                ]
                # The three Nones are the metadata and hooks of Triton's own profiler.
                run(
                    programs,
                    1,
                    1,
                    stream,
                    kernel.function,
                    kernel.packed_metadata,
                    None,
                    None,
                    None,
                    *values,
                    *constants,
                )
        else:
            self._interpret(slots)
        return [result and slots[result.slot] for result in self.results]

    def _interpret(self, slots: list[Any]) -> None:
        def bind(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return type(argument)(*map(bind, argument))
            if not isinstance(argument, Buffer):
                return argument
            if argument.slot == 0:
                return torch.empty(1, dtype=argument.dtype)
            held = slots[argument.slot]
            if argument.slot in self._arenas.values():
                return held[argument.offset // 4 :].view(argument.dtype)
            return held

        for launch in self.launches:
            launch.kernel[(launch.programs,)](*map(bind, launch.arguments), *launch.constants)
