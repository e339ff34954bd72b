"""The map that takes a form Q over an interval of the time to go, computed by doubling.

The Riccati equation Q' = A^T Q + Q A - Q M Q + C takes Q over any interval to

    H + Phi^T Q (I + W Q)^-1 Phi,

where the *flow* (Phi, W, H) does not depend on Q. A Taylor series gives the flow of a very short step, and
two neighbouring flows combine into one. So the work grows with the logarithm of the stiffness.

Where the coefficients vary, the flow of a step is as smooth a function of the step's start as they are,
however stiff the equation. It is held at a few starts, and interpolated between them.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from hjtorch.nn._riccati.polynomials import chebyshev_nodes, even_nodes, interpolate, lagrange_weights
from hjtorch.nn._riccati.problem import Interval, symmetric
from hjtorch.nn._riccati.recompute import recomputed

# The shortest step, times the fastest rate, is at most this. The Taylor series is then exact in float64.
_SHORT = 2**-6
# One step may multiply the state by at most this, since rounding errors grow with its square.
_MOST_GROWTH = 256.0


class Flow(NamedTuple):
    """The flows of U steps. The matrices are [U or 1, m or 1, n + 1, n + 1]."""

    # Phi = change + diag(unit). An entry of `unit` is 1 while that of Phi is near 1, and then 0. So neither a
    # slow change nor a long decay is lost to rounding.
    change: Tensor
    W: Tensor
    H: Tensor
    unit: Tensor
    # How far the control can move each state. Linear systems are scaled by it, so that the choice of pivots
    # does not depend on the units.
    reach: Tensor
    # If this is a form, the flow acts on Q - origin.
    origin: Tensor | None

    def advance(self, forms: Tensor) -> Tensor:
        """The forms [U, m, n + 1, n + 1] one step farther from the horizon.

        Any further rows are multiplied by the matrix that takes z across the step on an optimal path.
        """
        width = forms.shape[-1]
        Q, Phi = self._relative(forms), self.change + self.unit.diag_embed()
        transition = _solve(self.W @ Q, Phi, self.reach)
        Q = symmetric(self.H + Phi.mT @ (Q @ transition))
        Q = Q if self.origin is None else Q + self.origin
        return Q if forms.shape[-2] == width else torch.cat([Q, forms[..., width:, :] @ transition], -2)

    def interpolate(self, weights: Tensor) -> "Flow":
        """The flows at other starts, from the weights [U, nodes] of those that are held."""
        change, W, H = (interpolate(weights, part) for part in self[:3])
        return Flow(change, W, H, *self[3:])

    def coupling(self, forms: Tensor) -> Tensor:
        """W Q. The solution is infinite within the step if this has an eigenvalue of -1 or less."""
        return (self.W @ self._relative(forms)).detach()

    def _relative(self, forms: Tensor) -> Tensor:
        Q = forms[..., : forms.shape[-1], :]
        return Q if self.origin is None else Q - self.origin


class Flows:
    """The flows of `count` steps of length `step` from the time to go `start`, and of their halves.

    Level k has count * 2^k steps. A *position* is the start of a step, as a share of the whole length.
    `top` is the lowest level whose steps can be taken accurately: 0, unless the state grows quickly.
    With costs that are `indefinite`, a long flow may not exist, which also raises `top`.
    """

    def __init__(
        self,
        interval: Interval,
        start: float | Tensor,
        step: Tensor,
        count: int = 1,
        *,
        origin: Tensor | None,
        indefinite: bool,
    ) -> None:
        self.interval, self.start, self.step, self.count = interval, start, step, count
        self.origin, self.indefinite = origin, indefinite
        self.hamiltonian = _about(interval.hamiltonian[:, None], origin)
        # The spectral radius of the magnitudes bounds every rate, and is the same in any units.
        rate = float(torch.linalg.eigvals(self.hamiltonian.detach().abs().amax((0, 1))).abs().max())
        length = float(step.detach())
        share = length / (interval.end - interval.start)
        turns = max(rate * length, len(interval.nodes) / 2 * share, 1)
        self.nodes = len(self.hamiltonian)
        if self.nodes > 1:  # On part of the interval, fewer nodes are as accurate.
            self.nodes = min(self.nodes, 3 + int(self.nodes / (1 - math.log(count * share + 1e-9, 4))))
        # The error of a short step in varying coefficients is of fourth order.
        short = _SHORT if self.nodes == 1 else min(_SHORT, 2.8 * interval.tolerance**0.25)
        self.top = self.depth = math.ceil(math.log2(turns / short))
        self.levels = {self.depth: self._short_steps(self.depth)}
        while self.top and (doubled := self._double(self.top - 1)) is not None:
            self.top -= 1
            self.levels[self.top] = doubled

    def at(self, level: int, positions: Tensor) -> Flow:
        """The flows of the steps of this level that start at `positions` [U]."""
        if level not in self.levels:
            self.levels[level] = self._short_steps(level)
        if self.nodes == 1:
            return self.levels[level]
        return self.levels[level].interpolate(lagrange_weights(self._positions(level), positions))

    def steps(self, level: int) -> list[Flow]:
        """The flow of each step of this level, in order."""
        count = self.count << level
        flow = self.at(level, even_nodes(count))
        if self.nodes == 1:
            return [flow] * count
        parts = zip(flow.change.split(1), flow.W.split(1), flow.H.split(1), strict=True)
        return [flow._replace(change=change, W=W, H=H) for change, W, H in parts]

    def _positions(self, level: int) -> Tensor:
        return _positions(self.count << level, self.nodes)

    def _short_steps(self, level: int) -> Flow:
        length = self.step * 2.0**-level
        starts = self.start + self.count * self.step * self._positions(level)
        gauss = [self.interval.weights(starts + length * (0.5 + side / 12**0.5)) for side in (-1, 1)]
        flow = recomputed(self.hamiltonian.numel(), _short_step, self.hamiltonian * length, *gauss)
        return flow._replace(origin=self.origin)

    def _double(self, level: int) -> Flow | None:
        """This level's flows from those of the next, or None if they would be inaccurate."""
        halves = self.levels[level + 1]
        weights = torch.from_numpy(_halves_weights(self.count << level, self.nodes))
        flow, coupling = recomputed(halves.H.numel(), _combine, halves, weights)
        if self.indefinite and has_eigenvalue_below(coupling.detach(), -0.75):
            return None
        Phi = flow.change.detach() + flow.unit.diag_embed()
        return flow if trace_of_square(Phi).abs().max() <= _MOST_GROWTH**2 else None


def trace_of_square(matrices: Tensor) -> Tensor:
    """The sum of the squared eigenvalues."""
    return (matrices * matrices.mT).sum((-2, -1))


def has_eigenvalue_below(matrices: Tensor, bound: float) -> bool:
    """For a negative bound, and finite matrices whose eigenvalues are real."""
    large = matrices[trace_of_square(matrices) > bound**2 / 2]
    return len(large) > 0 and bool(torch.linalg.eigvals(large).real.min() < bound)


def _positions(steps: int, nodes: int) -> Tensor:
    """Where a level's flows are held: at every step if there are few, or else at Chebyshev nodes."""
    if steps <= nodes or nodes == 1:
        return even_nodes(min(steps, nodes))
    return chebyshev_nodes(nodes, ends=True) * (1 - 1 / steps)


@lru_cache(1024)
def _halves_weights(steps: int, nodes: int) -> NDArray:
    """The weights [2, U, nodes] that give the two halves of each of a level's flows, from the next level."""
    starts, held = _positions(steps, nodes), _positions(2 * steps, nodes)
    return torch.stack([lagrange_weights(held, starts + k / (2 * steps)) for k in (0, 1)]).numpy()


def _about(hamiltonian: Tensor, origin: Tensor | None) -> Tensor:
    """The Hamiltonian matrix of the Riccati equation for Q - origin."""
    if origin is None:
        return hamiltonian
    left, right = hamiltonian.chunk(2, -1)
    upper, lower = torch.cat(torch.broadcast_tensors(left + right @ origin, right), -1).chunk(2, -2)
    return torch.cat([upper, lower - origin @ upper], -2)


def _short_step(hamiltonian: Tensor, early: Tensor, late: Tensor) -> Flow:
    """The flow for a Hamiltonian matrix times a short step, given the weights of the step's Gauss points."""
    exponent = hamiltonian
    if len(hamiltonian) > 1:  # Magnus's expansion, to fourth order.
        first, second = interpolate(early, hamiltonian), interpolate(late, hamiltonian)
        exponent = first.lerp(second, 0.5).add_((second @ first).sub_(first @ second), alpha=3**0.5 / 12)
    # exp(exponent) - I to the sixth power, in three products.
    square = exponent @ exponent
    cube = square @ exponent
    series = (cube @ cube.add(square, alpha=6).add_(exponent, alpha=30)).div_(720)
    series = series.add_(cube, alpha=1 / 6).add_(square, alpha=1 / 2).add_(exponent)
    (X, W), (H, _) = (half.chunk(2, -1) for half in series.chunk(2, -2))

    # Phi = (I + X)^-1 = (I - X) (I + X^2) (I + X^4) (I + X^8), to rounding.
    change, power = -X, X
    for _ in range(3):
        power = power @ power
        change = change + power + change @ power
    W, H = symmetric(W + change @ W), symmetric(H + H @ change)

    reach, spread = _reach(W)[..., None], X.detach().abs().amax(0)
    for _ in range(X.shape[-1].bit_length()):  # The series leaves out states that are many links away.
        reach, spread = reach + spread @ reach, spread @ spread
    return Flow(change, W, H, torch.ones_like(reach[..., 0]), reach[..., 0] + 1e-100, None)


def _combine(halves: Flow, weights: Tensor) -> tuple[Flow, Tensor]:
    """The flows of pairs of neighbouring steps, and the `coupling` of the second with the first's H."""
    first = second = halves
    if len(halves.H) > 1:
        first, second = map(halves.interpolate, weights)
    unit, identity = first.unit, first.unit.diag_embed()
    coupling = second.W @ first.H
    known = torch.cat([second.change.addcmul(coupling, unit[:, None], value=-1), second.W], -1)
    change, W = _solve(coupling, known, first.reach).chunk(2, -1)
    transition, Phi = change + identity, first.change + identity
    W = symmetric((Phi @ W @ Phi.mT).add_(first.W))
    H = symmetric(((second.change + identity).mT @ (first.H @ transition)).add_(second.H))
    change = (first.change @ transition).addcmul_(unit[..., None], change)
    decayed = unit * (change.detach().diagonal(dim1=-2, dim2=-1).amax(0) < -0.5)
    reach = torch.maximum(first.reach, _reach(W))
    return Flow(change + decayed.diag_embed(), W, H, unit - decayed, reach, first.origin), coupling


def _reach(W: Tensor) -> Tensor:
    return W.detach().diagonal(dim1=-2, dim2=-1).abs().amax(0).sqrt()


def _solve(coupling: Tensor, known: Tensor, reach: Tensor) -> Tensor:
    """(I + coupling)^-1 known."""
    scale = reach.reciprocal()
    matrix = torch.addcmul(scale.diag_embed(), scale[..., None], coupling)
    return torch.linalg.solve_ex(matrix, (scale[..., None] * known).expand(*matrix.shape[:-1], -1)).result
