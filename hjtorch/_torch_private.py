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


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module runs more than its `forward`, as after `prune` or `spectral_norm`."""
    return bool(module._forward_pre_hooks or module._forward_hooks)


def members(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own submodules and buffers by name. The public iterators take ten times as long."""
    return module._modules, module._buffers


def exporting() -> bool:
    """Whether torch.export is tracing. In torch 2.11 the public function is true under torch.compile too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


# For the node of each matrix product: the slots of its two factors, and the attributes that hold them.
_MATRIX_PRODUCTS = {
    "MmBackward0": {0: "_saved_self", 1: "_saved_mat2"},
    "BmmBackward0": {0: "_saved_self", 1: "_saved_mat2"},
    "MvBackward0": {0: "_saved_self", 1: "_saved_vec"},
    "AddmmBackward0": {1: "_saved_mat1", 2: "_saved_mat2"},
}


def factor_slots(node: torch.autograd.graph.Node) -> list[int]:
    """The slots of the left and the right factor, if this autograd node is a matrix product."""
    return [slot for slot, name in _MATRIX_PRODUCTS.get(node.name(), {}).items() if hasattr(type(node), name)]


def is_transpose(node: torch.autograd.graph.Node) -> bool:
    """Whether this autograd node is `.t()`, `.T` or `.mT`, given that its input is a matrix."""
    return node.name() in ("TBackward0", "PermuteBackward0", "TransposeBackward0")


def saved_factor(node: torch.autograd.graph.Node, slot: int) -> torch.Tensor:
    """The value of a factor of a matrix product. Autograd keeps it if the other factor needs a gradient."""
    return getattr(node, _MATRIX_PRODUCTS[node.name()][slot])


def unsummed_gradient(node: Any, slot: int, gradient: torch.Tensor) -> torch.Tensor:
    """The gradient that a node passes to one input, before autograd sums it over the broadcast axes."""
    results = node(gradient)
    return results[slot] if isinstance(results, tuple) else results


# Copies a list of tensors in one call, which on a GPU is one launch.
copy_all = _find("_foreach_copy_", "HessianFree")

# The concatenation of flattened tensors, and views of a vector in the shapes of tensors. Each is one call.
flatten_all = _find("_C._nn.flatten_dense_tensors", "HessianFree")
unflatten_all = _find("_C._nn.unflatten_dense_tensors", "HessianFree")

# What torch.autograd.grad calls once it has checked its arguments, which for a small graph takes as long.
# It takes outputs, their seeds, retain_graph, create_graph, inputs, allow_unused and accumulate_grad.
run_backward = _find("autograd.graph._engine_run_backward", "HessianFree")

# A tensor with a tangent. forward_ad.make_dual first compiles TorchScript, which is slow and warns.
make_dual = _find("_make_dual", "HessianFree's forward-mode product")
