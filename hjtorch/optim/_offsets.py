"""A preconditioner for the offsets of log-sum-exp layers, as in the dual of semi-discrete transport.

Their Hessian is the Laplacian of a graph of neighbouring neurons, on which plain CG is slow. It is
estimated from the scores that a layer's autograd node gives through its attribute `saved_layer`.
"""

from typing import Any

import torch
from torch import Tensor

from hjtorch.optim._factor import substitute
from hjtorch.optim._graph import edge_of, map_rows, pull_back, trained_inputs
from hjtorch.optim._objective import Objective
from hjtorch.optim._space import Operator, Space, wide

MAX_SIZE = 2048
# Adding a constant to all offsets has no curvature, but has a slope if the masses were normalised in float32.
LEAST_DAMPING = 1e-7  # times the largest curvature
POINTS_PER_NEURON = 16
LEAST_SHARING = 0.2  # the mean of 1 − Σ w² over the sample, below which eps is doubled
MAX_DOUBLINGS = 8
FLOOR = 1e-3  # of the mean of the diagonal, for the neighbours that the sample misses
LEAST_WEIGHT = 0.1  # times the mean weight, which a neuron must have at some point of a chunk
CHUNK = 256  # points
GOLDEN_RATIO = (5**0.5 - 1) / 2
SHIFT = 1e-5  # of the diagonal, for redundant parameters


def estimate(objective: Objective, products: int) -> Tensor | None:
    """G as a matrix, if every parameter acts on offsets and the estimate costs less than these products."""
    space, linearisation = objective.space, objective.linearisation
    if linearisation is None or objective.ranks.count > 1 or space.size > MAX_SIZE:
        return None
    loss = linearisation.head.loss
    nodes: dict[Any, Any] = trained_inputs([edge_of(loss)], space.params)
    layers = {node: node.saved_layer(node) for node in nodes if hasattr(node, "saved_layer")}
    if not layers or not all(
        [*nodes[n].values()] == [x.edge] and _pays(x, products) for n, x in layers.items()
    ):
        return None
    matrix = objective.weights.new_zeros(space.size, space.size)
    grads = pull_back([loss], [(node, 0) for node in layers], [torch.ones_like(loss)])
    for layer, grad in zip(layers.values(), grads, strict=True):
        if grad is not None:
            matrix += _pull_rows(_pull_rows(hessian(layer, grad), layer, space).T, layer, space)
    return matrix if matrix.isfinite().all() and (matrix.diagonal() > 0).all() else None


def _pays(layer: Any, products: int) -> bool:
    """Whether an estimate can be made, in less time than so many products with the Hessian."""
    batches, points, heads, neurons, *_ = layer.sizes
    if batches * heads != 1 or not points or not 1 < neurons <= MAX_SIZE:
        return False
    # Both sides are in nanoseconds a neuron, on one CPU core.
    return (min(points, POINTS_PER_NEURON * neurons) + 8 * neurons) * 12 < products * (points + 4e5 / neurons)


def hessian(layer: Any, grad: Tensor) -> Tensor:
    """Σ |grad| (diag w − w wᵀ) / eps for the softmax weights w, from points drawn in proportion to |grad|."""
    mass, neurons = grad.abs().flatten().to(layer.dtype), layer.sizes.neurons
    rows = torch.arange(count := min(len(mass), POINTS_PER_NEURON * neurons), device=mass.device)
    if count < len(mass):
        sums = mass.cumsum(0)
        rows = torch.searchsorted(sums[:-1], rows.to(sums) * GOLDEN_RATIO % 1 * sums[-1], right=True)
        mass = (sums[-1] / count).expand(count)

    def weights(rows: Tensor, scale: float) -> Tensor:
        scores = layer.scores(rows)
        exponents = scores.sub_(scores.amax(1, keepdim=True)).div_(scale * layer.eps).float()
        return exponents.clamp_min_(-30).softmax(1)  # Subnormal numbers would slow the matrix product.

    # Only points between two neurons count. With a smaller eps they are fewer and each counts more, so a
    # larger eps gives nearly the same sum from more of the sample.
    for scale in (2**k for k in range(MAX_DOUBLINGS + 1)):
        if 1 - weights(rows[:CHUNK], scale).square_().sum(1).mean() > LEAST_SHARING:
            break
    roots = (mass / mass.max()).sqrt_().float()[:, None]
    pairs = roots.new_zeros(neurons, neurons)
    # Points with the same winner have weight on the same few neurons.
    for chunk in layer.winners(rows).argsort(stable=True).split(CHUNK):
        w = weights(rows[chunk], scale)
        (active,) = (w.amax(0) > LEAST_WEIGHT / neurons).nonzero().T
        w = w.index_select(1, active).mul_(roots[chunk])
        pairs.index_add_(0, active, w.new_zeros(len(active), neurons).index_copy_(1, active, w.T @ w))
    sums = (pairs := pairs.fill_diagonal_(0).to(mass)).sum(1)
    return ((sums + FLOOR * sums.mean()).diag() - pairs) * (mass.max() / layer.eps / scale)


def _pull_rows(rows: Tensor, layer: Any, space: Space) -> Tensor:
    """Each row, as a gradient by the layer's offsets, becomes one by the parameters."""
    rows = rows.to(layer.gamma).reshape(-1, *layer.gamma.shape)
    return map_rows(lambda row: space.join(pull_back([layer.edge], space.params, [row])), rows, 256)


def inverse(matrix: Tensor, damping: float, units: Tensor, free: Tensor | None) -> Operator:
    """v ↦ (matrix + λ / units²)⁻¹ v, among the free parameters."""
    shift = wide(damping / units**2 + SHIFT * matrix.diagonal())
    system = wide(matrix.clone() if free is None else matrix * free.outer(free))
    system.diagonal().add_(shift)
    lower, failed = torch.linalg.cholesky_ex(system)
    lower = system.diagonal().sqrt().diag() if failed else lower
    return lambda vector: substitute(lower, wide(vector)).to(vector)
