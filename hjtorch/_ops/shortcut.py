"""A layer in its usual forms, with as little Python as it can take.

Kernels often finish in tens of microseconds, and every view that autograd records costs several. Here the
checks are one expression and the whole layer is one node. Any other call, valid or not, goes to `arguments`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_compiling

from hjtorch._ops import arguments, small
from hjtorch._ops.choice import backend_for, load
from hjtorch._ops.fused import Gradient, reduce
from hjtorch._ops.rule import AUTOGRAD, DISPATCHER, NOBODY, audience, wanted


def value(x: Tensor, p: Tensor, gamma: Tensor, t: Any, theta: Any, eps: Any) -> Tensor:
    """The value, for arguments as `hjtorch.functional` takes them. `eps` is None for max-plus."""
    if not is_compiling() and isinstance(x, Tensor) and not _is_tracing():
        seen_by = audience((x, p, gamma, t, theta, eps))
        if seen_by == NOBODY and (name := backend_for(x)) != "torch":
            result = load(name).direct(x, p, gamma, t, theta, eps)
            if result is not None:
                return result
        if seen_by != DISPATCHER and _usual(x, p, gamma, t, theta, eps):
            if seen_by == NOBODY:
                return _forward(x, p, _lay_out(x, t, p, theta, gamma), eps, False)[0]
            return _record(x, t, p, theta, gamma, eps)
    return arguments.evaluate("value", x, p, gamma, t, theta, eps)[0]


def indexed(x: Tensor, p: Tensor, gamma: Tensor, t: Any, theta: Any) -> Sequence[Tensor]:
    """Max-plus's value and index."""
    if _audience(x, p, gamma, t, theta, None) == NOBODY:
        return _winners(x, t, p, theta, gamma)
    return arguments.evaluate("index", x, p, gamma, t, theta, None)


def derivative(quantity: str, x: Tensor, p: Tensor, gamma: Tensor, t: Any, theta: Tensor, eps: Any) -> Tensor:
    """The "momentum", "time_derivative" or "laplacian"."""
    seen_by, result = _audience(x, p, gamma, t, theta, eps), None
    # Max-plus stores no scores even here.
    multiple = 2**20 if eps is None else 8 if seen_by == AUTOGRAD or quantity == "laplacian" else 1
    if seen_by != DISPATCHER and p.ndim == 2 and small.fits(x, theta, gamma, multiple):
        if eps is not None:
            if seen_by == NOBODY or quantity != "laplacian":
                result = small.of_weights(quantity, x, t, p, theta, gamma, eps)
        elif seen_by == NOBODY:
            result = small.of_winners(quantity, p, theta, *_winners(x, t, p, theta, gamma))
        elif p.requires_grad and theta.requires_grad:  # Or the result would not be in the graph.
            with torch.no_grad():
                winners = _winners(x, t, p, theta, gamma)
            result = small.of_winners(quantity, p, theta, *winners)
    return arguments.evaluate(quantity, x, p, gamma, t, theta, eps)[0] if result is None else result


def _audience(x: Tensor, *rest: Any) -> int:
    """As `audience`, but only the general path serves a traced call or unusual arguments."""
    if is_compiling() or not isinstance(x, Tensor) or _is_tracing():
        return DISPATCHER
    seen_by = audience((x, *rest))
    return seen_by if seen_by != DISPATCHER and _usual(x, *rest) else DISPATCHER


def _usual(x: Tensor, p: Any, gamma: Any, t: Any, theta: Any, eps: Any) -> bool:
    """Valid arguments of one dtype, with a float eps, and t a number or one for each point."""
    dtype, device, shape = x.dtype, x.device, x.shape
    tiny = arguments.TINY.get(dtype)
    timed = isinstance(t, Tensor)
    for a in (p, gamma) if t is None else (p, gamma, theta, t) if timed else (p, gamma, theta):
        if not (isinstance(a, Tensor) and a.dtype is dtype and a.device == device):
            return False
    neurons = gamma.shape
    times = theta.shape[len(neurons) :][:1] if timed else ()
    return (
        tiny is not None
        and 1 <= len(neurons) <= 2
        and len(shape) > 0
        and p.shape == (*neurons, shape[-1])
        and p.numel() > 0
        and (eps is None or (type(eps) is float and tiny <= eps < math.inf))
        and (theta is None if t is None else theta.shape == neurons + times and 0 not in times)
        and (t.shape == shape[:-1] + times if timed else t is None or type(t) in (float, int))
    )


def _lay_out(x: Tensor, t: Any, p: Tensor, theta: Any, gamma: Tensor) -> tuple[Any, ...]:
    neurons, dim = p.shape[-2:]
    if isinstance(t, Tensor):
        times = theta.shape[-1] if theta.ndim == p.ndim else 1
        t, theta = t.reshape(1, -1, times), theta.view(1, -1, neurons, times)
    elif t is not None:
        t, theta, gamma = None, None, arguments.fold(gamma, theta, t)
    return x.reshape(1, -1, dim), t, p.view(1, -1, neurons, dim), theta, gamma.view(1, -1, neurons)


def _forward(
    x: Tensor, p: Tensor, tensors: tuple[Any, ...], eps: Any, indexed: bool
) -> tuple[Tensor, Tensor]:
    result, state = reduce(*tensors, eps, indexed)  # type: ignore[call-arg]
    # Resized, not viewed: autograd would not let the caller change a view in place.
    return (result.detach() if result._is_view() else result).resize_((*x.shape[:-1], *p.shape[:-2])), state


def _winners(x: Tensor, t: Any, p: Tensor, theta: Any, gamma: Tensor) -> tuple[Tensor, Tensor]:
    result, index = _forward(x, p, _lay_out(x, t, p, theta, gamma), None, True)
    return result, index.view_as(result)


class HJLayer(torch.autograd.Function):
    """Its backward pass is made of differentiable steps, so higher derivatives follow from `Gradient`'s."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, t: Any, p: Tensor, theta: Any, gamma: Tensor, eps: Any) -> Tensor:
        tensors = _lay_out(x, t, p, theta, gamma)
        result, state = _forward(x, p, tensors, eps, True)
        timed = isinstance(t, Tensor)
        ctx.time, ctx.eps = None if timed else t, eps
        ctx.save_for_backward(x, t if timed else None, p, theta, gamma, tensors[4], state)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        *inputs, bias, state = ctx.saved_tensors
        x, t, p, theta, gamma = inputs
        time = ctx.time
        needs = wanted(ctx, ctx.needs_input_grad, inputs)
        asked = needs if time is None else (needs[0], False, needs[2], False, needs[3] or needs[4], False)
        if not any(asked):
            return (None,) * 6
        recording = torch.is_grad_enabled()
        if recording and small.fits(x, theta, gamma, 2) and audience((grad,)) != DISPATCHER:
            operands = x, t if time is None else time, p, theta, gamma
            if plain := small.gradients(needs, operands, ctx.eps, grad, state):
                return *plain, None
        if time is None or recording:
            tensors = _lay_out(x, t if time is None else time, p, theta, gamma)
        else:
            tensors = _lay_out(x, None, p, None, bias)
        found = iter(Gradient.call(asked, *tensors, ctx.eps, grad.reshape(state.shape[:3]), state))
        grads = [next(found).view(a.shape) if need else None for a, need in zip(inputs, asked, strict=False)]
        if time is not None and needs[3]:
            grads[3] = grads[4] * time
        return *grads, None


_record = super(torch.autograd.Function, HJLayer).apply  # type: ignore[attr-defined]
