"""A preconditioner for the offsets of log-sum-exp layers, as in the dual of semi-discrete transport.

Their Hessian is the Laplacian of a graph of neighbouring neurons, on which plain CG is slow. A layer's
autograd node can estimate it as a matrix, through the node's attribute `offset_hessian`.
"""

from typing import Any

import torch
from torch import Tensor

from hjtorch.optim._graph import edge_of, map_rows, pull_back, trained_inputs
from hjtorch.optim._objective import Objective
from hjtorch.optim._space import Operator, Space, wide

MAX_SIZE = 2048
# Adding a constant to all offsets has no curvature, but has a slope if the masses were normalised in float32.
LEAST_DAMPING = 1e-7  # times the largest curvature
SHIFT = 1e-5  # of the diagonal, for redundant parameters


def estimate(objective: Objective, products: int) -> Tensor | None:
    """G as a matrix, if every parameter acts on offsets and the estimate costs less than these products."""
    space, linearisation = objective.space, objective.linearisation
    if linearisation is None or objective.ranks.count > 1 or space.size > MAX_SIZE:
        return None
    loss = linearisation.head.loss
    nodes: dict[Any, Any] = trained_inputs([edge_of(loss)], space.params)
    layers = {node: node.offset_hessian(node) for node in nodes if hasattr(node, "offset_hessian")}
    if not layers or not all(
        [*nodes[n].values()] == [x.edge] and x.pays(products) for n, x in layers.items()
    ):
        return None
    matrix = objective.weights.new_zeros(space.size, space.size)
    grads = pull_back([loss], [(node, 0) for node in layers], [torch.ones_like(loss)])
    for layer, grad in zip(layers.values(), grads, strict=True):
        if grad is not None:
            matrix += _pull_rows(_pull_rows(layer.estimate(grad), layer, space).T, layer, space)
    return matrix if matrix.isfinite().all() and (matrix.diagonal() > 0).all() else None


def _pull_rows(rows: Tensor, layer: Any, space: Space) -> Tensor:
    """Each row, as a gradient by the layer's offsets, becomes one by the parameters."""
    rows = rows.to(layer.gamma).reshape(-1, *layer.gamma.shape)
    return map_rows(lambda row: space.join(pull_back([layer.edge], space.params, [row])), rows, 256)


def inverse(matrix: Tensor, damping: float, units: Tensor, free: Tensor | None) -> Operator:
    """v ↦ (matrix + λ / units²)⁻¹ v, among the free parameters."""
    shift = wide(damping / units**2 + SHIFT * matrix.diagonal())
    system = wide(matrix if free is None else matrix * free.outer(free)) + shift.diag()
    lower, failed = torch.linalg.cholesky_ex(system)
    lower = system.diagonal().sqrt().diag() if failed else lower
    return lambda vector: torch.cholesky_solve(wide(vector)[:, None], lower)[:, 0].to(vector)
