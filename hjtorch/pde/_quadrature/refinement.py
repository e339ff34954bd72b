"""Refining the lattices of the Cole-Hopf integral until the result stops changing."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hjtorch._inputs.points import describe
from hjtorch.pde._quadrature.integrand import Integrand
from hjtorch.pde._quadrature.lattice import NEGLIGIBLE, Lattice, connected_parts
from hjtorch.pde._quadrature.search import Findings

_MOST_NODES = 2**22
# At this spacing, in widths of the heat kernel, the rule is nearly exact for data that vary no faster.
_SPACING = 0.6
# With an irrational ratio, no two lattices meet a kink of the data in the same way.
_RATIO = (1 + math.sqrt(5)) / 2
# The most nodes in the first lattice, and the fewest from which it pays to remove those that carry no weight.
_FIRST_NODES, _SPARSE_FROM = 2**17, 2**12
# From this many nodes, a further lattice takes noticeable time.
_LARGE = 2**15


@dataclass
class _Part:
    """A lattice with J at its nodes. No weight lies between two parts, so each has a spacing of its own."""

    lattice: Lattice
    data: Tensor  # [m]
    wells: Tensor  # [K], the indices of the search's wells that lie in it
    needed: float = math.inf  # the spacing at which its nodes would follow the curvature of J
    tight: bool = False  # whether it has been trimmed as far as the tolerance allows


def converged_net(
    integrand: Integrand, found: Findings, quantity: str, tolerance: float, loosest: float
) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
    """Nodes [m, n] at which the quantity has settled, their `heights` less J, the result and its error [B].

    It is None if the quantity does not even settle to the `loosest` tolerance on `_MOST_NODES` nodes.
    """
    parts = [_first_part(integrand, found)]
    settled: list[_Part] = []
    # The changes are multiples of what the tolerance allows. They are infinite until they can be measured.
    before, change, earlier, ratio = None, math.inf, math.inf, _RATIO
    while True:
        if all(_is_resolved(integrand, found, part) for part in parts):
            nodes, data, shifts = _net(integrand, parts + settled)
            result = integrand.evaluate(quantity, nodes, data + shifts)
            allowed = tolerance * _size(integrand, quantity, result)
            if before is not None:
                changes = (result - before).abs().reshape(len(result), -1).amax(1)
                changes -= integrand.rounding(quantity)
                earlier, change = change, float((changes / allowed).nan_to_num(math.inf).max())
            before = result
            # Two lattices can agree by chance, but hardly to a thousandth of the tolerance. Otherwise the
            # change before must have been small too. Where a further lattice is cheap, we ask more of it.
            if not parts or change <= 1e-3 or (change <= 1 and earlier <= (1 if len(nodes) < _LARGE else 20)):
                return nodes, shifts, result, allowed * (1e-3 if change <= 1e-3 else 1)

        parts = [piece for part in parts for piece in _pieces(integrand, found, part, tolerance, change)]
        last_ratio, ratio = ratio, _affordable_ratio(integrand, parts, settled)
        if ratio < 1.2:
            # The change is the error of the coarser lattice. At a kink, that falls as the spacing squared.
            excess = max(1, change / last_ratio**2, earlier / 50)
            return (nodes, shifts, result, allowed * excess) if excess * tolerance <= loosest else None
        coarse, parts = parts, []
        for part in coarse:
            lattice = part.lattice.finer(ratio)
            finer = replace(part, lattice=lattice, data=_sample(integrand, lattice))
            comparable = len(coarse) > 1 and _is_resolved(integrand, found, part)
            (settled if comparable and _is_settled(integrand, part, finer, tolerance) else parts).append(
                finer
            )


def _affordable_ratio(integrand: Integrand, parts: list[_Part], settled: list[_Part]) -> float:
    """How many times finer the parts can be made. It is 0 if their spacing is already near rounding."""
    if min((part.lattice.spacing for part in parts), default=0) < 1e-9 * integrand.narrowest:
        return 0
    room = _MOST_NODES - sum(len(part.lattice) for part in settled)
    return min(
        _RATIO, 0.98 * (max(room, 0) / sum(len(part.lattice) for part in parts)) ** (1 / integrand.dim)
    )


def _pieces(
    integrand: Integrand, found: Findings, part: _Part, tolerance: float, change: float
) -> list[_Part]:
    """The part, trimmed if that is worth its cost."""
    # Only rough data are still changing on a large lattice. The result is then no more accurate than the
    # tolerance, so more of the tails can go, once and for all.
    rough = change < math.inf and len(part.lattice) > _LARGE
    if len(part.lattice) < _SPARSE_FROM or (rough and part.tight):
        return [part]
    return _trimmed(integrand, found, part, min(NEGLIGIBLE, 7 - math.log(tolerance)) if rough else NEGLIGIBLE)


def _first_part(integrand: Integrand, found: Findings) -> _Part:
    """A lattice on the box that the search found, widened until no weight reaches its faces."""
    low, high = found.low, found.high
    for _ in range(8):
        # The odd offset keeps nodes off round numbers, where data tend to have their singularities.
        spacing = max(
            _SPACING * integrand.narrowest, float((high - low).prod() / _FIRST_NODES) ** (1 / integrand.dim)
        )
        lattice = Lattice.covering(low - 0.2137 * spacing, high, spacing)
        part = _Part(lattice, _sample(integrand, lattice), torch.arange(len(found.wells), device=low.device))
        if not found.coarse:
            return part
        faces = ((lattice.cells == 0) | (lattice.cells == lattice.cells[-1])).any(1)
        if not (integrand.depth(lattice.nodes()[faces], part.data[faces]) < NEGLIGIBLE).any():
            return part
        low, high = low - (high - low) / 2, high + (high - low) / 2
    raise ValueError(
        f"The Cole-Hopf integral must converge, but diverges at t = {integrand.latest:.6g}: far away, "
        "initial falls as fast as -|x|^2 / (2 t). Evaluate it at earlier times."
    )


def _sample(integrand: Integrand, lattice: Lattice) -> Tensor:
    nodes = lattice.nodes()
    data = integrand.data(nodes)
    if not (defined := data > -torch.inf).all():
        where = describe(integrand.place(nodes[~defined])[0])
        raise ValueError(f"initial must be defined on all of space, but is NaN or -inf at {where}.")
    return data


def _is_resolved(integrand: Integrand, found: Findings, part: _Part) -> bool:
    """Coarser lattices might agree with each other only because they all miss where the weight is."""
    needed = [1.001 * _SPACING * integrand.narrowest, part.needed, *found.widths[part.wells].tolist()]
    return part.lattice.spacing <= min(needed)


def _trimmed(integrand: Integrand, found: Findings, part: _Part, limit: float) -> list[_Part]:
    """The part without the cells whose depth exceeds the limit, in pieces that do not touch."""
    lattice, data = part.lattice, part.data
    nodes, neighbours = lattice.nodes(), lattice.neighbours()
    integrand.record(nodes, data)
    # Between nodes the cost may be lower than at them, by up to about its second difference.
    own = torch.arange(len(data), device=data.device)
    bends = (data[neighbours].sum(0) - 2 * data).nan_to_num_(0, 0, 0).clamp_min_(0) * (neighbours != own).all(
        0
    )
    slack = (bends.sum(0) + integrand.dim * lattice.spacing**2 / integrand.earliest) / 2
    keep = integrand.depth(nodes, data - slack) < limit
    unresolved = found.widths[part.wells] < 2 * lattice.spacing
    wells = part.wells[unresolved]
    cells = lattice.holding(found.wells[wells])
    keep[cells[cells >= 0]] = True
    keep |= keep[neighbours].flatten(0, 1).any(0)
    # Cells at the edge lack neighbours, and say nothing about the curvature.
    curvature = (bends.amax(0) / lattice.spacing**2).where(
        (neighbours != own).flatten(0, 1).all(0), torch.inf
    )
    pieces = []
    for rows in connected_parts(keep, neighbours):
        least = float(curvature[rows].min().nan_to_num(0, 0))
        needed = math.sqrt(4 * integrand.eps / least) if least else math.inf
        sparse = Lattice(lattice.corner, lattice.spacing, lattice.cells[rows])
        pieces.append(_Part(sparse, data[rows], wells[torch.isin(cells, rows)], needed, limit < NEGLIGIBLE))
    return pieces


def _net(integrand: Integrand, parts: list[_Part]) -> tuple[Tensor, Tensor, Tensor]:
    """The nodes of all parts, J at them, and what each adds to J to stand for its cell."""
    shifts = [integrand.heights(torch.zeros_like(part.data), part.lattice.spacing) for part in parts]
    return (
        torch.cat([part.lattice.nodes() for part in parts]),
        torch.cat([part.data for part in parts]),
        torch.cat(shifts),
    )


def _is_settled(integrand: Integrand, coarse: _Part, fine: _Part, tolerance: float) -> bool:
    """Whether one part's share of the integral changed by far less than the tolerance, for every point."""
    old, new = (
        integrand.evaluate("value", part.lattice.nodes(), integrand.heights(part.data, part.lattice.spacing))
        for part in (coarse, fine)
    )
    relevant = torch.minimum(old, new) < integrand.lowest + NEGLIGIBLE * integrand.eps
    return bool(((old - new).abs() <= 1e-3 * tolerance * integrand.eps + 1e-14 * new.abs())[relevant].all())


def _size(integrand: Integrand, quantity: str, result: Tensor) -> Tensor:
    """What the tolerance is a share of, [B]."""
    if quantity == "value":  # The size of S would depend on a constant in J, so take S less J at the foot.
        return integrand.unit(quantity) + (integrand.action + (result - integrand.lowest).abs()).max()
    return integrand.unit(quantity) + result.abs().reshape(len(result), -1).amax(1)
