"""The two reductions and their first derivatives, which run on a backend, with the rules for the next order.

Each takes x, t, p, theta, gamma and eps, which is None for max-plus. A reduction returns its value and what
its backward pass needs: the winners' indices, or log-sum-exp's state.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hjtorch._ops import dense
from hjtorch._ops.choice import backend_for, load
from hjtorch._ops.chunked import Chunked, step
from hjtorch._ops.layout import INPUTS, accumulator, select, spread, template, with_tensor_eps
from hjtorch._ops.rule import DISPATCHER, Rule, audience, define, forward_rule, save, saved, wanted

_TENSORS = "Tensor x, Tensor? t, Tensor p, Tensor? theta, Tensor gamma, Tensor? eps"
_SLOPE = (False,) * 6 + (True,)


def _reduce_shapes(*tensors: Any) -> tuple[Tensor, Tensor]:
    x, (shape, _) = tensors[0], template("v", tensors)
    if tensors[5] is None:
        return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
    return x.new_empty(shape), x.new_empty((*shape, 2), dtype=accumulator(x.dtype))


def reduce(x: Tensor, t: Any, p: Tensor, theta: Any, gamma: Tensor, eps: Any, indexed: bool = True) -> Any:
    if x.numel() == 0 or x.is_meta:
        return _reduce_shapes(x, t, p, theta, gamma, eps)
    if eps is None:
        return load(backend_for(x)).max_plus(x, t, p, theta, gamma, indexed)
    return load(backend_for(x)).log_sum_exp(x, t, p, theta, gamma, eps)


def _gradient_shapes(needs: Sequence[bool], *tensors: Any) -> list[Tensor]:
    return [a.new_empty(a.shape) for a, need in zip(tensors, needs, strict=False) if need]


def _gradient(needs: Sequence[bool], *tensors: Any) -> list[Tensor]:
    x, t, p, theta, gamma, eps, grad, state = tensors
    if x.numel() == 0 or x.is_meta:
        return [result.zero_() for result in _gradient_shapes(needs, *tensors)]
    backend = load(backend_for(x))
    if eps is None:
        results = backend.max_plus_backward(grad, state, x, t, p, theta, gamma, needs[:5])
    else:
        results = backend.log_sum_exp_backward(grad, state, x, t, p, theta, gamma, eps, needs)
    return [result for result in results if result is not None]


def state_of(tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    """The value and the state as constants, for a call of `Gradient`."""
    if audience(tensors) != DISPATCHER:
        with torch.no_grad():
            return reduce(*tensors)
    return Reduce.call(None, *(a.detach() if isinstance(a, Tensor) else a for a in tensors))


class Reduce(Rule):
    """The value and the state."""

    @staticmethod
    def kinds(spec: None) -> tuple[str, str]:
        return INPUTS, "vv"

    @staticmethod
    def compute(spec: None, *tensors: Any) -> tuple[Tensor, ...]:
        return reduce(*tensors)

    @staticmethod
    def dispatch(spec: None, *tensors: Any) -> Sequence[Tensor]:
        return _reduce_operator(*with_tensor_eps(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.mark_non_differentiable(output[1])
        save(ctx, None, (*inputs[1:], output[1]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple:  # type: ignore[override]
        *inputs, state = saved(ctx)
        needs = wanted(ctx, ctx.needs_input_grad[1:], inputs)
        if grad is None or not any(needs):
            return (None,) * 7
        return None, *spread(Gradient.call(needs, *inputs, grad, state), needs)

    @staticmethod
    @forward_rule
    def jvp(spec: None, arguments: Sequence[Any], tangents: Sequence[Any]) -> tuple[Tensor, None]:
        return _curvature(_SLOPE, arguments[:6], None, arguments[6], tangents)[6], None


class Gradient(Rule):
    """The gradients that the spec's six flags ask for. After the inputs come `grad` and the state."""

    @staticmethod
    def kinds(spec: Sequence[bool]) -> tuple[str, str]:
        return f"{INPUTS}vv", select(INPUTS, spec)

    @staticmethod
    def compute(spec: Sequence[bool], *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(_gradient(spec, *tensors))

    @classmethod
    def call_merged(cls, spec: Any, tensors: list[Any], dims: Sequence[Any], axis: int) -> tuple[Tensor, ...]:
        # Kernels round by the number of points, so the state holds only if both passes merged alike.
        forward_merged_points = dims[7] is not None and all(dim is None for dim in dims[2:6])
        if tensors[5] is not None and forward_merged_points != (axis == 1):
            tensors[7] = state_of(tensors[:6])[1]
        return cls.call(spec, *tensors)

    @staticmethod
    def dispatch(spec: Sequence[bool], *tensors: Any) -> Sequence[Tensor]:
        return _gradient_operator(spec, *with_tensor_eps(tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple:
        *inputs, grad, state = saved(ctx)
        needs = wanted(ctx, ctx.needs_input_grad[1:8], (*inputs, grad))
        return None, *_curvature(needs, inputs, grad, state, spread(grads, ctx.spec)), None

    @staticmethod
    @forward_rule
    def jvp(spec: Sequence[bool], arguments: Sequence[Any], tangents: Sequence[Any]) -> tuple[Tensor, ...]:
        *inputs, grad, state = arguments
        changes = _curvature((*spec, False), inputs, grad, state, tangents[:6])[:6]
        if tangents[6] is not None:
            linear = spread(Gradient.call(spec, *inputs, tangents[6], state), spec)
            changes = tuple(map(dense.total, changes, linear))
        return tuple(
            a.new_zeros(a.shape) if change is None else change
            for a, change, need in zip(inputs, changes, spec, strict=True)
            if need
        )


def _curvature(
    needs: Sequence[bool], inputs: Sequence[Any], grad: Any, state: Tensor, direction: Sequence[Any]
) -> tuple[Any, ...]:
    """How the six gradients and the value change along `direction`. None stands for zero."""
    if not any(needs) or all(part is None for part in direction):
        return (None,) * 7
    if inputs[5] is not None:
        return spread(Chunked.call(step("curvature", needs), *inputs, grad, *direction), needs)

    # A winner's score is bilinear, so each gradient is linear in the opposite factor: x in p, t in theta.
    crossed = (*(needs[k] and direction[k ^ 2] is not None for k in range(4)), False, False)
    changes: Sequence[Tensor] = ()
    if any(crossed):
        factors = [
            a.detach() if d is None and a is not None else d for a, d in zip(inputs, direction, strict=True)
        ]
        changes = Gradient.call(crossed, *factors, grad, state)
    if not needs[6]:
        return *spread(changes, crossed), None
    tensors, (_, heads, neurons, _) = (*inputs, state, *direction), inputs[2].shape
    whole = heads == 1 and neurons > dense.FEW_NEURONS and inputs[0].itemsize >= 4  # It holds no more than x.
    (slope,) = dense.winners_slope(*tensors) if whole else Chunked.call("winners_slope", *tensors)
    return *spread(changes, crossed), slope


_reduce_operator = define(
    f"reduce({_TENSORS}) -> (Tensor, Tensor)", reduce, _reduce_shapes, lambda *a: Reduce.apply(None, *a)
)
_gradient_operator = define(
    f"gradient(bool[] needs, {_TENSORS}, Tensor grad, Tensor state) -> Tensor[]",
    _gradient,
    _gradient_shapes,
    lambda needs, *a: Gradient.apply(tuple(needs), *a),
)
