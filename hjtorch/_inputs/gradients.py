"""The gradient of a function of points, also when the caller is under `no_grad` or in inference mode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from hjtorch._precision import full_precision
from hjtorch._torch_private import transforms_active


@contextmanager
def recording() -> Iterator[None]:
    """Let autograd record, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def recordable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it was made in inference mode, since autograd refuses to save those."""
    return tensor.clone() if not torch.compiler.is_compiling() and tensor.is_inference() else tensor


def variable(tensor: Tensor) -> Tensor:
    """The same values as a new node of the graph, so that a derivative in it is a partial derivative."""
    return tensor.view_as(tensor) if tensor.requires_grad else recordable(tensor.detach()).requires_grad_()


def value_and_gradient(function: Callable[[Tensor], Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
    """The values [B] of a function at points [B, n], and the gradient [B, n] of each in its own point.

    As with a torch operation, the results have a graph if autograd is on and something in them requires grad.
    """
    if transforms_active():
        values, pull_back = torch.func.vjp(function, points)[:2]
        return values, pull_back(torch.ones_like(values))[0]
    graph = torch.is_grad_enabled() and (points.requires_grad or function(points[:2]).requires_grad)
    with recording(), full_precision() if points.dtype == torch.float32 else nullcontext():
        at = variable(points if graph else points.detach())
        values = function(at)
        if not values.requires_grad:
            return values, torch.zeros_like(at)
        (gradient,) = torch.autograd.grad(values.sum(), at, create_graph=graph, materialize_grads=True)
        return values if graph else values.detach(), gradient
