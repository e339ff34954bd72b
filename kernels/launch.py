"""Compiling and launching kernels with little host time.

Triton's own dispatch costs more than many of these kernels run for, and recompiles when a size becomes 1 or
a multiple of 16. Here a kernel is specialised on its constants, its dtypes and its pointers' alignment only.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from hjtorch.kernels.plan import Plan

_POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
_compiled: dict[tuple, CompiledKernel] = {}


def _lower(arguments: Sequence[Any], types: list[str]) -> tuple:
    """The arguments as the launcher takes them. Their types are appended; a `?` marks a misaligned pointer."""
    values: list[Any] = []
    for argument in arguments:
        if type(argument) is int:
            types.append("i32" if argument < 2**30 else "i64")  # with room to round up to a tile
        elif isinstance(argument, torch.dtype):
            types.append(_POINTERS[argument])
            argument = 0
        elif isinstance(argument, tuple):
            argument = _lower(argument, types)
        elif isinstance(argument, Tensor):
            pointer, argument = _POINTERS[argument.dtype], argument.data_ptr()
            types.append(pointer + "?" if argument % 16 else pointer)
        else:
            types.append("fp64")
        values.append(argument)
    return tuple(values)


def _constant(value: Any) -> Any:
    """Triton does not carry `constexpr` over from a plan to its fields."""
    if isinstance(value, Plan):
        return Plan(**{name: tl.constexpr(field) for name, field in vars(value).items()})
    return value


def build(
    kernel: Any,
    arguments: Sequence[Any],
    constants: Sequence[Any],
    warps: int,
    stages: int,
    target: GPUTarget,
) -> CompiledKernel:
    """Compile for arguments like these. This needs no GPU."""
    aligned = {}

    def describe(argument: Any, path: tuple[int, ...]) -> Any:
        if isinstance(argument, tuple):
            return type(argument)(*(describe(item, (*path, i)) for i, item in enumerate(argument)))
        types: list[str] = []
        _lower([argument], types)
        if types[0] in _POINTERS.values():
            aligned[path] = [["tt.divisibility", 16]]
        return types[0].rstrip("?")

    described = [describe(argument, (i,)) for i, argument in enumerate(arguments)]
    signature = dict(zip(kernel.arg_names, described + ["constexpr"] * len(constants), strict=True))
    constexprs = dict(zip(kernel.arg_names[len(arguments) :], map(_constant, constants), strict=True))
    source = ASTSource(kernel, signature, constexprs, aligned)
    return triton.compile(source, target=target, options={"num_warps": warps, "num_stages": stages})


def _interpretable(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return type(argument)(*map(_interpretable, argument))
    return torch.empty(1, dtype=argument) if isinstance(argument, torch.dtype) else argument


def launch(
    kernel: Any,
    programs: int,
    device: torch.device,
    arguments: Sequence[Any],
    constants: Sequence[Any],
    warps: int = 4,
    stages: int = 1,
) -> None:
    """Run on the device's current stream.

    `arguments` holds tensors, ints, floats (passed as float64), named tuples of those, and dtypes, each of
    which stands for a pointer that the kernel will not follow.
    """
    if device.type != "cuda":
        kernel[(programs,)](*map(_interpretable, arguments), *constants)
        return
    if device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, device, arguments, constants, warps, stages)
    types: list[str] = []
    values = _lower(arguments, types)
    key = (kernel.fn, device.index, warps, stages, *constants, *types)
    compiled = _compiled.get(key)
    if compiled is None:
        target = triton.runtime.driver.active.get_current_target()
        compiled = _compiled[key] = build(kernel, arguments, constants, warps, stages, target)
    compiled[programs, 1, 1](*values, *constants, stream=torch._C._cuda_getCurrentRawStream(device.index))
