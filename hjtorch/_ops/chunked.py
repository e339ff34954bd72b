"""Any derivative of a formula in `dense.py`, computed chunk by chunk, so that no order stores the scores.

A derivative of such a sweep is the sweep of the formula's derivative, so one Function serves every order. Its
spec is a string, which a compiled graph can hold: the formula and the outputs wanted, then one step for each
derivative taken. In "curvature 1010100/reverse 1000000000000" the last flags are the inputs to differentiate.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hjtorch._ops import dense
from hjtorch._ops.layout import INPUTS, narrow, select, spread, sweep, template, with_tensor_eps
from hjtorch._ops.rule import Rule, define, forward_rule, saved, wanted


class _Program(NamedTuple):
    function: Callable[..., Sequence[Tensor]]
    inputs: str
    outputs: str
    width: Callable[[int, int], int] | None


def step(name: str, flags: Sequence[bool]) -> str:
    return f"{name} {''.join('01'[flag] for flag in flags)}"


@cache
def _program(spec: str) -> _Program:
    earlier, _, last = spec.rpartition("/")
    name, _, digits = last.partition(" ")
    flags, with_direction = [digit == "1" for digit in digits], f"{INPUTS}v{INPUTS}"
    if name == "laplacian":
        return _Program(dense.laplacian, INPUTS, "v", max)
    if name == "winners_slope":
        return _Program(dense.winners_slope, with_direction, "v", dense.winners_width)
    if name == "curvature":
        return _Program(partial(dense.curvature, flags), with_direction, select(f"{INPUTS}v", flags), None)
    function, inputs, outputs, width = _program(earlier)
    if name == "reverse":
        return _Program(partial(_reverse, function, flags), inputs + outputs, select(inputs, flags), width)
    return _Program(partial(_forward, function, flags), inputs + select(inputs, flags), outputs, width)


def _record(function: Callable, flags: Sequence[bool], tensors: Sequence[Any]) -> tuple[Any, list[Tensor]]:
    """The function's outputs, and its flagged inputs as nodes of their own in the graph."""
    inputs = [
        (a.view_as(a) if a.requires_grad else a.detach().requires_grad_()) if flag else a
        for a, flag in zip(tensors, flags, strict=False)
    ]
    return function(*inputs), list(compress(inputs, flags))


def _pull(outputs: Sequence[Tensor], inputs: Sequence[Tensor], grads: Sequence[Any], again: bool) -> Any:
    pairs = [(out, g) for out, g in zip(outputs, grads, strict=True) if g is not None and out.requires_grad]
    if not pairs:
        return [torch.zeros_like(a) for a in inputs]
    used, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(used, inputs, grads, create_graph=again, materialize_grads=True)


def _reverse(function: Callable, flags: Sequence[bool], *tensors: Any) -> Sequence[Tensor]:
    again = torch.is_grad_enabled()
    with torch.inference_mode(False):  # Beneath an operator, enable_grad alone would not record.
        return _pull(*_record(function, flags, tensors), tensors[len(flags) :], again)


def _forward(function: Callable, flags: Sequence[bool], *tensors: Any) -> Sequence[Tensor]:
    """The transpose of the reverse derivative. Forward mode itself cannot be nested inside a user's."""
    again = torch.is_grad_enabled()
    with torch.inference_mode(False):
        outputs, inputs = _record(function, flags, tensors)
        probes = [torch.zeros_like(out, requires_grad=True) for out in outputs]
        return _pull(_pull(outputs, inputs, probes, True), probes, tensors[len(flags) :], again)


def _shapes(spec: str, tensors: Sequence[Any]) -> list[Tensor]:
    templates = (template(kind, tensors) for kind in _program(spec).outputs)
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in templates]


def _kernel(spec: str, tensors: Sequence[Any]) -> list[Tensor]:
    if tensors[0].numel() == 0 or tensors[0].is_meta:
        return [result.zero_() for result in _shapes(spec, tensors)]
    function, inputs, outputs, width = _program(spec)
    constants = [a.detach() if torch.is_tensor(a) and a.requires_grad else a for a in tensors]
    with torch.no_grad():
        return narrow(sweep(function, inputs, outputs, constants, width), outputs, tensors)


_operator = define("chunked(str spec, Tensor?[] tensors) -> Tensor[]", _kernel, _shapes)


class Chunked(Rule):
    @staticmethod
    def kinds(spec: str) -> tuple[str, str]:
        return _program(spec)[1:3]

    @staticmethod
    def compute(spec: str, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(_kernel(spec, tensors))

    @staticmethod
    def dispatch(spec: str, *tensors: Any) -> Sequence[Tensor]:
        return _operator(spec, with_tensor_eps(tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple:
        tensors = saved(ctx)
        needs = wanted(ctx, ctx.needs_input_grad[1:], tensors)
        results = Chunked.call(f"{ctx.spec}/{step('reverse', needs)}", *tensors, *grads) if any(needs) else ()
        return None, *spread(results, needs)

    @staticmethod
    @forward_rule
    def jvp(spec: str, tensors: Sequence[Any], tangents: Sequence[Any]) -> tuple[Tensor, ...]:
        given = [tangent is not None for tangent in tangents]
        return Chunked.call(f"{spec}/{step('forward', given)}", *tensors, *compress(tangents, given))
