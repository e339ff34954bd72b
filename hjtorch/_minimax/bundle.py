"""Any convex function as the target: a bundle method with Newton's metric.

The tangent planes found so far lie below the function, so the program with their maximum as its target gives
a lower bound, and every plan gives an upper bound. The next plan minimises that maximum plus a quadratic term
about the best one. The term comes from differences of gradients about the best end point, at the distance
where the function has risen by a share of the gap. So it is the Hessian where the function is smooth, and
follows the shape of its kinks where it is not.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hjtorch._inputs.chunks import chunks
from hjtorch._inputs.composition import prove_convexity
from hjtorch._inputs.functions import Function, call
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.points import describe
from hjtorch._inputs.subgradients import off_kinks
from hjtorch._minimax.players import EPS
from hjtorch._minimax.program import Motion, Program, Request, Solution
from hjtorch._minimax.sets import Kind

_MOST_ROUNDS = 200
# The shares of the way to each new plan at which the function is evaluated.
_SHARES = (1.0, 0.7, 0.4, 0.15, 0.03)


class _Planes(NamedTuple):
    """Tangent planes, each point's own."""

    points: Tensor  # [B, m, n]
    values: Tensor  # [B, m]
    slopes: Tensor  # [B, m, n]

    def join(self, other: "_Planes") -> "_Planes":
        return _Planes(*(torch.cat(pair, 1) for pair in zip(self, other, strict=True)))

    def take(self, index: Tensor) -> "_Planes":
        rows = torch.arange(len(index), device=index.device)[:, None]
        return _Planes(*(a[rows, index] for a in self))

    def heaviest(self, weights: Tensor, count: int) -> "_Planes":
        """Those with the largest weights. Repeats, which a piecewise linear function gives, come last."""
        keys, order = (self.slopes * torch.arange(self.slopes.shape[2]).to(weights).cos()).sum(2).sort(1)
        repeats = pad(keys.diff() == 0, (1, 0))
        return self.take(
            order.gather(1, (weights.gather(1, order) - 2.0 * repeats).argsort(1, True)[:, :count])
        )


class _Found(NamedTuple):
    """What is known of each point's problem."""

    upper: Tensor
    lower: Tensor
    allowed: Tensor
    plan: Tensor
    multipliers: Tensor
    weights: Tensor  # [B, m], of the tangent planes that give the lower bound.
    points: Tensor  # [B, m, n], where they touch.
    costate: Tensor


@dataclass(eq=False)
class Bundle:
    """The least over plans of the function's largest value at the end point plus each of corners[left]."""

    motion: Motion
    function: Function
    corners: Tensor  # [N + 1, c, n]

    @torch.no_grad()
    def solve(self, x: Tensor, left: int, request: Request) -> Tensor:
        tables = []
        for rows in self._chunks(x):
            best = _Search(self, x[rows], left, request.at(rows)).run()
            momentum = best.costate @ self.motion.transition[left].to(x)
            bounds = torch.stack([best.upper, best.lower, best.allowed, torch.zeros_like(best.upper)], 1)
            tables.append(torch.cat([bounds, best.costate, momentum, self.motion.controls_of(best.plan)], 1))
        return torch.cat(tables)[:, : request.width]

    def lagrangian(self, x: Tensor, left: int, tolerance: float) -> Tensor:
        values = []
        for rows in self._chunks(x):
            with torch.no_grad():
                best = _Search(self, x[rows].detach(), left, Request(tolerance)).run()
            end = self.motion.end_point(x[rows], best.plan)
            heights = self.values(best.points + (end - end.detach())[:, None], left)
            values.append((best.weights * heights).sum(1) + self.motion.penalty(best.plan, best.multipliers))
        return torch.cat(values)

    def values(self, points: Tensor, left: int) -> Tensor:
        """[..., n] -> [...]."""
        around = points[..., None, :] + self.corners[left].to(points)
        return call(self._safe, around.flatten(0, -2), "target").view(around.shape[:-1]).max(-1).values

    @cached_property
    def _safe(self) -> Function:
        """The function, such that autograd gives its subgradients."""
        proved = prove_convexity(self.function, self.motion.drift[:1].detach().repeat(2, 1), "target").convex
        return self.function if proved else partial(off_kinks, self.function)

    def _chunks(self, x: Tensor) -> list[slice]:
        dim = x.shape[1]
        return chunks(
            x,
            dim * ((dim + 8) * max(8, 2 * self.corners.shape[1]) + self.motion.effects[0].numel()),
            iterative=True,
        )


class _Search:
    """The method, for one chunk of points. The end point is `start` + basis (gains plan)."""

    def __init__(self, bundle: Bundle, x: Tensor, left: int, request: Request) -> None:
        motion = bundle.motion
        self.bundle, self.left, self.request = bundle, left, request
        effects = motion.effects[:, :left].detach()
        self.widths = effects.abs().sum((1, 2))
        units = self.widths.where(self.widths > 0, 1)[:, None]
        square = torch.linalg.qr(torch.cat([effects.flatten(1) / units, 0 * units], 1).T, "r").R
        _, lengths, axes = torch.linalg.svd(square, full_matrices=False)
        lengths = lengths.clamp_min(1e-12)
        self.basis = (units * axes.T * lengths).to(x)
        self.gains = (axes / lengths[:, None] @ (effects.flatten(1) / units)).view(
            len(axes), *effects.shape[1:]
        )
        self.widths, self.growth = self.widths.to(x), float(motion.growth[left])

        self.plan = x.new_zeros(len(x), left, motion.controls.size)
        self.start = motion.end_point(x, self.plan) + (0 if request.shift is None else request.shift)
        # In the coordinates of the basis, the quadratic term is |root (y - best)|^2 / 2.
        self.root = torch.eye(len(axes)).to(x).expand(len(x), -1, -1)

    def run(self) -> _Found:
        planes = center = self._planes(self.start[:, None])
        count, rank = self.root.shape[:2]
        kept, zeros = 5 * rank + 12, torch.zeros_like(self.start[:, 0])
        most = kept + 2 * rank + 2 * len(_SHARES)
        found = _Found(
            zeros.clone(), zeros - torch.inf, zeros.clone(), self.plan.clone(),
            zeros.new_zeros(count, self.left, self.bundle.motion.controls.faces),
            zeros.new_zeros(count, most), self.start[:, None].repeat(1, most, 1),
            torch.zeros_like(self.start),
        )  # fmt: skip
        rows = torch.arange(count, device=zeros.device)
        gap = (center.slopes[:, 0].abs() @ self.widths).clamp_min(1e-200)
        self.root = self.root * (gap / rank).sqrt()[:, None, None]
        for _ in range(_MOST_ROUNDS):
            below = self._minimise(planes, center, gap)
            self._record_bounds(found, rows, center, planes, below, gap)
            planes = planes.heaviest(below.weights, kept)
            gap = (found.upper - found.lower)[rows]
            unsettled = gap > found.allowed[rows] / 10
            if self.request.cutoff is not None:
                unsettled &= found.lower[rows] <= self.request.cutoff[rows]
            if self.request.sign_only:
                unsettled &= found.upper[rows] > 0
            if not unsettled.any():
                break
            rows, gap, self.plan, self.start, self.root, corner = (
                a[unsettled] for a in (rows, gap, self.plan, self.start, self.root, below.plan)
            )
            planes, center = (_Planes(*(a[unsettled] for a in each)) for each in (planes, center))

            planes = planes.join(self._measure_curvature(center, gap / 10))
            near = self._minimise(planes, center, gap, curved=True)
            shares = gap.new_tensor(_SHARES)[:, None, None]
            plans = torch.cat([self.plan[:, None].lerp(a[:, None], shares) for a in (near.plan, corner)], 1)
            trials = self._planes(self.start[:, None] + self._moves(plans) @ self.basis.T)
            best = center.join(trials).values.argmin(1, keepdim=True)
            planes, center = planes.join(trials), center.join(trials).take(best)
            plans = torch.cat([self.plan[:, None], plans], 1)
            self.plan = plans.take_along_dim(best[..., None, None], 1)[:, 0]
        return found

    def _moves(self, plans: Tensor) -> Tensor:
        return plans.flatten(-2) @ self.gains.flatten(1).T.to(plans)

    def _planes(self, points: Tensor) -> _Planes:
        values, slopes = value_and_gradient(
            lambda at: self.bundle.values(at, self.left), points.flatten(0, 1)
        )
        if not (finite := values.isfinite() & slopes.isfinite().all(1)).all():
            raise ValueError(
                "target must have a finite value and gradient wherever the state can end, but does not at "
                f"{describe(points.flatten(0, 1)[~finite][0])}. Extend it, and write a square root of a sum "
                "of squares with torch.linalg.vector_norm, whose gradient at 0 is finite."
            )
        return _Planes(points, values.view(points.shape[:2]), slopes.reshape(points.shape))

    def _minimise(self, planes: _Planes, center: _Planes, unit: Tensor, curved: bool = False) -> Solution:
        """Minimise the largest tangent plane, less the best value and in this unit, over the plans."""
        rises = (planes.slopes * (self.start[:, None] - planes.points)).sum(2) + (
            planes.values - center.values
        )
        basis, offsets = planes.slopes @ self.basis / unit[:, None, None], rises / unit[:, None]
        if curved:
            root = self.root / unit.sqrt()[:, None, None]
            basis = torch.cat([basis, root], 1)
            offsets = torch.cat([offsets, -(root @ self._moves(self.plan)[..., None])[..., 0]], 1)
        # The program has no state: each point brings its own basis and offsets.
        motion, steps, count = self.bundle.motion, max(self.left, 1), basis.shape[1]
        zeros = self.gains.new_zeros
        # As in `principal_axes`, a steep direction gets a coordinate of its own.
        axes = torch.linalg.eigh(basis.mT @ basis).eigenvectors.flip(2)
        gains = self.gains if self.left else zeros(len(self.gains), 1, motion.controls.size)
        basis, turned = basis @ axes, (axes.mT @ gains.flatten(1).to(axes)).unflatten(2, gains.shape[1:])
        limits = motion.limits_at(steps)[None].detach()
        stateless = Motion(
            zeros(steps + 1, 0, 0),
            zeros(steps + 1, 0),
            gains[:0],
            limits,
            motion.controls,
            zeros(steps + 1) + 1,
        )
        program = Program(
            stateless, Kind.SIMPLEX, zeros(count, 0), zeros(steps + 1, count), zeros(steps + 1), 1.0, False,
            basis, turned, planes.values.shape[1],
        )  # fmt: skip
        return program.solution(offsets[:, :0], self.left, 1e-3, offsets)

    def _record_bounds(
        self, found: _Found, rows: Tensor, center: _Planes, planes: _Planes, below: Solution, unit: Tensor
    ) -> None:
        """Record the best plan, and the new lower bound where it is better."""
        upper, point, slope = (a[:, 0] for a in (center.values, center.points, center.slopes))
        # The size of the problem is the function's rise over a thousandth of the controls' range.
        probes = ((self.widths + self.start.abs()) / max(self.growth, 1000)).diag_embed()
        size = self.bundle.values(point[:, None] + torch.cat([probes, -probes], 1), self.left).amax(1) - upper
        found.upper[rows], found.plan[rows] = upper, self.plan
        found.allowed[rows] = self.request.tolerance * upper.abs().maximum(size)

        rounding = 4 * EPS * (slope.abs() * (self.widths + self.start.abs())).sum(1)
        flat = ((slope @ self.basis) == 0).all(1)
        lower = upper.where(flat, upper + below.lower * unit) - rounding
        if (wrong := lower > upper + 1e-6 * (upper.abs() + size + unit)).any():
            raise ValueError(
                f"target must be convex, but at {describe(point[wrong][0])} it lies below its tangent "
                "planes. Write a target of several convex parts as a convex.Union."
            )
        better = lower > found.lower[rows]
        rows, count = rows[better], below.weights.shape[1]
        found.lower[rows] = lower.minimum(upper)[better]
        mixture = (below.weights[..., None] * planes.slopes).sum(1)
        found.costate[rows] = slope.where(flat[:, None], mixture)[better]
        found.multipliers[rows] = (below.multipliers * unit[:, None, None])[better]
        found.weights[rows, :count] = below.weights[better]
        found.points[rows, :count] = planes.points.where(~flat[:, None, None], point[:, None])[better]

    def _measure_curvature(self, center: _Planes, rise: Tensor) -> _Planes:
        """Update `root` from the tangent planes where its quadratic has risen this far, and return them."""
        steps = torch.linalg.inv_ex(self.root)[0].mT * (2 * rise).sqrt()[:, None, None] @ self.basis.T
        planes = self._planes(center.points + torch.cat([steps, -steps], 1))
        ratio = steps @ torch.sub(*planes.slopes.chunk(2, 1)).mT / (4 * rise[:, None, None])
        ratios, axes = torch.linalg.eigh((ratio + ratio.mT) / 2)
        self.root = (axes * ratios.abs().clamp(1e-2, 1e4).sqrt()[:, None]).mT @ self.root
        return planes
