"""A segment of layers that keeps only its inputs, and runs again in the backward pass.

Recomputing repeats the forward arithmetic exactly. Running a reversible scheme backwards would keep fewer
states, but its rounding errors grow with depth.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.utils.checkpoint import checkpoint

from hjtorch._torch_private import transforms_active

Segment = Callable[..., tuple[Tensor, ...]]

# torch's activations, as functions or as modules, that hold no state and draw no random number.
STATELESS = {"tanh", "relu", "leakyrelu", "sigmoid", "softplus", "elu", "gelu", "silu", "sin"}


def recomputed(run: Segment, activation: Callable[[Tensor], Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
    """`run(*tensors)`, which must depend on nothing else but `activation`."""
    if transforms_active():  # torch.func does not allow checkpoints.
        return run(*tensors)
    if not torch.compiler.is_compiling():
        if not _is_stateless(activation):
            run = _Repeatable(run, activation)
        elif not _uses_autocast_or_forward_mode(tensors):
            return _Recompute.apply(run, *tensors)
    # torch's checkpoint also restores autocast and torch's random state. It calls a Python hook for each
    # saved tensor, which doubles the time of a narrow net. Early stopping would lose RReLU's noise.
    return checkpoint(run, *tensors, use_reentrant=False, early_stop=False)


class _Repeatable:
    """A segment whose later calls repeat the first, and leave the activation's modules unchanged.

    The first call copies the attributes of each module before that module runs. Later calls work on those
    copies. So batch norm updates its statistics once, spectral norm repeats the same power iteration, and
    weights that `functional_call` has taken out again by the backward pass are still found.
    """

    def __init__(self, run: Segment, activation: Callable[[Tensor], Tensor]) -> None:
        self.run, self.activation = run, activation
        self.attributes: dict[nn.Module, dict[str, Any]] = {}
        self.first_result: Tensor | None = None

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if self.first_result is None:
            state = self._run_and_copy_modules(tensors)
            self.first_result = state[0].detach()
            return state
        current = {module: vars(module) for module in self.attributes}
        try:
            for module, attributes in self.attributes.items():
                module.__dict__ = _copy_attributes(attributes)
            state = self.run(*tensors)
        finally:
            for module, attributes in current.items():
                module.__dict__ = attributes
        _require_same(self.first_result, state[0].detach())
        return state

    def _run_and_copy_modules(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        thread = threading.get_ident()

        def copy_module(module: nn.Module, inputs: object = None) -> None:
            if module not in self.attributes and threading.get_ident() == thread:
                self.attributes[module] = _copy_attributes(vars(module))

        if isinstance(self.activation, nn.Module):
            self.activation.apply(copy_module)
        elif isinstance(owner := getattr(self.activation, "__self__", None), nn.Module):
            copy_module(owner)
        # The hook finds the modules that a plain function calls, as in `lambda y: norm(y).tanh()`.
        with nn.modules.module.register_module_forward_pre_hook(copy_module):
            return self.run(*tensors)


def _copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copy what a forward pass may change in place. Trainable tensors are shared, to receive gradients."""

    def copy(value: Any) -> Any:
        if isinstance(value, Tensor):
            shared = value.requires_grad or isinstance(value, nn.Parameter) or nn.parameter.is_lazy(value)
            return value if shared else value.clone()
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, dict) and any(isinstance(entry, Tensor) for entry in value.values()):
            value = value.copy()  # A module keeps its parameters and its buffers in such dicts.
            value.update(_copy_attributes(value))
        return value.copy() if isinstance(value, list) else value

    return {name: copy(value) for name, value in attributes.items()}


def _require_same(first: Tensor, again: Tensor) -> None:
    if first.is_meta:
        return
    if (again - first).norm() > 100 * torch.finfo(first.dtype).eps * first.norm():
        raise RuntimeError(
            "save_memory=True runs the activation again in the backward pass, but it gave other values, so "
            "the gradients would be wrong. Draw its random numbers from torch's default generator and keep "
            "its state in a module, or set save_memory=False."
        )


def _is_stateless(activation: Any) -> bool:
    name = getattr(activation, "__name__", type(activation).__name__).lower().replace("_", "")
    return name in STATELESS and (getattr(activation, "__module__", None) or "").partition(".")[0] == "torch"


def _uses_autocast_or_forward_mode(tensors: tuple[Tensor, ...]) -> bool:
    """Also true on a device without autocast, where `_Recompute` could not turn it off."""
    kind = tensors[0].device.type
    if not torch.amp.is_autocast_available(kind) or torch.is_autocast_enabled(kind):
        return True
    return any(unpack_dual(tensor).tangent is not None for tensor in tensors)


class _Recompute(torch.autograd.Function):
    """The fast route for a segment that depends on its tensors alone."""

    @staticmethod
    def forward(ctx: Any, run: Segment, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.run = run
        ctx.save_for_backward(*tensors)
        return run(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad(), torch.autocast(gradients[0].device.type, enabled=False):
            # New views give partial derivatives even where one input was computed from another. They stay
            # attached to the outer graph, so that a double backward works.
            inputs = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in ctx.saved_tensors
            ]
            outputs = ctx.run(*inputs)
        return None, *torch.autograd.grad(outputs, inputs, gradients, create_graph=torch.is_grad_enabled())
