"""The first stage: descent on the upper bound, with Barzilai and Borwein's step lengths.

It takes time and memory in proportion to n, and closes the gap where J is smooth at the foot, and H is either
a norm or smooth at the momentum. At any other kink it stalls, and leaves the point to the bundles.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from hjtorch import convex
from hjtorch._inputs.functions import require_finite
from hjtorch._inputs.norm_forms import NormForm
from hjtorch.pde._bundle.oracle import Bounds, Oracle, precision, tangents
from hjtorch.pde._hopf.problem import Rows, dot
from hjtorch.pde._norms.forms import DUAL_ORDER, times, transposed_times

# The gap to aim for, as a share of the size. The momentum's error is its square root.
_AIM = 1e-13
_MOST_STEPS = 5000


class Tangents:
    """For any H. The position is a momentum q, the move is t grad H(q), and a step takes q towards grad J."""

    def __init__(self, oracle: Oracle) -> None:
        self.oracle = oracle

    def origin(self, x: Tensor, t: Tensor) -> Tensor:
        return x

    def longest(self, p: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """A position [B, 1, n] from which to step, and the longest step [B, 1, 1] worth trying."""
        return torch.zeros_like(p), torch.ones_like(p[..., :1])

    def step(self, position: Tensor, p: Tensor, length: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The new positions [B, K, n], with their moves [B, K, n] and the costs of those [B, K]."""
        energy, aim = partial(self.oracle.energy, times=t), position + length * (p - position)
        q, values, moves = tangents(energy, aim)
        costs = (moves * q).sum(2) - values
        if (at_tip := (aim == 0).all(2)).any():  # For a norm, two opposite planes there mix to no move.
            opposite, values, others = tangents(energy, -q)
            share = (at_tip & (length[..., 0] < 1)).double() / 2
            costs = costs.lerp((others * opposite).sum(2) - values, share)
            moves = moves.lerp(others, share[..., None])
        return q, moves, costs

    def length(self, change: Tensor, move: Tensor, curvature: Tensor) -> Tensor:
        """From the changes of the position and the move, and the curvature of J along the latter."""
        own = dot(change, move)
        return (own / (own + curvature)).nan_to_num(1).clamp(1e-30, 1)


class Controls:
    """For H built on a norm. The position is the control u, the move is M^T u, and steps are proximal."""

    def __init__(self, form: NormForm) -> None:
        self.form, self.order = form, DUAL_ORDER[form.order]
        shrink = convex.SquaredNorm(self.order) if form.squared else convex.Norm(form.order)
        self.prox = shrink.proximal_map(form.matrix)

    def origin(self, x: Tensor, t: Tensor) -> Tensor:
        return x - t * self.form.slope

    def longest(self, p: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        q = times(self.form.matrix, p)
        length = t[:, None] if self.form.squared else 100 * t[:, None] / q.abs().amax(2, True)
        return torch.zeros_like(q), length.nan_to_num(0, 0)

    def step(self, position: Tensor, p: Tensor, length: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        assert self.prox is not None
        form, t = self.form, t[:, None]
        u = position + length * times(form.matrix, p)
        if form.squared:
            u = self.prox(u, (length / t).nan_to_num(1))
            cost = (vector_norm(u, self.order, 2, True) ** 2 / (2 * t)).nan_to_num(0)
        else:
            u = u.clamp(-t, t) if form.order == 1 else u if form.order == 2 else u - self.prox(u, t)
            u, cost = u * (t / vector_norm(u, self.order, 2, True)).nan_to_num(1).clamp_max(1), 0 * length
        return u, transposed_times(form.matrix, u), (cost + t * form.radius)[..., 0]

    def length(self, change: Tensor, move: Tensor, curvature: Tensor) -> Tensor:
        return (dot(change, change) / curvature).nan_to_num(torch.inf, torch.inf)


@dataclass
class Iterate(Bounds):
    position: Tensor  # [B, n or k]


@dataclass
class _Progress(Rows):
    length: Tensor  # [B]
    recent: Tensor  # [B, 8], the last upper bounds; a step must not exceed them all
    mark: Tensor  # [B], the gap when it last halved
    waited: Tensor  # [B], the steps since then
    idle: Tensor  # [B], the steps since then, or since the upper bound fell far


def descend(
    oracle: Oracle, steps: Tangents | Controls, x: Tensor, t: Tensor, tolerance: float | None
) -> Iterator[Iterate]:
    """The best iterates of sets of points, as they converge or stall."""
    state, length = _start(oracle, steps, x, t)
    best, zeros = state, torch.zeros_like(length)
    progress = _Progress(length, state.upper[:, None].repeat(1, 8), state.gap(), zeros, zeros)
    for step in range(_MOST_STEPS + 1):
        going = _going(best, progress, tolerance) & (step < _MOST_STEPS)
        if not going.all():
            best.fall = best.fall.masked_scatter(~going, best[~going].measured_fall(oracle))
            going |= _going(best, progress, tolerance) & (step < _MOST_STEPS)
            state.fall = best.fall
        if not going.all():
            yield best[~going]
            state, best, progress = state[going], best[going], progress[going]
            if len(state) == 0:
                return
        moved = steps.step(
            state.position[:, None], state.momentum[:, None], progress.length[:, None, None], state.times
        )
        trial = _evaluate(oracle, state, *(part[:, 0] for part in moved))
        accepted = (trial.upper <= progress.recent.amax(1) + trial.noise) & trial.lower.isfinite()
        move = state.foot - trial.foot
        curvature = dot(move, state.momentum - trial.momentum).relu()
        length = steps.length(trial.position - state.position, move, curvature).minimum(1e4 * progress.length)
        progress.length = length.where(
            accepted, torch.fmin(length, progress.length / 4).maximum(progress.length / 8)
        )
        best, state = best.updated(trial.gap() < best.gap(), trial), state.updated(accepted, trial)
        fell = progress.recent.amin(1) - state.upper > 0.02 * torch.fmin(best.gap(), state.size(0))
        progress.recent[:, step % 8] = state.upper
        halved = best.gap() < progress.mark / 2
        progress.mark = best.gap().where(halved, progress.mark)
        progress.waited = (progress.waited + 1) * ~halved
        progress.idle = (progress.idle + 1) * ~(halved | fell)


def _going(best: Iterate, progress: _Progress, tolerance: float | None) -> Tensor:
    patience = torch.where(best.within(1e-9, tolerance), 6, min(12 + best.x.shape[1], 400))
    return ~best.within(_AIM, tolerance) & (progress.idle < patience) & (progress.waited < 10 * patience)


def _start(oracle: Oracle, steps: Tangents | Controls, x: Tensor, t: Tensor) -> tuple[Iterate, Tensor]:
    """The best of steps of many lengths along the gradient at x, and its length."""
    origin = steps.origin(x, t)
    _, height, p = tangents(oracle.initial, origin[:, None])
    require_finite(height, origin, "initial"), require_finite(p, origin, "The gradient of initial")
    position, longest = steps.longest(p, t)
    lengths = longest * 0.1 ** x.new_tensor([0, 2, 4, 6, 8, 10, 13, 16, 20, 25, 30, 40])[:, None]
    positions, moves, costs = steps.step(position, p, lengths, t)
    # At the minimum p is 0, where the slopes of a kinked H may cancel. Just beside it they show their size.
    beside = p.where(p.any(2, keepdim=True), 1e-100 * torch.arange(1, 1 + x.shape[1]).to(x).sin())
    short = steps.step(position, beside, longest, t)[1].nan_to_num(0) * x.new_tensor([[1e-6], [5e-7]])
    heights = oracle.initial(origin[:, None] - torch.cat([moves, short], 1))
    uppers = (heights[:, :-2] + costs).nan_to_num(torch.inf, torch.inf)
    pick = (uppers <= uppers.amin(1, keepdim=True) + 1e-12 * height.abs()).byte().argmax(1)
    # A short move from the minimum raises J by a power of its length. Faster growth gives no scale.
    rise, half_rise = (heights[:, -2:] - height).unbind(1)
    least_size = 100 * rise.where((rise > 0) & (rise < 100 * half_rise), 0)
    fall = (height - heights[:, :-2].gather(1, pick[:, None]))[:, 0].abs()
    every, unknown = torch.arange(len(x), device=x.device), height[:, 0]
    known = Iterate(every, x, t, origin, fall, least_size, unknown, unknown, unknown, x, x, unknown, x)
    first = _evaluate(oracle, known, positions[every, pick], moves[every, pick], costs[every, pick])
    return first, lengths[every, pick, 0]


def _evaluate(oracle: Oracle, state: Iterate, position: Tensor, move: Tensor, cost: Tensor) -> Iterate:
    foot, reached, p = (part[:, 0] for part in tangents(oracle.initial, (state.origin - move)[:, None]))
    spent = oracle.energy(p[:, None], state.times)[:, 0]
    terms = reached.abs() + cost.abs() + spent.abs() + dot(p.abs(), state.x.abs() + foot.abs() + move.abs())
    lower, noise = reached + dot(p, state.x - foot) - spent, precision(p.shape[1]) * terms
    return replace(
        state,
        lower=lower,
        upper=reached + cost,
        noise=noise,
        momentum=p,
        foot=foot,
        reached=reached,
        position=position,
    )
