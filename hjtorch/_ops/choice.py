"""Which backend serves a tensor."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

_MODULES = {"triton": "cuda", "cpp": "cpp", "torch": "reference"}
forced: str | None = None


def backend_for(x: Tensor) -> str:
    """The backend that a layer uses for the points `x`: "triton", "cpp" or "torch".

    >>> import hjtorch
    >>> hjtorch.backend_for(torch.empty(8, 2, device="meta"))
    'torch'
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, but is a {type(x).__name__}. Pass the points, on their device.")
    if forced:
        return forced
    if x.is_cuda:
        return _on_cuda(x.get_device())
    return _on_cpu() if x.is_cpu else "torch"


@cache
def load(name: str) -> Any:
    """The module that implements `Backend` under this name."""
    return import_module(f"hjtorch._ops.{_MODULES[name]}")


@contextmanager
def using(name: str) -> Iterator[None]:
    """Send every tensor, in every thread, to one backend."""
    global forced
    before, forced = forced, name
    try:
        yield
    finally:
        forced = before


@cache
def _on_cuda(device: int) -> str:
    supported = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return "triton" if supported and find_spec("triton") else "torch"


@cache
def _on_cpu() -> str:
    if load("cpp").available():
        return "cpp"
    warnings.warn(
        "hjtorch was installed without its C++ kernels, so on the CPU it runs on plain torch, which is "
        "slower. To build them, install a C++ compiler and reinstall hjtorch.",
        stacklevel=1,
    )
    return "torch"
