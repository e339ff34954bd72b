"""What a backend must provide, and which backend serves a tensor."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

from torch import Tensor, cuda, version

# Importing the C++ kernels now also starts their watch for a fork.
from hjtorch._ops.backends import cpp
from hjtorch._ops.backends import torch as plain_torch
from hjtorch._ops.inputs import Inputs, Sizes


class Backend(Protocol):
    """A module that reduces the scores <p_i, x> - <theta_i, t> - gamma_i without storing them.

    It may rely on `Inputs` and `Sizes`, on the following, and on nothing else:

    - Every size but `times` is at least 1, and the tensors are plain: no autograd, transform or tracing.
    - `x` and `p` share a dtype. The others have that dtype or, beside a 16-bit `x`, float32.
    - Any stride may occur. A contiguous `x` or `p` must not be copied, nor one expanded over the batches.

    Results are new and contiguous, and are not views. Sums are taken in float32 or better. Of equal scores
    the lowest index wins. A neuron whose score is -inf is ignored; if all are, the value is -inf, the index
    is 0 and, for log-sum-exp, the point adds nothing to any gradient. A NaN score makes its point's value
    NaN, with an index in range. An entry of a tensor `eps` that is not positive gives NaN.

    The C++ backend alone also computes two of the formulas of `autograd.Higher`.
    """

    NAME: str

    def forward(self, inputs: Inputs, sizes: Sizes, keep_state: bool, exact: bool) -> Sequence[Any]:
        """The value, in `sizes.shape` and the dtype of x; and the state, or None without `keep_state`.

        The state of max-plus is the winner's int64 index. That of log-sum-exp has a last axis of 2 and the
        accumulator's dtype, and only the same backend's `backward` reads it. Unless `exact`, max-plus may use
        TF32 where the program allows torch to. `t` can be a float only without `keep_state`.
        """

    def backward(
        self, inputs: Inputs, sizes: Sizes, grad: Tensor, state: Any, needs: Sequence[bool]
    ) -> Sequence[Any]:
        """The six inputs' gradients in their own shapes and dtypes, with None for each not in `needs`."""


_forced: Backend | None = None


def backend_for(x: Tensor) -> str:
    """The backend that a layer uses for the points `x`: "triton", "cpp" or "torch".

    >>> import torch, hjtorch
    >>> hjtorch.backend_for(torch.empty(8, 2, device="meta"))
    'torch'
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, but is a {type(x).__name__}. Pass the points, on their device.")
    return backend_of(x).NAME


def backend_of(x: Tensor) -> Backend:
    return _forced or (_on_cpu() if x.is_cpu else _on_cuda(x.get_device()) if x.is_cuda else plain_torch)


@contextmanager
def using(name: str) -> Iterator[None]:
    """For tests and benchmarks: send every tensor, in every thread, to one backend."""
    global _forced
    before, _forced = _forced, _triton() if name == "triton" else {"cpp": cpp, "torch": plain_torch}[name]
    try:
        yield
    finally:
        _forced = before


@cache
def _on_cpu() -> Backend:
    if cpp.instruction_sets():
        return cpp
    remedy = "install GCC or Clang, and reinstall hjtorch"
    if sys.platform == "win32":
        remedy = "install hjtorch under WSL, as they cannot be built on Windows itself"
    warnings.warn(
        f"hjtorch was installed without its C++ kernels, so on the CPU it runs on plain torch, which is "
        f"slower. To get them, {remedy}.",
        stacklevel=1,
    )
    return plain_torch


@cache
def _on_cuda(device: int) -> Backend:
    supported = version.hip is None and cuda.get_device_capability(device) >= (8, 0)
    return _triton_if_it_starts() if supported else plain_torch


@cache
def _triton_if_it_starts() -> Backend:
    try:
        _triton().start()
    except Exception as error:  # Triton has no exception of its own for this.
        warnings.warn(
            f"Triton could not start, so on the GPU hjtorch runs on plain torch, which is slower. Triton "
            f"must be installed, and needs a C compiler and Python.h. {type(error).__name__}: {error}",
            stacklevel=1,
        )
        return plain_torch
    return _triton()


def _triton() -> Any:
    from hjtorch._ops.backends import triton

    backend: Backend = triton
    return backend
