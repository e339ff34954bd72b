"""The second stage: a bundle of tangent planes for J and one for H, which takes any kinks.

Each round finds two saddle points. That of the planes alone gives the best bounds that they can prove. That
of the planes with the Hessians at their centres is a Newton step. New planes are taken at both, and at random
points about them, as far away as the present gap leaves open. Nothing depends on the units of x.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.pde._bundle.game import Saddle, cholesky, saddle_point
from hjtorch.pde._bundle.oracle import Bounds, Oracle, hessians, precision, tangents

# The gap to aim for, as a share of the size.
AIM = 1e-8
# A point is given up after this many rounds in which its gap has not halved: the first number if its answer
# can be accepted, and the second if it would be refused.
_PATIENCE = 25, 75
# The shares of a Newton step at which the next centre may lie. The last stays where it is.
_SHARES = (1.0, 0.5, 0.2, 0.05, 2.0, 0.0)


def planes_for(dim: int) -> tuple[int, int]:
    """How many planes each function keeps between rounds, and how many it draws about each saddle point."""
    return 4 * dim + 6, dim // 2 + 2


@dataclass
class Bundles(Bounds):
    """Each tensor below has J and then t H on its second axis."""

    points: Tensor  # [B, 2, K, n], where the planes touch
    values: Tensor  # [B, 2, K]
    slopes: Tensor  # [B, 2, K, n]
    centre: Tensor  # [B, 2, n]
    centre_value: Tensor  # [B, 2]
    newton: Tensor  # [B, 2, n], the end of the last Newton step
    mark: Tensor  # [B], the gap when it last halved, and before that the first stage's
    idle: Tensor  # [B], the rounds since then
    roundings: Tensor  # [B, 2], of the lower and the upper bound
    proof_points: Tensor  # [B, 2, K, n], the planes that give those two
    proof_weights: Tensor  # [B, 2, K]

    def proof(self) -> tuple[Tensor, Tensor]:
        points, weights = super().proof()
        return torch.cat([points, self.proof_points], 2), torch.cat([weights, self.proof_weights], 2)


class _Scaled(NamedTuple):
    """The models about the centres, in units of the gap and of the planes' own spread in each coordinate."""

    heights: Tensor
    slopes: Tensor
    curvature: Tensor
    unit: Tensor  # [B, 2, n]


def refine(oracle: Oracle, start: Bounds, tolerance: float | None) -> Iterator[Bundles]:
    """Sets of points, as they converge or stall."""
    state, generator = _first_planes(oracle, start), torch.Generator().manual_seed(0)
    dim = state.x.shape[1]
    kept, drawn = planes_for(dim)
    reaches = torch.logspace(-1.5, 0, drawn, dtype=torch.float64, device=state.x.device)[:, None]
    while len(state):
        model, afresh = _scale(oracle, state, drawn), ~state.gap().isfinite()
        curved, flat = _saddle_points(model, (state.newton - state.centre) / model.unit)
        noise = torch.randn(2, 2, dim, drawn, generator=generator, dtype=torch.float64, device="cpu").to(
            state.x
        )
        shares = state.x.new_tensor(_SHARES)[:, None]
        shifts = [shares * curved.shifts[:, :, None]]
        shifts += [
            a.shifts[:, :, None] + reaches * a.scatter(b) for a, b in zip((curved, flat), noise, strict=True)
        ]
        trials = state.centre[:, :, None] + _shortened(state, torch.cat(shifts, 2) * model.unit[:, :, None])

        weights = torch.stack([curved.weights, flat.weights], 2)
        mixed = weights @ state.slopes
        proofs = torch.stack([state.x[:, None] - mixed[:, 1], mixed[:, 0]], 1)
        both = partial(oracle.both, times=state.times)
        _record(state, weights, proofs, both(proofs))
        state.fall = state.measured_fall(oracle)
        new = tangents(both, torch.cat([proofs, trials], 2), state.centre[:, :, None])
        state.newton = trials[:, :, 0]
        _move_centres(state, new[0][:, :, 2 : 2 + len(_SHARES)], new[1][:, :, 2 : 2 + len(_SHARES)])
        keep = _most_useful(model, curved, weights.amax(2))[..., :kept]
        state.values = torch.cat([state.values.gather(2, keep), new[1]], 2)
        state.points = torch.cat([state.points.take_along_dim(keep[..., None], 2), new[0]], 2)
        state.slopes = torch.cat([state.slopes.take_along_dim(keep[..., None], 2), new[2]], 2)

        # The bounds started afresh, so progress counts from the first round, and not from the first stage.
        halved = (state.gap() < state.mark / 2) | (afresh & state.gap().isfinite())
        state.mark, state.idle = state.gap().where(halved, state.mark), (state.idle + 1) * ~halved
        # On a flat minimum of J all other sizes are 0, while long moves cancel and leave their rounding.
        if (slow := state.idle == _PATIENCE[0] // 2).any():
            state.least_size[slow] = state.least_size[slow].maximum(1e-8 * state[slow].measured_rise(oracle))
        patience = torch.where(state.is_below(state.allowed(tolerance), roundings=32), *_PATIENCE)
        done = state.within(AIM, tolerance) | (state.idle > patience)
        if done.any():
            yield state[done]
            state = state[~done]


def _shortened(state: Bundles, shifts: Tensor) -> Tensor:
    """The slopes of each function show how far the other's centre may have to move. Planes that touch much
    further away are lost in their own rounding."""
    longest = 4 * state.slopes.abs().amax((2, 3), keepdim=True).flip(1)
    return shifts * (longest / shifts.abs().amax(3, keepdim=True)).nan_to_num(1).clamp_max(1)


def _first_planes(oracle: Oracle, start: Bounds) -> Bundles:
    """On the way from x to the foot that the first stage reached, and from its momentum to 0."""
    both, count, dim = partial(oracle.both, times=start.times), *start.x.shape
    shares = start.x.new_tensor([1, 0.9, 0.5, 0.1, 0, -0.1])[:, None]
    centre = torch.stack([start.foot, start.momentum], 1).nan_to_num(0, 0, 0)
    ends = torch.stack([start.origin, torch.zeros_like(start.x)], 1)[:, :, None]
    points, values, slopes = tangents(both, ends.lerp(centre[:, :, None], shares), centre[:, :, None])
    kept, drawn = planes_for(dim)
    room = kept + 2 + len(_SHARES) + 2 * drawn
    known = {field.name: getattr(start, field.name).clone() for field in fields(Bounds)}
    # The bounds start afresh, so that each comes with the planes that prove it.
    known["lower"], known["upper"] = (
        torch.full_like(start.lower, -torch.inf),
        torch.full_like(start.lower, torch.inf),
    )
    centre, zeros = points[:, :, 0], values.new_zeros
    return Bundles(
        **known, points=points, values=values, slopes=slopes, centre=centre, centre_value=values[:, :, 0],
        newton=centre, mark=start.gap(), idle=zeros(count), roundings=zeros(count, 2),
        proof_points=centre[:, :, None].repeat(1, 1, room, 1), proof_weights=zeros(count, 2, room),
    )  # fmt: skip


def _scale(oracle: Oracle, state: Bundles, drawn: int) -> _Scaled:
    gap = state.gap().where(state.gap() < torch.inf, state.mark).clamp(1e-200, 1e100)[:, None, None]
    offsets = state.points - state.centre[:, :, None]
    heights = state.values - (state.slopes * offsets).sum(3) - state.centre_value[..., None]
    # A plane proves only its height less its rounding. So of two on one flat piece, the nearer is preferred.
    terms = state.values.abs() + (state.slopes * offsets).abs().sum(3)
    heights -= precision(offsets.shape[3]) * (terms - terms.amin(2, keepdim=True))
    slopes = state.slopes - torch.stack([state.centre[:, 1], state.x - state.centre[:, 0]], 1)[:, :, None]
    # Near the tip of a cone the Hessian is far too large, so it is limited to what the last planes show.
    curvature = hessians(partial(oracle.both, times=state.times), state.centre)
    claimed = (offsets[:, :, -drawn:] @ curvature * offsets[:, :, -drawn:]).sum((2, 3)) / 2
    curvature *= (
        (-2 * heights[..., -drawn:].sum(2) / claimed).nan_to_num(1, 1, 0).clamp(0, 1)[..., None, None]
    )

    nearness = 1 / (1 - heights / gap).clamp_min(1)
    spread = (nearness[:, :, None] @ slopes.square())[:, :, 0] / nearness.sum(2, keepdim=True)
    spread = (spread + gap * curvature.diagonal(0, 2, 3).abs()).sqrt() + 1e-14 * state.slopes.abs().amax(2)
    spread = spread.where(spread > 0, spread.mean(2, keepdim=True)) + 1e-100
    unit = (spread.flip(1) / spread).sqrt() * gap.sqrt()
    curvature = curvature * unit[..., None] * (unit / gap)[:, :, None]
    return _Scaled(heights / gap, slopes * (unit / gap)[:, :, None], curvature, unit)


def _saddle_points(model: _Scaled, shifts: Tensor) -> tuple[Saddle, Saddle]:
    """With the curvature and without it. One call solves both, since its cost is mostly Python's."""
    heights, slopes, shifts = (torch.cat([a, a]) for a in (model.heights, model.slopes, shifts))
    both = saddle_point(heights, slopes, torch.cat([model.curvature, 0 * model.curvature]), shifts)
    halves = zip(*(a.chunk(2) for a in (*both[:3], *both.factors)), strict=True)
    curved, flat = (Saddle(a[0], a[1], a[2], (a[3], a[4])) for a in halves)
    return curved, flat


def _record(state: Bundles, weights: Tensor, proofs: Tensor, values: Tensor) -> None:
    """Keep the better bounds, from weights [B, 2, C, K] and the values [B, 2, C] at the feet and momenta."""
    # J's planes count at x, and those of t H at 0.
    reach = torch.stack([state.x, torch.zeros_like(state.x)], 1)[:, :, None] - state.points
    planes = (weights @ (state.values + (state.slopes * reach).sum(3))[..., None])[..., 0]
    terms = state.values.abs() + (state.slopes.abs() * (reach.abs() + state.points.abs())).sum(3)
    terms = (weights @ terms[..., None])[..., 0] + values.flip(1).abs()
    roundings = precision(reach.shape[3]) * (terms + (weights @ state.slopes.abs()).prod(1, True).sum(3))
    gains = planes - values.flip(1)  # The lower bound, and minus the upper.
    proved, pick = (gains - roundings).nan_to_num(-torch.inf, -torch.inf, -torch.inf).max(2)
    better = proved > torch.stack([state.lower, -state.upper], 1) - state.roundings
    gain, rounding = (a.gather(2, pick[..., None])[..., 0] for a in (gains, roundings))
    weights = weights.take_along_dim(pick[..., None, None], 2)
    foot, momentum = proofs.take_along_dim(pick.flip(1)[..., None, None], 2)[:, :, 0].unbind(1)
    values = values.gather(2, pick.flip(1)[..., None])[..., 0]
    state.lower, state.upper = (
        gain[:, 0].where(better[:, 0], state.lower),
        (-gain[:, 1]).where(better[:, 1], state.upper),
    )
    state.momentum, state.foot = (
        momentum.where(better[:, :1], state.momentum),
        foot.where(better[:, 1:], state.foot),
    )
    state.reached = values[:, 0].where(better[:, 1], state.reached)

    state.roundings = rounding.where(better, state.roundings)
    state.noise = state.roundings.sum(1)
    count = state.values.shape[2]
    state.proof_weights[..., :count] = weights[:, :, 0].where(
        better[..., None], state.proof_weights[..., :count]
    )
    state.proof_points[:, :, :count] = state.points.where(
        better[..., None, None], state.proof_points[:, :, :count]
    )


def _move_centres(state: Bundles, points: Tensor, values: Tensor) -> None:
    """Along each Newton step, to where the function's slope is nearest to the one that it calls for."""
    wanted = torch.stack([state.newton[:, 1], state.x - state.newton[:, 0]], 1)
    merits = values - ((points - state.centre[:, :, None]) * wanted[:, :, None]).sum(3)
    shortfall = (1 - state.x.new_tensor(_SHARES)).abs()
    pick = (
        (merits + 0.01 * state.gap()[:, None, None] * shortfall).nan_to_num(torch.inf).argmin(2, keepdim=True)
    )
    state.centre, state.centre_value = (
        points.take_along_dim(pick[..., None], 2)[:, :, 0],
        values.gather(2, pick)[..., 0],
    )


def _most_useful(model: _Scaled, saddle: Saddle, weights: Tensor) -> Tensor:
    """The planes in order of weight. Of planes that nearly coincide, the heaviest takes the weight of all."""
    weights, order = weights.sort(dim=2, descending=True)
    slopes = (model.slopes - saddle.weights[:, :, None] @ model.slopes).take_along_dim(order[..., None], 2)
    slopes = torch.linalg.solve_triangular(
        cholesky(saddle.stiffness - model.curvature), slopes.mT, upper=False
    ).mT
    near = torch.cdist(slopes, slopes) <= 0.05 * slopes.norm(dim=3, keepdim=True)
    near.diagonal(0, 2, 3).fill_(True)
    gathered = torch.zeros_like(weights).scatter_add_(2, near.byte().argmax(3), weights)
    return order.gather(2, gathered.argsort(dim=2, descending=True))
