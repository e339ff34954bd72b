"""Keeps the graph small by running a function again in the backward pass.

torch.utils.checkpoint does the same, but its first call imports torch._dynamo, which takes longer than a
whole integration.
"""

from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

R = TypeVar("R")

# For tensors with fewer numbers than this, the memory that is saved is not worth the time.
_LARGE = 2**14


def recomputed(size: int, function: Callable[..., R], *args: Any) -> R:
    """function(*args), which must depend on nothing else. Its tensors hold about `size` numbers each."""
    if size < _LARGE or not torch.is_grad_enabled():
        return function(*args)
    tensors: dict[int, Tensor] = {}

    def unpack(index: int) -> Tensor:
        if index not in tensors:
            order = count()

            def keep(tensor: Tensor) -> None:
                tensors[next(order)] = tensor.detach()

            with torch.enable_grad(), saved_tensors_hooks(keep, lambda unused: unused):
                function(*args)
        return tensors.pop(index)

    indices = count()
    with saved_tensors_hooks(lambda _: next(indices), unpack):
        return function(*args)
