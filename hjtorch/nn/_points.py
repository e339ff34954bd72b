"""The checks on x and t that the min-plus nets and the solutions of `hjtorch.pde` share."""

from collections.abc import Callable
from functools import wraps
from numbers import Real
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """For a method that iterates to a tolerance, which no graph can hold and torch.func cannot follow."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(wrapper)(*args, **kwargs)
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            raise NotImplementedError(
                "This solution iterates to a tolerance, which torch.func and forward-mode AD cannot follow. "
                "Pass a whole batch, and use .momentum, .time_derivative or torch.autograd.grad."
            )
        return function(*args, **kwargs)

    return wrapper


def readable(tensor: Tensor) -> bool:
    """Whether Python may branch on a tensor's values just now."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or tensor.is_meta
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def flatten(
    x: Tensor,
    t: float | Tensor,
    dim: int,
    device: torch.device | None,
    valid: Callable[[Tensor], Tensor],
    rule: str,
    times: int | None = None,
) -> tuple[Tensor, Tensor, torch.Size]:
    """x [..., dim] as [B, dim]; t as [B, N], or as [1, N] if all points share it; and the leading shape.

    A time that is not `valid` raises `rule`, formatted with it, or becomes NaN where it cannot be read.
    """
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = getattr(x, "dtype", type(x).__name__)
        raise TypeError(f"x must be a floating-point tensor, got {found}. Use torch.as_tensor(x).float().")
    if x.shape[-1:] != (dim,):
        raise ValueError(f"x must have shape [..., {dim}], got {list(x.shape)}. Put the coordinates last.")
    if device is not None and x.device != device:
        raise ValueError(
            f"x must be on the module's device, {device}, but is on {x.device}. Move one with .to()."
        )
    if isinstance(t, Real) and valid(t):  # type: ignore[arg-type]
        t = x.new_full((1, times or 1), t, dtype=torch.float64)
        return x.reshape(-1, dim), t, x.shape[:-1]

    if not isinstance(t, Tensor) or not t.is_floating_point():
        t = torch.as_tensor(t, dtype=torch.float64)
    if readable(t) and (wrong := ~valid(t) & ~t.isnan()).any():
        raise ValueError(rule.format(t.detach()[wrong][0].item()))
    t = t.where(valid(t), torch.nan).to(x.device)
    if times is None or t.ndim == 0:
        t = t[..., None].expand(*t.shape, times or 1)
    elif t.shape[-1] != times:
        raise ValueError(
            f"t must end in one time for each of the {times} Hamiltonians, got shape {list(t.shape)}."
        )
    if any(a != b and 1 not in (a, b) for a, b in zip(x.shape[-2::-1], t.shape[-2::-1], strict=False)):
        raise ValueError(
            f"t must broadcast with the leading shape of x, {list(x.shape[:-1])}, but has leading shape "
            f"{list(t.shape[:-1])}. Pass one time, or one for each point."
        )
    shape = torch.broadcast_tensors(x[..., 0], t[..., 0])[0].shape
    if t.numel() != t.shape[-1]:
        t = t.expand(*shape, -1)
    return x.expand(*shape, dim).reshape(-1, dim), t.reshape(-1, t.shape[-1]), shape


def forward_points(
    x: Tensor, t: float | Tensor, dim: int, device: torch.device | None, times: int | None = None
) -> tuple[Tensor, Tensor, torch.Size]:
    """`flatten` for an initial-value problem."""
    rule = (
        "t must not be negative, got {:.6g}. To run backwards from data at time T, solve with the "
        "Hamiltonian (or flux) negated, and evaluate at T - t."
    )
    return flatten(x, t, dim, device, lambda t: t >= 0, rule, times)


def check_positive(value: float, name: str) -> float:
    if not isinstance(value, Real) or not 0 < value < torch.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}.")
    return float(value)
