"""The only check of a layer's arguments, and the two tuples in which they travel from there on."""

import math
from collections.abc import Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.points import broadcast_times
from hjtorch._ops.recording import OTHER, recorded_by


class Inputs(NamedTuple):
    """A layer's inputs. The same tuple holds anything else that there is one of for each: gradients, flags.

    The tensors keep the caller's shapes. Under vmap they may all have one more axis in front, for batches.
    """

    x: Any  # [..., n]
    t: Any  # [..., (N)], with the leading shape of x; or a float for all points; or None
    p: Any  # [(heads,) m, n]
    theta: Any  # [(heads,) m, (N)], or None if t is
    gamma: Any  # [(heads,) m]
    eps: Any  # a positive float, or a tensor with one element for each batch; None for max-plus


class Sizes(NamedTuple):
    """What the shapes of `Inputs` mean. A batch is a set of points that has neurons of its own."""

    batches: int
    points: int  # in each batch
    heads: int
    neurons: int  # in each head
    dim: int
    times: int  # 0 unless t is a tensor
    batched: bool  # whether the tensors have an axis for the batches
    shape: tuple[int, ...]  # of the value

    def layout(self, kind: str) -> tuple[int, ...]:
        """A shape with every axis present, for a tensor like the input of this name, "value" or "state"."""
        if kind in PER_POINT:
            last = {"x": self.dim, "t": self.times, "value": self.heads, "state": 2 * self.heads}[kind]
            return self.batches, self.points, last
        if kind == "eps":
            return (self.batches,)
        neurons = self.batches, self.heads, self.neurons
        return neurons if kind == "gamma" else (*neurons, self.dim if kind == "p" else self.times)


# The kinds of tensor that have an entry for each point. A result of any other kind is a sum over the points.
PER_POINT = ("x", "t", "value", "state")


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums over values of `dtype`."""
    return dtype if dtype is torch.float64 else torch.float32


_FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
_SMALLEST_EPS = {dtype: torch.finfo(accumulator(dtype)).tiny for dtype in _FLOATS}


def check(
    x: Any, p: Any, gamma: Any, t: Any, theta: Any, eps: Any, traced: bool, time_per_point: bool
) -> tuple[Inputs, Sizes]:
    """Raise unless the arguments are as `hjtorch.functional` describes. Usual ones cost no torch operation.

    `traced` says that a graph is being captured. With `time_per_point`, a single time is repeated.
    """
    if not isinstance(x, Tensor) or (dtype := x.dtype) not in _FLOATS:
        _check_tensor("x", x)
    on_cpu, time_is_tensor = x.is_cpu, type(t) is not float and t is not None and isinstance(t, Tensor)
    if time_is_tensor and t.ndim == 0:
        t = _scalar("t", t, x)
    for a in (p, gamma) if theta is None else (p, gamma, theta, t) if time_is_tensor else (p, gamma, theta):
        same_device = isinstance(a, Tensor) and (a.is_cpu if on_cpu else a.device == x.device)
        if not same_device or a.dtype is not dtype:
            x, p, gamma, t, theta = _reconcile(x, p, gamma, t, theta)
            break

    gamma_shape, theta_shape = gamma.shape, None if theta is None else theta.shape
    try:
        sizes = (_check_shapes if traced else _check_shapes_once)(x.shape, p.shape, gamma_shape, theta_shape)
    except TypeError:  # Symbolic sizes cannot be hashed.
        sizes = _check_shapes(x.shape, p.shape, gamma_shape, theta_shape)
    if eps is not None and (traced or type(eps) is not float or not _SMALLEST_EPS[dtype] <= eps < math.inf):
        eps = _smoothing(eps, x, traced)

    inputs = tuple.__new__(Inputs, (x, t, p, theta, gamma, eps))  # Twice as fast as Inputs(...).
    no_time = t is None and theta is None
    if no_time or (type(t) is float and theta_shape == gamma_shape and not time_per_point):
        return inputs, sizes
    inputs = _place_time(inputs, traced, time_per_point)
    return inputs, sizes_of(inputs)


def sizes_of(inputs: Inputs, batched: bool = False) -> Sizes:
    """The sizes of inputs that have been checked."""
    several = isinstance(inputs.t, Tensor) and inputs.theta.ndim > inputs.gamma.ndim
    times = inputs.theta.shape[-1] if several else int(isinstance(inputs.t, Tensor))
    return _sizes(inputs.x.shape, inputs.gamma.shape, times, batched)


def fold_time(inputs: Inputs) -> Inputs:
    """If all points have the same time, add t * theta to gamma, in float32 or better, and drop both."""
    x, t, p, theta, gamma, eps = inputs
    if t is None or isinstance(t, Tensor):
        return inputs
    if gamma.itemsize < 4:
        gamma = gamma.float()
    # torch.compile would recompile for each new alpha, but not for each new factor.
    gamma = gamma + t * theta.to(gamma.dtype) if torch.compiler.is_compiling() else gamma.add(theta, alpha=t)
    return Inputs(x, None, p, None, gamma, eps)


def check_neurons(p: Tensor, gamma: Tensor, theta: Tensor | None) -> None:
    """Raise unless these are the parameters of one set of neurons."""
    for name, a in [("p", p), ("gamma", gamma)] + [("theta", theta)] * (theta is not None):
        _check_tensor(name, a)
    _check_shapes(p.shape[-1:], p.shape, gamma.shape, None if theta is None else theta.shape)


def check_eps(eps: Any) -> float:
    if type(eps) is not float and not isinstance(eps, Real):
        raise TypeError(f"eps must be a number or a tensor with one element, but is {eps!r}. Try eps=0.1.")
    if not 0 < eps < math.inf:  # type: ignore[operator]
        raise ValueError(f"eps must be positive and finite, but is {eps}. For eps = 0 use max-plus.")
    return float(eps)


def _sizes(x: Sequence[int], gamma: Sequence[int], times: int, batched: bool) -> Sizes:
    *leading, dim = x
    *heads, neurons = gamma[batched:]
    batches, points = leading[0] if batched else 1, math.prod(leading[batched:])
    return Sizes(batches, points, heads[0] if heads else 1, neurons, dim, times, batched, (*leading, *heads))


def _check_shapes(x: torch.Size, p: torch.Size, gamma: torch.Size, theta: torch.Size | None) -> Sizes:
    if not 2 <= len(p) <= 3 or 0 in p:
        raise ValueError(
            f"p must have shape [neurons, dim] or [heads, neurons, dim], each at least 1, but has shape "
            f"{list(p)}. In one dimension pass p[:, None]; for more batch axes use torch.vmap."
        )
    if gamma != p[:-1]:
        raise ValueError(
            f"gamma must have shape {list(p[:-1])}, one entry for each row of p, but has shape "
            f"{list(gamma)}. Reshape or expand it."
        )
    if theta is not None and theta != gamma and (theta[:-1] != gamma or theta[-1] == 0):
        raise ValueError(
            f"theta must have shape {list(gamma)}, one entry for each row of p, or one more axis for "
            f"several times, but has shape {list(theta)}. Reshape or expand it."
        )
    if len(x) == 0 or x[-1] != p[-1]:
        raise ValueError(
            f"x must have shape [..., {p[-1]}] to match p, but has shape {list(x)}. "
            "Put the coordinates last; in one dimension pass x[..., None]."
        )
    return _sizes(x, gamma, 0, False)


_check_shapes_once = lru_cache(maxsize=1024)(_check_shapes)


def _check_tensor(name: str, a: Any) -> None:
    if not isinstance(a, Tensor):
        raise TypeError(f"{name} must be a torch tensor, but is {_type(a)}. Use torch.as_tensor({name}).")
    if a.dtype not in _FLOATS:
        raise TypeError(
            f"{name} must be float32, float64, bfloat16 or float16, but is {a.dtype}. Use {name}.float()."
        )


def _type(a: Any) -> str:
    return "None" if a is None else f"a {type(a).__module__}.{type(a).__name__}".replace("builtins.", "")


def _check_device(name: str, a: Tensor, x: Tensor) -> None:
    if a.device != x.device:
        raise ValueError(
            f"{name} must be on the device of x, {x.device}, but is on {a.device}. Move one with .to(device)."
        )


def _scalar(name: str, a: Tensor, x: Tensor) -> Tensor:
    """A tensor that stands for a number. As in torch, it may have any dtype, and may be on the CPU."""
    if a.numel() != 1 or a.is_complex():
        raise ValueError(
            f"{name} must be one real number, but is {a.dtype} of shape {list(a.shape)}. "
            "For several values use torch.vmap."
        )
    if not a.is_cpu:
        _check_device(name, a, x)
    return a.to(x.device, accumulator(x.dtype), non_blocking=not x.is_cpu)


def _smoothing(eps: Any, x: Tensor, traced: bool) -> float | Tensor:
    if isinstance(eps, Tensor):
        on_device = _scalar("eps", eps, x)
        # Reading a value from anywhere else would wait for a GPU, or break a graph.
        if not traced and eps.is_cpu and recorded_by((eps,)) != OTHER:
            check_eps(eps.item())
        return on_device
    if type(eps) is float and torch.compiler.is_dynamo_compiling() and eps > 0:
        # eps is passed as a tensor, so that a new value does not recompile.
        return (x.new_ones(1, dtype=accumulator(x.dtype)) * eps).clamp(min=_SMALLEST_EPS[x.dtype])
    return max(check_eps(eps), _SMALLEST_EPS[x.dtype])


def _reconcile(x: Tensor, p: Any, gamma: Any, t: Any, theta: Any) -> tuple[Any, ...]:
    """Under autocast, promote mixed dtypes. Otherwise only a 16-bit x may have float32 gamma, theta or t."""
    autocast = x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
    widest = x.dtype
    for name, a in ("p", p), ("gamma", gamma), ("theta", theta), ("t", t):
        if (name == "theta" and a is None) or (name == "t" and not isinstance(a, Tensor)):
            continue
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


def _place_time(inputs: Inputs, traced: bool, per_point: bool) -> Inputs:
    """Bring t to one of the forms that `Inputs` allows, and expand x if t has more axes."""
    x, t, p, theta, gamma, eps = inputs
    if t is None or theta is None:
        given, missing = ("theta", "t") if t is None else ("t", "theta")
        raise ValueError(
            f"{given} was given without {missing}. Pass both, or neither for a layer with no time."
        )
    wide, leading, times = accumulator(x.dtype), x.shape[:-1], theta.shape[gamma.ndim :]
    if not isinstance(t, Tensor):
        if type(t) is not float and not isinstance(t, Real | torch.SymFloat | torch.SymInt):
            raise TypeError(f"t must be a number or a tensor, but is {_type(t)}. Use torch.as_tensor(t).")
        if not per_point:
            theta = theta.sum(-1, dtype=wide) if times else theta
            return Inputs(x, t if traced else float(t), p, theta, gamma, eps)  # type: ignore[arg-type]
        shape = leading + times
        t = x.new_ones(shape, dtype=wide) * t if traced else x.new_full(shape, float(t), dtype=wide)  # type: ignore[arg-type]
    elif t.ndim == 0:
        t = t.expand(times)
    elif times and t.shape[-1] != times[0]:
        raise ValueError(
            f"t must end in an axis of length {times[0]}, as theta does, but has shape {list(t.shape)}. "
            "Stack the times along the last axis."
        )
    shape = t.shape[: t.ndim - len(times)]
    if len(shape) != len(leading) or shape != leading:
        common = broadcast_times(leading, shape, bool(times))
        x = x if len(shape) == 0 else x.expand(*common, -1)
        # Under vmap a single t may be one of many, and folding them all would store a gamma for each.
        if not (per_point or traced) and math.prod(shape) == 1 and recorded_by((t,)) != OTHER:
            terms = theta.to(wide) * t.reshape(times)
            return Inputs(x, None, p, None, gamma + (terms.sum(-1) if times else terms), eps)
        t = t.expand((*common, *times))
    return Inputs(x, t, p, theta, gamma, eps)
