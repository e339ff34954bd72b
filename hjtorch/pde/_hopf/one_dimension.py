"""The flow of any continuous Hamiltonian in one dimension: a net with more neurons on the graph of J*.

With theta = H(p) at these nodes, the net solves the equation for the broken line through them, and lies below
the solution by at most t times the height of that line above H. Nodes are added until that is within the
tolerance at the largest t of the call.

Without a tolerance, the height is relative to how far H departs from an affine function over all momenta.
Where the action per unit time, |p H'(p)|, is far smaller than that at every point of the call, the height
near those points is relative to the largest of their actions instead.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hjtorch._inputs.functions import call, require_finite
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch.functional import max_plus
from hjtorch.pde._hopf.derivatives import energy
from hjtorch.pde._hopf.flow import ABSOLUTE_AIM, RELATIVE_TOLERANCE, SearchFlow, over_finite
from hjtorch.pde._hopf.problem import EPS, HopfProblem, Maximiser
from hjtorch.pde._neurons import to_numpy

_FIRST_NODES = 2048
_MOST_NODES = 2**23
_BISECTIONS = 12


class Nodes(NamedTuple):
    vertices: Tensor  # [v], the neurons that are the corners of J*, in order
    p: Tensor  # [k], in order
    cell: Tensor  # [k], the last corner at or before each
    theta: Tensor  # [k]
    error: Tensor  # [k], the height of the broken line above H on each side of the node
    action: Tensor  # [k], about |p H'(p)| there
    bend: float  # the range of H less its chord over all momenta


def lower_hull(p: Tensor, gamma: Tensor) -> Tensor:
    """The indices of the corners of the lower hull of the points (p_i, gamma_i), from left to right."""
    from scipy.optimize import isotonic_regression

    abscissas, heights = to_numpy(p), to_numpy(gamma)
    order = np.lexsort((heights, abscissas))
    order = order[np.diff(abscissas[order], prepend=-np.inf) > 0]
    if len(order) > 2:
        # The hull's slopes are the increasing sequence nearest to those of the chords.
        widths = np.diff(abscissas[order])
        order = order[isotonic_regression(np.diff(heights[order]) / widths, weights=widths).blocks]
    return torch.as_tensor(order, device=p.device)


class LineFlow(SearchFlow):
    """Takes one Hamiltonian."""

    @torch.no_grad()
    def estimate(self, problem: HopfProblem, x: Tensor, times: Tensor) -> Tensor:
        return self._winners(x.double(), times)[1]

    @torch.no_grad()
    def bounds(self, x: Tensor, times: Tensor) -> Tensor:
        def above(x: Tensor, times: Tensor) -> Tensor:
            nodes, value, _ = self._winners(x.double(), times)
            upper = self._net(nodes._replace(theta=nodes.theta - nodes.error), x.double(), times)[0]
            return torch.stack([value, (upper - value).clamp_min(0)], 1)

        return over_finite(above, x, times)

    def maximise(self, problem: HopfProblem, x: Tensor, times: Tensor) -> Maximiser:
        nodes, value, winner = self._winners(x, times[:1] if times.stride(0) == 0 else times)
        corners, heights = problem.points[nodes.vertices, 0], problem.gamma[nodes.vertices]
        slopes = pad(pad(heights.diff() / corners.diff(), (1, 0), value=-torch.inf), (0, 1), value=torch.inf)
        x, cell, node = x[:, 0], nodes.cell[winner], nodes.p[winner]
        # The slopes of J* on each side of the winner are the feet of the characteristics there.
        foot_left, foot_right = slopes[cell + (node > corners[cell])], slopes[cell + 1]

        def speed(p: Tensor) -> Tensor:
            spent = partial(energy, self.hamiltonians)
            slope = value_and_gradient(lambda p: spent(p, times), p[:, None])[1][:, 0]
            if slope.isnan().any():  # as torch.where gives, if the branch that it discards is NaN
                step = 1e-7 * (corners[-1] - corners[0])
                a, b = (p - step).clamp_min(corners[0]), (p + step).clamp_max(corners[-1])
                chord = (spent(b[:, None], times) - spent(a[:, None], times)) / (b - a)
                slope = chord.where(slope.isnan(), slope)
            return slope.nan_to_num(0, 1e100, -1e100)

        # The maximiser is next to the winner, on the side to which Hopf's objective rises.
        nudge = 1e-11 * (corners[-1] - corners[0]) + 4 * EPS * node.abs()
        low, high = (node - nudge).clamp_min(corners[0]), (node + nudge).clamp_max(corners[-1])
        right = x - speed(high) > foot_right
        left = (x - speed(low) < foot_left) & ~right
        moves = left | right
        foot_left, foot_right = foot_right.where(right, foot_left), foot_left.where(left, foot_right)
        cell = cell - (left & (node == corners[cell])).long()
        low, high = (
            nodes.p[(winner - 1).clamp_min(0)].where(left, high.where(right, low)),
            nodes.p[(winner + 1).clamp_max(len(nodes.p) - 1)].where(right, low.where(left, high)),
        )
        for _ in range(_BISECTIONS if moves.any() else 0):
            middle = (low + high) / 2
            rises = x - speed(middle) > foot_left
            low, high = middle.where(moves & rises, low), middle.where(moves & ~rises, high)

        slow, fast = speed(low), speed(high)
        wanted = ((slow + fast) / 2).clamp(x - foot_right, x - foot_left)
        share = ((wanted - slow) / (fast - slow)).nan_to_num(0.5).clamp(0, 1)
        momentum = low.lerp(high, share).where(moves, node)
        ends = torch.stack([cell, (cell + 1).clamp_max(len(corners) - 1)], 1)
        weight = ((momentum - corners[cell]) / corners[ends].diff()[:, 0]).nan_to_num(0, 0, 0).clamp(0, 1)
        gap, action = times[:, 0] * nodes.error.max(), times[:, 0] * nodes.action[winner]
        weights, shares = torch.stack([1 - weight, weight], 1), torch.stack([1 - share, share], 1)
        probes = torch.stack([low, high], 1)[:, :, None]
        return Maximiser(
            value, gap, 0 * gap, action, nodes.vertices[ends], weights, momentum[:, None], probes, shares
        )

    def advance(self, times: Tensor) -> tuple[Tensor, Tensor]:
        """The p and gamma of a net that is the solution at this time [1], within the tolerance."""
        # The points that will use this net are not known, so it allows for very small actions.
        nodes = self._refine(float(times), smallest_share=1e-4)
        p, gamma = self._neurons(nodes)
        return p, gamma + times.to(p) * self.hamiltonians_at(p)[:, 0]

    def _winners(self, x: Tensor, times: Tensor) -> tuple[Nodes, Tensor, Tensor]:
        """Nodes that are fine enough for these points, and the values [B] and winners [B] of their net."""
        horizon, share = float(times.max()), 1.0
        while True:
            nodes = self._refine(horizon, share)
            value, winner = self._net(nodes, x, times)
            if self.tolerance is not None or share * RELATIVE_TOLERANCE < EPS:
                return nodes, value, winner
            action = float(nodes.action.take(winner).max())
            if action >= 0.1 * share * nodes.bend:
                return nodes, value, winner
            share = action / nodes.bend

    def _neurons(self, nodes: Nodes) -> tuple[Tensor, Tensor]:
        """Under differentiation only the corners move, so that a node on a kink of H stays on it."""
        corners, heights = self.p[nodes.vertices, 0], self.gamma[nodes.vertices]
        start = corners[nodes.cell]
        p = start.where(start == nodes.p, nodes.p)
        slopes = pad(heights.diff() / corners.diff(), (0, 1))
        return p[:, None], heights[nodes.cell] + slopes[nodes.cell] * (p - start)

    def _net(self, nodes: Nodes, x: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        return max_plus(x, *self._neurons(nodes), t=times[:, 0], theta=nodes.theta, return_indices=True)

    @torch.no_grad()
    def _refine(self, horizon: float, smallest_share: float) -> Nodes:
        """Nodes for times up to `horizon`. An action counts as at least `smallest_share` of the bend."""

        def sample(p: Tensor) -> Tensor:
            points = p.reshape(-1, 1)
            return require_finite(
                call(self.hamiltonians[0], points, "hamiltonian"), points, "hamiltonian"
            ).view_as(p)

        vertices = lower_hull(self.p[:, 0], self.gamma)
        corners = self.p[vertices, 0]
        span = float(corners[-1] - corners[0])
        left, right = corners[:-1], corners[1:]
        pieces = ((right - left) * (_FIRST_NODES / (span or 1))).ceil().long()
        # Each entry holds the left ends of finished intervals, their errors and their actions.
        found, count, bend, rounding = [pad(corners[None, -1:], (0, 0, 0, 2))], 1, 0.0, 0.0
        while len(left):
            left, right = _subdivide(left, right, pieces)
            heights = sample(left[:, None].lerp(right[:, None], left.new_tensor([0, 0.25, 0.5, 0.75, 1])))
            if not rounding:
                bend, rounding = (
                    departure_from_chord(left, heights[:, 0]),
                    16 * EPS * float(heights.abs().max()),
                )
            chords = heights[:, :1].lerp(heights[:, -1:], left.new_tensor([0.25, 0.5, 0.75]))
            # If H is convex on an interval, the largest height is at most twice that at the middle. Where
            # it rises above the chord it is refined too, as a dip may lie between the samples.
            error = 2 * (chords - heights[:, 1:-1]).abs().amax(1)
            slope = (heights[:, -1] - heights[:, 0]) / (right - left)
            action = (slope.abs() * torch.maximum(left.abs(), right.abs())).nan_to_num(0)
            if self.tolerance is None:
                allowed = RELATIVE_TOLERANCE * action.clamp(smallest_share * bend, bend)
                allowed = (ABSOLUTE_AIM / max(horizon, 1e-300) / allowed).clamp(1e-3, 1).nan_to_num(
                    1
                ) * allowed
            else:
                allowed = torch.full_like(action, self.tolerance / max(horizon, 1e-300))
            excess = error / allowed.clamp_min(rounding + 1e-300)
            coarse = (excess > 1).nonzero()[:, 0]
            found.append(torch.stack([left, error, action])[:, excess <= 1])
            left, right, count = left[coarse], right[coarse], count + found[-1].shape[1]
            pieces = excess[coarse].sqrt().clamp_max(32).long() + 1
            narrow = right - left < 4 * EPS * (EPS * span + left.abs())
            if narrow.any():
                raise ValueError(
                    f"hamiltonian must be continuous, but jumps by about {error[coarse][narrow][0]:.3g} at "
                    f"{left[narrow][0]:.6g}. Smooth it there, or pass a larger tolerance."
                )
            if count + int(pieces.sum()) > _MOST_NODES:
                raise ValueError(
                    f"The solution at t = {horizon:.3g} must take at most {_MOST_NODES} neurons, but needs "
                    'more. Pass a larger tolerance, or convexity="convex" if that holds.'
                )
        table = torch.cat(found, 1)
        p, order = table[0].sort()
        sizes = table[1:].index_select(1, order)
        error, action = torch.maximum(sizes, pad(sizes[:, :-1], (1, 0)))
        return Nodes(
            vertices, p, torch.searchsorted(corners, p, right=True) - 1, sample(p), error, action, bend
        )


def departure_from_chord(p: Tensor, heights: Tensor) -> float:
    """The range of a function less its chord, from its heights at increasing p. It is 0 for an affine one."""
    rest = heights - (p - p[0]) * ((heights[-1] - heights[0]) / (p[-1] - p[0])).nan_to_num(0, 0, 0)
    return float(rest.max() - rest.min())


def _subdivide(left: Tensor, right: Tensor, pieces: Tensor) -> tuple[Tensor, Tensor]:
    """Cut each interval into its number of equal pieces."""
    owner = torch.repeat_interleave(pieces)
    place = (
        torch.arange(len(owner), device=left.device, dtype=left.dtype) - (pieces.cumsum(0) - pieces)[owner]
    )
    left, right, pieces = left[owner], right[owner], pieces[owner]
    return left.lerp(right, place / pieces), left.lerp(right, (place + 1) / pieces)
