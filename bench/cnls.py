"""Convex non-parametric least squares (CNLS) for an increasing concave function, solved by Clarabel.

Each sample has a fitted value f_i and a slope b_i >= 0, with f_j <= f_i + <b_i, x_j - x_i> for every pair.
The prediction is the least of those tangent planes. `cvxreg` and `pystoned` pose the same program.
"""

from collections.abc import Callable

import clarabel
import numpy as np
import torch
from scipy import sparse
from scipy.spatial import KDTree

# The samples do not determine the outermost slopes. This penalty picks the smallest, which predict best.
RIDGE = 1e-6


def _solve(x: np.ndarray, y: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values and slopes, under the constraints of these `pairs` (i, j) alone."""
    (count, n), (i, j) = x.shape, pairs.T
    entries = np.column_stack([np.ones(len(i)), -np.ones(len(i)), x[i] - x[j]])
    columns = np.column_stack([j, i, count + n * i[:, None] + np.arange(n)])
    starts = (n + 2) * np.arange(len(i) + 1)
    concave = sparse.csr_array((entries.ravel(), columns.ravel(), starts), (len(i), count * (n + 1)))
    increasing = -sparse.eye_array(count * n, count * (n + 1), k=count)
    matrix = sparse.vstack([concave, increasing], format="csc")
    squares = sparse.diags_array(np.r_[np.ones(count), np.full(count * n, RIDGE)], format="csc")
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_threads = False, torch.get_num_threads()
    linear, cones = np.r_[-y, np.zeros(count * n)], [clarabel.NonnegativeConeT(matrix.shape[0])]
    solver = clarabel.DefaultSolver(squares, linear, matrix, np.zeros(matrix.shape[0]), cones, settings)
    found = np.array(solver.solve().x)
    return found[:count], found[count:].reshape(count, n)


def cnls(x: np.ndarray, y: np.ndarray, all_pairs: bool = False) -> Callable[[np.ndarray], np.ndarray]:
    """The predictor. Unless `all_pairs`, constraints are added as they are violated, which is quicker."""
    mean, scale, level, unit = x.mean(0), x.std(0), y.mean(), y.std()
    x, y, rows = (x - mean) / scale, (y - level) / unit, np.arange(len(x))
    neighbours = KDTree(x).query(x, len(x) if all_pairs else 4 * x.shape[1] + 3)[1][:, 1:]
    pairs = np.column_stack([rows.repeat(neighbours.shape[1]), neighbours.ravel()])
    while True:
        values, slopes = _solve(x, y, pairs)
        intercepts = values - (slopes * x).sum(1)
        violations = values - intercepts[:, None] - slopes @ x.T
        by_row, by_column = violations.argmax(1), violations.argmax(0)
        worst = np.r_[np.column_stack([rows, by_row]), np.column_stack([by_column, rows])]
        more = np.unique(np.r_[pairs, worst[violations[tuple(worst.T)] > 1e-5]], axis=0)
        if violations.max() < 1e-3 or len(more) == len(pairs):
            return lambda new: level + unit * ((new - mean) / scale @ slopes.T + intercepts).min(1)
        pairs = more
