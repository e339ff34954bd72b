"""Many small linear programs over the weights of the neurons, solved by HiGHS.

An optimum rests on at most r + 1 of the m neurons, where r is the number of constraints. Each program
therefore starts from a few near its target and takes in others only while that lowers its cost (column
generation), and a block of programs goes to HiGHS as one problem, which shares the cost of the call.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hjtorch._inputs.chunks import MEMORY_BUDGET

# HiGHS ignores entries below 1e-9 and accepts residuals of that size, so rows are multiplied by this.
_MAGNIFY = 1e3
# The second tolerance is tried if nearly degenerate neurons make HiGHS fail at the first.
_FEASIBILITY = (1e-8, 1e-6)
_LARGEST = 1e9
_IMPROVEMENT = 1e-11


class Optimum(NamedTuple):
    weights: np.ndarray  # [B, m], each row in the simplex
    slopes: np.ndarray  # [B, r], the derivative of the cost in the target
    reduced_costs: np.ndarray  # [B, m], zero on every neuron that some optimum uses


def blocks(indices: np.ndarray, neurons: int, task: str) -> Iterator[np.ndarray]:
    """Split `indices` into blocks of programs, and show progress once they take over two seconds."""
    from tqdm.auto import tqdm

    size = max(1, min(32, MEMORY_BUDGET // (8 * neurons)))
    with tqdm(total=len(indices), desc=task, unit=" programs", delay=2, leave=False) as progress:
        for start in range(0, len(indices), size):
            block = indices[start : start + size]
            yield block
            progress.update(len(block))


def minimise(
    points: np.ndarray,
    cost: np.ndarray,
    targets: np.ndarray,
    allowed: np.ndarray,
    start: np.ndarray,
    penalties: np.ndarray | None = None,
) -> Optimum:
    """For each target, minimise <alpha, cost> over the simplex subject to alpha @ points = target.

    points [m, r], cost [m], targets [B, r]. The masks [B, m] say which neurons a program may use, and
    which it starts from; those must be able to reach the target, unless `penalties` [2, r] gives the
    price of overshooting and of undershooting each coordinate.
    """
    rank = points.shape[1]
    points, cost = points.clip(-_LARGEST, _LARGEST), cost.clip(-_LARGEST, _LARGEST)
    targets = targets.clip(-_LARGEST, _LARGEST)
    distances = np.square(points).sum(1) - 2 * targets @ points.T
    chosen = start | _smallest(np.where(allowed, distances, np.inf), 3 * (rank + 1))
    result = Optimum(np.zeros(chosen.shape), np.zeros(targets.shape), np.zeros(chosen.shape))
    pending = np.arange(len(targets))
    while len(pending):
        weights, slopes, offsets = _restricted(points, cost, targets[pending], chosen[pending], penalties)
        reduced = cost - slopes @ points.T + ((slopes * targets[pending]).sum(1) - offsets)[:, None]
        for whole, part in zip(result, (weights, slopes, reduced), strict=True):
            whole[pending] = part
        useful = allowed[pending] & ~chosen[pending] & (reduced < -_IMPROVEMENT)
        chosen[pending] |= _smallest(np.where(useful, reduced, np.inf), 2 * (rank + 1))
        pending = pending[useful.any(1)]
    return result


def nearest(
    points: np.ndarray, targets: np.ndarray, allowed: np.ndarray, rays: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The relative distance [B] from each target to the hull of its allowed points, and the weights [B, m].

    In the last `rays` coordinates the hull extends upwards without end.
    """
    distance, weights = np.full(len(targets), np.inf), np.zeros(allowed.shape)
    rows = allowed.any(1)
    penalties = np.ones((2, points.shape[1]))
    penalties[1, points.shape[1] - rays :] = 0
    targets, allowed = targets[rows], allowed[rows]
    free = np.zeros(len(points))
    weights[rows] = minimise(points, free, targets, allowed, np.zeros_like(allowed), penalties).weights
    miss = (weights[rows] @ points - targets) / (1 + np.abs(targets))
    distance[rows] = np.maximum(miss * penalties[0], -miss * penalties[1]).max(1)
    return distance, weights


def _smallest(values: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` smallest finite values in each row."""
    count = min(count, values.shape[1])
    mask = np.zeros(values.shape, dtype=bool)
    np.put_along_axis(mask, np.argpartition(values, count - 1, axis=1)[:, :count], True, axis=1)
    return mask & np.isfinite(values)


def _restricted(
    points: np.ndarray,
    cost: np.ndarray,
    targets: np.ndarray,
    chosen: np.ndarray,
    penalties: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Solve the programs on their chosen neurons. Returns the weights and the two kinds of multiplier."""
    from scipy import sparse
    from scipy.optimize import linprog

    count, rank = targets.shape
    program, neuron = chosen.nonzero()
    columns = np.column_stack([points[neuron] - targets[program], np.ones(len(neuron))]) * _MAGNIFY
    rows = program[:, None] * (rank + 1) + np.arange(rank + 1)
    starts = np.arange(len(neuron) + 1) * (rank + 1)
    matrix = sparse.csc_array((columns.ravel(), rows.ravel(), starts), (count * (rank + 1), len(neuron)))
    costs = cost[neuron] * _MAGNIFY
    if penalties is not None:
        slack = np.eye(rank + 1, rank) * _MAGNIFY
        matrix = sparse.hstack([matrix, sparse.kron(sparse.identity(count), np.hstack([-slack, slack]))])
        costs = np.concatenate([costs, np.tile(penalties.ravel() * _MAGNIFY, count)])
    right = np.tile(np.eye(rank + 1)[-1] * _MAGNIFY, count)
    for tolerance in _FEASIBILITY:
        options = {"primal_feasibility_tolerance": tolerance, "dual_feasibility_tolerance": tolerance}
        answer = linprog(costs, A_eq=matrix, b_eq=right, options=options | {"presolve": False})
        if answer.success:
            break
    else:
        if count > 1:
            parts = [_restricted(points, cost, targets[[i]], chosen[[i]], penalties) for i in range(count)]
            weights, slopes, offsets = map(np.concatenate, zip(*parts, strict=True))
            return weights, slopes, offsets
        if penalties is None:
            # Rounding has put the target just outside a face of the hull, so allow a miss at a high cost.
            steep = 1e4 * (1 + np.abs(cost[neuron]).max())
            return _restricted(points, cost, targets, chosen, np.full((2, rank), steep))
        raise ArithmeticError(f"HiGHS could not solve a linear program over the neurons: {answer.message}")
    weights = np.zeros(chosen.shape)
    weights[program, neuron] = answer.x[: len(neuron)].clip(0)
    multipliers = answer.eqlin.marginals.reshape(count, rank + 1)
    return weights / weights.sum(1, keepdims=True), multipliers[:, :-1], multipliers[:, -1]
