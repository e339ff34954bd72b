"""Calling a user's function in the solver's dtype and on its device, and checking what it returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hjtorch._inputs.gradients import recordable, recording, variable
from hjtorch._inputs.points import describe, in_float64
from hjtorch._precision import full_precision

Function = Callable[[Tensor], Tensor]


class Held(nn.Module):
    """A plain function as a module, so that it can stand wherever a user's module may."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, points: Tensor) -> Tensor:
        return self.function(points)


def hold(function: Any, name: str) -> nn.Module:
    """The function as a module."""
    if not callable(function):
        raise TypeError(f"{name} must be a function of a tensor, got {type(function).__name__}.")
    if isinstance(function, type) and issubclass(function, nn.Module):
        raise TypeError(f"{name} must be a module, but is the class {function.__name__}. Build one from it.")
    return function if isinstance(function, nn.Module) else Held(function)


class ConvertTensors(TorchFunctionMode):
    """Converts every tensor that a function uses to the dtype and device of its argument.

    That lets a solver work in float64 on `lambda p: (p @ A * p).sum(-1)` with a float32 A, and lets a
    solution move to another device, although `.to` does not reach the tensors in a closure.
    """

    def __init__(self, like: Tensor, stand_ins: Mapping[int, Tensor] | None = None) -> None:
        super().__init__()
        self.dtype, self.device, self.stand_ins = like.dtype, like.device, stand_ins or {}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: self._convert(value) for name, value in kwargs.items()} if kwargs else {}
        return self._convert(func(*map(self._convert, args), **kwargs))

    def _convert(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._convert, value))
        if not isinstance(value, Tensor):
            return value
        value = recordable(self.stand_ins.get(id(value), value) if self.stand_ins else value)
        if value.dtype == self.dtype and value.device == self.device:
            return value
        if value.is_floating_point():
            value = in_float64(value) if self.dtype == torch.float64 else value.to(self.dtype)
        return value.to(self.device)


class _FindTrainable(TorchFunctionMode):
    """Collects the tensors that require grad and come from outside a function."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, Tensor] = {}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(
            *self._collect(args), **{name: self._collect(value) for name, value in (kwargs or {}).items()}
        )

    def _collect(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._collect, value))
        if isinstance(value, Tensor) and value.requires_grad:
            return self.found.setdefault(id(value), value).detach()
        return value


def call(
    function: Function, points: Tensor, name: str, stand_ins: Mapping[int, Tensor] | None = None
) -> Tensor:
    """function(points), [B, n] -> [B]. `stand_ins` replaces tensors that it closes over, by their id."""
    try:
        with (
            full_precision() if points.dtype == torch.float32 else nullcontext(),
            ConvertTensors(points, stand_ins),
        ):
            values = function(points)
    except TypeError:
        _require_one_argument(function, name)
        raise
    count, dim = points.shape
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must return a tensor, got {type(values).__name__}. Write it in torch.")
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{name} must map [..., n] to [...], but gave {list(values.shape)} for {[count, dim]}. Reduce "
            "over the last axis only, as in p.square().sum(-1) or p.norm(dim=-1)."
        )
    return values.reshape(count).to(points.dtype)


def _require_one_argument(function: Callable, name: str) -> None:
    while isinstance(function, nn.Module):
        function = function.function if isinstance(function, Held) else function.forward
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        advice = (
            " It may depend on the momentum p alone, and not on x or t. For one that changes at given times "
            "use pde.chain, and for linear dynamics with quadratic costs use nn.RiccatiHJ."
        )
        raise TypeError(
            f"{name} must be a function of one tensor, but takes {inspect.signature(function)}."
            + (advice if name == "hamiltonian" else " Fix its other arguments with a lambda.")
        ) from None


def trainable_tensors(functions: Sequence[Function], points: Tensor, name: str) -> list[Tensor]:
    """The tensors that require grad among those that the functions use: parameters, or in a closure."""
    finder = _FindTrainable()

    def watched(function: Function, points: Tensor) -> Tensor:
        with finder:
            return function(points)

    for function in functions:
        call(partial(watched, function), points.detach(), name)
    return list(finder.found.values())


def require_finite(values: Tensor, points: Tensor, name: str) -> Tensor:
    """The values [B, ...] of a function at points [B, n], if all are finite."""
    if not values.isfinite().all():
        where = (~values.isfinite()).nonzero()[0]
        raise ValueError(
            f"{name} must be finite wherever the solution needs it, but gives {values[tuple(where)].item()} "
            f"at {describe(points[where[0]])}. Extend it, or change the initial data."
        )
    return values


def require_separate(function: Function, points: Tensor, values: Tensor, name: str) -> None:
    """Raise unless the values [B] of a function at points [B, n] are the same in a smaller batch."""
    finite, half = values[values.isfinite()], len(points) // 2
    if len(finite) and half > 1:
        change = (call(function, points[:half], name) - values[:half]).abs()
        if (change > 1e-4 * finite.abs().max()).any():
            raise ValueError(
                f"{name} must depend on each point alone, but its values change with the batch or from call "
                "to call. Reduce over the last axis only, and call .eval() on batch norm and dropout."
            )


def require_unchanged(function: Function, points: Tensor, name: str) -> Tensor:
    """The values [B] of a function at points [B, n], if it leaves its argument as it is."""
    values = call(function, trial := points.detach().clone(), name)
    if not torch.equal(trial, points):
        raise ValueError(f"{name} must not change its argument, but does. Replace its in-place operations.")
    return values


@torch.no_grad()
def require_pointwise(function: Function, like: Tensor, name: str) -> None:
    """Raise unless a function of points like [B, n] takes each alone, and leaves it as it is."""
    points = spread_points(4 + (like.shape[1] == 4), like)
    require_separate(function, points, require_unchanged(function, points, name), name)


def spread_points(count: int, like: Tensor) -> Tensor:
    """Fixed points [count, n] in the unit cube, for points like [..., n]. They are float64."""
    device = "cpu" if like.is_mps else like.device
    counts = torch.arange(1, 1 + count * like.shape[-1], dtype=torch.float64, device=device)
    return counts.square().sin().view(count, -1)


def require_autograd(function: Function, points: Tensor, name: str) -> None:
    """Raise if the function varies over the points, yet autograd would give it the gradient 0."""
    with recording():
        values = call(function, variable(points), name)
    if not values.requires_grad and (values != values[0]).any():
        raise ValueError(
            f"{name} must be continuous and written in torch operations, but bypasses autograd. Remove any "
            "detach, numpy or item."
        )
