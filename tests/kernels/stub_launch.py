"""Launch real schedules on a stub libcuda, and compare what it receives with each kernel's PTX signature.

test_launcher.py runs this in a process of its own, with the stub's folder as the argument.
"""

import ctypes
import re
import sys
from unittest.mock import patch

stub = ctypes.CDLL(f"{sys.argv[1]}/libcuda.so.1")  # Later requests for libcuda.so.1 then find this one.

import torch  # noqa: E402
import triton  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.backends.nvidia.driver import CudaDriver  # noqa: E402

from hjtorch._ops.backends import triton as backend  # noqa: E402
from hjtorch._ops.inputs import Inputs, sizes_of  # noqa: E402
from hjtorch.kernels import plan, schedule  # noqa: E402

TARGET, STREAM = GPUTarget("cuda", 90, 32), 0x5EED
C_TYPES = {"u32": ctypes.c_int32, "u64": ctypes.c_int64, "f64": ctypes.c_double}


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


def flat(arguments):
    return [item for a in arguments for item in (flat(a) if isinstance(a, tuple) else [a])]


class Recording:
    """torch, except that it allocates on the CPU and appends each tensor to a list."""

    def __init__(self, tensors):
        self.tensors = tensors

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, shape, dtype, device):
        self.tensors.append(torch.empty(shape, dtype=dtype))
        return self.tensors[-1]

    zeros = empty


def checked_call(call, *inputs, run=schedule.Schedule.__call__):
    kernels = [launch.compile(TARGET, 0) for launch in call.launches]
    signatures = [
        re.findall(r"\.param \.(\w+)", k.asm["ptx"].split(".entry")[1].split(")")[0]) for k in kernels
    ]
    received, slots = [], [None, *inputs]

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.POINTER(ctypes.c_void_p))
    def record(config, parameters):
        types, config = signatures[len(received)], config.contents
        values = [C_TYPES[name].from_address(parameters[i]).value for i, name in enumerate(types)]
        received.append((list(config.grid), list(config.block), config.shared, config.stream, values))

    ctypes.c_void_p.in_dll(stub, "record").value = ctypes.cast(record, ctypes.c_void_p).value
    with (
        patch.object(call, "device", torch.device("cuda", 0)),
        patch.object(schedule, "torch", Recording(slots)),
    ):
        results = run(call, *inputs)

    def expected(argument):
        if not isinstance(argument, schedule.Buffer):
            return argument
        held = slots[argument.slot]
        return held.data_ptr() + argument.offset if torch.is_tensor(held) else held or 0

    for launch, kernel, found in zip(call.launches, kernels, received, strict=True):
        values = [*map(expected, flat(launch.arguments)), 0, 0]  # Triton adds two pointers to scratch memory.
        wanted = [launch.programs, 1, 1], [32 * launch.warps, 1, 1], kernel.metadata.shared, STREAM, values
        assert found == wanted, f"{kernel.name}: {found} != {wanted}"
        print(launch.kernel.fn.__module__, kernel.name)
    return results


def launch(points, neurons, dim, eps, backward=True):
    """The tensors are on the CPU and are never read, so their pages are never touched."""
    x, t, p, theta, gamma = (
        torch.empty(1, *shape)
        for shape in [(points, dim), (points, 1), (1, neurons, dim), (1, neurons, 1), (1, neurons)]
    )
    inputs = Inputs(x, t, p, theta, gamma, eps)
    sizes = sizes_of(inputs, batched=True)
    value, state = backend.forward(inputs, sizes, True, True)
    if backward:
        backend.backward(inputs, sizes, value, state, (True,) * 5 + (False,))


driver = CudaDriver()
driver.get_current_target, driver.get_current_device = lambda: TARGET, lambda: 0
triton.runtime.driver.set_active(driver)
with (
    patch.object(plan, "card", lambda _: plan.Card("hopper", 132)),
    patch.object(torch.cuda, "current_device", lambda: 0),
    patch.object(schedule, "current_cuda_stream", lambda _: STREAM),
    patch.object(schedule.Schedule, "__call__", checked_call),
):
    launch(8192, 8192, 3, 0.25)
    launch(16384, 16384, 48, None)
    launch(3, 5, 4500, torch.ones(1), backward=False)
    launch(2**30 + 1, 1, 1, None, backward=False)  # Sizes then take 64 bits.
