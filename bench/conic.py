"""Hopf's formula for the modules of hjtorch.convex as a conic program for Clarabel."""

import math

import clarabel
import numpy as np
from scipy import sparse

from hjtorch import convex

DUAL_ORDER = {1: math.inf, 2: 2, math.inf: 1}


def array(tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def matrix_of(function, dim: int) -> np.ndarray:
    matrix = getattr(function, "matrix", None)
    matrix = np.ones(dim) if matrix is None else array(matrix)
    return matrix if matrix.ndim == 2 else np.diag(np.broadcast_to(matrix, dim))


class Program:
    """A program that is set up once, and then updated for each x and t > 0.

    An affine expression is a matrix whose columns stand for x, t, 1 and then the variables. The program is
    over the control, or with `dual` over the momentum, which needs a squared norm with a square matrix as the
    data.
    """

    def __init__(self, initial, hamiltonian, dim: int, *, dual: bool = False, accuracy: float = 1e-8) -> None:
        a, m = matrix_of(initial, dim), matrix_of(hamiltonian, dim)
        self.basis, self.used = np.eye(4 + 2 * (dim + len(a) + len(m)) + 4), dim + 2
        self.x, self.t, self.one = self.basis[:dim], self.basis[dim], self.basis[dim + 1]
        self.rows, self.cones, self.dual, self.squares_last = [self.basis[:0]], [], dual, False
        self.squared, self.linear, self.timed = self.basis[:0], 0 * self.one, 0 * self.one
        (self._over_momenta if dual else self._over_controls)(initial, hamiltonian, a, m)

        data, own, rows = slice(dim + 2), slice(dim + 2, self.used), np.vstack(self.rows)
        self.offsets, self.constant = rows[:, data], self.linear[data]
        self.residual, gains = self.squared[:, data], self.squared[:, own]
        self.costs = gains.T @ self.residual
        self.costs[:, -1] += self.linear[own]
        self.curvature, self.timed = gains.T @ gains, self.timed[own]
        if dual:
            self.costs[:dim, :dim] -= np.eye(dim)
            self.costs[:, dim] += self.timed
        self.in_time = not dual and self.timed.any()
        settings = clarabel.DefaultSettings()
        settings.verbose = settings.presolve_enable = False
        settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = accuracy
        self.solver = clarabel.DefaultSolver(
            self._curvature(1.0), self.costs.sum(1), sparse.csc_matrix(-rows[:, own]), self.offsets.sum(1),
            self.cones, settings,
        )  # fmt: skip

    def __call__(self, x: np.ndarray, t: float) -> float:
        data = np.append(x, (t, 1.0))
        changes = {"P": self._curvature(t)} if self.in_time else {}
        self.solver.update(q=self.costs @ data, b=self.offsets @ data, **changes)
        value = self.solver.solve().obj_val
        if self.dual:
            return -value
        value += self.constant @ data + np.square(self.residual @ data).sum() / 2
        return value**2 / 2 if self.squares_last else value

    def _over_controls(self, initial, hamiltonian, a: np.ndarray, m: np.ndarray) -> None:
        control, is_norm = self._variables(len(m)), isinstance(hamiltonian, convex.Norm)
        if is_norm:
            self._bound(control, DUAL_ORDER[hamiltonian.ord], self.t)
        elif hamiltonian.ord == 2:
            self.timed = control.sum(0)
        else:
            self.timed = self._variables(1)[0]
            self._bound(control, DUAL_ORDER[hamiltonian.ord], self.timed)
        foot = self.x - m.T @ control
        if isinstance(initial, convex.SquaredNorm) and initial.ord == 2:
            self.squared = a @ foot
            return
        self.linear = level = self._variables(1)[0]
        if isinstance(initial, convex.Polytope):
            self._nonnegative(level - array(initial.A) @ foot + np.outer(array(initial.b), self.one))
        elif isinstance(initial, convex.Box):
            for sign, bounds in (1, initial.upper), (-1, initial.lower):
                bounds = np.broadcast_to(array(bounds), len(foot))
                finite = np.isfinite(bounds)
                self._nonnegative(level - sign * (foot[finite] - np.outer(bounds[finite], self.one)))
        elif isinstance(initial, convex.Ball | convex.Ellipsoid):
            self._bound(a @ (foot - np.outer(array(initial.center), self.one)), 2, level)
            self.linear = level - self.one * (array(initial.radius) if hasattr(initial, "radius") else 1)
        else:
            self._bound(a @ foot, initial.ord, level)
            self.squares_last = is_norm and isinstance(initial, convex.SquaredNorm)
            if isinstance(initial, convex.SquaredNorm) and not is_norm:
                self.squared, self.linear = level[None], 0 * level

    def _over_momenta(self, initial, hamiltonian, a: np.ndarray, m: np.ndarray) -> None:
        momentum, self.timed = self._variables(len(a)), self._variables(1)[0]
        self._bound(m @ momentum, hamiltonian.ord, self.timed)
        self.squared = weights = np.linalg.inv(a).T @ momentum
        if initial.ord != 2:
            self.squared = self._variables(1)
            self._bound(weights, DUAL_ORDER[initial.ord], self.squared[0])

    def _variables(self, count: int) -> np.ndarray:
        self.used += count
        return self.basis[self.used - count : self.used]

    def _bound(self, vector: np.ndarray, order: float, level: np.ndarray) -> None:
        """Require that the norm of the vector is at most the level."""
        if order == 2:
            self.rows += [level, vector]
            self.cones.append(clarabel.SecondOrderConeT(1 + len(vector)))
            return
        sizes = self._variables(len(vector)) if order == 1 else level
        self._nonnegative(np.vstack([sizes - vector, sizes + vector]))
        if order == 1:
            self._nonnegative((level - sizes.sum(0))[None])

    def _nonnegative(self, rows: np.ndarray) -> None:
        self.rows.append(rows)
        self.cones.append(clarabel.NonnegativeConeT(len(rows)))

    def _curvature(self, t: float) -> sparse.csc_matrix:
        return sparse.csc_matrix(np.triu(self.curvature + self.in_time * np.diag(self.timed) / t))
