"""Hamiltonians that change over time, and the deep ResNet of their characteristics.

Each stage starts from the last one's solution: g_0 = J*, g_k = conv(g_{k-1} + t_k H_k), S = g_N*.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from hjtorch._inputs.functions import Function
from hjtorch._inputs.points import forward_points, in_float64
from hjtorch._inputs.tracing import eager
from hjtorch._unaltered import require_unaltered
from hjtorch.nn import MaxPlusHJ
from hjtorch.pde._hopf.flow import ConcaveFlow, Flow
from hjtorch.pde._hopf.one_dimension import LineFlow
from hjtorch.pde._neurons import live_parameters, require_max_plus
from hjtorch.pde._routes import FLOWS
from hjtorch.pde._solve import Convexity, HopfSolution


class Chain(HopfSolution):
    """The solution S(x, t) that `chain` returns. x is [..., n], and t >= 0 broadcasts with [...]."""

    initial: MaxPlusHJ
    switches: Tensor

    def __init__(
        self,
        initial: MaxPlusHJ,
        hamiltonians: Sequence[Function],
        switches: Sequence[float],
        convexities: Sequence[str],
        tolerance: float | None,
    ) -> None:
        require_max_plus(initial, "initial")
        times = [float(time) for time in switches]
        if len(times) != len(hamiltonians) - 1 or not all(
            a <= b < torch.inf for a, b in pairwise([0, *times])
        ):
            raise ValueError(
                f"switches must be the {len(hamiltonians) - 1} times, in order and not negative, at which "
                f"each Hamiltonian gives way to the next, got {times}."
            )
        super().__init__(initial, hamiltonians, convexities, tolerance)
        if initial.dim > 1 and ("convex", "concave") in pairwise(convexities):
            raise ValueError(
                "In more than one dimension a concave stage must not follow a convex one, but convexity is "
                f"{list(convexities)}: Hopf's formula is then a non-convex problem. Use a grid solver."
            )
        dtype = torch.float32 if initial.p.is_mps else torch.float64
        self.register_buffer("switches", torch.tensor(times, dtype=dtype, device=initial.p.device))

    def forward(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """S, [...]."""
        return self._evaluate(lambda flow, x, t, _: flow.value(x, t), x, t)

    def momentum(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The gradient in x, [..., n]."""
        return self._evaluate(lambda flow, x, t, _: flow.momentum(x, t), x, t)

    def time_derivative(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The derivative in t, [...]. At a switch, it is that of the stage that ends."""

        def rate(flow: Flow, x: Tensor, times: Tensor, stage: Tensor) -> Tensor:
            return -flow.hamiltonians_at(flow.momentum(x, times)).gather(1, stage[:, None])[:, 0]

        return self._evaluate(rate, x, t)

    @eager
    def characteristic(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The states of the deep ResNet, [..., N + 1, n]: the characteristic at 0, at each switch, and at t.

        From the last to the first, block k subtracts t_k grad H_k(p_k), with t_k the time spent in stage k.
        """
        points, times, _, shape = self._schedule(x, t)
        states = [points]
        for stages, flow in reversed(list(self._flows())):
            moves = times[:, stages, None] * flow.velocities(states[-1], times[:, stages])
            for move in reversed(moves.unbind(1)):
                states.append(states[-1] - move)
        return (
            torch.stack(states[::-1], 1)
            .to(self._dtype(x))
            .to(x.device)
            .reshape(*shape, len(states), x.shape[-1])
        )

    def foot(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """Where the characteristic through (x, t) starts, u = x - sum_k t_k grad H_k(p_k): [..., n]."""
        return self.characteristic(x, t)[..., 0, :]

    def _schedule(self, x: Tensor, t: float | Tensor) -> tuple[Tensor, Tensor, Tensor, torch.Size]:
        """x [B, n] in float64, the time in each stage [B or 1, N], the stage reached [B], and x's shape."""
        x, t, shape = forward_points(x, t, self.initial.dim, self.initial.p.device)
        require_unaltered(self.initial, x, "initial")
        self._verify()
        x, t, switches = in_float64(x), in_float64(t), in_float64(self.switches)
        starts, ends = pad(switches, (1, 0)), pad(switches, (0, 1))
        stage, every = (t > switches).sum(1, keepdim=True), torch.arange(len(starts), device=t.device)
        times = (t - starts).where(every == stage, (ends - starts).where(every < stage, 0))
        return x, times, stage[:, 0].expand(len(x)), shape

    def _flows(self) -> Iterator[tuple[slice, Flow]]:
        """Runs of stages whose flows commute, each with one flow that starts where the last one ended."""
        runs, start = [], 0
        for convexity, run in groupby(self.convexities):
            stop = start + len(list(run))
            if convexity == "concave" or (convexity == "convex" and stop == len(self.convexities)):
                runs.append((slice(start, stop), convexity))
            else:
                runs += [(slice(stage, stage + 1), "neither") for stage in range(start, stop)]
            start = stop
        neurons = live_parameters(self.initial, "initial")
        durations = pad(in_float64(self.switches), (1, 0)).diff()
        tolerance = None if self.tolerance is None else self.tolerance / len(runs)
        for stages, convexity in runs:
            flow = FLOWS[convexity](*neurons, list(self.hamiltonians)[stages], tolerance)
            yield stages, flow
            if stages.stop < len(self.convexities):
                assert isinstance(flow, ConcaveFlow | LineFlow)
                neurons = flow.advance(durations[stages])

    @eager
    def _evaluate(self, quantity: Callable[..., Tensor], x: Tensor, t: float | Tensor) -> Tensor:
        points, times, stage, shape = self._schedule(x, t)
        rows, parts = [], []
        for stages, flow in self._flows():
            at = ((stage >= stages.start) & (stage < stages.stop)).nonzero()[:, 0]
            if len(at) or len(points) == 0:
                own = times[at if len(times) > 1 else slice(None), stages]
                rows.append(at)
                parts.append(quantity(flow, points[at], own, stage[at] - stages.start))
            if rows and sum(map(len, rows)) == len(points):
                break
        result = parts[0] if len(parts) == 1 else torch.cat(parts)[torch.cat(rows).argsort()]
        return result.to(self._dtype(x)).to(x.device).reshape(shape + result.shape[1:])


def one_for_each(convexity: Convexity | Sequence[Convexity], count: int) -> list[Convexity]:
    convexities = [convexity] * count if isinstance(convexity, str) else list(convexity)
    if len(convexities) != count:
        raise ValueError(
            f"convexity must be one word, or one for each of {count} Hamiltonians, got {convexity}."
        )
    return convexities


def chain(
    initial: MaxPlusHJ,
    hamiltonians: Sequence[Function],
    switches: Sequence[float],
    *,
    convexity: Convexity | Sequence[Convexity],
    tolerance: float | None = None,
) -> Chain:
    """The viscosity solution under hamiltonians[0] until switches[0], then under the next, and so on.

    The last one holds from then on. `convexity` is one word, or one for each stage; it and `tolerance` are as
    in `solve`. In one dimension any stage may follow any other. In more, the concave stages must come first.

    >>> absolute = MaxPlusHJ.from_parameters(p=torch.tensor([[-1.0], [1.0]]), gamma=torch.zeros(2))
    >>> stages = [lambda p: 1 - p.abs().sum(-1), lambda p: p.abs().sum(-1) - 1]
    >>> solution = chain(absolute, stages, [1.0], convexity=["concave", "convex"])
    >>> round(solution(torch.zeros(1), 2.0).item(), 5)
    1.0
    """
    return Chain(initial, hamiltonians, switches, one_for_each(convexity, len(hamiltonians)), tolerance)
