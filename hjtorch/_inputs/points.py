"""Checks of the points x, the times t and other arguments."""

import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from hjtorch._inputs.tracing import readable


def check_floating(value: Any, name: str) -> None:
    """Raise unless `value` is a floating-point tensor."""
    if not isinstance(value, Tensor):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise TypeError(f"{name} must be a torch tensor, but is a {kind}. Use torch.as_tensor({name}).")
    if not value.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, but is {value.dtype}. Use {name}.float().")


def check_positive(value: float, name: str) -> float:
    """`value` as a float, if it is a positive and finite number."""
    if not isinstance(value, Real) or not 0 < value < torch.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}.")
    return float(value)


def in_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64: on its own device, or on the CPU if that device has no float64."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def broadcast_times(points: Sequence[int], times: Sequence[int], several: bool = False) -> tuple[int, ...]:
    """The leading shape of a result, from those of x and t. With `several` times, t has one more axis.

    A column of times, [B, 1] for B points, is refused: it would broadcast to [B, B], which is rarely meant.
    """
    points, times = tuple(points), tuple(times)
    if times == (*points, 1) and any(size > 1 for size in points):
        raise ValueError(
            f"t must not be a column with a row for each point, but has leading shape {list(times)} where x "
            f"has {list(points)}. For one time at each point, pass t.squeeze({-2 if several else -1}). For "
            "every time at every point, pass x[None]."
        )
    rank = max(len(points), len(times))
    pairs = list(zip((1,) * (rank - len(points)) + points, (1,) * (rank - len(times)) + times, strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(
            f"t must broadcast with the leading shape of x, {list(points)}, but has leading shape "
            f"{list(times)}. Pass one time, or one for each point."
        )
    return tuple(b if a == 1 else a for a, b in pairs)


def _as_times(t: Any, dtype: torch.dtype) -> Tensor:
    """A number, a list, an array or an integer tensor, in a floating-point dtype."""
    with suppress(TypeError, ValueError, RuntimeError):
        if not torch.as_tensor(t).is_complex():
            return torch.as_tensor(t, dtype=dtype)
    received = f"a tensor of {t.dtype}" if isinstance(t, Tensor) else reprlib.repr(t)
    raise TypeError(f"t must be a real number or a tensor of them, got {received}. Pass a time, such as 1.0.")


def flatten_points(
    x: Tensor,
    t: float | Tensor,
    dim: int,
    device: torch.device | None,
    valid: Callable[[Any], Any],
    rule: str,
    times: int | None = None,
) -> tuple[Tensor, Tensor, torch.Size]:
    """Check x [..., dim] and t. Returns x as [B, dim], t as [B, N], and the leading shape of the result.

    N is `times`, or 1. If all points share t, it has one row. A number t becomes a float64 tensor, except
    on a device that has no float64. A time that is not `valid` raises a ValueError whose text is `rule`
    formatted with that time; while a graph is being traced it becomes NaN.
    """
    check_floating(x, "x")
    if x.shape[-1:] != (dim,):
        raise ValueError(f"x must have shape [..., {dim}], got {list(x.shape)}. Put the coordinates last.")
    if device is not None and x.device != device:
        raise ValueError(
            f"x must be on the module's device, {device}, but is on {x.device}. Move one with .to()."
        )
    widest = torch.float32 if x.is_mps else torch.float64
    if isinstance(t, Real) and valid(t):
        return x.reshape(-1, dim), x.new_full((1, times or 1), t, dtype=widest), x.shape[:-1]

    if not isinstance(t, Tensor) or not t.is_floating_point():
        t = _as_times(t, widest)
    if readable(t) and (wrong := ~valid(t) & ~t.isnan()).any():
        raise ValueError(rule.format(t.detach()[wrong][0].item()))
    t = t.where(valid(t), torch.nan).to(widest if t.dtype == torch.float64 else t.dtype).to(x.device)
    if times is None or t.ndim == 0:
        t = t[..., None].expand(*t.shape, times or 1)
    elif t.shape[-1] != times:
        raise ValueError(
            f"t must end in one time for each of the {times} Hamiltonians, got shape {list(t.shape)}."
        )
    shape = torch.Size(broadcast_times(x.shape[:-1], t.shape[:-1], times is not None))
    if t.numel() != t.shape[-1]:
        t = t.expand(*shape, -1)
    return x.expand(*shape, dim).reshape(-1, dim), t.reshape(-1, t.shape[-1]), shape


def forward_points(
    x: Tensor, t: float | Tensor, dim: int, device: torch.device | None, times: int | None = None
) -> tuple[Tensor, Tensor, torch.Size]:
    """`flatten_points` for an initial-value problem, where t must not be negative."""
    rule = (
        "t must not be negative, got {:.6g}. To run backwards from data at time T, solve with the "
        "Hamiltonian (or flux) negated, and evaluate at T - t."
    )
    return flatten_points(x, t, dim, device, lambda t: t >= 0, rule, times)


def describe(point: Tensor) -> str:
    """The first coordinates of a point, for an error message."""
    return "(" + ", ".join(f"{value:.6g}" for value in point[:6].tolist()) + ", ..." * (len(point) > 6) + ")"
