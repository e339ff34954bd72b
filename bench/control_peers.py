"""The convex solvers that bench/control.py times, each in its fastest form for a box of controls."""

from collections.abc import Callable, Iterator

import numpy as np
import scipy.linalg
import scipy.sparse as sparse

Solver = Callable[[np.ndarray], np.ndarray]  # From the free end point to the controls.


def condense(A: np.ndarray, B: np.ndarray, length: float, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The end point is transition x + effects u."""
    n, k = B.shape
    step = scipy.linalg.expm(length * np.block([[A, B], [np.zeros((k, n + k))]]))
    powers = [np.linalg.matrix_power(step[:n, :n], j) for j in range(steps + 1)]
    return powers[-1], np.hstack([power @ step[:n, n:] for power in powers[-2::-1]])


def peers(G: np.ndarray, ball: bool) -> Iterator[tuple[str, Solver]]:
    """Each is set up once. The variables are u, the end point y and, for a box, the value.

    For a ball they minimise |y|^2, which has the same minimiser. Clarabel also gets the cone itself.
    """
    import clarabel
    import daqp
    import highspy
    import osqp
    import piqp

    n, count = G.shape
    size = count + n + (not ball)
    P = sparse.diags(np.r_[np.zeros(count), np.full(size - count, float(ball))], format="csc")
    c = np.eye(size)[-1] * (not ball)
    equal = sparse.csc_matrix(np.hstack([-G, np.eye(n, size - count)]))
    faces = np.hstack([np.zeros((2 * n, count)), np.vstack([np.eye(n), -np.eye(n)]), -np.ones((2 * n, 1))])
    faces = sparse.csc_matrix((0, size) if ball else faces)
    upper, zeros = np.r_[np.ones(count), np.full(size - count, np.inf)], np.zeros(faces.shape[0])

    for accuracy in 1e-7, 1e-9, 1e-13:
        interior = piqp.SparseSolver()
        interior.settings.eps_abs = interior.settings.eps_duality_gap_abs = accuracy
        interior.settings.eps_rel = interior.settings.eps_duality_gap_rel = accuracy
        interior.setup(P, c, equal, np.zeros(n), faces, zeros - np.inf, zeros, -upper, upper)

        def by_piqp(z: np.ndarray, solver: piqp.SparseSolver = interior) -> np.ndarray:
            solver.update(b=z)
            solver.solve()
            return solver.result.x[:count]

        yield f"PIQP {accuracy:g}", by_piqp

    settings = clarabel.DefaultSettings()
    settings.verbose, settings.presolve_enable = False, False
    width, limits = count + 1, np.ones(2 * count)
    rows = [np.eye(count, width), -np.eye(count, width)]
    ends, value = np.hstack([G, np.zeros((n, 1))]), np.eye(width)[-1]
    rows += [-value, -ends] if ball else [ends - value, -ends - value]
    cones = [clarabel.NonnegativeConeT(2 * count + 2 * n * (not ball))]
    cones += [clarabel.SecondOrderConeT(n + 1)] * ball
    matrix = sparse.csc_matrix(np.vstack(rows))
    conic = clarabel.DefaultSolver(
        sparse.csc_matrix((width, width)), value, matrix, np.ones(matrix.shape[0]), cones, settings
    )

    def by_clarabel(z: np.ndarray) -> np.ndarray:
        conic.update(b=np.concatenate([limits, [0], z] if ball else [limits, -z, z]))
        return np.array(conic.solve().x[:count])

    yield "Clarabel", by_clarabel

    active, infinite = daqp.Model(), np.full(2 * n, -1e30)
    bounds = np.r_[np.ones(count), 1e30]
    if ball:
        active.setup(
            G.T @ G + 1e-9 * np.eye(count), np.zeros(count), np.zeros((0, count)), bounds[:-1], -bounds[:-1]
        )
    else:
        active.setup(
            1e-8 * np.eye(width), value, np.vstack(rows[2:]), np.r_[bounds, zeros], np.r_[-bounds, infinite]
        )

    def by_daqp(z: np.ndarray) -> np.ndarray:
        active.update(f=z @ G) if ball else active.update(bupper=np.concatenate([bounds, -z, z]))
        return active.solve()[0][:count]

    yield "DAQP", by_daqp

    splitting = osqp.OSQP()
    high, low = np.r_[np.ones(count), zeros], np.r_[-np.ones(count), zeros - np.inf]
    constraints = sparse.vstack([equal, sparse.eye(count, size), faces], format="csc")
    options = {"verbose": False, "eps_abs": 1e-7, "eps_rel": 1e-7, "polishing": False, "time_limit": 0.05}
    splitting.setup(P, c, constraints, np.r_[np.zeros(n), low], np.r_[np.zeros(n), high], **options)

    def by_osqp(z: np.ndarray) -> np.ndarray:
        splitting.update(l=np.concatenate([z, low]), u=np.concatenate([z, high]))
        return splitting.solve(raise_error=False).x[:count]

    yield "OSQP", by_osqp

    if not ball:  # Its simplex method starts from the last basis.
        simplex, matrix = highspy.Highs(), sparse.csr_matrix(np.vstack(rows[2:]))
        simplex.silent()
        simplex.addVars(width, -bounds, bounds)
        simplex.changeColCost(count, 1.0)
        simplex.addRows(2 * n, infinite, zeros, matrix.nnz, matrix.indptr[:-1], matrix.indices, matrix.data)
        index = np.arange(2 * n, dtype=np.int32)

        def by_highs(z: np.ndarray) -> np.ndarray:
            simplex.changeRowsBounds(2 * n, index, infinite, np.concatenate([-z, z]))
            simplex.run()
            return np.array(simplex.getSolution().col_value[:count])

        yield "HiGHS", by_highs
