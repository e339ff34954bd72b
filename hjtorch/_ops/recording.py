"""Whether autograd, or anything else in torch, must record a call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from hjtorch._torch_private import dispatch_modes, forward_mode_active, transforms_active

NOTHING = 0  # A kernel can be called directly.
AUTOGRAD = 1  # Only ordinary reverse mode.
OTHER = 2  # torch.func, forward mode or a dispatch mode; or a tensor is not plain memory.


def recorded_by(arguments: Sequence[Any], forward_mode: bool = True) -> int:
    """What must record a call on these tensors, floats and Nones. `forward_mode=False` leaves that aside."""
    try:
        if transforms_active() or dispatch_modes() or (forward_mode and forward_mode_active()):
            return OTHER
        grad_enabled, found = is_grad_enabled(), NOTHING
        for a in arguments:
            if a is None or (kind := type(a)) is float:
                continue
            if (kind is not Tensor and kind is not Parameter) or a.is_neg():
                return OTHER
            # Empty tensors, meta tensors and autograd's lazy zeros have no memory: an address counts from 0.
            if (address := a.data_ptr()) < 2**40 and address <= a.storage_offset() * a.itemsize:
                return OTHER
            if grad_enabled and a.requires_grad:
                found = AUTOGRAD
        return found
    except RuntimeError:  # A tensor has no address, or torch lacks a private name. OTHER is always safe.
        return OTHER
