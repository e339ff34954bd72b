"""Minima over sites of the branches a_i + |x - u_i|^2 / (2 t), hard and soft, on the fused kernels.

Expanding the square about a centre c turns each branch into far = |x - c|^2 / (2 t) less the score of a
neuron. Those two terms cancel where a point is much nearer to its site than to c. float64 absorbs eight
digits of that, and points that lose more are computed again in a way that does not cancel. While a graph is
being traced they cannot be picked out, and float64 has to do.

Throughout, x is [B, n], t is [B, 1] or [1, 1], the sites u are [m, n], and a is [m].
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch._inputs.points import in_float64
from hjtorch._inputs.tracing import readable
from hjtorch._ops.layer import evaluate

# A point is computed again if `far` is more than this many times the terms of its lowest branch.
_CANCELLATION = {torch.float32: 4, torch.float64: 1e8}
# In up to this many dimensions most points lie so near a site that a search in float32 would be wasted.
_FEW_DIMENSIONS = 16
# With at most this many numbers in all differences x - u_i, computing them all beats the fused search.
FEW_DIFFERENCES = 2**15


def minimum(x: Tensor, t: Tensor, u: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest branch [B] and its index. Only that branch is differentiated, and it is taken directly."""
    index = lowest_site(x, t, u, a)
    return _cost(x, t, u, index) + a.index_select(0, index), index


def lowest_site(x: Tensor, t: Tensor, u: Tensor, a: Tensor) -> Tensor:
    """The index [B] of the lowest branch, as accurately as direct differences would find it."""
    x, t, u, a = (part.detach() for part in (x, t, u, a))
    if readable(x) and x.numel() * len(u) <= FEW_DIFFERENCES:
        return _search_directly(x, t, u, a)
    if x.shape[1] > _FEW_DIMENSIONS and x.dtype == torch.float32 and readable(x):
        index = _search(x, t, u, a)
    else:
        index = _search(*map(in_float64, (x, t, u, a))).to(x.device)
    # A NaN in a site spoils every score. That site then wins, so that the value shows it.
    spoiled, first = (a.isnan() | ~u.isfinite().all(1)).max(0)
    return first.where(spoiled, index)


def _cost(x: Tensor, t: Tensor, u: Tensor, index: Tensor) -> Tensor:
    return (x - u.index_select(0, index)).square().sum(1) / (2 * t[:, 0])


def _some(t: Tensor, rows: Tensor) -> Tensor:
    """The times of some points. One time stays one, so that the kernels need no column for it."""
    return t if len(t) == 1 else t[rows]


def _search_directly(x: Tensor, t: Tensor, u: Tensor, a: Tensor) -> Tensor:
    def search(x: Tensor, t: Tensor) -> Tensor:
        return torch.addcdiv(a, (x[:, None] - u).square_().sum(2), t, value=0.5).min(1).indices

    return map_chunks(search, x, t, width=u.numel())


def _search(x: Tensor, t: Tensor, u: Tensor, a: Tensor) -> Tensor:
    centre = u.mean(0)
    layer = _as_layer(x, t, u, a, centre)
    score, index = evaluate("winners", *layer, None)
    if not readable(x):
        return index
    far, limit = torch.linalg.vector_norm(layer[0], dim=1).square_().mul_(t[:, 0] / 2), _CANCELLATION[x.dtype]
    rows = (~(far < (far - score).abs_().mul_(limit))).nonzero()[:, 0]  # These include any overflow.
    if len(rows):
        # A branch may also be near 0 because its own two terms cancel, or because the point lies on its site.
        cost, height = _cost(x[rows], _some(t, rows), u, index[rows]), a[index[rows]]
        cancels = (far[rows] > limit * (cost + height.abs())) & (cost + height > a.min())
        finite = (far - score)[rows].isfinite()
        rows = rows[cancels | ~finite if x.dtype == torch.float32 else cancels & finite]
    if len(rows) and x.dtype == torch.float32:
        index[rows] = _search(*map(in_float64, (x[rows], _some(t, rows), u, a))).to(x.device)
    elif len(rows):
        # The winner is in doubt only if another score is within the rounding error. With that error as eps,
        # such a score lifts the soft maximum above the hard one.
        error = 64 * (4 + math.sqrt(x.shape[1])) * torch.finfo(x.dtype).eps * far[rows].max().item()
        smooth = evaluate("value", *_as_layer(x[rows], _some(t, rows), u, a, centre), error)
        rows = rows[~(smooth - score[rows] < error / 4)]
        index[rows] = _search_directly(x[rows], _some(t, rows), u, a)
    return index


def soft_minimum(quantity: str, x: Tensor, t: Tensor, u: Tensor, a: Tensor, eps: float | Tensor) -> Tensor:
    """For float64 tensors, the "minimum", -eps log sum_i exp(-(a_i + |x - u_i|^2 / (2 t)) / eps).

    Or the "value", "momentum", "time_derivative" or "laplacian" of the Cole-Hopf net, which adds
    (eps n / 2) log t to that.
    """
    centre = u.detach().mean(0)
    if not readable(x):
        return _about(centre, quantity, x, t, u, a, eps)
    smoothing = eps.item() if isinstance(eps, Tensor) else eps
    groups = list(_groups(centre, x.detach(), t.detach(), u.detach(), a.detach(), smoothing))
    if not groups:
        return _about(centre, quantity, x, t, u, a, eps)
    order = torch.cat([rows for _, rows, _ in groups])
    points = x[order].split([len(rows) for _, rows, _ in groups])
    parts = [
        _about(centre, quantity, some, _some(t, rows), u[sites], a[sites], eps)
        for (centre, rows, sites), some in zip(groups, points, strict=True)
    ]
    return torch.cat(parts)[order.argsort()]


def _groups(
    centre: Tensor, x: Tensor, t: Tensor, u: Tensor, a: Tensor, eps: float
) -> Iterator[tuple[Tensor, Tensor, Tensor | slice]]:
    """Centres, each with the rows of x that do not cancel about it, and the sites that matter to those.

    There are none if `centre` serves all points.
    """
    limit, times = _CANCELLATION[torch.float64], t[:, 0].expand(len(x))
    squares = (x - centre).square_().sum(1)
    if not (eps > 0 and (squares > 2 * limit * eps * times).any()):
        return
    index = lowest_site(x, t, u, a)
    cost, height = _cost(x, t, u, index), a[index]
    # Each point allows a centre up to this squared distance. No branch above its ceiling has any weight.
    reach = 2 * limit * times * (eps + cost + torch.minimum(height.abs(), height - a.min()))
    ceiling = cost + height + eps * (math.log(len(u)) + 40)
    cancels = squares > reach
    if not cancels.any():
        return
    yield centre, (~cancels).nonzero()[:, 0], slice(None)
    left = cancels.nonzero()[:, 0]
    while len(left):
        centre = x[left[0]]
        squares = (x[left] - centre).square_().sum(1)
        near = squares <= reach[left]
        rows, left = left[near], left[~near]
        gap = (0.999 * torch.linalg.vector_norm(u - centre, dim=1) - squares[near].max().sqrt()).clamp(min=0)
        yield (
            centre,
            rows,
            (a + gap.square() / (2 * times[rows].max()) <= ceiling[rows].max()).nonzero()[:, 0],
        )


def _as_layer(
    x: Tensor, t: Tensor, u: Tensor, a: Tensor, centre: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """(x, p, gamma, t, theta) of a layer whose scores are |x - centre|^2 / (2 t) less the branches."""
    sites = u - centre
    return (x - centre) / t, sites, a, t[:, 0].reciprocal(), sites.square().sum(1) / 2


def _about(
    centre: Tensor, quantity: str, x: Tensor, t: Tensor, u: Tensor, a: Tensor, eps: float | Tensor
) -> Tensor:
    layer = _as_layer(x, t, u, a, centre)
    velocity, time, dim = layer[0], t[:, 0], x.shape[1]

    def fused(quantity: str) -> Tensor:
        return evaluate(quantity, *layer, eps)

    if quantity in ("minimum", "value"):
        value = time * velocity.square().sum(1) / 2 - fused("value")
        return value if quantity == "minimum" else value + eps * dim / 2 * time.log()
    if quantity == "momentum":
        return velocity - fused("momentum") / t
    laplacian = dim / time - fused("laplacian") / time**2
    if quantity == "laplacian":
        return laplacian
    return (eps * laplacian - (velocity - fused("momentum") / t).square().sum(1)) / 2
