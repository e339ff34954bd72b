"""Calling a user's function in the solver's dtype and on its device, and checking what it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hjtorch._inputs.gradients import recordable, recording, variable
from hjtorch._inputs.points import describe

Function = Callable[[Tensor], Tensor]


class Held(nn.Module):
    """A plain function as a module, so that it can stand wherever a user's module may."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, points: Tensor) -> Tensor:
        return self.function(points)


def hold(function: Function, name: str) -> nn.Module:
    if not callable(function):
        raise TypeError(f"{name} must be a function of a tensor, got {type(function).__name__}.")
    return function if isinstance(function, nn.Module) else Held(function)


class ConvertTensors(TorchFunctionMode):
    """Makes the tensors that a function closes over follow its argument's dtype and device.

    That lets a solver work in float64 on `lambda p: (p @ A * p).sum(-1)` with a float32 A, and lets a
    solution move to another device though a lambda cannot.
    """

    def __init__(self, like: Tensor, stand_ins: Mapping[int, Tensor] | None = None) -> None:
        super().__init__()
        self.dtype, self.device, self.stand_ins = like.dtype, like.device, stand_ins or {}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: self._follow(value) for name, value in kwargs.items()} if kwargs else {}
        return self._follow(func(*map(self._follow, args), **kwargs))

    def _follow(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._follow, value))
        if not isinstance(value, Tensor):
            return value
        value = recordable(self.stand_ins.get(id(value), value) if self.stand_ins else value)
        if value.dtype == self.dtype and value.device == self.device:
            return value
        return value.to(self.device, self.dtype if value.is_floating_point() else value.dtype)


class _FindTrainable(TorchFunctionMode):
    """Notes the tensors that require grad and come from outside a function."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, Tensor] = {}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self._note(args), **{name: self._note(value) for name, value in (kwargs or {}).items()})

    def _note(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._note, value))
        if isinstance(value, Tensor) and value.requires_grad:
            return self.found.setdefault(id(value), value).detach()
        return value


def call(
    function: Function, points: Tensor, name: str, stand_ins: Mapping[int, Tensor] | None = None
) -> Tensor:
    """function(points), [B, n] -> [B]. `stand_ins` replaces tensors that it closes over, by their id."""
    with ConvertTensors(points, stand_ins):
        values = function(points)
    count, dim = points.shape
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must return a tensor, got {type(values).__name__}. Write it in torch.")
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{name} must map [..., n] to [...], but gave {list(values.shape)} for {[count, dim]}. Reduce "
            "over the last axis only, as in p.square().sum(-1) or p.norm(dim=-1)."
        )
    return values.reshape(count).to(points.dtype)


def trainable_tensors(functions: Sequence[Function], points: Tensor) -> list[Tensor]:
    """The tensors that require grad among those the functions use, be they parameters or in a closure."""
    noting = _FindTrainable()

    def noted(function: Function, points: Tensor) -> Tensor:
        with noting:
            return function(points)

    for function in functions:
        call(lambda points: noted(function, points), points.detach(), "hamiltonian")  # noqa: B023
    return list(noting.found.values())


def require_finite(values: Tensor, points: Tensor, name: str) -> Tensor:
    if not values.isfinite().all():
        where = (~values.isfinite()).nonzero()[0]
        raise ValueError(
            f"{name} must be finite wherever the solution needs it, but gives {values[tuple(where)].item()} "
            f"at {describe(points[where[0]])}. Extend it, or change the initial data."
        )
    return values


def require_autograd(function: Function, points: Tensor, name: str) -> None:
    """Raise if the function varies over the points, yet autograd would give it the gradient 0."""
    with recording():
        values = call(function, variable(points), name)
    if not values.requires_grad and (values != values[0]).any():
        raise ValueError(
            f"{name} must be continuous and written in torch operations, but bypasses autograd. Remove any "
            "detach, numpy or item."
        )
