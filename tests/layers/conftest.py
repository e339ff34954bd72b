"""The `backend` fixture, which runs a test on every backend and instruction set that this machine has."""

from contextlib import ExitStack
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

from hjtorch._ops import backends
from hjtorch._ops.backends import cpp
from tests.layers.oracle import REGIMES

# Triton's interpreter takes milliseconds a tile, so it gets the smallest sizes that reach each kernel.
INTERPRETED = {"narrow": (35, 11, 3), "wide": (35, 70, 20), "split": (3, 515, 1), "long": (3, 5, 2050)}


class Backend(NamedTuple):
    name: str
    device: str
    instruction_set: str | None = None

    @property
    def interpreted(self):
        return self.name == "triton" and self.device == "cpu"

    def __str__(self):
        return f"{self.name}-{self.instruction_set or self.device}"


def available():
    yield Backend("torch", "cpu")
    yield from (Backend("cpp", "cpu", name) for name in cpp.instruction_sets())
    if torch.cuda.is_available():
        yield Backend("torch", "cuda")
    if find_spec("triton"):
        yield Backend("triton", "cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=list(available()), ids=str)
def backend(request, monkeypatch):
    """Selects the backend, and fills new tensors with NaN to show what a kernel leaves unwritten."""

    def poisoned(allocate):
        def allocate_and_fill(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            tensor.detach().fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)
            return tensor

        return lambda *args, **kwargs: (allocate if kwargs.get("dtype") is torch.bool else allocate_and_fill)(
            *args, **kwargs
        )

    for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))
    with ExitStack() as stack:
        stack.enter_context(backends.using(request.param.name))
        if request.param.instruction_set:
            stack.enter_context(cpp.using(request.param.instruction_set))
        yield request.param


@pytest.fixture(params=[None, 0.3], ids=["max_plus", "log_sum_exp"])
def eps(request):
    """Both reductions: None stands for max-plus."""
    return request.param


@pytest.fixture(params=REGIMES)
def regime(request):
    return request.param


@pytest.fixture
def any_sizes(backend, regime):
    """Points, neurons and dimension for each kind of kernel."""
    return (INTERPRETED if backend.interpreted else REGIMES)[regime]


@pytest.fixture
def sizes(backend, regime, any_sizes):
    """The same, without the two kinds that take the interpreter seconds."""
    if backend.interpreted and regime in ("split", "long"):
        pytest.skip("too slow in the interpreter")
    return any_sizes
