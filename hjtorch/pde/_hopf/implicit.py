"""Derivatives of what an iteration has found, which do not go through that iteration."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hjtorch._inputs.chunks import chunks
from hjtorch._inputs.gradients import recording, variable

# (direct, implicit) -> a tensor for some of the points. Both are lists of x, the times and the other inputs.
Model = Callable[[list[Tensor], list[Tensor] | None], Tensor]


def recomputed(result: Tensor, model: Model, width: int, x: Tensor, times: Tensor, *others: Tensor) -> Tensor:
    """The result at x [B, n] and times [B or 1, N], with the derivatives that a model of it has in `direct`.

    The model runs in the backward pass, on finite float64 points in chunks of `width` numbers a point. If the
    backward pass is itself recorded, `implicit` holds the same inputs again. A Lagrangian takes its
    stationary point from those, so that its partial derivatives have their own derivatives right.
    """
    return _Recomputed.apply((result, model, width), x, times, *others)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: tuple[Tensor, Model, int], *inputs: Tensor) -> Tensor:
        ctx.plan = plan[1:]
        ctx.save_for_backward(*inputs)
        return plan[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (model, width), needs, create_graph = ctx.plan, ctx.needs_input_grad[1:], torch.is_grad_enabled()
        totals: list = [
            torch.zeros_like(a) if need else None for a, need in zip(ctx.saved_tensors, needs, strict=True)
        ]
        if len(grad) == 0:
            return None, *totals
        x, times, *others = ctx.saved_tensors
        times = times.expand(len(x), -1)
        finite = x.isfinite().all(1, keepdim=True) & times.isfinite().all(1, keepdim=True)
        grad = grad.double().where(finite.view(-1, *[1] * (grad.ndim - 1)), 0)
        x, times, by_point = x.double().where(finite, 0), times.double().where(finite, 0), []
        for rows in chunks(x, width, iterative=True):
            inputs = [x[rows], times[rows], *others]
            with recording():
                direct = [variable(a) if need else a for a, need in zip(inputs, needs, strict=True)]
                output = model(direct, inputs if create_graph else None)
                if not output.requires_grad:
                    return None, *totals
                grads = pull_back([output], [grad[rows]], direct, needs, create_graph)
            by_point.append(grads[:2])
            totals[2:] = [None if a is None else a + b for a, b in zip(totals[2:], grads[2:], strict=True)]
        for k, parts in enumerate(zip(*by_point, strict=True)):
            totals[k] = torch.cat(parts).sum_to_size(totals[k].shape).to(totals[k]) if needs[k] else None
        return None, *totals


def root(residual: Callable[..., Tensor], unknowns: Tensor, *data: Tensor) -> Tensor:
    """Unknowns [B, N] at which residual(unknowns, *data) [B, N] is 0, with derivatives that keep it so."""
    return _Root.apply(residual, unknowns, *data)


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Callable[..., Tensor], unknowns: Tensor, *data: Tensor) -> Tensor:
        ctx.residual, unknowns = residual, unknowns.clone()
        ctx.save_for_backward(unknowns, *data)
        return unknowns

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs, create_graph = (False, *ctx.needs_input_grad[2:]), torch.is_grad_enabled()
        with recording():
            inputs = [
                variable(a) if need else a
                for a, need in zip(ctx.saved_tensors, (True, *needs[1:]), strict=True)
            ]
            residual = ctx.residual(*inputs)
            rows = [
                pull_back([column.sum()], [None], inputs[:1], [True], create_graph)[0]
                for column in residual.T
            ]
        multipliers = _solve_transposed(torch.stack(rows, 1).nan_to_num(0, 0, 0), grad)
        return None, *pull_back([residual], [-multipliers], inputs, needs, create_graph)


def _solve_transposed(jacobian: Tensor, right: Tensor) -> Tensor:
    """right jacobian^-1, or a least-squares answer where it is singular. Scaling removes the units."""
    sizes = jacobian.detach().abs()
    rows, columns = torch.ones_like(right[:, :, None]), torch.ones_like(right[:, None])
    for _ in range(8):
        scaled = rows * sizes * columns
        rows, columns = (
            each * largest.where(largest > 0, 1).rsqrt()
            for each, largest in (
                (rows, scaled.amax(2, keepdim=True)),
                (columns, scaled.amax(1, keepdim=True)),
            )
        )
    return ((right[:, None] * columns) @ torch.linalg.pinv(rows * jacobian * columns, rtol=1e-12) * rows.mT)[
        :, 0
    ]


def pull_back(
    outputs: list, grads: list, inputs: Sequence[Tensor], needs: Sequence[bool], create_graph: bool
) -> list:
    """`torch.autograd.grad` for the inputs that `needs` marks, with None for the others."""
    wanted = [a for a, need in zip(inputs, needs, strict=True) if need]
    options = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
    results = iter(torch.autograd.grad(outputs, wanted, grads, **options))
    return [next(results) if need else None for need in needs]
