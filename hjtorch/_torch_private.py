"""Every private name of torch that this package uses. tests/test_torch_private.py checks what each means.

A name that a later torch lacks raises an error when it is called, so it disables only what needs it.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad


def _find(name: str, feature: str) -> Callable[..., Any]:
    """torch.<name>, or if there is none, a function that says so."""

    def missing(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"{feature} needs torch.{name}, which torch {torch.__version__} does not have. "
            "Upgrade hjtorch, or install an earlier torch."
        )

    try:
        return attrgetter(name)(torch)
    except AttributeError:
        return missing


# Whether the caller runs inside a torch.func transform, such as vmap or grad.
transforms_active = _find("_C._are_functorch_transforms_active", "Detecting torch.func transforms")

# How many TorchDispatchModes are active. They must see every operator, so a kernel cannot be called directly.
dispatch_modes = _find("_C._len_torch_dispatch_stack", "Detecting dispatch modes")

# A context in which a registered operator skips its autograd rule, so that the rule can call the operator.
below_autograd = _find("_C._AutoDispatchBelowAutograd", "torch.compile of a layer")

# A context that turns forward mode back on inside a Function's jvp, so that it can be differentiated again.
forward_mode_enabled = _find("autograd.forward_ad._set_fwd_grad_enabled", "Forward mode through a layer")

# Whether the running backward pass uses the gradient that goes to a node. It raises a RuntimeError, slowly,
# in place of True for a leaf that torch.autograd.grad was asked about.
will_execute_node = _find("_C._will_engine_execute_node", "Skipping unused gradients")

# `is_grads_batched` and `vectorize=True` run on an older vmap, which ignores a Function's vmap rule.
is_legacy_batched = _find("_C._functorch.is_legacy_batchedtensor", "is_grads_batched through a layer")
remove_legacy_batch = _find("_remove_batch_dim", "is_grads_batched through a layer")
add_legacy_batch = _find("_add_batch_dim", "is_grads_batched through a layer")

# The address of a device's current CUDA stream. The public way builds a Stream object, at ten times the cost.
current_cuda_stream = _find("_C._cuda_getCurrentRawStream", "The Triton backend")

# The file of torch's extension module, through which a loader finds the C functions of libtorch.
EXTENSION_FILE = torch._C.__file__


def forward_mode_active() -> bool:
    """Whether a level of forward-mode AD is open, so that any tensor may carry a tangent."""
    try:
        return forward_ad._current_level >= 0
    except AttributeError:
        return _find("autograd.forward_ad._current_level", "Detecting forward mode")()


def exporting() -> bool:
    """Whether torch.export is tracing. In torch 2.11 the public function is true under torch.compile too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
