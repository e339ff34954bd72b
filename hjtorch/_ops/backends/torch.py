"""The backend for any device: plain torch on chunks of points. Shapes here are those of `formulas.py`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hjtorch._ops import formulas
from hjtorch._ops.chunked import CPU_CHUNK, Program, lay_out, run, where
from hjtorch._ops.inputs import Inputs, Sizes, accumulator, fold_time

NAME = "torch"


def forward(inputs: Inputs, sizes: Sizes, keep_state: bool, exact: bool) -> Sequence[Any]:
    inputs = fold_time(inputs)
    if inputs.eps is not None or not keep_state:
        (value,) = run(Program(_value, Inputs._fields, ["value"]), sizes, inputs)
        # `backward` reads no state, since a matrix product need not round as it did in this pass.
        return value, value.new_zeros(
            (*sizes.shape, 2), dtype=accumulator(value.dtype)
        ) if keep_state else None
    _, _, p, theta, gamma, _ = lay_out(inputs, Inputs._fields, sizes)
    first = _first_copies([a.detach() for a in (p, theta, gamma[..., None]) if a is not None])
    value, index = run(Program(formulas.value, Inputs._fields, ["value", "value"]), sizes, inputs)
    return value, first.mT.gather(1, index.view(sizes.layout("value"))).view(sizes.shape).detach()


def backward(inputs: Inputs, sizes: Sizes, grad: Tensor, state: Any, needs: Sequence[bool]) -> Sequence[Any]:
    flags, kinds, result_kinds = Inputs(*needs), (*Inputs._fields, "value"), where(needs, Inputs._fields)
    if inputs.eps is not None:
        return run(Program(partial(_log_sum_exp_gradients, flags), kinds, result_kinds), sizes, inputs, grad)
    formula = _one_hot_gradients if sizes.neurons <= formulas.FEW_NEURONS else _gathered_gradients
    program = Program(partial(formula, flags), (*kinds, "value"), result_kinds, formulas.winners_width)
    return run(program, sizes, inputs, grad, state)


def _value(inputs: Inputs) -> list[Tensor]:
    s = formulas.scores(inputs)
    top = s.amax(-1, keepdim=True)
    if inputs.eps is None:
        return [top.squeeze(-1)]
    mass = formulas.exponents(s, top, inputs.eps).exp_().sum(-1, keepdim=True)
    return [(top + formulas.per_score(inputs.eps) * mass.log()).squeeze(-1)]


def _log_sum_exp_gradients(needs: Inputs, inputs: Inputs, grad: Tensor) -> Inputs:
    w, z, ignored = formulas.weights(inputs)
    grad = grad.unsqueeze(-1).masked_fill(ignored, 0)
    gradients = formulas.score_gradients(w * grad, inputs, needs)
    return gradients._replace(eps=(grad * formulas.entropy(w, z)).sum((1, 2, 3))) if needs.eps else gradients


def _one_hot_gradients(needs: Inputs, inputs: Inputs, grad: Tensor, index: Tensor) -> Inputs:
    """Max-plus's gradients for few neurons, as products with a matrix that has `grad` at the winners."""

    def at_winners(values: Tensor) -> Tensor:
        return values.new_zeros(*index.shape, inputs.gamma.shape[-1]).scatter_(
            -1, index[..., None], values[..., None]
        )

    # 0 * NaN is NaN, so a point that is not finite would reach every neuron. It is left out of the products,
    # and makes the row of its winner NaN afterwards.
    sides = [pair for pair in (("x", "p"), ("t", "theta")) if getattr(needs, pair[1])]
    finite = inputs._replace(**{points: getattr(inputs, points).nan_to_num(0, 0, 0) for points, _ in sides})
    gradients = formulas.score_gradients(at_winners(grad), finite, needs)
    for points, neurons in sides:
        largest = torch.linalg.vector_norm(getattr(inputs, points), math.inf, -1, keepdim=True)
        getattr(gradients, neurons).add_(at_winners((0 * largest).expand_as(grad)).sum(1)[..., None])
    return gradients


def _gathered_gradients(needs: Inputs, inputs: Inputs, grad: Tensor, index: Tensor) -> Inputs:
    """Max-plus's gradients for many neurons: gathered from the winners, or summed by winner."""
    (x, t, p, theta, gamma, _), grad = inputs, grad.unsqueeze(-1)

    def by_winner(terms: Tensor) -> Tensor:
        sums, terms = terms.new_zeros(*gamma.shape, terms.shape[-1]), terms.transpose(1, 2)
        return sums.scatter_add_(2, index.mT.unsqueeze(-1).expand_as(terms), terms)

    return Inputs(
        x=(grad * formulas.of_winners(p, index)).sum(2) if needs.x else None,
        t=-(grad * formulas.of_winners(theta, index)).sum(2) if needs.t else None,
        p=by_winner(grad * x.unsqueeze(2)) if needs.p else None,
        theta=by_winner(-grad * t.unsqueeze(2)) if needs.theta else None,
        gamma=by_winner(-grad).squeeze(-1) if needs.gamma else None,
        eps=None,
    )


def _first_copies(parts: list[Tensor]) -> Tensor:
    """For each neuron [C, H, m], the lowest index of a neuron with the same parameters.

    A matrix product may round identical rows differently, so any of them may win. A 64-bit hash finds them
    without reading a value back from the device.
    """
    if all(part.stride(0) == 0 for part in parts) and len(parts[0]) > 1:
        return _first_copies([part[:1] for part in parts]).expand(parts[0].shape[:3])
    key = parts[0].new_zeros(parts[0].shape[:3], dtype=torch.int64)
    column = 1
    for part in parts:
        for block in part.split(max(1, CPU_CHUNK // key.numel()), -1):
            bits = (block.double() if block.dtype is torch.float64 else block.float()) + 0.0  # -0.0 is 0.0
            words = bits.view(torch.int64 if bits.dtype is torch.float64 else torch.int32).long()
            words += torch.arange(column, column + block.shape[-1], device=key.device) * 0x2545F4914F6CDD1D
            for _ in range(2):
                words.bitwise_xor_(words >> 31).mul_(0x5851F42D4C957F2D)
            key += words.sum(-1)
            column += block.shape[-1]
    ordered, order = key.sort(stable=True)
    return order.gather(-1, torch.searchsorted(ordered, key))
