"""Minima over sites of a_i + |x - u_i|^2 / (2 t), hard and soft, on the fused kernels.

Expanding the square about a centre c turns each branch into |x - c|^2 / (2 t) less the score of a neuron.
Those two terms cancel where a point is much nearer to its site than to c, so such points are computed again
in a way that does not cancel. While a graph is being traced they cannot be picked out, and float64 has to do.

Throughout, x is [B, n], t is [B, 1] or [1, 1], the sites u are [m, n], and a is [m].
"""

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch._inputs.points import in_float64
from hjtorch._inputs.tracing import readable
from hjtorch._ops.layer import evaluate
from hjtorch.functional import max_plus

# A point is computed again if |x - c|^2 / (2 t) is more than this many times the size of its branch.
_CANCELLATION = {torch.float32: 16, torch.float64: 1e9}
# In up to this many dimensions most points lie so near a site that a search in float32 would be wasted.
_FEW_DIMENSIONS = 16


@torch.no_grad()
def lowest_site(x: Tensor, t: Tensor, u: Tensor, a: Tensor) -> Tensor:
    """The index [B] of the lowest branch, as accurately as direct differences would find it."""
    if x.shape[1] > _FEW_DIMENSIONS and x.dtype == torch.float32 and readable(x):
        return _search(x, t, u, a)
    return _search(*map(in_float64, (x, t, u, a))).to(x.device)


def _search(x: Tensor, t: Tensor, u: Tensor, a: Tensor) -> Tensor:
    velocity, p, gamma, time, theta = _as_layer(x, t, u, a, u.mean(0))
    score, index = max_plus(velocity, p, gamma, t=time, theta=theta, return_indices=True)
    if not readable(x):
        return index
    far = torch.linalg.vector_norm(velocity, dim=1).square_().mul_(t[:, 0] / 2)
    cancels = far > score.sub_(far).abs_().mul_(_CANCELLATION[x.dtype])
    if not cancels.any():
        return index

    # A branch may also be near 0 because its two terms cancel, or because the point lies on its site.
    rows, t = cancels.nonzero()[:, 0], t.expand(len(x), 1)
    cost, height = (x[rows] - u[index[rows]]).square().sum(1) / (2 * t[rows, 0]), a[index[rows]]
    rows = rows[(far[rows] > _CANCELLATION[x.dtype] * (cost + height.abs())) & (cost + height > a.min())]
    if len(rows) and x.dtype == torch.float32:
        index[rows] = _search(*map(in_float64, (x[rows], t[rows], u, a))).to(x.device)
    elif len(rows):

        def directly(x: Tensor, t: Tensor) -> Tensor:
            return (a + (x[:, None] - u).square_().sum(2) / (2 * t)).argmin(1)

        index[rows] = map_chunks(directly, x[rows], t[rows], width=u.numel())
    return index


def soft_minimum(quantity: str, x: Tensor, t: Tensor, u: Tensor, a: Tensor, eps: float) -> Tensor:
    """The "value", "momentum", "time_derivative" or "laplacian" of the Cole-Hopf net, for float64 tensors.

    The value is -eps log sum_i exp(-(a_i + |x - u_i|^2 / (2 t)) / eps) + (eps n / 2) log t.
    """
    centre, limit = u.detach().mean(0), _CANCELLATION[torch.float64]
    far = (x.detach() - centre).square().sum(1) / (2 * t.detach()[:, 0])
    if not readable(x) or not (far > limit * eps).any():
        return _about(centre, quantity, x, t, u, a, eps)

    # Points that would cancel are grouped by their winner, and the square is expanded about that site.
    index, t = lowest_site(x, t, u, a), t.expand(len(x), 1)
    cost = (x - u[index]).detach().square().sum(1) / (2 * t.detach()[:, 0])
    group, order = index.where(far > limit * (eps + cost), -1).sort()
    sites, sizes = group.unique_consecutive(return_counts=True)
    parts = [
        _about(centre if site < 0 else u[site].detach(), quantity, x[rows], t[rows], u, a, eps)
        for site, rows in zip(sites.tolist(), order.split(sizes.tolist()), strict=True)
    ]
    return torch.cat(parts)[order.argsort()]


def _as_layer(
    x: Tensor, t: Tensor, u: Tensor, a: Tensor, centre: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """(x, p, gamma, t, theta) of a layer whose scores are |x - centre|^2 / (2 t) less the branches."""
    sites = u - centre
    return (x - centre) / t, sites, a, t[:, 0].reciprocal(), sites.square().sum(1) / 2


def _about(centre: Tensor, quantity: str, x: Tensor, t: Tensor, u: Tensor, a: Tensor, eps: float) -> Tensor:
    layer = _as_layer(x, t, u, a, centre)
    velocity, time, dim = layer[0], t[:, 0], x.shape[1]

    def fused(quantity: str) -> Tensor:
        return evaluate(quantity, *layer, eps)

    if quantity == "value":
        return time * velocity.square().sum(1) / 2 - fused("value") + eps * dim / 2 * time.log()
    if quantity == "momentum":
        return velocity - fused("momentum") / t
    laplacian = dim / time - fused("laplacian") / time**2
    if quantity == "laplacian":
        return laplacian
    return (eps * laplacian - (velocity - fused("momentum") / t).square().sum(1)) / 2
