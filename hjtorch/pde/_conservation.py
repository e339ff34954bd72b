"""Entropy solutions of u_t + flux(u)_x = 0, as the gradient of the solution of S_t + flux(S_x) = 0."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hjtorch._inputs.composition import prove_convexity
from hjtorch._inputs.convexity import counterexample
from hjtorch._inputs.functions import Function, call, hold, require_autograd, require_finite
from hjtorch._inputs.identify import identify
from hjtorch._inputs.points import forward_points, in_float64
from hjtorch._inputs.regions import Hull
from hjtorch._inputs.settings import ModuleWithSettings
from hjtorch._inputs.tracing import eager
from hjtorch.pde._hopf.one_dimension import LineFlow, departure_from_chord

# The tolerance for S, as a share of t times the flux's departure from its chord between the extreme states.
# A shock is misplaced by about this share of the distance over which the waves have spread.
_TOLERANCE = 4e-7


class EntropySolution(ModuleWithSettings):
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
        states = in_float64(states.detach())
        self._sign(states)
        require_autograd(self.flux, self._samples(states)[0], "flux")

    @eager
    def forward(self, x: float | Tensor, t: float | Tensor = 0.0) -> Tensor:
        if isinstance(x, float | int):
            x = in_float64(self.states).new_tensor(x)
        points, times, shape = forward_points(x[..., None] if isinstance(x, Tensor) else x, t, 1, None)
        points, times = in_float64(points), in_float64(times)
        states, jumps = in_float64(self.states).to(points), in_float64(self.jumps).to(points)
        if len(jumps):  # Measuring x from a jump keeps the accuracy when all jumps are far from 0.
            points, jumps = points - jumps[0], jumps - jumps[0]
        if len(jumps) == 1:
            # One jump gives a function of x / t, so one net at t = 1 serves every time.
            started = times != 0
            points = (points / times.where(started, 1)).where(started, points.detach().sign() * 1e100)
            points, times = points.clamp(-1e100, 1e100), times.new_ones(1, 1)

        sign = self._sign(states)
        latest = float(times.detach().nan_to_num(0, 0).max()) if len(times) else 0.0
        u, heights = self._samples(states)
        tolerance = _TOLERANCE * max(latest, 1e-100) * departure_from_chord(u[:, 0], heights)
        flows = [
            LineFlow(p, gamma, [lambda v: sign * self.flux(sign * v)], tolerance)
            for p, gamma in _convex_pieces(sign * states, jumps)
        ]
        u = flows[0].momentum(points, times) if len(flows) == 1 else _lowest_momentum(flows, points, times)
        return (sign * u).to(x.dtype).to(x.device).reshape(shape)

    def _required_settings(self) -> dict[str, Any]:
        return {"flux": identify(self.flux, 1)}

    @torch.no_grad()
    def _samples(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Evenly spaced states [k, 1] from the least to the greatest, and the flux [k] at them."""
        u = states.min().lerp(
            states.max(), torch.linspace(0, 1, 257, dtype=states.dtype, device=states.device)
        )[:, None]
        return u, require_finite(call(self.flux, u, "flux"), u, "flux")

    @torch.no_grad()
    def _sign(self, states: Tensor) -> int:
        """1, or -1 to solve for -u under the flux -flux(-u): so that the data rise or the flux is convex."""
        for sign in 1, -1:
            if (sign * states.diff() >= 0).all():
                return sign
        ends = torch.stack(states.aminmax())[:, None]
        facts = prove_convexity(self.flux, ends, "flux")
        if facts.convex or facts.concave:
            return 1 if facts.convex else -1
        for sign, convexity in (1, "convex"), (-1, "concave"):
            if counterexample(self.flux, convexity, Hull(ends), "flux") is None:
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


def _copy(values: Sequence[float] | float | Tensor) -> Tensor:
    """Numbers as a new float64 tensor."""
    if isinstance(values, Tensor):
        return in_float64(values).clone()
    return torch.tensor(values, dtype=torch.float64, device="cpu")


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
    states, jumps = (a if isinstance(a, nn.Parameter) else _copy(a) for a in (states, jumps))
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
    states = torch.cat([_copy(state).cpu().view(1) for state in (left, right)])
    return EntropySolution(flux, states, states.new_zeros(1))
