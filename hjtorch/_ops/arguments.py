"""Checks on the users' arguments, and their translation to and from the layout of `backend.py`."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.compiler import is_compiling, is_dynamo_compiling

from hjtorch._ops import quantities
from hjtorch._ops.inputs import broadcast_time
from hjtorch._ops.layout import accumulator
from hjtorch._ops.rule import DISPATCHER, audience

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
TINY = {dtype: torch.finfo(accumulator(dtype)).tiny for dtype in _FLOATS}


def evaluate(
    quantity: str, x: Tensor, p: Tensor, gamma: Tensor, t: Any, theta: Any, eps: Any
) -> list[Tensor]:
    """One of `quantities`, for arguments as `hjtorch.functional` takes them. `eps` is None for max-plus."""
    check_neurons(p, gamma, theta)
    _check_tensor("x", x)
    if x.ndim == 0 or x.shape[-1] != p.shape[-1]:
        raise ValueError(
            f"x must have shape [..., {p.shape[-1]}] to match p, but has shape {list(x.shape)}. "
            "Put the coordinates last; in one dimension pass x[..., None]."
        )
    dtype, device = x.dtype, x.device
    timed = isinstance(t, Tensor)
    if timed and t.ndim == 0:
        t = _scalar("t", t, x)
    for a in p, gamma, theta, t if timed else None:
        if a is not None and (a.dtype is not dtype or a.device != device):
            x, p, gamma, t, theta = _reconcile(x, p, gamma, t, theta)
            break

    *heads, neurons, dim = p.shape
    count = heads[0] if heads else 1
    leading = x.shape[:-1]
    multi_time = theta is not None and theta.ndim == p.ndim
    if t is not None or theta is not None:
        leading, t, theta, gamma = _place_time(x, t, theta, gamma, multi_time, quantity != "time_derivative")
        if t is not None:
            theta = theta.reshape(1, count, neurons, t.shape[-1])
        if timed and len(leading) and leading != x.shape[:-1]:
            x = x.expand(*leading, dim)
    traced = is_compiling() or torch._C._is_tracing()
    if isinstance(eps, Tensor):
        eps = _scalar("eps", eps, x).view(1)
        if not traced and eps.is_cpu and audience((eps,)) != DISPATCHER:
            check_eps(eps.item())
    elif type(eps) is float and is_dynamo_compiling() and eps > 0:
        # As a factor, eps can change without a new compilation.
        eps = (x.new_ones(1, dtype=accumulator(x.dtype)) * eps).clamp(min=TINY[x.dtype])
    elif eps is not None:
        eps = max(check_eps(eps), TINY[x.dtype])

    x = x.reshape(1, math.prod(leading), dim)
    tensors = x, t, p.view(1, count, neurons, dim), theta, gamma.view(1, count, neurons)
    if is_dynamo_compiling():
        from hjtorch._ops import compiled

        results = compiled.evaluate(quantity, *tensors, eps)
    else:
        results = quantities.evaluate(quantity, *tensors, eps)
    shape = (*leading, *heads)
    if quantity == "momentum" or (quantity == "time_derivative" and multi_time):
        shape = (*shape, results[0].shape[-1])
    if traced:
        return [result.reshape(shape) for result in results]
    # Not views, which autograd would not always let the caller change in place.
    return [torch.ops.aten._unsafe_view.default(result.contiguous(), shape) for result in results]


def check_neurons(p: Tensor, gamma: Tensor, theta: Tensor | None) -> None:
    """Raise unless the parameters' shapes describe one set of neurons."""
    _check_tensor("p", p)
    _check_tensor("gamma", gamma)
    shape = p.shape
    if not 2 <= len(shape) <= 3 or 0 in shape:
        raise ValueError(
            f"p must have shape [neurons, dim] or [heads, neurons, dim], each at least 1, but has shape "
            f"{list(shape)}. In one dimension pass p[:, None]; for more batch axes use torch.vmap."
        )
    neurons = shape[:-1]
    if gamma.shape != neurons:
        raise ValueError(
            f"gamma must have shape {list(neurons)}, one entry for each row of p, but has shape "
            f"{list(gamma.shape)}. Reshape or expand it."
        )
    if theta is not None:
        _check_tensor("theta", theta)
        if theta.shape != neurons and (theta.shape[:-1] != neurons or theta.shape[-1] == 0):
            raise ValueError(
                f"theta must have shape {list(neurons)}, one entry for each row of p, or one more axis for "
                f"several times, but has shape {list(theta.shape)}. Reshape or expand it."
            )


def check_eps(eps: Any) -> float:
    if type(eps) is not float and not isinstance(eps, Real):
        raise TypeError(f"eps must be a number or a tensor with one element, but is {eps!r}. Try eps=0.1.")
    if not 0 < eps < math.inf:  # type: ignore[operator]
        raise ValueError(f"eps must be positive and finite, but is {eps}. For eps = 0 use max-plus.")
    return float(eps)


def _check_tensor(name: str, a: Any) -> None:
    if not isinstance(a, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(a).__name__}. Use torch.as_tensor({name}).")
    if a.dtype not in _FLOATS:
        raise TypeError(
            f"{name} must be float32, float64, bfloat16 or float16, but is {a.dtype}. Use {name}.float()."
        )


def _scalar(name: str, a: Tensor, x: Tensor) -> Tensor:
    """A tensor that stands for a number: as in torch, its dtype is free and it may be on the CPU."""
    if a.numel() != 1 or a.is_complex():
        raise ValueError(
            f"{name} must be one real number, but is {a.dtype} of shape {list(a.shape)}. "
            "For several values use torch.vmap."
        )
    if not a.is_cpu:
        _check_device(name, a, x)
    return a.to(x.device, accumulator(x.dtype), non_blocking=True)


def _check_device(name: str, a: Tensor, x: Tensor) -> None:
    if a.device != x.device:
        raise ValueError(
            f"{name} must be on the device of x, {x.device}, but is on {a.device}. Move one with .to(device)."
        )


def _reconcile(x: Tensor, p: Tensor, gamma: Tensor, t: Any, theta: Any) -> tuple[Any, ...]:
    """Promote mixed dtypes under autocast, and refuse them otherwise, save float32 biases for a 16-bit x."""
    autocast = x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
    widest = x.dtype
    for name, a in ("p", p), ("gamma", gamma), ("theta", theta), ("t", t):
        if isinstance(a, Tensor):
            _check_tensor(name, a)
            _check_device(name, a, x)
            if a.dtype is x.dtype or (name != "p" and a.dtype is accumulator(x.dtype)):
                continue
            if not autocast:
                raise TypeError(
                    f"{name} must have the dtype of x, {x.dtype}, but has {a.dtype}. "
                    "Convert one of them with .to(dtype)."
                )
            widest = torch.promote_types(widest, a.dtype)
    kept = accumulator(widest)
    rest = [a.to(widest) if isinstance(a, Tensor) and a.dtype is not kept else a for a in (gamma, t, theta)]
    return x.to(widest), p.to(widest), *rest


def _place_time(
    x: Tensor, t: Any, theta: Any, gamma: Tensor, multi_time: bool, may_fold: bool
) -> tuple[Any, ...]:
    """The leading shape of the result, then t [1, B, N], theta and gamma; a single t is folded into gamma."""
    if t is None or theta is None:
        given, missing = ("theta", "t") if t is None else ("t", "theta")
        raise ValueError(
            f"{given} was given without {missing}. Pass both, or neither for a layer with no time."
        )
    leading: tuple[int, ...] = x.shape[:-1]
    wide = accumulator(x.dtype)
    times = theta.shape[-1] if multi_time else 1
    if not isinstance(t, Tensor):
        if type(t) is not float and not isinstance(t, Real | torch.SymFloat | torch.SymInt):
            raise TypeError(
                f"t must be a number or a tensor, but is a {type(t).__name__}. Use torch.as_tensor(t)."
            )
        if may_fold:
            return leading, None, None, fold(gamma, theta.sum(-1, dtype=wide) if multi_time else theta, t)
        t = x.new_ones((), dtype=wide) * t
    if not multi_time or t.ndim == 0:
        t = t[..., None]
    elif t.shape[-1] != times:
        raise ValueError(
            f"t must end in an axis of length {times}, as theta does, but has shape {list(t.shape)}. "
            "Stack the times along the last axis."
        )
    shape = t.shape[:-1]
    if len(shape) != len(leading) or shape != leading:
        leading = broadcast_time(leading, shape, multi_time)
    # Under vmap a single t may be one of many, and folding them all would store a bias for each.
    if (
        may_fold
        and not is_compiling()
        and t.numel() == t.shape[-1]
        and not _are_functorch_transforms_active()
    ):
        terms = theta.to(wide) * t.reshape(-1)
        return leading, None, None, gamma + (terms.sum(-1) if multi_time else terms)
    return leading, t.expand(*leading, times).reshape(1, math.prod(leading), times), theta, gamma


def fold(gamma: Tensor, theta: Tensor, t: Any) -> Tensor:
    """gamma + t * theta for a number t, in float32 or better."""
    if gamma.itemsize < 4:
        gamma = gamma.float()
    # As a factor, t can change without a new compilation.
    return gamma + t * theta.to(gamma.dtype) if is_compiling() else gamma.add(theta, alpha=float(t))
