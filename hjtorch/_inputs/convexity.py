"""Testing that a user's function is convex or concave.

The rules of composition.py prove it for many functions. For any other we search for a counter-example: a
chord above which the function lies. The chords are random ones, those along the lowest curvature that
curvature.py finds, those into wells behind a switch, and ever shorter parts of them all, in which a kink
outweighs any smooth curvature. A search that finds nothing is evidence, and not a proof.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.chunks import budget, map_chunks
from hjtorch._inputs.composition import prove_convexity
from hjtorch._inputs.curvature import worst_chords
from hjtorch._inputs.functions import Function, call, require_autograd, require_finite, require_unchanged
from hjtorch._inputs.gradients import recording, value_and_gradient, variable
from hjtorch._inputs.points import describe
from hjtorch._inputs.regions import Hull, Region, Space
from hjtorch._inputs.switches import Switches

# Each chord is cut into this many intervals. The two about its lowest second difference are the next chord.
_INTERVALS = 16
_LEVELS = 5
_CHORDS = 192
# The most entries of the switches' arguments that are followed, the steps down each, and their lengths.
_ENTRIES, _STEPS, _LENGTHS = 32, 6, 25


class Counterexample(NamedTuple):
    """A chord, and how far the function lies on the wrong side of it."""

    start: Tensor
    end: Tensor
    height: float


@torch.no_grad()
def require_convexity(
    function: Function, convexity: str, region: Region, name: str, remedy: str, *, rounds: int = 3
) -> bool:
    """Raise if the function is found not to be "convex" or "concave" in the region. Returns True if proved.

    With "neither", only its shape and its values are checked. On a `Hull` it must be finite. `rounds` is the
    length of the search for the lowest curvature.
    """
    # With as many points as coordinates, a reduction over the wrong axis would not show in the shape.
    points = region.chords(3 + (region.dim == 3))[0]
    require_unchanged(function, points, name)
    if convexity == "neither":
        return False
    if getattr(prove_convexity(function, points, name), convexity):
        return True

    if (found := counterexample(function, convexity, region, name, rounds)) is not None:
        raise ValueError(
            f"{name} must be {convexity}, but between {describe(found.start)} and {describe(found.end)} it "
            f"lies {found.height:.3g} {'above' if convexity == 'convex' else 'below'} its chord. {remedy}"
        )
    if convexity == "convex":
        start, end = region.chords(_count(region, 64))
        require_autograd(function, start, name)
        evaluate = partial(call, function, name=name)
        _, mismatch, rounding = _measure(evaluate, start, end)
        wrong = mismatch.nan_to_num(0, 0) > rounding + _negligible_height(_values(evaluate, start, end))
        if wrong.any():
            raise ValueError(
                f"{name} must lie above the tangent planes that autograd gives, but does not near "
                f"{describe(start[wrong][0])}. Either it is not convex, or part of it bypasses autograd "
                "through detach, numpy or item."
            )
    return False


@torch.no_grad()
def counterexample(
    function: Function, convexity: str, region: Region, name: str, rounds: int = 3
) -> Counterexample | None:
    """A chord which shows that the function is not "convex" or "concave", if the search finds one."""

    def as_convex(points: Tensor) -> Tensor:
        values = call(function, points, name)
        return values if convexity == "convex" else -values

    start, end = region.chords(_count(region, _CHORDS))
    if isinstance(region, Hull):
        require_finite(as_convex(start), start, name)
    if region.dim > 1:
        start, end = map(torch.cat, zip((start, end), worst_chords(as_convex, region, rounds), strict=True))
    typical, floor = len(start), 0.0  # The chords into wells are not typical, so they do not set the floor.
    if isinstance(region, Space):
        start, end = map(torch.cat, zip((start, end), _chords_into_wells(as_convex, region), strict=True))
    for level in range(_LEVELS):
        values = _values(as_convex, start, end)
        floor = floor if level else _negligible_height(values[:typical])
        suspects = (_height(values) > 0).nonzero()[:, 0]
        if len(suspects):
            height, mismatch, rounding = _measure(as_convex, start[suspects], end[suspects])
            # Rounding inside the function also bends it, but then its gradient does not match its values.
            height = height.where(height > torch.fmin(8 * mismatch, rounding + floor), 0)
            if height.max() > 0:
                worst = suspects[height.argmax()]
                return Counterexample(start[worst], end[worst], float(height.max()))
        start, end = _narrow(start, end, values)
    return None


def _chords_into_wells(function: Function, region: Space) -> tuple[Tensor, Tensor]:
    """Chords from where the argument of a switch is least or greatest, to the centre and far beyond it."""
    centre = region.centre + region.size * region.normal(1, region.dim) / 100
    switches = Switches(function, centre)
    sizes = switches.sizes
    if not sum(sizes):
        return centre[:0], centre[:0]
    entries = switches.entries(max(1, _count(region, _ENTRIES) // len(sizes)))[:_ENTRIES].repeat(2)
    signs = torch.tensor([1, -1]).to(centre).repeat_interleave(len(entries) // 2)

    def signed(places: Tensor) -> Tensor:
        """[k · entries, n] -> [k · entries]."""
        times = len(places) // len(entries)
        with recording():
            return switches.values(variable(places), entries.repeat(times)) * signs.repeat(times)

    places, every = centre.expand(len(entries), -1), torch.arange(len(entries), device=centre.device)
    lengths = torch.logspace(-3, 6, _LENGTHS).to(centre).view(-1, 1, 1, 1)
    for _ in range(_STEPS):
        # The steepest descent depends on the units, so it is tried in the region's and in the user's.
        gradient = value_and_gradient(signed, places)[1].nan_to_num(0, 0, 0)
        steps = torch.stack([gradient * region.size, gradient / region.size])
        steps = steps / steps.norm(dim=2, keepdim=True).clamp_min(1e-300) * region.size
        trials = torch.cat([places[None], (places - lengths * steps).flatten(0, 1)])
        heights = map_chunks(
            lambda some: signed(some.flatten(0, 1)).detach().view(len(some), -1),
            trials,
            width=len(entries) * max(region.dim, sum(sizes)),
            iterative=True,
        )
        places = trials[heights.nan_to_num(torch.inf).argmin(0), every]
    return places.repeat(2, 1), torch.cat([centre.expand_as(places), places.lerp(centre, 8)])


def _count(region: Region, most: int) -> int:
    return min(most, max(2, budget(region.like, iterative=True) // (_INTERVALS * region.dim)))


def _grid(start: Tensor, end: Tensor) -> Tensor:
    """Evenly spaced points on each chord, [B * (_INTERVALS + 1), n]."""
    shares = torch.linspace(0, 1, _INTERVALS + 1, dtype=start.dtype, device=start.device)
    return start[:, None].lerp(end[:, None], shares[:, None]).flatten(0, 1)


def _values(function: Function, start: Tensor, end: Tensor) -> Tensor:
    def chunk(start: Tensor, end: Tensor) -> Tensor:
        return function(_grid(start, end)).view(len(start), -1)

    return map_chunks(chunk, start, end, width=_INTERVALS * start.shape[1], iterative=True)


def _height(values: Tensor) -> Tensor:
    """How far the values on each chord rise above it, beyond their own rounding. 0 if any is not finite."""
    line = _grid(values[:, :1], values[:, -1:]).view_as(values)
    return ((values - line).amax(1) - 1e-13 * values.abs().amax(1)).nan_to_num(0, 0, 0)


def _negligible_height(values: Tensor) -> float:
    """A height that is negligible beside the change along a typical chord, or is rounding of terms near 1."""
    return 1e-3 * float((values.amax(1) - values.amin(1)).nan_to_num(0, 0, 0).median()) + 1e-13


def _measure(function: Function, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each chord's `_height`, how far its values and gradients disagree, and a generous bound on rounding.

    Where the slope is monotone, the rise over an interval lies between those that its two end slopes give.
    """

    def chunk(start: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        points = _grid(start, end)
        values, gradients = value_and_gradient(function, points)
        values, sizes = values.view(len(start), -1), (gradients * points).abs().sum(1).view(len(start), -1)
        sizes = sizes.nan_to_num(0, 0).amax(1)
        rises = (gradients.view(*values.shape, -1) * (end - start)[:, None]).sum(2) / _INTERVALS
        least, most = torch.minimum(rises[:, 1:], rises[:, :-1]), torch.maximum(rises[:, 1:], rises[:, :-1])
        mismatch = (values.diff() - values.diff().clamp(least, most)).abs().amax(1)
        precision = torch.where((values == values.float()).all(1), 1e-6, 1e-12)
        rounding = 1e-3 * (values.amax(1) - values.amin(1)) + 1e-6 * sizes + precision * values.abs().amax(1)
        return _height(values) - 1e-13 * sizes, mismatch, rounding

    return map_chunks(chunk, start, end, width=_INTERVALS * start.shape[1], iterative=True)


def _narrow(start: Tensor, end: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The part of each chord about its lowest second difference."""
    differences = values.diff(n=2)
    # Every other chord compares each difference with its neighbours, which finds a kink on any smooth curve.
    differences[::2, 1:-1] = -differences[::2].diff(n=2)
    differences[::2, 0] = differences[::2, -1] = 0
    place = differences.nan_to_num(torch.inf, torch.inf, torch.inf).argmin(1, keepdim=True).to(start.dtype)
    return start.lerp(end, place / _INTERVALS), start.lerp(end, (place + 2) / _INTERVALS)
