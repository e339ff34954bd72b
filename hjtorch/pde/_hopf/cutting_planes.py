"""Hopf's formula where H has kinks: cutting planes under the dual simplex method, for many points at once.

Replacing t H by the largest of a few tangent planes makes Hopf's formula a linear program in the weights a
and a height w. A basis is k neurons and k planes, k <= d + 1, with the equations

    sum_i a_i = 1,    <v_r, sum_i a_i p_i> - w = c_r  for each plane r.

Its multipliers mix the planes into one, so every basis gives an upper bound. Each pivot lowers it, by
removing a negative weight or else by adding a tangent plane. A piecewise linear H is solved exactly.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hjtorch._inputs.chunks import budget
from hjtorch.functional import max_plus
from hjtorch.pde._hopf.problem import EPS, HopfProblem, Maximiser, Rows, apply, combine, dot

# The basis is inverted afresh after this many pivots.
_REFRESH = 24
# Tangent planes are taken this share of the way from the best momentum so far to that of the basis. That
# needs a third as many pivots as taking them at the basis's momentum.
_REACH = 0.3
# A smaller pivot counts as 0. Duplicate and coplanar neurons give such pivots through rounding.
_PIVOT = 1e-11


@dataclass
class _Basis(Rows):
    rows: Tensor  # [B], the indices of these points
    x: Tensor  # [B, d]
    times: Tensor  # [B, N]
    aim: Tensor  # [B], the ceiling for `HopfProblem.aim`
    deadline: Tensor  # [B], the iteration from which a gap within the aim is final
    upper: Tensor  # [B], the upper bound at the last refresh
    stalls: Tensor  # [B], refreshes in a row that found it no lower
    centre: Tensor  # [B, d], the best momentum so far
    centre_score: Tensor  # [B], <p, x> - J*(p) there
    centre_value: Tensor  # [B], the same less t H
    has_neuron: Tensor  # [B, K]
    index: Tensor  # [B, K]
    corners: Tensor  # [B, K, d], the neurons' p
    scores: Tensor  # [B, K], <p_i, x> - gamma_i
    has_plane: Tensor  # [B, K]
    slopes: Tensor  # [B, K, d], v_r
    offsets: Tensor  # [B, K], c_r
    probes: Tensor  # [B, K, d], where the planes touch
    inverse: Tensor  # [B, 1 + K, 1 + K], from (sum, planes) to (w, weights); zero in free places


class _TangentPlanes(NamedTuple):
    slope: Tensor  # [B, d]
    offset: Tensor  # [B]
    probe: Tensor  # [B, d]


def cut(
    problem: HopfProblem, x: Tensor, times: Tensor, aim: Tensor, start: Maximiser, *, fast: bool
) -> Iterator[tuple[Tensor, Maximiser]]:
    """Answers for sets of rows, from a good momentum for each. Only a point that stalls misses its aim.

    With `fast`, pivots update the inverse, and the iteration goes on for a while after the aim is met: where
    H is curved, the momentum's error is the square root of the gap. Otherwise each basis is inverted afresh.
    """
    count, dim = x.shape
    centre = start.momentum.clone()
    energy, slope = problem.tangent(centre, times)
    index = max_plus(x - slope, problem.points, problem.gamma, return_indices=True)[1]
    corner, yes = problem.points[index], torch.ones_like(index, dtype=torch.bool)
    neuron = yes, index, corner, dot(corner, x) - problem.gamma[index]
    plane = yes, slope, dot(slope, centre) - energy, centre
    rows, never = torch.arange(count, device=x.device), torch.full_like(aim, torch.inf)
    progress = never.clone() if fast else torch.zeros_like(aim), never, torch.zeros_like(aim)
    best = centre, start.value + energy, start.value.clone()
    basis = *(part[:, None].clone() for part in (*neuron, *plane)), x.new_zeros(count, 2, 2)
    state = _Basis(rows, x, times, aim, *progress, *best, *basis)
    pending = [(0, state)]
    while pending:
        iteration, state = pending.pop()
        width = state.index.shape[1]
        if len(state) > 1 and len(state) * max(width * dim, len(problem.points)) > budget(x, iterative=True):
            pending += [(iteration, half) for half in state.halves()]
            continue
        if iteration % _REFRESH == 0 or not fast:
            _invert(state)
        if state.has_neuron.all(1).any():
            _widen(state)
        finished, answer = _iterate(problem, state, iteration, fast)
        if answer is not None:
            yield state.rows[finished], answer
            state = state[~finished]
        if len(state):
            pending.append((iteration + 1, state))


def _widen(state: _Basis) -> None:
    for name in "has_neuron", "index", "scores", "has_plane", "offsets":
        setattr(state, name, pad(getattr(state, name), (0, 1)))
    for name in "corners", "slopes", "probes":
        part = getattr(state, name)
        setattr(state, name, torch.cat([part, part[:, :1]], 1))
    state.inverse = pad(state.inverse, (0, 1, 0, 1))


def _matrix(state: _Basis) -> Tensor:
    matrix = pad(state.slopes @ state.corners.mT, (1, 0, 1, 0))
    matrix[:, 0, 1:], matrix[:, 1:, 0] = 1, -1
    return matrix


def _invert(state: _Basis) -> None:
    """Invert the basis afresh, which clears the rounding that pivots accumulate."""
    planes, neurons = pad(state.has_plane, (1, 0), value=True), pad(state.has_neuron, (1, 0), value=True)
    used = planes[:, :, None] & neurons[:, None]
    free_pairs = ((~planes).cumsum(1) * ~planes)[:, :, None] == ((~neurons).cumsum(1) * ~neurons)[:, None]
    state.inverse = (
        torch.linalg.inv_ex(_matrix(state).where(used, free_pairs)).inverse * used.mT
    ).contiguous()


def _solve(state: _Basis, refinements: int) -> tuple[Tensor, Tensor]:
    """(w, weights), and their multipliers: (the neurons' common score at the foot, shares)."""
    right, objective = pad(state.offsets, (1, 0), value=1), pad(state.scores, (1, 0), value=-1)
    primal, dual = apply(state.inverse, right), combine(objective, state.inverse)
    for _ in range(refinements):
        matrix = _matrix(state)
        primal += apply(state.inverse, right - apply(matrix, primal))
        dual += combine(objective - combine(dual, matrix), state.inverse)
    return primal, dual


def _iterate(
    problem: HopfProblem, state: _Basis, iteration: int, fast: bool
) -> tuple[Tensor, Maximiser | None]:
    """Pivot once. Returns which points had finished before that, and their answers."""
    primal, dual = _solve(state, refinements=0 if fast else 2)
    height, weights, shares = primal[:, 0], primal[:, 1:], _normalised(dual[:, 1:])
    slope = combine(shares, state.slopes)
    scores = torch.addmm(problem.gamma, state.x - slope, problem.points.T, beta=-1)
    best = scores.amax(1)
    upper = best + dot(shares, state.offsets)
    noise = 8 * problem.rounding(state.x, slope, torch.maximum(best.abs(), upper.abs() / 8))
    if iteration % _REFRESH == 0:
        state.stalls = (state.stalls + 1).where(~(upper < state.upper - noise), 0)
        state.upper = torch.fmin(state.upper, upper)
    stalled = state.stalls * _REFRESH > 100 + 10 * weights.shape[1]

    cutting = ~(weights.amin(1) < -1e-12) | stalled
    planes = _TangentPlanes(torch.zeros_like(slope), torch.zeros_like(best), state.centre.clone())
    finished, answer = torch.zeros_like(cutting), None
    rows = cutting.nonzero()[:, 0]
    if len(rows):
        feasible = _normalised(weights[rows])
        momentum = combine(feasible, state.corners[rows])
        value, found = _separate(problem, state, rows, momentum, feasible, height[rows], iteration)
        for whole, part in zip(planes, found, strict=True):
            whole[rows] = part
        gap, aim = upper[rows] - value, problem.aim(state.aim[rows], momentum, slope[rows])
        deadline = state.deadline[rows]
        deadline = state.deadline[rows] = deadline.where(gap > aim, deadline.clamp_max(1.6 * iteration + 8))
        done = (
            ~(gap > torch.maximum(aim.where(deadline <= iteration, 1e-4 * aim), noise[rows])) | stalled[rows]
        )
        if done.any():
            at = rows[done]
            finished[at] = True
            parts = state.index[at], feasible[done], momentum[done], state.probes[at], shares[at]
            action = dot(momentum[done], slope[at]).abs()
            answer = Maximiser(value[done], gap[done], noise[at], action, *parts)

    negative = weights.where(state.has_neuron, torch.inf).argmin(1)
    slacks = scores.neg_().add_((best + noise + 1e-300)[:, None])
    _pivot(problem, state, cutting, planes, negative, shares, slacks)
    return finished, answer


def _normalised(weights: Tensor) -> Tensor:
    weights = weights.clamp_min(0)
    return weights / weights.sum(1, keepdim=True)


def _separate(
    problem: HopfProblem,
    state: _Basis,
    rows: Tensor,
    momentum: Tensor,
    weights: Tensor,
    height: Tensor,
    turn: int,
) -> tuple[Tensor, _TangentPlanes]:
    """The lower bound at the basis's momentum, and a tangent plane that lies above its height there."""
    centre, count = state.centre[rows], len(rows)
    # The basis's momentum lies on a kink. Step slightly off it, so that the subgradient is stable.
    probes = torch.cat([momentum, centre.lerp(momentum, _REACH)]).lerp(problem.interior[turn % 8], 16 * EPS)
    energies, slopes = problem.tangent(probes.nan_to_num(), state.times[rows].repeat(2, 1))
    offsets = dot(slopes, probes) - energies
    own = torch.arange(count, device=rows.device)

    score = dot(weights, state.scores[rows])
    scores = torch.cat([score, state.centre_score[rows].lerp(score, _REACH), state.centre_score[rows]])
    values = torch.cat([scores[: 2 * count] - energies, state.centre_value[rows]])
    pick = own + count * values.view(3, count).argmax(0)
    state.centre[rows] = torch.cat([probes, centre])[pick]
    state.centre_score[rows], state.centre_value[rows] = scores[pick], values[pick]

    excess = (dot(slopes, momentum.repeat(2, 1)) - offsets).view(2, count) - height
    pick = own + count * (excess[1] > 0.05 * excess[0])
    return values[:count], _TangentPlanes(slopes[pick], offsets[pick], probes[pick])


def _pivot(
    problem: HopfProblem,
    state: _Basis,
    cutting: Tensor,
    planes: _TangentPlanes,
    negative: Tensor,
    shares: Tensor,
    slacks: Tensor,
) -> None:
    """Impose a new plane where `cutting`, and elsewhere that the weight in place `negative` be 0.

    As the multiplier of that constraint grows, either a plane's share falls to 0 and it leaves, or another
    neuron ties with the winners at the foot and joins. `slacks` [B, m] is each one's score below theirs.
    """
    every = torch.arange(len(state), device=cutting.device)
    entering = pad(apply(state.corners, planes.slope), (1, 0), value=-1) * cutting[:, None]
    entering[every, negative + 1] -= (~cutting).double()
    rates = combine(entering, state.inverse)
    drift = combine(rates[:, 1:], state.slopes)
    total = rates[:, 1:].abs().sum(1, keepdim=True)
    turn = drift - planes.slope
    # The neurons that stay should remain tied, so their departure from that measures the rounding.
    staying = state.has_neuron.scatter(1, negative[:, None], cutting[:, None])
    floor = 16 * ((rates[:, :1] + apply(state.corners, turn)).abs() * staying).amax(1)
    floor += _PIVOT * ((drift.abs() + planes.slope.abs()) @ problem.extent)
    closing = torch.addmm(rates[:, :1] - floor[:, None], turn, problem.points.T).div_(slacks)
    closing.scatter_(1, state.index.where(state.has_neuron, state.index[every, negative, None]), 0)
    neuron_rate, neuron = closing.max(1)
    plane_rate, plane = ((rates[:, 1:] - _PIVOT * total) / (shares + 64 * EPS)).max(1)
    joins = (neuron_rate > plane_rate) & (state.has_neuron.sum(1) + cutting <= turn.shape[1] + 1)

    free = state.has_neuron.min(1).indices
    corner = problem.points.index_select(0, neuron)
    load = pad(apply(state.slopes, corner), (1, 0), value=1) * joins[:, None]
    load[every, plane + 1] += (~joins).double()
    column = apply(state.inverse, load)
    column[every, free + 1] -= joins.double()
    entering[every, free + 1] = dot(corner, planes.slope)
    column /= dot(entering, column)[:, None]
    plane = state.has_plane.min(1).indices.where(joins, plane)
    state.inverse.addcmul_(column[:, :, None], rates[:, None], value=-1)
    state.inverse[every, :, plane + 1] = column * cutting[:, None]
    state.inverse[every, negative + 1] *= cutting[:, None]

    at = every, free
    state.has_neuron[at], state.index[at], state.corners[at] = joins, neuron, corner
    state.scores[at] = dot(corner, state.x) - problem.gamma[neuron]
    state.has_neuron[every, negative] &= cutting
    at = every, plane
    state.has_plane[at] = cutting
    state.slopes[at], state.offsets[at], state.probes[at] = planes
