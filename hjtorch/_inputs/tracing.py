"""How code that branches on tensors' values behaves under torch.compile, torch.export and torch.func."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from hjtorch._torch_private import exporting, forward_mode_active, transforms_active

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a method that iterates to a tolerance, so that no graph can hold it.

    torch.compile runs it outside the graph. torch.export, torch.func and forward-mode AD get an error.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if exporting() or torch.jit.is_tracing():
            raise NotImplementedError(
                f"{type(args[0]).__name__} iterates to a tolerance, so it cannot be exported. Finite nets "
                "can: MaxPlusHJ, LogSumExpHJ, ViscousHJ and the Lax-Oleinik nets. For a solution from "
                "pde.solve or control.reach, export solution.as_layer(x, t), which touches it at those "
                "points."
            )
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(wrapper)(*args, **kwargs)
        if transforms_active() or forward_mode_active():
            raise NotImplementedError(
                "This solution iterates to a tolerance, which torch.func and forward-mode AD cannot follow. "
                "Pass all the points at once, and use .momentum, .time_derivative or torch.autograd.grad."
            )
        return function(*args, **kwargs)

    return wrapper


def readable(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values now. It may not while a graph is being traced."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or transforms_active()
        or tensor.is_meta
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )
