"""The user's functions: calling them in the solver's precision, their gradients, and their convexity."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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


@contextmanager
def recording() -> Iterator[None]:
    """Let autograd record, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def recordable(tensor: Tensor) -> Tensor:
    """Autograd refuses tensors that were made in inference mode, but takes their copies."""
    return tensor.clone() if not torch.compiler.is_compiling() and tensor.is_inference() else tensor


def variable(tensor: Tensor) -> Tensor:
    """A node of its own in the graph, so that a derivative in it is a partial one."""
    return tensor.view_as(tensor) if tensor.requires_grad else recordable(tensor.detach()).requires_grad_()


class Following(TorchFunctionMode):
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


class _Noting(TorchFunctionMode):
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
    with Following(points, stand_ins):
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


def gradient(values: Tensor, points: Tensor, *, create_graph: bool = False) -> Tensor:
    """The gradient of each of values [B] in its own row of points [B, n]."""
    if not values.requires_grad:
        return torch.zeros_like(points)
    return torch.autograd.grad(values.sum(), points, create_graph=create_graph, materialize_grads=True)[0]


def gradient_of(function: Function, points: Tensor) -> Tensor:
    """The function's gradient [B, n], itself differentiable if the points or the function are."""
    if torch._C._are_functorch_transforms_active():
        return torch.func.grad(lambda at: function(at).sum())(points)
    again = torch.is_grad_enabled() and (points.requires_grad or function(points[:2]).requires_grad)
    with recording():
        at = variable(points) if again else recordable(points.detach()).requires_grad_()
        return gradient(function(at), at, create_graph=again)


def value_and_gradient(
    function: Callable[..., Tensor], points: Tensor, *others: Tensor
) -> tuple[Tensor, Tensor]:
    """function(points, *others) and its gradient in the points, both without a graph."""
    with recording():
        points = recordable(points.detach()).requires_grad_()
        values = function(points, *map(recordable, others))
        return values.detach(), gradient(values, points)


def trainable_tensors(functions: Sequence[Function], points: Tensor) -> list[Tensor]:
    """The tensors that require grad among those the functions use, be they parameters or in a closure."""
    noting = _Noting()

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


def describe(point: Tensor) -> str:
    return "(" + ", ".join(f"{value:.6g}" for value in point[:6].tolist()) + ", ..." * (len(point) > 6) + ")"


def chords(corners: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Ends of long and short segments all over the hull of corners [m, n], the same on every call."""
    count, dim = corners.shape
    samples = max(5, min(most, 2**20 // dim))
    samples += samples == dim  # so that a reduction over the wrong axis shows in the shape
    generator = torch.Generator().manual_seed(0)
    index = torch.randint(count, (2 * samples, 4), generator=generator, device="cpu").to(corners.device)
    draws = torch.rand(2 * samples, 6, generator=generator, dtype=torch.float64, device="cpu").to(corners)
    weights = (draws[:, :4].log() * (0.5 + 6 * draws[:, 4:5])).softmax(1)
    ends = torch.nn.functional.embedding_bag(index, corners, per_sample_weights=weights, mode="sum")
    start, end = ends.chunk(2)
    # Norms and their like have their kink at the centre, which mixtures of a few corners seldom come near.
    start[::4] = start[::4].lerp(corners.mean(0), draws[:samples:4, 5:] ** 0.25)
    return start, start.lerp(end, draws[samples:, 5:] ** 3)


def bends(
    function: Function, start: Tensor, end: Tensor, name: str, finite: bool = True
) -> tuple[Tensor, Tensor]:
    """How far the function lies below each chord at its middle, [B], and the rounding of that."""
    ends = (start, (start + end) / 2, end)
    first, middle, last = values = [call(function, at, name) for at in ends]
    if finite:
        require_finite(torch.cat(values), torch.cat(ends), name)
    size = torch.stack(values).abs().nan_to_num(0, 0)
    size = size.amax(0) + size.mean()
    # A function may round to float32 inside, or cancel. Over very short chords that is all that bends it.
    before, after = (call(function, ends[1].lerp(at, 2**-12), name) for at in (start, end))
    noise = (before + after - 2 * middle).abs().nan_to_num(0, 0).max()
    precision = 1e-6 if torch.equal(middle, middle.float().to(middle)) else 1e-12
    rounding = torch.minimum(16 * noise + precision * size, 1e-6 * size + 1e-13)
    return ((first + last) / 2 - middle).nan_to_num(0), rounding


@torch.no_grad()
def require_convexity(
    function: Function,
    convexity: str,
    corners: Tensor,
    name: str,
    remedy: str,
    samples: int,
    finite: bool = True,
) -> None:
    """Raise if sampling the hull of `corners` shows that the function is not "convex" or "concave"."""
    start, end = chords(corners, samples)
    call(function, trial := start.clone(), name)
    if not torch.equal(trial, start):
        raise ValueError(f"{name} must not change its argument, but does. Replace its in-place operations.")
    bend, rounding = bends(function, start, end, name, finite)
    if convexity == "neither":
        return
    excess = (-bend if convexity == "convex" else bend) - rounding
    if excess.max() > 0:
        worst = int(excess.argmax())
        raise ValueError(
            f"{name} must be {convexity}, but between {describe(start[worst])} and {describe(end[worst])} it "
            f"lies {bend[worst].abs():.3g} {'above' if convexity == 'convex' else 'below'} its chord. "
            f"{remedy}"
        )
    if convexity == "concave":
        return
    values, slopes = value_and_gradient(lambda points: call(function, points, name), start)
    excess = (values + (slopes * (end - start)).sum(1) - call(function, end, name) - rounding).nan_to_num(
        0, 0
    )
    if excess.max() > 0:
        raise ValueError(
            f"{name} must lie above the tangent planes that autograd gives, but does not at "
            f"{describe(start[int(excess.argmax())])}. Either it is not convex, or part of it bypasses "
            "autograd through detach, numpy or item."
        )
