"""The check that a layer or a union has the values that the solvers read from its tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from hjtorch._inputs.functions import spread_points
from hjtorch._inputs.tracing import readable
from hjtorch._torch_private import has_forward_hooks
from hjtorch.convex import Union
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ, ViscousHJ


def require_unaltered(module: nn.Module, like: Tensor, name: str) -> None:
    """Raise if a subclass or a hook changes the values of a layer or a union, whose parts are read directly.

    `like` is [..., n]. Calling the module also lets a hook such as `prune`'s bring its weights up to date.
    """
    if isinstance(module, Union):
        for part in module.parts:
            require_unaltered(part, like, f"Each part of {name}")
    elif not isinstance(module, (MaxPlusHJ, LogSumExpHJ, ViscousHJ)):
        return
    base: Any = Union if isinstance(module, Union) else MaxPlusHJ  # The layers share one forward.
    if type(module).forward is base.forward and not has_forward_hooks(module):
        return
    like = like if isinstance(module, Union) else module.p
    if readable(like):
        points = spread_points(32, like).to(like)
        points *= torch.logspace(-4, 8, 32).to(like)[:, None]
        if not torch.allclose(module(points), base.forward(module, points), 0, 0, equal_nan=True):
            raise ValueError(
                f"{name} must have the values that its tensors define, but its own forward or a hook changes "
                "them. Remove that, or use a plain function, as in `lambda x: module(x)`."
            )
