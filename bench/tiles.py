"""A sample call for each entry of the tile table, and a way to compile its kernels with no GPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from hjtorch._ops import cuda
from hjtorch.kernels import launch, plan, problem

SAMPLE_DTYPES = {"half": torch.bfloat16, "double": torch.float64, "fma64": torch.float64}


def sample_shape(key: str) -> tuple[int, int, int]:
    """Points, neurons and dimension of a problem that the entry serves."""
    family, task, widest = key.split()
    if family == "few":
        return (8, 64, 2**20) if widest == "inf" else (8, 2**19, int(widest))
    if family == "stored":
        return (8192, 4096, 512) if task == "gradient" else (8, 64, 2**20)
    if family in ("fma", "fma64"):
        return {"4": (2**19, 1024, 3), "8": (2**18, 1024, 8), "16": (10**5, 1024, 16)}[widest]
    n = 1024 if widest == "inf" else int(widest)
    if family == "tf32":
        return 2**30 // (512 * n), 512, n
    return (16384, 4096, n) if n > 256 or family == "double" else (50_000, 4096, n)


def sample(key: str, device: str, shape: tuple[int, int, int] | None = None) -> Callable[[], torch.Tensor]:
    """A call whose time depends on the entry. Its result does not, beyond rounding."""
    family, task, _ = key.split()
    size, m, n = shape or sample_shape(key)
    torch.manual_seed(0)
    x, p, gamma = (
        torch.randn(shape, device=device, dtype=SAMPLE_DTYPES.get(family, torch.float32))
        for shape in ((1, size, n), (1, 1, m, n), (1, 1, m))
    )
    operands = x, None, p, None, gamma
    if task in ("lse", "any"):
        return lambda: cuda.log_sum_exp(*operands, 1.0)[0]
    if task == "gradient":
        value, state = cuda.log_sum_exp(*operands, 1.0)
        grad, needs = torch.randn_like(value), (True, False, True, False, True, False)
        return lambda: cuda.log_sum_exp_backward(grad, state, *operands, 1.0, needs)[2]

    def call() -> torch.Tensor:
        with patch.object(plan, "SCREEN_WORK", 0 if task == "screen" else 2**62):
            return cuda.max_plus(*operands, task != "max")[0]

    return call


@contextmanager
def trying(section: str, key: str, tile: list[int]) -> Iterator[None]:
    """Put another tile in the table."""
    plan.plan.cache_clear()
    with patch.dict(plan.tiles()[section], {key: tile}):
        yield
    plan.plan.cache_clear()


def compile_sample(key: str, section: str, capability: int) -> list[CompiledKernel]:
    """The kernels that the entry's sample call would launch on such a card."""
    launches = []

    def record(kernel, programs, device, arguments, constants, warps=4, stages=1):
        launches.append((kernel, arguments, constants, warps, stages))

    with ExitStack() as stack:
        for module in (cuda, problem):
            stack.enter_context(patch.object(module, "launch", record))
        for module in (plan, problem):
            stack.enter_context(patch.object(module, "card", lambda _, card=plan.Card(section, 132): card))
        call = sample(key, "meta")
        launches.clear()
        call()
    return [launch.build(*item, GPUTarget("cuda", capability, 32)) for item in launches]
