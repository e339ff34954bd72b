"""Hopf's formula where H is smooth: an active-set quasi-Newton method, for many points at once.

Each point keeps a few neurons, their weights, and the inverse of the Hessian of t H on their face of the
simplex. An iteration takes in the neuron that wins at the foot of the characteristic, steps, and drops a
neuron whose weight reached zero. Each of these changes the inverse by rank one or two, so nothing is ever
factorised, and a quadratic H is solved exactly in about as many iterations as the answer has neurons.
"""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from hjtorch._inputs.chunks import budget, chunks
from hjtorch.functional import max_plus
from hjtorch.pde._hopf.problem import EPS, HopfProblem, Maximiser, Rows, apply, dot

# Curvature is measured over this share of the way to a neuron.
_PROBE = 1e-4
_TRIALS = 8
# A point whose line searches keep needing retries has met a kink, and is left to the cutting planes.
_MOST_RETRIES = 9
# With this many points, a sample of them is solved first, and the others start from its answers.
_MANY_POINTS, _SAMPLE = 4096, 512


@dataclass
class _Iterate(Rows):
    rows: Tensor  # [B], the indices of these points
    x: Tensor  # [B, d]
    times: Tensor  # [B, N]
    aim: Tensor  # [B], the ceiling for `HopfProblem.aim`
    steps: Tensor  # [B]
    retries: Tensor  # [B], line-search retries, with older ones counting less
    index: Tensor  # [B, K]
    weights: Tensor  # [B, K]; a place with weight 0 is free, and has zeros in `inverse`
    inverse: Tensor  # [B, K, K]
    momentum: Tensor  # [B, d]; summing steps keeps it accurate near 0, where summing neurons would not
    energy: Tensor  # [B], t H(momentum)
    slope: Tensor  # [B, d], its gradient

    def widen(self, width: int) -> None:
        more = (0, width - self.index.shape[1])
        self.index, self.weights = pad(self.index, more), pad(self.weights, more)
        self.inverse = pad(self.inverse, more * 2)

    def size(self) -> float:
        """The largest temporary tensor of an iteration, as a share of the memory budget."""
        width = self.index.shape[1]
        return len(self) * width * max(width, self.x.shape[1]) / budget(self.x, iterative=True)

    def cost(self, problem: HopfProblem) -> Tensor:
        return dot(self.weights, problem.gamma.take(self.index))


def _merge(parts: list[_Iterate]) -> _Iterate:
    width = max(part.index.shape[1] for part in parts)
    for part in parts:
        part.widen(width)
    return _Iterate.joined(parts)


def ascend(problem: HopfProblem, x: Tensor, times: Tensor, aim: Tensor) -> Iterator[tuple[Tensor, Maximiser]]:
    """Answers for sets of rows. A point that meets a kink of H stops with a gap above its aim."""
    index = max_plus(x, problem.points, problem.gamma, return_indices=True)[1]
    momentum = problem.points[index]
    vertex = index[:, None], x.new_ones(len(x), 1), x.new_zeros(len(x), 1, 1), momentum
    rows = torch.arange(len(x), device=x.device)
    zeros = torch.zeros_like(aim)
    model = problem.quadratic_model(*times.shape) or problem
    cold = _Iterate(rows, x, times, aim, zeros, zeros, *vertex, *model.tangent(momentum, times))
    answers = _converge(model, _warm_starts(model, cold) if len(x) >= _MANY_POINTS else [cold])
    if model is not problem:
        answers = _converge(problem, (_resume(problem, state) for state in _gathered(answers)))
    for state, gap, noise in answers:
        value = dot(state.momentum, state.x) - state.cost(problem) - state.energy
        plane = state.momentum[:, None], torch.ones_like(gap)[:, None]
        action = dot(state.momentum, state.slope).abs()
        yield (
            state.rows,
            Maximiser(value, gap, noise, action, state.index, state.weights, state.momentum, *plane),
        )


def _gathered(answers: Iterable[tuple[_Iterate, Tensor, Tensor]]) -> Iterator[_Iterate]:
    """The finished points, merged into parts, since each part costs a product with all of p."""
    parts: list[_Iterate] = []
    for state, _, _ in answers:
        parts.append(state)
        if sum(part.size() for part in parts) > 1 / 2:
            yield _merge(parts)
            parts = []
    if parts:
        yield _merge(parts)


def _resume(problem: HopfProblem, state: _Iterate) -> _Iterate:
    """Switch from the quadratic model to H itself, which alone can certify the gap."""
    state.energy, state.slope = problem.tangent(state.momentum, state.times)
    return state


def _warm_starts(problem: HopfProblem, cold: _Iterate) -> Iterator[_Iterate]:
    """The points in parts. Each starts from the sample's best answer for it, if that beats its own start."""
    sample = torch.randint(len(cold), (_SAMPLE,), generator=torch.Generator().manual_seed(0), device="cpu")
    answers = _converge(problem, [cold[sample.to(cold.rows.device)]])
    solved = _merge([state[gap <= torch.maximum(state.aim, noise)] for state, gap, noise in answers])
    solved = solved[solved.times.sum(1) > 0]
    width = solved.index.shape[1]
    # If the sample took about one step for each neuron of its answers, a warm start cannot save steps.
    if solved.steps.sum() <= 1.3 * (solved.weights > 0).sum():
        yield cold
        return
    duration, solved_duration = cold.times.sum(1), solved.times.sum(1)
    motion = {"t": duration, "theta": solved.energy / solved_duration}
    value, best = max_plus(cold.x, solved.momentum, solved.cost(problem), return_indices=True, **motion)
    better = (value > dot(cold.momentum, cold.x) - cold.cost(problem) - cold.energy) & (duration > 0)
    yield cold[~better]
    # Points whose starts have equally many neurons share a chunk, so that few places are empty.
    rows = better.nonzero()[:, 0]
    rows = rows[(solved.weights > 0).sum(1)[best[rows]].argsort()]
    order = solved.weights.argsort(1, descending=True)
    solved.index, solved.weights = solved.index.gather(1, order), solved.weights.gather(1, order)
    solved.inverse = solved.inverse.take_along_dim(order[:, None], 2).take_along_dim(order[:, :, None], 1)
    moved = "index", "weights", "inverse", "momentum", "energy", "slope"
    for chunk in chunks(rows, (width + 1) * max(width + 1, cold.x.shape[1]), iterative=True):
        part = rows[chunk]
        own, start = cold[part], solved[best[part]]
        start.widen(int((start.weights > 0).any(0).sum()))
        start.inverse *= (start.times.sum(1) / duration[part])[:, None, None]
        start.energy, start.slope = problem.tangent(start.momentum, own.times)
        yield replace(own, **{name: getattr(start, name) for name in moved})


def _converge(problem: HopfProblem, starts: Iterable[_Iterate]) -> Iterator[tuple[_Iterate, Tensor, Tensor]]:
    """The points as they finish, with their gaps and the rounding errors of those.

    An iteration has a fixed cost, so the last few points of each part wait and are then iterated together.
    """
    starts = iter(starts)
    pending: list[_Iterate] = []
    waiting: list[_Iterate] = []
    while True:
        if not pending and (start := next(starts, None)) is not None:
            pending.append(start)
        if waiting and (not pending or sum(part.size() for part in waiting) > 1 / 2):
            pending, waiting = [*pending, _merge(waiting)], []
        if not pending:
            return
        state = pending.pop()
        while len(state):
            while len(state) > 1 and state.size() > 1:
                state, other = state.halves()
                pending.append(other)
            state = yield from _iterate(problem, state)
            if 0 < state.size() < 1 / 4 and (pending or start is not None):
                waiting.append(state)
                break


def _iterate(
    problem: HopfProblem, state: _Iterate
) -> Generator[tuple[_Iterate, Tensor, Tensor], None, _Iterate]:
    """Yields the points that have finished, and returns the others a step further on."""
    foot = state.x - state.slope
    best, winner = max_plus(foot, problem.points, problem.gamma, return_indices=True)
    level = dot(state.momentum, foot) - state.cost(problem)
    gap, noise = best - level, problem.rounding(state.x, state.slope, level)
    aim = problem.aim(state.aim, state.momentum, state.slope)
    going = (gap > torch.maximum(aim, noise)) & (state.retries < _MOST_RETRIES)
    going &= state.steps < 50 + 12 * state.index.shape[1]
    if not going.all():
        rest = (~going).nonzero()[:, 0]
        yield state[rest], gap[rest], noise[rest]
        rest = going.nonzero()[:, 0]
        state = state[rest]
        foot, winner, level, gap, noise = (a.index_select(0, rest) for a in (foot, winner, level, gap, noise))
    if len(state):
        corners, scores = _admit(problem, state, foot, winner, level, gap)
        _step(problem, state, corners, scores, noise)
        state.steps = state.steps + 1
    return state


def _admit(
    problem: HopfProblem, state: _Iterate, foot: Tensor, winner: Tensor, level: Tensor, gap: Tensor
) -> tuple[Tensor, Tensor]:
    """Add the winner to each point's neurons, if the next step would raise its weight.

    Returns the neurons [B, K, d] and their scores at the foot above the mean, [B, K]: the gradient.
    """
    used = state.weights > 0
    new = ~((state.index == winner[:, None]) & used).any(1)
    lightest, place = state.weights.min(1, keepdim=True)
    full = lightest[:, 0] > 0
    count, width = state.index.shape
    if width < min(len(problem.points), foot.shape[1] + 2) and (new & full).any():
        state.widen(width + 1)
        place, width = place.masked_fill(full[:, None], width), width + 1
    else:
        new &= ~full
    state.index = state.index.scatter(
        1, place, winner[:, None].where(new[:, None], state.index.gather(1, place))
    )
    corners = problem.points.index_select(0, state.index.flatten()).view(count, width, -1)
    scores = apply(corners, foot) - problem.gamma.take(state.index) - level[:, None]
    if not new.any():
        return corners, scores

    edge = problem.points.index_select(0, winner) - state.momentum
    bend = (problem.tangent(state.momentum.add(edge, alpha=_PROBE), state.times)[1] - state.slope) / _PROBE
    coupling = apply(corners, bend) - dot(state.momentum, bend)[:, None]
    response = apply(state.inverse, coupling)
    # The direction towards the winner that is conjugate to the face, and the curvature along it.
    direction = (-state.weights - response).scatter_add_(1, place, torch.ones_like(lightest))
    along_edge = dot(edge, bend).abs()
    curvature = (along_edge - dot(coupling, response)).abs() + 1e-10 * along_edge + 1e-7 * gap
    new &= dot(direction, scores) > 0.1 * gap
    state.inverse.addcmul_((direction * (new / curvature)[:, None])[:, :, None], direction[:, None])
    return corners, scores


def _step(problem: HopfProblem, state: _Iterate, corners: Tensor, scores: Tensor, noise: Tensor) -> None:
    step = apply(state.inverse, scores)
    step -= state.weights * step.sum(1, keepdim=True)
    rise = dot(step, scores)
    fall, blocker = (step / state.weights).nan_to_num_(0, 0, -torch.inf).min(1)
    limit = 1 / (-fall).clamp_min(1e-100)
    move = embedding_bag(state.index, problem.points, per_sample_weights=step, mode="sum")
    length, energy, slope, retries = _search(problem, state, move, rise, limit, noise)

    change = slope - state.slope
    change = apply(corners, change) - dot(state.momentum, change)[:, None]
    _update_inverse(state.inverse, step * length[:, None], change, rise * length)

    blocked = length >= limit
    weights = state.weights.addcmul(length[:, None], step)
    weights.scatter_(1, blocker[:, None], weights.gather(1, blocker[:, None]) * ~blocked[:, None])
    leaving = (weights <= 4 * EPS * state.weights) & (step != 0)
    state.weights, state.momentum = (
        weights.masked_fill_(leaving, 0),
        state.momentum.addcmul(length[:, None], move),
    )
    state.energy, state.slope, state.retries = energy, slope, 0.85 * state.retries + retries
    while leaving.any():
        _release(state.inverse, leaving)


def _search(
    problem: HopfProblem, state: _Iterate, move: Tensor, rise: Tensor, limit: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A length at which the objective's slope along `move` has halved, or the limit if it rises that far.

    Returns it with t H and the gradient there, and the number of retries. At a kink the slope jumps over the
    target, and the last length at which the objective still rose is returned.
    """
    length, energy, slope = torch.zeros_like(rise), state.energy.clone(), state.slope.clone()
    retries = torch.zeros_like(rise)
    rows = (rise > 0).nonzero()[:, 0]
    trial, low, high = limit[rows].clamp_max(1), length[rows], length[rows] + torch.inf
    rise_low, rise_high = rise[rows], -rise[rows]
    for attempt in range(_TRIALS):
        if len(rows) == 0:
            break
        at = slice(None) if len(rows) == len(rise) else rows
        value, tangent = problem.tangent(
            state.momentum[at].addcmul(trial[:, None], move[at]), state.times[at]
        )
        left = rise[at] - dot(tangent - state.slope[at], move[at])
        gain = trial * (rise[at] + dot(state.slope[at], move[at])) - (value - state.energy[at])
        rising = left >= 0
        done = (left.abs() <= 0.5 * rise[at]) & (rising | (gain >= -noise[at])) | rising & (
            trial >= limit[at]
        )
        take = done | rising
        length[at], energy[at] = trial.where(take, length[at]), value.where(take, energy[at])
        slope[at], retries[at] = tangent.where(take[:, None], slope[at]), float(attempt)

        low, rise_low = trial.where(rising, low), left.where(rising, rise_low)
        high, rise_high = high.where(rising, trial), rise_high.where(rising, left)
        secant = (rise_low / (rise_low - rise_high)).clamp(0.2 if attempt else 1e-6, 0.8)
        further = torch.minimum(trial * (rise[at] / (rise[at] - left)).abs().clamp(2, 1e3), limit[at])
        trial = further.where(high == torch.inf, low + secant * (high - low))
        rest = (~done).nonzero()[:, 0]
        rows, trial, low, high, rise_low, rise_high = (
            a[rest] for a in (rows, trial, low, high, rise_low, rise_high)
        )
    return length, energy, slope, retries


def _update_inverse(inverse: Tensor, step: Tensor, change: Tensor, rise: Tensor) -> None:
    """The BFGS update, for a step that changed the gradient of t H by `change`."""
    response = apply(inverse, change)
    curvature, expected = dot(step, change), dot(response, change)
    # Skip the update where H is flat along the step, as it would be all rounding, or where it is negligible.
    useful = (curvature > 1e-4 * rise) & ((expected - curvature).abs() > 1e-4 * curvature)
    if useful.any():
        scale = (1 / curvature).where(useful, 0)[:, None]
        half = (step * ((1 + expected[:, None] * scale) / 2) - response) * scale
        inverse.addcmul_(half[:, :, None], step[:, None]).addcmul_(step[:, :, None], half[:, None])


def _release(inverse: Tensor, leaving: Tensor) -> None:
    """Free one of each row's leaving places: restrict the inverse to steps that leave its weight at 0."""
    rows = leaving.any(1).nonzero()[:, 0]
    place = leaving[rows].max(1).indices
    column, pivot = inverse[rows, place], inverse[rows, place, place]
    scaled = column * (1 / pivot).where(pivot > 0, 0)[:, None]
    inverse.index_add_(0, rows, scaled[:, :, None] * column[:, None], alpha=-1)
    inverse[rows, place] = 0
    inverse[rows, :, place] = 0
    leaving[rows, place] = False
