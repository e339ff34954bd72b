"""Sorting the points into groups that can share lattices."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.functions import Function
from hjtorch.pde._quadrature.integrand import Integrand
from hjtorch.pde._quadrature.refinement import converged_net
from hjtorch.pde._quadrature.search import search

# Points share a lattice if they span at most this many widths of the heat kernel, in 1, 2 and 3 dimensions.
_GROUP_WIDTHS = (512, 48, 16)


class Group(NamedTuple):
    rows: Tensor  # [B]
    # The quantity, its error, and the part [B] of that due to rounding. None if it needs too many nodes.
    results: tuple[Tensor, Tensor, Tensor] | None
    wells: Tensor  # [K, n], the narrow wells of the data that matter to these points


def on_lattices(
    initial: Function, eps: float, quantity: str, x: Tensor, t: Tensor, tolerance: float, loosest: float
) -> Iterator[Group]:
    """Groups that cover the points x [B, n] and their times t [B] > 0, in float64.

    A group that runs out of nodes before it reaches `tolerance` still has a result if it reached `loosest`.
    """
    # A second derivative loses more to rounding, which grows with the square of the group's width.
    widths = min(_GROUP_WIDTHS[x.shape[1] - 1], 512 if quantity in ("value", "momentum") else 64)

    def integrate(rows: Tensor, refine: bool = True) -> Group:
        integrand = Integrand(initial, eps, x[rows], t[rows, None])
        with torch.no_grad():
            found = search(integrand, tolerance)
            net = converged_net(integrand, found, quantity, tolerance, loosest) if refine else None
            wells = integrand.place(found.wells)
        if net is None:
            return Group(rows, None, wells)
        nodes, shifts, result, error = net
        if torch.is_grad_enabled() and (
            x.requires_grad or t.requires_grad or integrand.data(nodes[:2]).requires_grad
        ):
            result = integrand.evaluate(quantity, nodes, integrand.data(nodes) + shifts)
        return Group(rows, (result, error, integrand.rounding(quantity)), wells)

    pending, too_rough = [torch.arange(len(x), device=x.device)], False
    while pending:
        rows = pending.pop()
        own = x.detach()[rows], t.detach()[rows]
        if (half := _half(*own, eps, widths, 16 ** (1 / x.shape[1]))) is None:
            group = integrate(rows, refine=not too_rough)
            if group.results is None and not too_rough:
                # Points that lie closer together need fewer nodes. But running out of nodes takes seconds, so
                # if even a single point does, no more lattices are tried.
                half = _half(*own, eps, 3, 1.5)
                too_rough = half is None or integrate(rows[:1]).results is None
            if half is None or too_rough:
                yield group
                continue
        pending += [rows[half], rows[~half]]


def _half(x: Tensor, t: Tensor, eps: float, widths: float, ratio: float) -> Tensor | None:
    """A mask of half of the points, if their times exceed this ratio or they span more kernel widths."""
    (earliest, latest), (low, high) = t.aminmax(), x.aminmax(dim=0)
    if latest > ratio * earliest:
        return t < earliest.sqrt() * latest.sqrt()
    axis = int((high - low).argmax())
    if (high - low)[axis] > widths * math.sqrt(eps * earliest):
        return x[:, axis] <= (low[axis] + (high - low)[axis] / 2.001)
    return None
