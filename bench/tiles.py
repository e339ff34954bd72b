"""A sample call for each entry of the tile table, and a way to compile its kernels with no GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from hjtorch._ops.backends import triton as cuda
from hjtorch._ops.inputs import Inputs, sizes_of
from hjtorch.kernels import plan
from hjtorch.kernels.schedule import Schedule

SAMPLE_DTYPES = {"16bit": torch.bfloat16, "double": torch.float64, "fma64": torch.float64}


def sample_shape(key: str) -> tuple[int, int, int]:
    """Points, neurons and dimension of a problem that the entry serves."""
    family, task, widest = key.split()
    if family in ("few", "stored"):
        return (8, 128, 2**20) if widest == "inf" else (8, 2**25 // int(widest), int(widest))
    if family in ("fma", "fma64"):
        return {"4": (2**19, 1024, 3), "8": (2**18, 1024, 8), "16": (10**5, 1024, 16)}[widest]
    n = 1024 if widest == "inf" else int(widest)
    if family == "tf32":
        return (2000, 1000, n) if n <= 64 else (20_000, 100, n)
    if task == "gradient" and n > 128:
        return 8192, 4096, 512
    return (16384, 4096, n) if n > 256 or family == "double" else (100_000, 4096, n)


def sample(key: str, device: str, shape: tuple[int, int, int] | None = None) -> Callable[[], torch.Tensor]:
    """A call whose time depends on the entry. Its result does not, beyond rounding."""
    family, task, _ = key.split()
    size, m, n = shape or sample_shape(key)
    torch.manual_seed(0)
    x, p, gamma = (
        torch.randn(shape, device=device, dtype=SAMPLE_DTYPES.get(family, torch.float32))
        for shape in ((1, size, n), (1, 1, m, n), (1, 1, m))
    )
    smooth = Inputs(x, None, p, None, gamma, 1.0)
    sizes = sizes_of(smooth, batched=True)
    if task in ("lse", "any"):
        return lambda: cuda.forward(smooth, sizes, True, False)[0]
    if task == "gradient":
        value, state = cuda.forward(smooth, sizes, True, False)
        grad, needs = torch.randn_like(value), (True, False, True, False, True, False)
        return lambda: cuda.backward(smooth, sizes, grad, state, needs)[2]
    return lambda: cuda.forward(smooth._replace(eps=None), sizes, task != "max", False)[0]


@contextmanager
def trying(section: str, key: str, tile: list[int]) -> Iterator[None]:
    """Put another tile in the table, and choose routes so that the entry's sample call meets it."""
    screen_work = 0 if key.split()[1] == "screen" else 2**62
    with patch.dict(plan.tiles()[section], {key: tile}), patch.object(plan, "SCREEN_WORK", screen_work):
        plan.plan.cache_clear()
        cuda.schedule.cache_clear()
        with patch.object(plan, "HALVES_WORK", 0 if key.startswith("halves") else 2**62):
            yield


def compile_sample(key: str, tile: list[int], section: str, capability: int) -> list[CompiledKernel]:
    """The kernels that the entry's sample call would launch on such a card."""
    launches = []
    with (
        trying(section, key, tile),
        patch.object(plan, "card", return_value=plan.Card(section, 132)),
        patch.object(Schedule, "_interpret", lambda self, _: launches.extend(self.launches)),
    ):
        call = sample(key, "meta")
        launches.clear()
        call()
    return list(dict.fromkeys(launch.compile(GPUTarget("cuda", capability, 32)) for launch in launches))
