"""The first derivatives of V, by the envelope theorem: those of the winning problem's Lagrangian."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hjtorch._inputs.functions import ConvertTensors
from hjtorch._minimax.program import COSTATE, INDEX, Request
from hjtorch._minimax.search import Alternatives
from hjtorch.control._problem import Problem


class Query(NamedTuple):
    """V, or the tube, at one time."""

    module: Any
    problem: Problem
    names: dict[str, Tensor]  # The module's tensors at the time of the call.
    t: float
    tube: bool

    def alternatives(self, problem: Problem) -> Alternatives:
        return problem.horizons(self.t)[0] if self.tube else problem.moment(self.t).alternatives


class Value(torch.autograd.Function):
    """Gives values [...] that were computed at x [..., n] their derivatives in x and in the other tensors."""

    @staticmethod
    def forward(ctx: Any, query: Query, results: list[Tensor], x: Tensor, *tensors: Tensor) -> Tensor:
        """`results` holds the values and, if x requires grad, the momenta."""
        ctx.query, ctx.momentum, ctx.originals = query, results[1:], tensors
        ctx.save_for_backward(x, *tensors)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *tensors = ctx.saved_tensors
        with torch.no_grad():
            slopes = ctx.momentum[0] if ctx.needs_input_grad[2] else None
            others = _gradients(ctx.query, grad, x, tensors, ctx.originals) if tensors else []
        if torch.is_grad_enabled():
            slopes, *others = (
                a if a is None else _FirstDerivative.apply(a, x, *tensors) for a in (slopes, *others)
            )
        return None, None, None if slopes is None else grad[..., None] * slopes, *others


class _FirstDerivative(torch.autograd.Function):
    """A first derivative, which raises an error where its own would otherwise be taken as 0."""

    @staticmethod
    def forward(ctx: Any, derivative: Tensor, *inputs: Tensor) -> Tensor:
        return derivative.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError(
            "A value from control.reach has first derivatives only. For higher ones, fit a LogSumExpHJ to it."
        )


class _Lagrangian(nn.Module):
    """Builds the problem again with a graph. It is a module so that `functional_call` can swap tensors."""

    def __init__(self, query: Query, leaves: list[Tensor]) -> None:
        super().__init__()
        self.module, self.query, self.leaves = query.module, query, leaves

    def forward(self, x: Tensor, winners: Tensor, grad: Tensor) -> Tensor:
        problems, total = self.query.alternatives(Problem(self.module, self.leaves)).problems, x.new_zeros(())
        for index in winners.unique().tolist():
            (problem, left), rows = problems[index], winners == index
            total = total + grad[rows] @ problem.lagrangian(x[rows], left, self.module.tolerance)
        return total


def _gradients(query: Query, grad: Tensor, x: Tensor, tensors: list[Tensor], originals: Any) -> list[Any]:
    """The gradients in the saved `tensors`. The module and its functions refer to their `originals`."""
    x = x.reshape(-1, x.shape[-1]).double()
    winners = (
        query.alternatives(query.problem).least(x, Request(query.module.tolerance, COSTATE))[:, INDEX].long()
    )
    # Each tensor is replaced by a new leaf, since one of them may have been computed from another.
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    stand_ins = {id(tensor): leaf for tensor, leaf in zip(originals, leaves, strict=True)}
    swapped = {f"module.{name}": stand_ins.get(id(a), a) for name, a in query.names.items()}
    closures = query.problem.functions or query.problem.varying
    with torch.enable_grad(), _StandIns(stand_ins) if closures else nullcontext():
        total = torch.func.functional_call(
            _Lagrangian(query, leaves), swapped, (x, winners, grad.double().flatten())
        )
    if not total.requires_grad:
        return [None] * len(tensors)
    return list(torch.autograd.grad(total, leaves, allow_unused=True))


class _StandIns(ConvertTensors):
    """Replaces tensors by their id, and converts nothing."""

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__(next(iter(stand_ins.values())), stand_ins)

    def _convert(self, value: Any) -> Any:
        return (
            super()._convert(value) if type(value) in (tuple, list) else self.stand_ins.get(id(value), value)
        )
