"""Entropy solutions of u_t + flux(u)_x = 0, as the gradient of the solution of S_t + flux(S_x) = 0."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hjtorch._inputs.convexity import bends, chords
from hjtorch._inputs.functions import Function, call, hold, require_autograd, require_finite
from hjtorch._inputs.points import forward_points
from hjtorch._inputs.tracing import eager
from hjtorch.pde._hopf.one_dimension import LineFlow

# The tolerance for S, as a share of t times the flux's range. A shock is misplaced by about as much.
_TOLERANCE = 1e-7


class EntropySolution(nn.Module):
    """The solution u(x, t) that `entropy_solution` returns, elementwise in x and t >= 0."""

    states: Tensor
    jumps: Tensor

    def __init__(self, flux: Function, states: Tensor, jumps: Tensor) -> None:
        super().__init__()
        self.flux = hold(flux, "flux")
        for name, values in ("states", states), ("jumps", jumps):
            if isinstance(values, nn.Parameter):
                self.register_parameter(name, values)
            else:
                self.register_buffer(name, values)
        if states.ndim != 1 or jumps.shape != (len(states) - 1,):
            raise ValueError(
                f"states must be a list with one more entry than jumps, got shapes {list(states.shape)} and "
                f"{list(jumps.shape)}."
            )
        if not (states.isfinite().all() and jumps.isfinite().all() and (jumps.diff() > 0).all()):
            raise ValueError(
                f"states and jumps must be finite, and jumps increasing, got {states} and {jumps}."
            )
        self._sign(states.detach().double())
        require_autograd(self.flux, chords(states.detach().double()[:, None], 64)[0], "flux")

    @eager
    def forward(self, x: float | Tensor, t: float | Tensor = 0.0) -> Tensor:
        if isinstance(x, float | int):
            x = torch.tensor(x, dtype=torch.float64, device=self.states.device)
        points, times, shape = forward_points(x[..., None] if isinstance(x, Tensor) else x, t, 1, None)
        points, times = points.double(), times.double()
        states, jumps = self.states.to(points), self.jumps.to(points)
        if len(jumps) == 1:
            # One jump gives a function of x / t, so one net at t = 1 serves every time.
            started, offsets = times != 0, points - jumps
            points = (offsets / times.where(started, 1)).where(started, offsets.detach().sign() * 1e100)
            points, times, jumps = points.clamp(-1e100, 1e100), times.new_ones(1, 1), jumps * 0

        sign = self._sign(states)
        latest = float(times.detach().nan_to_num(0, 0).max()) if len(times) else 0.0
        heights = self._heights(states)
        tolerance = _TOLERANCE * max(latest, 1e-100) * max(float(heights.max() - heights.min()), 1e-100)
        flows = [
            LineFlow(p, gamma, [lambda v: sign * self.flux(sign * v)], tolerance)
            for p, gamma in _convex_pieces(sign * states, jumps)
        ]
        u = flows[0].momentum(points, times) if len(flows) == 1 else _lowest_momentum(flows, points, times)
        return (sign * u).to(x.dtype).reshape(shape)

    @torch.no_grad()
    def _heights(self, states: Tensor) -> Tensor:
        u = states.min().lerp(states.max(), torch.linspace(0, 1, 257).to(states))[:, None]
        return require_finite(call(self.flux, u, "flux"), u, "flux")

    @torch.no_grad()
    def _sign(self, states: Tensor) -> int:
        """1, or -1 to solve for -u under the flux -flux(-u): so that the data rise or the flux is convex."""
        self._heights(states)
        for sign in 1, -1:
            if (sign * states.diff() >= 0).all():
                return sign
        bend, rounding = bends(self.flux, *chords(torch.stack(states.aminmax())[:, None], 4096), "flux")
        for sign in 1, -1:
            if (sign * bend >= -rounding).all():
                return sign
        raise ValueError(
            "states that both rise and fall need a flux that is convex or concave between "
            f"{states.min():.6g} and {states.max():.6g}, but this one is neither. Use a finite-volume solver."
        )


def _convex_pieces(states: Tensor, jumps: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Convex functions, as (p, gamma), whose minimum is the J with J' = states.

    Each follows J over a run of rising states, and leaves it at both ends by the steepest slope there is.
    """
    gamma = pad((states.diff() * jumps).cumsum(0), (1, 0))
    pieces = []
    for start, stop in pairwise([0, *((states.diff() < 0).nonzero()[:, 0] + 1).tolist(), len(states)]):
        p, offsets = [states[start:stop]], [gamma[start:stop]]
        for own, jump, steepest in (start, start - 1, states.min()), (stop - 1, stop - 1, states.max()):
            if 0 <= jump < len(jumps):
                p.append(steepest[None])
                offsets.append((gamma[own] + (steepest - states[own]) * jumps[jump])[None])
        pieces.append((torch.cat(p)[:, None], torch.cat(offsets)))
    return pieces


def _lowest_momentum(flows: Sequence[LineFlow], x: Tensor, times: Tensor) -> Tensor:
    """The flow of a convex Hamiltonian carries a minimum of functions to the minimum of their flows."""
    with torch.no_grad():
        lowest, owner = flows[0].value(x, times), torch.zeros(len(x), dtype=torch.long, device=x.device)
        for k, flow in enumerate(flows[1:], 1):
            value = flow.value(x, times)
            lowest, owner = torch.minimum(lowest, value), owner.masked_fill(value < lowest, k)
    u = torch.zeros_like(x)
    for k in owner.unique().tolist():
        rows = (owner == k).nonzero()[:, 0]
        u = u.index_copy(0, rows, flows[k].momentum(x[rows], times[rows] if len(times) > 1 else times))
    return u


def entropy_solution(
    flux: Function, states: Sequence[float] | Tensor, jumps: Sequence[float] | Tensor
) -> EntropySolution:
    """The entropy solution of u_t + flux(u)_x = 0 from a step function, as a module u(x, t).

    u(., 0) is states[0] up to jumps[0], then states[1], and so on. `flux` acts elementwise on a tensor. It
    may be any continuous function if the states only rise or only fall, and else must be convex or concave.

    >>> u = entropy_solution(lambda u: u * u / 2, states=[0, 1, 0], jumps=[0, 1])
    >>> u(torch.tensor([1.0, 2.5, 3.0]), 4.0)  # the fan x / t has caught the shock, now at sqrt(2 t)
    tensor([0.2500, 0.6250, 0.0000])
    """
    states, jumps = (
        a if isinstance(a, nn.Parameter) else torch.as_tensor(a, dtype=torch.float64).clone()
        for a in (states, jumps)
    )
    return EntropySolution(flux, states, jumps)


def riemann(flux: Function, left: float | Tensor, right: float | Tensor) -> EntropySolution:
    """The entropy solution of u_t + flux(u)_x = 0 with u(., 0) = left for x < 0 and right for x > 0.

    Returns a module u(x, t), elementwise in x. `flux` is any continuous function that acts elementwise on a
    tensor, and the states may come in either order. They are copied; to train them in place, give
    `entropy_solution` an `nn.Parameter`.

    >>> u = riemann(lambda u: u * u / 2, left=-1.0, right=1.0)
    >>> u(torch.tensor([-3.0, 0.5, 3.0]), 2.0)
    tensor([-1.0000,  0.2500,  1.0000])
    """
    states = torch.cat([torch.as_tensor(state, dtype=torch.float64).cpu().view(1) for state in (left, right)])
    return EntropySolution(flux, states, states.new_zeros(1))
