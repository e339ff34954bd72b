"""The value function of steering a linear system to a target, and all that follows from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.functions import Function
from hjtorch._inputs.points import check_floating
from hjtorch._inputs.tracing import eager
from hjtorch._minimax.program import COSTATE, INDEX, LOWER, UPPER
from hjtorch.control._layer import layer_below
from hjtorch.control._module import EARLIEST, TUBE, VALUE, ReachModule
from hjtorch.control._opponent import strongest
from hjtorch.nn import MaxPlusHJ

Time = float | Tensor


class Bounds(NamedTuple):
    """Proved bounds on the value, each [...]."""

    lower: Tensor
    upper: Tensor


class Trajectory(NamedTuple):
    """Optimal paths over the S steps that are left."""

    times: Tensor  # [S + 1]
    states: Tensor  # [..., S + 1, n]
    controls: Tensor  # [..., S, k], each held from its time to the next.


class Reach(ReachModule):
    """The value function V(x, t) that `reach` returns.

    x is [..., n]. t is the present time, from 0 to the horizon: a number, or a tensor that broadcasts with
    the leading shape of x. Results have the dtype and the device of x. Only V and `tube` carry derivatives.
    """

    @eager
    def forward(self, x: Tensor, t: Time = 0.0) -> Tensor:
        """The least target(x(horizon)) that `control` guarantees, [...]. If it is <= 0, x can get there."""
        return self._value(x, t, VALUE)

    @eager
    def control(self, x: Tensor, t: Time = 0.0, *, disturbance: Tensor | None = None) -> Tensor:
        """The control [..., k] to hold from t to the end of its step. At the horizon it is the set's centre.

        With `measured=True` it answers this step's `disturbance` [..., l], which must then be given.
        """
        problem = self._current()
        if self.measured or disturbance is not None:
            return self._answer(x, t, disturbance)
        return self._columns(problem, x, t, VALUE, COSTATE + 2 * problem.dim, problem.inputs)

    @eager
    def momentum(self, x: Tensor, t: Time = 0.0) -> Tensor:
        """The gradient of V in x, [..., n]. At a kink it is a subgradient of the piece that attains V."""
        problem = self._current()
        return self._columns(problem, x, t, VALUE, COSTATE + problem.dim, problem.dim)

    @eager
    def bounds(self, x: Tensor, t: Time = 0.0) -> Bounds:
        """Proved bounds on the best that any control can guarantee. The upper one is V.

        Without disturbances they agree to the tolerance. With them, `worst_disturbances` forces the lower
        one. For unbounded controls, the lower one holds as far as float64 can resolve their effect.
        """
        problem = self._current()
        upper, lower = self._columns(problem, x, t, VALUE, UPPER, LOWER + 1).unbind(-1)
        if self.disturbances is not None:
            lower = self._at_times(lambda x, t: strongest(problem.moment(t), x, self.tolerance).lower, x, t)
        return Bounds(lower.minimum(upper), upper)

    @eager
    def worst_disturbances(self, x: Tensor, t: float = 0.0) -> Tensor:
        """Disturbances [..., S, l] for the S steps left, against which no control beats the lower bound."""
        problem, t = self._current(), self._one_time(t)
        if self.disturbances is None:
            raise ValueError("worst_disturbances needs a game, but reach was given no disturbances.")
        return self._at_times(lambda x, t: strongest(problem.moment(t), x, self.tolerance).disturbances, x, t)

    @eager
    @torch.no_grad()
    def trajectory(self, x: Tensor, t: float = 0.0) -> Trajectory:
        """The plan that attains V, and its states. Any disturbance stays at the centre of its set."""
        problem, t = self._current(), self._one_time(t)
        _, schedule, left = problem.moment(t)
        first, inputs = COSTATE + 2 * problem.dim, problem.inputs
        check_floating(x, "x")
        controls = self._columns(problem, x.double(), t, VALUE, first, max(left, 1) * inputs)
        controls = controls.unflatten(-1, (-1, inputs))[..., :left, :]
        times = controls.new_tensor([t, *problem.times[problem.count - left + 1 :]])
        return Trajectory(*(a.to(x.dtype) for a in (times, schedule.states(x.double(), controls), controls)))

    @eager
    def tube(self, x: Tensor, t: Time = 0.0) -> Tensor:
        """The least V, [...], over the horizons at t itself and at the end of each later step."""
        return self._value(x, t, TUBE)

    @eager
    def time_to_reach(self, x: Tensor, t: Time = 0.0) -> Tensor:
        """The time [...] from t to the first of those horizons with V <= 0, or infinity if there is none."""
        problem = self._current()
        if isinstance(t, Tensor):
            return self._at_times(self.time_to_reach, x, t)
        check_floating(x, "x")
        index = self._columns(problem, x if x.itemsize >= 4 else x.float(), t, EARLIEST, INDEX, None)
        return problem.horizons(float(t)).durations.to(x).take(index.long())

    @eager
    @torch.no_grad()
    def as_layer(self, x: Tensor, t: float = 0.0, *, neurons: int | None = None) -> MaxPlusHJ:
        """A layer that lies below V(., t) at all states, and touches the lower bound at these. It exports.

        It has a neuron for each state, or the `neurons` of them that a greedy search picks. `layer.gap` is
        the most by which it lies below V on all the states. For a union it has a head for each part, and its
        value is the least of the heads.
        """
        problem, t = self._current(), self._one_time(t)
        points = self._at_times(lambda x, t: x, x, t).reshape(-1, problem.dim)
        return layer_below(problem.moment(t), points, self.tolerance, neurons)

    def _answer(self, x: Tensor, t: Time, disturbance: Tensor | None) -> Tensor:
        problem = self._current()
        if not self.measured or disturbance is None:
            raise ValueError(
                "control takes the present disturbance if and only if reach was called with measured=True, "
                f"but measured is {self.measured} and disturbance is {'not ' * (disturbance is None)}given."
            )
        check_floating(disturbance, "disturbance")
        check_floating(x, "x")
        size = problem.dynamics.shapes["E"][1]
        if disturbance.shape not in ((size,), (*x.shape[:-1], size)) or not disturbance.isfinite().all():
            raise ValueError(
                f"disturbance must be finite and have shape {[*x.shape[:-1], size]}, but has shape "
                f"{list(disturbance.shape)} and the largest entry {disturbance.abs().max():.6g}."
            )

        def answer(both: Tensor, t: float) -> Tensor:
            state, noise = both.split([both.shape[1] - size, size], 1)
            first = COSTATE + 2 * problem.dim
            table = self._columns(problem, state, t, VALUE, INDEX, first + problem.inputs - INDEX)
            _, schedule, left = problem.moment(t)
            return table[:, -problem.inputs :] + schedule.answer(left, table[:, 0].long(), noise)

        both = torch.cat([x, disturbance.to(x).expand(*x.shape[:-1], size)], -1)
        return self._at_times(answer, both, t, problem.dim + size)


def reach(
    A: Tensor | Callable,
    B: Tensor | Callable,
    *,
    controls: Any,
    target: Function,
    horizon: float,
    steps: int = 50,
    E: Tensor | Callable | None = None,
    disturbances: Any = None,
    measured: bool = False,
    tolerance: float = 1e-6,
) -> Reach:
    """The least target(x(horizon)) that a control can guarantee for x' = A x + B u + E d, as V(x, t).

    A [n, n], B [n, k] and E [n, l] are matrices or functions of t. u lies in `controls` and d in
    `disturbances`, each a `convex.Box`, `Ball`, `Ellipsoid` or `Polytope`, and both are held over `steps`
    equal intervals of [0, horizon]. `target` is a set or norm of `hjtorch.convex`, any convex function in
    torch operations, or a `convex.Union` of these.

    The control of a step knows the state at its start and, if `measured`, the disturbance of that step.
    Without disturbances, V exceeds the true value by at most `tolerance` times the larger of its own size and
    the target's. Where that cannot be proved, the call raises an error.

    >>> from hjtorch import convex
    >>> A, B = torch.tensor([[0.0, 1.0], [0.0, 0.0]]), torch.tensor([[0.0], [1.0]])
    >>> V = reach(A, B, controls=convex.Box(-1, 1), target=convex.Ball([0, 0], 0.01), horizon=3.0, steps=60)
    >>> x = torch.tensor([1.0, 0.0])
    >>> round(V(x).item(), 6), V.time_to_reach(x).item(), round(V.control(x, 1.0).item(), 3)
    (-0.01, 2.0, -1.0)
    """
    return Reach(A, B, E, controls, disturbances, target, horizon, steps, measured, tolerance)
