"""Minima over sites of the branches a_i + |x - u_i|^2 / (2 t), hard and soft, on the fused kernels.

Expanding the square about a centre c turns each branch into far = |x - c|^2 / (2 t) less the score of a
neuron. Those two terms cancel where a point is much nearer to its site than to c. float64 absorbs eight
digits of that, and points that lose more are computed again in a way that does not cancel. While a graph is
being traced they cannot be picked out, and float64 has to do.

Throughout, x is [B, n], t is [B, 1] or [1, 1], the sites u are [m, n], and a is [m].
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch._inputs.points import in_float64
from hjtorch._inputs.tracing import readable
from hjtorch._ops.layer import evaluate

# A point is computed again if `far` is more than this many times the terms of its lowest branch.
_CANCELLATION = {torch.float32: 4, torch.float64: 1e8}
# The centre is chosen from at most this many sites, except in a graph, which must serve any number.
_SAMPLE = 256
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
    # A NaN in a site spoils every score. That site then wins, so that the value shows it.
    u, a = _move_ignored_sites(u, a)
    spoiled, first = a.isnan().max(0)
    if x.shape[1] > _FEW_DIMENSIONS and x.dtype == torch.float32 and readable(x):
        index = _search(x, t, u, a)
    else:
        index = _search(*map(in_float64, (x, t, u, a))).to(x.device)
    return first.where(spoiled, index)


def _move_ignored_sites(u: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """The same branches, with every site whose branch is infinite or NaN moved onto an ordinary one.

    Such sites are often padding, and may lie anywhere. They must not shift the centre or overflow a score.
    """
    extent = u.detach().abs().amax(1)
    a = a + extent.where(~extent.isfinite(), 0)
    ordinary = a < math.inf
    if readable(u) and ordinary.all():
        return u, a
    return u.where(ordinary[:, None], u.detach().index_select(0, a.argmin()[None]).nan_to_num(0, 0, 0)), a


def _centre(u: Tensor) -> Tensor:
    """In each column, the coordinate of a site that is nearest to the mean.

    Unlike the mean, it stays among the sites if a few are outliers. And for sites on a grid the differences
    from it are exact, so that equal distances give equal scores.
    """
    some = u.detach()[:: len(u) // _SAMPLE + 1 if readable(u) else 1]
    return some.gather(0, (some - some.mean(0)).abs().min(0, keepdim=True).indices)[0]


def _cost(x: Tensor, t: Tensor, u: Tensor, index: Tensor) -> Tensor:
    return (x - u.index_select(0, index)).square().sum(1) / (2 * t[:, 0])


def _some(t: Tensor, rows: Tensor | slice) -> Tensor:
    """The times of some points. One time stays one, so that the kernels need no column for it."""
    return t if len(t) == 1 else t[rows]


def _search_directly(x: Tensor, t: Tensor, u: Tensor, a: Tensor) -> Tensor:
    def search(x: Tensor, t: Tensor) -> Tensor:
        return torch.addcdiv(a, (x[:, None] - u).square_().sum(2), t, value=0.5).min(1).indices

    return map_chunks(search, x, t, width=u.numel())


def _search(x: Tensor, t: Tensor, u: Tensor, a: Tensor) -> Tensor:
    centre = _centre(u)
    points, sites = x - centre, u - centre
    theta = a.nan_to_num(0, 0, 0)  # The kernels expect infinities in gamma.
    gamma, times = (
        sites.square().sum(1) / 2 + (a - theta),
        t.nan_to_num(posinf=torch.finfo(t.dtype).max ** 0.5),
    )

    def scores(quantity: str, rows: Tensor | slice, eps: float | None) -> Any:
        """These are t times those of `_about`, so that no division rounds the points."""
        return evaluate(quantity, points[rows], sites, gamma, _some(times, rows)[:, 0], theta, eps)

    score, index = scores("winners", slice(None), None)
    if not readable(x):
        return index
    far, limit = torch.linalg.vector_norm(points, dim=1).square_().div_(2), _CANCELLATION[x.dtype]
    rows = (~(far < (far - score).abs_().mul_(limit))).nonzero()[:, 0]  # These include any overflow.
    if len(rows):
        # A branch may also be near 0 because its own two terms cancel, or because the point lies on its site.
        cost, height = _cost(x[rows], _some(t, rows), u, index[rows]), a[index[rows]]
        size = (cost + height.abs()) * _some(times, rows)[:, 0]
        cancels = (far[rows] > limit * size) & (cost + height > a.min())
        finite = (far - score)[rows].isfinite()
        rows = rows[cancels | ~finite if x.dtype == torch.float32 else cancels & finite]
    if len(rows) and x.dtype == torch.float32:
        index[rows] = _search(*map(in_float64, (x[rows], _some(t, rows), u, a))).to(x.device)
    elif len(rows):
        # The winner is in doubt only if another score is within the rounding error. With that error as eps,
        # such a score lifts the soft maximum above the hard one.
        error = 64 * (4 + math.sqrt(x.shape[1])) * torch.finfo(x.dtype).eps * far[rows].max().item()
        smooth = scores("value", rows, error)
        rows = rows[~(smooth - score[rows] < error / 4)]
        index[rows] = _search_directly(x[rows], _some(t, rows), u, a)
    return index


def soft_minimum(quantity: str, x: Tensor, t: Tensor, u: Tensor, a: Tensor, eps: float | Tensor) -> Tensor:
    """For float64 tensors, the "minimum", -eps log sum_i exp(-(a_i + |x - u_i|^2 / (2 t)) / eps).

    Or the "value", "momentum", "time_derivative" or "laplacian" of the Cole-Hopf net, which adds
    (eps n / 2) log t to that.
    """
    u, a = _move_ignored_sites(u, a)
    centre = _centre(u)
    if not readable(x):
        return _about(centre, quantity, x, t, u, a, eps)
    smoothing = eps.item() if isinstance(eps, Tensor) else eps
    # A derivative in t brings a factor of `far`, so the second one loses twice as many digits as the value.
    limit = _CANCELLATION[torch.float64] ** (0.5 if t.requires_grad else 1)
    groups = list(_groups(centre, x.detach(), t.detach(), u.detach(), a.detach(), smoothing, limit))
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
    centre: Tensor, x: Tensor, t: Tensor, u: Tensor, a: Tensor, eps: float, limit: float
) -> Iterator[tuple[Tensor, Tensor, Tensor | slice]]:
    """Centres, each with the rows of x that do not cancel about it, and the sites that matter to those.

    There are none if `centre` serves all points.
    """
    times = t[:, 0].expand(len(x))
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


def _about(
    centre: Tensor, quantity: str, x: Tensor, t: Tensor, u: Tensor, a: Tensor, eps: float | Tensor
) -> Tensor:
    """The quantity from a layer whose scores are |x - centre|^2 / (2 t) less the branches."""
    points, sites, time, dim = x - centre, u - centre, t[:, 0], x.shape[1]
    velocity = points / t
    layer = velocity, sites, a, time.reciprocal(), sites.square().sum(1) / 2

    def fused(quantity: str) -> Tensor:
        return evaluate(quantity, *layer, eps)

    if quantity in ("minimum", "value"):
        value = (points * velocity).sum(1) / 2 - fused("value")
        return value if quantity == "minimum" else value + eps * dim / 2 * time.log()
    if quantity == "momentum":
        return velocity - fused("momentum") / t
    laplacian = dim / time - fused("laplacian") / time**2
    if quantity == "laplacian":
        return laplacian
    return (eps * laplacian - (velocity - fused("momentum") / t).square().sum(1)) / 2
