"""Each derivative rule, once. Every derivative is another `Operator`, so it can be differentiated again.

Reduce     the value, on a backend
Gradient   its first derivatives, on a backend; also the second derivatives of max-plus
Higher     all other derivatives, and the Laplacian: formulas in plain torch, two of which have C++ kernels
"""

from collections.abc import Sequence
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor

from hjtorch._ops import chunked, formulas
from hjtorch._ops.backends import backend_of, cpp
from hjtorch._ops.inputs import Inputs, Sizes, accumulator
from hjtorch._ops.operator import Constants, Operator, Results, register
from hjtorch._ops.recording import OTHER, recorded_by
from hjtorch._ops.saved import SavedLayer
from hjtorch._torch_private import will_execute_node

# From this many multiplications on, a backward pass asks autograd which gradients are used. Asking can take
# 60 microseconds, so for small inputs it is cheaper to compute them all.
ASK_FROM = {"cpu": 2**21, "gpu": 2**33}
# It does not ask about a gradient that costs little once another is being computed.
_CHEAP_BESIDE: dict[Any, Any] = {"t": "x", "theta": "p", "gamma": "p"}

_NONE = Inputs(*[None] * 6)
_NO_FLAGS = (False,) * 6


class Reduce(Operator):
    """The value and the state, as `Backend.forward` gives them. The option is its `exact`."""

    returns_state = True

    @staticmethod
    def kinds(exact: bool) -> tuple[Sequence[Any], Sequence[Any]]:
        return Inputs._fields, ("value", "value")

    @staticmethod
    def compute(sizes: Sizes, exact: bool, inputs: Inputs) -> Results:  # type: ignore[override]
        return backend_of(inputs.x).forward(inputs, sizes, True, exact)

    @classmethod
    def empty_results(cls, sizes: Sizes, exact: bool, inputs: Inputs) -> Results:
        x, shape = inputs.x, sizes.shape
        if inputs.eps is None:
            return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
        return x.new_empty(shape), x.new_empty((*shape, 2), dtype=accumulator(x.dtype))

    @classmethod
    def keep(cls, ctx: Any, constants: Constants, tensors: tuple, results: Results) -> tuple:
        if tensors[5] is not None:
            ctx.saved_layer = SavedLayer
        return super().keep(ctx, constants, tensors, results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple:  # type: ignore[override]
        inputs, (state,) = Operator.saved(ctx)
        needs = _used(ctx, inputs)
        if grad is None or not any(needs):
            return None, *_NONE
        return None, *Gradient.call(ctx.constants.sizes, needs, inputs, grad, state)

    @staticmethod
    def tangents(sizes: Sizes, exact: bool, inputs: Inputs, more: Sequence[Any], given: Results) -> Results:
        (state,) = more
        return _change_along(Inputs(*given), (*_NO_FLAGS, True), sizes, inputs, None, state)[-1], None


class Gradient(Operator):
    """The gradients that the option's six flags ask for. After the inputs come `grad` and the state."""

    @staticmethod
    def kinds(needs: Sequence[bool]) -> tuple[Sequence[Any], Sequence[Any]]:
        return (*Inputs._fields, "value", "state"), chunked.where(needs, Inputs._fields)

    @staticmethod
    def compute(sizes: Sizes, needs: Sequence[bool], inputs: Inputs, grad: Tensor, state: Tensor) -> Results:  # type: ignore[override]
        return backend_of(inputs.x).backward(inputs, sizes, grad, state, needs)

    @staticmethod
    def backward(ctx: Any, *direction: Any) -> tuple:
        # The Hessian is symmetric, so this is the gradients' change along the incoming vector.
        inputs, (grad, state) = Operator.saved(ctx)
        needs = _used(ctx, (*inputs, grad))
        return None, *_change_along(Inputs(*direction), needs, ctx.constants.sizes, inputs, grad, state), None

    @staticmethod
    def tangents(sizes: Sizes, needs: Any, inputs: Inputs, more: Sequence[Any], given: Results) -> Results:
        (grad, state), (*direction, grad_tangent, _) = more, given
        *changes, _ = _change_along(Inputs(*direction), (*needs, False), sizes, inputs, grad, state)
        if grad_tangent is not None:
            changes = [
                *map(formulas.total, changes, Gradient.call(sizes, needs, inputs, grad_tangent, state))
            ]
        return [
            a.new_zeros(a.shape) if need and change is None else change
            for a, change, need in zip(inputs, changes, needs, strict=True)
        ]


class Higher(Operator):
    """The program of `chunked.py` that the option names. Its derivatives are longer programs."""

    @staticmethod
    def kinds(name: str) -> tuple[Sequence[Any], Sequence[Any]]:
        program = chunked.program(name)
        return program.kinds, program.result_kinds

    @staticmethod
    def compute(sizes: Sizes, name: str, inputs: Inputs, *more: Any) -> Results:
        program = chunked.program(name)
        if inputs.eps is None or "/" in name or backend_of(inputs.x) is not cpp:
            return chunked.run(program, sizes, inputs, *more)
        if name == "laplacian":
            return cpp.laplacian(inputs, sizes)
        (grad, state, *direction), needs = more, [kind is not None for kind in program.result_kinds]
        return cpp.backward(inputs, sizes, grad if any(needs[:6]) else None, state, needs, direction)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple:
        inputs, more = Operator.saved(ctx)
        needs = _used(ctx, (*inputs, *more))
        if not any(needs):
            return (None,) * (1 + len(needs))
        name = f"{ctx.constants.option}/{chunked.step('reverse', needs)}"
        return None, *Higher.call(ctx.constants.sizes, name, inputs, *more, *grads)

    @staticmethod
    def tangents(sizes: Sizes, name: str, inputs: Inputs, more: Sequence[Any], given: Results) -> Results:
        step = chunked.step("forward", [tangent is not None for tangent in given])
        return Higher.call(sizes, f"{name}/{step}", inputs, *more, *(a for a in given if a is not None))


def value_and_state(inputs: Inputs, sizes: Sizes) -> Results:
    """The results of `Reduce` as constants, for a call of `Gradient`."""
    if recorded_by(inputs) != OTHER:
        return Reduce.compute(sizes, True, inputs)
    return Reduce.call(sizes, True, Inputs(*(a.detach() if isinstance(a, Tensor) else a for a in inputs)))


Gradient.new_state = Higher.new_state = lambda inputs, sizes: value_and_state(inputs, sizes)[1]
register(Reduce, "reduce", "bool")
register(Gradient, "gradient", "bool[]")
register(Higher, "higher", "str")


def _change_along(
    direction: Inputs, needs: Sequence[bool], sizes: Sizes, inputs: Inputs, grad: Any, state: Tensor
) -> Results:
    """How the six gradients, and then the value, change as the inputs move along `direction`.

    `needs` says which of the seven to compute. In the direction and in the results, None stands for zero.
    """
    if not any(needs) or all(part is None for part in direction):
        return *_NONE, None
    if inputs.eps is not None:
        return Higher.call(sizes, chunked.step("hessian_product", needs), inputs, grad, state, *direction)

    # The winner's score is <p, x> - <theta, t> - gamma, so each gradient is linear in the other factor of its
    # product. Its change is the same gradient, with that factor replaced by its part of the direction.
    other_factor = Inputs(
        x=direction.p, t=direction.theta, p=direction.x, theta=direction.t, gamma=None, eps=None
    )
    changing = tuple([need and part is not None for need, part in zip(needs, other_factor, strict=False)])
    changes: Results = _NONE
    if any(changing):
        pairs = zip(inputs, direction, strict=True)
        factors = [a if a is None else a.detach() if part is None else part.to(a.dtype) for a, part in pairs]
        changes = Gradient.call(sizes, changing, Inputs(*factors), grad, state)
    if not needs[-1]:
        return *changes, None
    if sizes.heads == 1 and sizes.neurons > formulas.FEW_NEURONS and inputs.x.itemsize >= 4:
        # No chunks are needed: the temporary is no larger than x.
        program = chunked.program("winners_change")
        full = chunked.lay_out((*inputs, state, *direction), program.kinds, sizes)
        return *changes, program.formula(Inputs(*full[:6]), *full[6:])[0].reshape(sizes.shape)
    return *changes, *Higher.call(sizes, "winners_change", inputs, state, *direction)


def _used(ctx: Any, tensors: Sequence[Any]) -> tuple[bool, ...]:
    """Which of the Function's leading tensors need a gradient in this backward pass.

    `torch.autograd.grad(f, x)` throws away the gradients of the parameters, although they require one.
    """
    needs, sizes = ctx.needs_input_grad[1 : 1 + len(tensors)], ctx.constants.sizes
    x, _, _, _, _, eps, *_ = tensors
    # Gathering a winner takes about as long as scoring 64 neurons.
    neurons = min(sizes.neurons, 64) if eps is None else sizes.neurons
    if x.numel() * sizes.heads * neurons < ASK_FROM["cpu" if x.is_cpu else "gpu"]:
        return needs
    edges = iter(ctx.next_functions)
    used: dict[Any, bool] = {}
    for name, need, a in zip(chain(Inputs._fields, count()), needs, tensors, strict=False):
        node = next(edges)[0] if isinstance(a, Tensor) else None
        try:
            used[name] = need and (used.get(_CHEAP_BESIDE.get(name)) or will_execute_node(node))
        except RuntimeError:  # This is how it says yes for a leaf, and why asking is slow.
            used[name] = True
    return tuple(used.values())
