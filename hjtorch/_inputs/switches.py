"""Reading the arguments of the switches in a function: minima, comparisons, and functions that level off.

In many dimensions a well may fill so little of space that no random start lies in it, and outside it a switch
may hide all trace of it. The switch's argument still has a slope, such as that of the distance to the well.
This only suggests places for a search, so an argument that leads nowhere does no harm.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hjtorch._inputs.functions import Function
from hjtorch._inputs.gradients import recording, variable

# The points' axis is known by its size, a multiple of this, which is unlikely to be another of the sizes.
_MULTIPLE = 101
_COMPARISONS = {"lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"}
_OF_TWO = {"minimum", "maximum", "fmin", "fmax", "logaddexp", "min", "max"}
_OF_ONE = {
    *("amin", "amax", "min", "max", "argmin", "argmax", "logsumexp", "softmax", "softmin", "log_softmax"),
    *("clamp", "clamp_min", "clamp_max", "clip", "relu", "hardtanh", "softplus", "heaviside", "sign"),
    *("exp", "exp2", "expm1", "sigmoid", "expit", "tanh", "cosh", "erf", "erfc", "ndtr"),
}


class Switches:
    """The entries of the switches' arguments that a function meets at a point [1, n], numbered in a row."""

    def __init__(self, function: Function, point: Tensor) -> None:
        self.function, self.device = function, point.device
        with recording():
            self.sizes = [each.shape[1] for each in _arguments(function, variable(point))]

    def entries(self, most: int) -> Tensor:
        """Up to so many of each switch, evenly spaced."""
        columns = torch.arange(sum(self.sizes), device=self.device).split(self.sizes)
        return torch.cat([each[:: -(-len(each) // most) or 1] for each in columns])

    def values(self, points: Tensor, entries: Tensor) -> Tensor:
        """One entry [B] at each of the points [B, n], which need a graph."""
        found = _arguments(self.function, points)
        if [each.shape[1] for each in found] != self.sizes:  # The function's code depends on its values.
            return 0 * points[:, 0]
        return torch.cat(found, 1).gather(1, entries[:, None])[:, 0]


def _arguments(function: Function, points: Tensor) -> list[Tensor]:
    """The arguments [B, K_i] of each switch that the function meets at points [B, n], which need a graph."""
    count = len(points)
    points = torch.cat([points, points[:1].expand(-count % _MULTIPLE, -1)])
    with _Recorder(len(points)) as recorder:
        function(points)
    return [each[:count] for each in recorder.found]


class _Recorder(TorchFunctionMode):
    def __init__(self, points: int) -> None:
        super().__init__()
        self.points = points
        self.found: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_").removeprefix("special_")
        if name in _COMPARISONS and len(args) == 2:
            if isinstance(args[0], Tensor) and args[0].is_floating_point():
                self._record(args[0] - args[1])
        elif name in _OF_TWO or name in _OF_ONE:
            for argument in args[: 2 if name in _OF_TWO else 1]:
                self._record(argument)
        return func(*args, **(kwargs or {}))

    def _record(self, argument: Any) -> None:
        if isinstance(argument, Tensor) and argument.requires_grad and self.points in argument.shape:
            # The copy is safe from a switch that works in place.
            rows = argument.movedim(argument.shape.index(self.points), 0).reshape(self.points, -1)
            self.found.append(rows.to(torch.float64, copy=True))
