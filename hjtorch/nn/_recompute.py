"""A stretch of layers that keeps only its inputs, and runs again in the backward pass.

Recomputing repeats the forward arithmetic. Running a reversible scheme backwards would keep fewer states, but
its rounding errors grow with depth.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils.checkpoint import checkpoint

Stretch = Callable[..., tuple[Tensor, ...]]

# torch's activations that hold no parameter and draw no random number, as functions or as modules.
PURE = {"tanh", "relu", "leakyrelu", "sigmoid", "softplus", "elu", "gelu", "silu", "sin"}


def recomputed(run: Stretch, activation: Callable[[Tensor], Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
    """`run(*tensors)`, which depends on nothing else but `activation`."""
    if torch._C._are_functorch_transforms_active():  # torch.func refuses checkpoints.
        return run(*tensors)
    if isinstance(activation, nn.Module) and not torch.compiler.is_compiling():
        run = _with_present_weights(run, activation)
    if torch.compiler.is_compiling() or not _is_pure(activation) or _has_context(tensors):
        # torch's checkpoint replays any context, but calls a Python hook for each saved tensor, which doubles
        # the time of a narrow net. Its early stop would leave the noise of RReLU unwritten.
        return checkpoint(run, *tensors, use_reentrant=False, early_stop=False)
    return _Recompute.apply(run, *tensors)


def _with_present_weights(run: Stretch, activation: nn.Module) -> Stretch:
    """`functional_call` will have taken its tensors out of `activation` again by the backward pass."""
    weights: dict[str, Tensor] = dict([*activation.named_parameters(), *activation.named_buffers()])

    def bound(*tensors: Tensor) -> tuple[Tensor, ...]:
        with _reparametrize_module(activation, dict(weights)):
            return run(*tensors)

    return bound if weights else run


def _is_pure(activation: Any) -> bool:
    name = getattr(activation, "__name__", type(activation).__name__).lower().replace("_", "")
    return name in PURE and (getattr(activation, "__module__", None) or "").partition(".")[0] == "torch"


def _has_context(tensors: tuple[Tensor, ...]) -> bool:
    kind = tensors[0].device.type
    if not torch.amp.is_autocast_available(kind) or torch.is_autocast_enabled(kind):
        return True
    return any(unpack_dual(tensor).tangent is not None for tensor in tensors)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Stretch, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.run = run
        ctx.save_for_backward(*tensors)
        return run(*tensors)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad(), torch.autocast(slopes[0].device.type, enabled=False):
            # Fresh views give partial derivatives where one input was computed from another, and stay
            # attached to the outer graph for a double backward.
            inputs = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in ctx.saved_tensors
            ]
            outputs = ctx.run(*inputs)
        return None, *torch.autograd.grad(outputs, inputs, slopes, create_graph=torch.is_grad_enabled())
