"""The geometry of a polytope A x <= b: whether it is empty, flat or bounded, its centre and its vertices.

Linear programs make the decisions, on rescaled data so that the units do not matter. The results carry
derivatives in A and b.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad


def _minimise(cost: Tensor, A: Tensor, b: Tensor, bounds: Any) -> Any:
    """scipy's result, whose `status` is 0 if solved, 2 if infeasible and 3 if unbounded."""
    from scipy.optimize import linprog

    options = {"presolve": False, "primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9}
    result = linprog(*(a.detach().numpy() for a in (cost, A, b)), bounds=bounds, options=options)
    if result.status not in (0, 2, 3):
        raise ArithmeticError(
            f"A polytope must be well enough scaled to find a point in it, but: {result.message} Remove "
            "faces that nearly repeat others."
        )
    return result


def _scales(A: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Factors for the rows [m] and units for x [n], with which the entries of A and b are near 1."""
    sizes = torch.cat([A, b[:, None]], 1).detach().abs()
    rows, columns = torch.ones_like(sizes[:, :1]), sizes.amax(0)
    columns = 1 / columns.where(columns > 0, 1)
    for _ in range(8):
        rows = (sizes * columns).sum(1, keepdim=True)
        rows = 1 / rows.where(rows > 0, 1)
        columns = (sizes * rows).amax(0)
        columns = 1 / columns.where(columns > 0, 1)
    return rows[:, 0] * columns[-1], columns[:-1] / columns[-1]


def inner_point(A: Tensor, b: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """A point [n] of the polytope, and the faces [m] that hold all of it. The point is off all the others."""
    rows, units = _scales(A, b)
    count, dim = A.shape
    # Enlarge the polytope until each slack that can be positive is 1.
    constraints = torch.cat([rows[:, None] * A * units, -(rows * b)[:, None], torch.ones_like(b).diag()], 1)
    bounds = [(None, None)] * dim + [(1, 1e9)] + [(0, 1)] * count
    result = _minimise(pad(-torch.ones_like(b), (dim + 1, 0)), constraints, torch.zeros_like(b), bounds)
    if result.status:
        raise ValueError(f"{name} must not be empty, but no point satisfies all its {count} inequalities.")
    solution = b.new_tensor(result.x)
    return units * solution[:dim] / solution[dim], solution[dim + 1 :] < 0.5


def least_value(A: Tensor, b: Tensor) -> Tensor:
    """The least value of max(A x - b), which may be -infinity."""
    scale = b.detach().abs().max().clamp_min(1e-300) if b.any() else 1.0
    lengths = vector_norm(A.detach(), dim=0)
    units = 1 / lengths.where(lengths > 0, 1)
    cost = pad(b.new_ones(1), (A.shape[1], 0))
    result = _minimise(cost, pad(A * units, (0, 1), value=-1), b / scale, (None, None))
    if result.status:
        return b.new_tensor(-math.inf)
    return -b.new_tensor(result.ineqlin.marginals) @ (A @ (scale * units * b.new_tensor(result.x[:-1])) - b)


def normal_form(A: Tensor, b: Tensor, center: Tensor, flat: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """center, axes and normals with which the set is {center + axes w : normals w <= 1}. None if unbounded.

    The centre is the analytic one, so the normals sum to 0. The axes make their outer products sum to I.
    There are as many axes as the set has dimensions. The search starts from the results of `inner_point`.
    """
    rows, units = _scales(A, b)
    A, b, center = rows[:, None] * A * units, rows * b, center / units
    axes = torch.ones_like(center).diag()
    if flat.any():
        equations = A[flat].detach()
        inverse, rank = (
            torch.linalg.pinv(equations, rtol=1e-10),
            torch.linalg.matrix_rank(equations, rtol=1e-10),
        )
        axes = torch.linalg.svd(equations).Vh[rank:].T
        center, axes = center + inverse @ (b[flat] - A[flat] @ center), axes - inverse @ A[flat] @ axes
    normals = A[~flat] @ axes / (b - A @ center)[~flat, None]
    if axes.shape[1] == 0:
        return units * center, units[:, None] * axes, normals
    if not _bounded(normals.detach()):
        return None

    # Newton's method on the logarithmic barrier. The last two steps are whole, and carry the derivatives.
    whole = 0
    while whole < 3:
        normals, root = torch.linalg.qr(normals)
        axes, step = torch.linalg.solve_triangular(root, axes, upper=True, left=False), -normals.sum(0)
        length = float(vector_norm(step.detach()))
        step = step / (1 + length) if length > 0.25 else step
        center, normals = center + axes @ step, normals / (1 - normals @ step)[:, None]
        whole += not length > 1e-6
    return units * center, units[:, None] * axes, normals


def _bounded(normals: Tensor) -> bool:
    """Whether every direction meets a face."""
    lengths = vector_norm(normals, dim=1, keepdim=True)
    count, dim = (normals := normals / lengths.where(lengths > 0, 1)).shape
    if count <= dim or torch.linalg.matrix_rank(normals) < dim:
        return False
    normals = torch.linalg.qr(normals).Q
    return _minimise(normals.sum(0), normals, normals.new_zeros(count), (-1, 1)).fun > -1e-6


def most_vertices(faces: int, dim: int) -> int:
    """McMullen's bound on the number of vertices."""
    return math.comb(faces - (dim + 1) // 2, dim // 2) + math.comb(faces - dim // 2 - 1, (dim - 1) // 2)


def vertices(normals: Tensor) -> Tensor:
    """The vertices [v, n] of the bounded polytope normals w <= 1."""
    from scipy.spatial import HalfspaceIntersection

    if normals.shape[1] == 1:
        return 1 / torch.stack([normals.min(), normals.max()])[:, None]
    fixed = normals.detach()
    found = HalfspaceIntersection(pad(fixed, (0, 1), value=-1).numpy(), torch.zeros_like(fixed[0]).numpy())
    corners = fixed.new_tensor(found.intersections)
    if not normals.requires_grad:
        return corners
    touching = (corners @ fixed.T > 1 - 1e-9)[..., None]
    return corners + (torch.linalg.pinv(touching * fixed) @ (1 - corners @ normals.T)[..., None])[..., 0]
