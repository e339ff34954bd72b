"""The weighted samples of one plan. Only sums over them are kept, and a derivative draws them again.

For derivatives the samples stay where they are, and only their weights depend on x, t and the data. So a kink
of the data adds to the Laplacian as it should.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hjtorch._inputs.chunks import budget, chunks
from hjtorch._inputs.functions import trainable_tensors
from hjtorch._inputs.gradients import recording, variable
from hjtorch.pde._sampling.cost import Cost, half_square, select
from hjtorch.pde._sampling.normals import REPLICATES, Normals
from hjtorch.pde._sampling.plans import Plan


class Samples:
    """Sums [B, REPLICATES, 2, n + 2] of w, w |d|^2 and w d, for offsets d from the proposal's centre.

    The first of the two sets is over the samples, with their weights w divided by exp(plan.level). The second
    takes as d the normal numbers behind them, with weights of 1, so its exact values are known.
    """

    def __init__(self, cost: Cost, plan: Plan, normals: Normals) -> None:
        self.cost, self.plan, self.normals = cost, plan, normals
        self.sums = cost.x.new_zeros(len(cost), REPLICATES, 2, cost.x.shape[1] + 2)
        self.heaviest = torch.zeros_like(cost.width)
        self._rounds: list[tuple[Tensor, int, int]] = []

    def draw(self, rows: Tensor, start: int, stop: int) -> None:
        """Add these pairs of samples of each replicate, for these of the points."""
        self._rounds.append((rows, start, stop))
        for at, offsets, z, weights in self._blocks(self.cost, rows, start, stop):
            self.sums[at] += self._sums(at, offsets, z, weights)
            self.heaviest[at] = torch.maximum(self.heaviest[at], weights.flatten(1).amax(1))

    def totals(self, ratio: Tensor, pull: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """The sums over all replicates, with a graph to the data's parameters and to a change of x and t.

        That change multiplies each weight by exp((1 - ratio) |d|^2 / 2 - <pull, d>). It must have the values
        ratio [B] = 1 and pull [B, n] = 0.
        """
        return _DrawnAgain.apply(self, ratio, pull, *parameters)

    def gradients(self, gradient: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The gradients in the inputs of `totals`, from that in its result."""
        graph, results = torch.is_grad_enabled(), [torch.zeros_like(tensor) for tensor in inputs]
        drawn = torch.zeros_like(self.heaviest)
        with recording():
            ratio, pull, *parameters = inputs = [variable(tensor) for tensor in inputs]
            # After `functional_call`, the data use other tensors than they did, but in the same order.
            current = trainable_tensors([self.cost.initial], self.cost.x[:2], "initial") if parameters else []
            cost = replace(self.cost, stand_ins=dict(zip(map(id, current), parameters, strict=False)))
            for at, offsets, z, weights in (
                block for each in self._rounds for block in self._blocks(cost, *each)
            ):
                drawn[at] += weights.sum((1, 2))
                if parameters:
                    # Samples of no weight move to the heaviest, so that infinite data give no NaN.
                    heaviest = offsets.flatten(1, 2).take_along_dim(
                        weights.flatten(1).argmax(1)[:, None, None], 1
                    )
                    data = cost[at].data(offsets.where(weights[..., None] > 0, heaviest[:, None]))
                    weights = weights * (data.detach() - data).nan_to_num(0).exp()
                sums = self._sums(at, offsets, z, weights, (ratio[at], pull[at])).sum(1)
                parts = torch.autograd.grad(
                    sums, inputs, gradient[at], create_graph=graph, materialize_grads=True
                )
                results = [result + part for result, part in zip(results, parts, strict=True)]
        if len(current) != len(parameters) or not torch.allclose(drawn, self.sums[:, :, 0, 0].sum(1), 1e-3):
            raise RuntimeError(
                "initial must be the same function in the backward pass, which draws the samples again, but "
                "it has changed. Call backward before changing its tensors, and draw no random numbers in it."
            )
        return results

    @torch.no_grad()
    def _blocks(self, cost: Cost, rows: Tensor, start: int, stop: int) -> Iterator[tuple[Tensor, ...]]:
        """Some of the rows [b], their offsets [b, C, M, n], the normal numbers [M, n], and the weights."""
        proposal = self.plan.proposal
        size = max(1, budget(cost.x) // (REPLICATES * proposal.components * cost.x.shape[1]))
        for first in range(start, stop, size):
            generator = self.normals.generator(first)
            z, state = self.normals.pairs(first, min(first + size, stop), generator), generator.get_state()
            for chunk in chunks(rows, proposal.components * z.numel() // 2):
                at = rows[chunk]
                offsets, log_weights = select(proposal, at).draw(cost[at], z, generator.set_state(state))
                yield at, offsets, z, log_weights.sub_(self.plan.level[at, None, None]).exp_()

    def _sums(
        self,
        at: Tensor,
        offsets: Tensor,
        z: Tensor,
        weights: Tensor,
        change: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        def sums(offsets: Tensor, weights: Tensor) -> Tensor:
            squares = 2 * half_square(offsets)
            if change is not None:
                ratio, pull = change
                slope = (offsets @ pull[:, None, :, None])[..., 0]
                weights = weights * ((1 - ratio)[:, None, None] / 2 * squares - slope).exp()
            weights, squares = (each.unflatten(2, (REPLICATES, 1, -1)) for each in (weights, squares))
            first = weights @ offsets.unflatten(2, (REPLICATES, -1))
            zeroth, second = weights.sum(4, keepdim=True), (weights * squares).sum(4, keepdim=True)
            return torch.cat([zeroth, second, first], 4).sum(1)

        own = sums(offsets - self.plan.proposal.centre[at, None, None], weights)
        return torch.cat([own, sums(z[None, None], z.new_ones(1, 1, len(z))).expand_as(own)], 2)


class _DrawnAgain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, samples: Samples, *inputs: Tensor) -> Tensor:
        ctx.samples = samples
        ctx.save_for_backward(*inputs)
        return samples.sums.sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.samples.gradients(gradient, ctx.saved_tensors)
