"""Which method solves an equation, by what is known of its initial data and its Hamiltonians.

    J and H built on norms    `_norms`, to rounding
    J a maximum of neurons    `_hopf`, for any H
    any convex J              `_bundle` for convex H, and `_vertices` for a concave one with few pieces

The last three test the convexity of the functions whose form they do not know.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hjtorch._inputs.convexity import require_convexity
from hjtorch._inputs.functions import (
    Function,
    call,
    require_autograd,
    require_finite,
    require_pointwise,
    require_separate,
    trainable_tensors,
)
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.norm_forms import NormForm
from hjtorch._inputs.regions import Hull, Region, Space
from hjtorch._inputs.subgradients import off_kinks
from hjtorch.convex import ConvexFunction
from hjtorch.functional import log_sum_exp
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ, ViscousHJ
from hjtorch.pde._bundle.flow import BundleFlow
from hjtorch.pde._hopf.boxes import by_boxes
from hjtorch.pde._hopf.convex import ConvexFlow
from hjtorch.pde._hopf.derivatives import energy
from hjtorch.pde._hopf.flow import ConcaveFlow, Flow, Quantity
from hjtorch.pde._hopf.one_dimension import LineFlow
from hjtorch.pde._neurons import live_parameters
from hjtorch.pde._norms.forms import form_of, is_gauge, require_valid, vertices, written_out
from hjtorch.pde._norms.pair import Pair
from hjtorch.pde._vertices import VertexFlow

FLOWS: dict[str, Callable[..., Flow]] = {"convex": ConvexFlow, "concave": ConcaveFlow, "neither": LineFlow}
DECLARE = 'Declare the convexity that it has; in one dimension, "neither" takes any.'
NEEDS_A_LINE = (
    'convexity="neither" needs one dimension, but initial has {}: there Hopf\'s formula is a non-convex '
    "problem, whose answer cannot be certified. Use a grid solver."
)
_SIGNS = {"convex": 1, "concave": -1}


class Equation(NamedTuple):
    """With convex initial data: all of them, or one part of a union."""

    initial: nn.Module
    hamiltonians: Sequence[nn.Module]
    convexity: str
    tolerance: float | None


class _Passed(NamedTuple):
    """A function passed its test. It had these values [k] at these points [k, n], and was proved or not."""

    points: Tensor
    values: Tensor
    proved: bool


class Route:
    """Evaluates one equation. It keeps the factors of its matrices and the tests that its functions passed,
    and compares each with the present values before it is used again."""

    def __init__(self) -> None:
        self._pair: Pair | None = None
        self._passed: dict[int, _Passed] = {}
        self._pointwise = False
        # The centre, size and time of the last test.
        self._covered: tuple[Tensor, Tensor, float] | None = None

    def evaluate(self, equation: Equation, quantity: Quantity, x: Tensor, times: Tensor) -> Tensor:
        """A quantity at x [B, n] and times [B or 1, N]."""
        initial, hamiltonians, convexity, tolerance = equation
        if not self._pointwise:
            self._require_pointwise(equation, x)
        control = form_of(hamiltonians[0], x, "hamiltonian") if len(hamiltonians) == 1 else None
        control = control if control and control.sign == _SIGNS.get(convexity) else None
        data = form_of(initial, x, "initial")
        data = data if data and data.sign > 0 else None
        if data and control and data.slope is None and is_gauge(control):
            pair, fields = self._pair, data + control
            if pair is None or not pair.matches(fields, x):
                self._pair = None  # Free its memory first.
                pair = self._pair = Pair(data, control, x.shape[1], x.device)
            if pair.solvable:
                with suppress(ArithmeticError):  # If rounding stops this method, a general one takes over.
                    return pair.evaluate(quantity, x, times, fields, tolerance)
        return self._flow(equation, data, control, x, times).evaluate(quantity, x, times)

    def directly(
        self, initial: nn.Module, hamiltonian: nn.Module, quantity: Quantity, x: Tensor, t: float
    ) -> Tensor | None:
        """Straight from C++ at CPU points [..., n], if the last pair holds and autograd records nothing."""
        pair = self._pair
        if pair is None or pair.packed is None or x.shape[-1] != pair.dim:
            return None
        data, control = form_of(initial, x, "initial"), form_of(hamiltonian, x, "hamiltonian")
        if not (data and control):
            return None
        fields = data + control
        if torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in (x, *fields)):
            return None
        if pair.matches(fields, x):
            with suppress(ArithmeticError):
                return pair.packed.solve(x, t, *pair.columns[quantity], None, quantity == "value")
        return None

    def _require_pointwise(self, equation: Equation, x: Tensor) -> None:
        for name, functions in ("initial", [equation.initial]), ("hamiltonian", equation.hamiltonians):
            for function in functions:
                is_own = isinstance(function, MaxPlusHJ | LogSumExpHJ | ViscousHJ | ConvexFunction)
                # An H that is not a norm need be defined only between the neurons, and is tested there.
                if not is_own and (not isinstance(equation.initial, MaxPlusHJ) or form_of(function, x, name)):
                    require_pointwise(function, x, name)
        self._pointwise = True

    def _flow(
        self, equation: Equation, data: NormForm | None, control: NormForm | None, x: Tensor, times: Tensor
    ) -> Flow | BundleFlow | VertexFlow:
        initial, hamiltonians, convexity, tolerance = equation
        dim = x.shape[1]
        if convexity == "neither" and dim > 1:
            raise ValueError(NEEDS_A_LINE.format(dim))
        if (neurons := _neurons(initial, data, x)) is not None:
            p = neurons[0].detach()
            for k, hamiltonian in enumerate(hamiltonians if control is None else ()):
                self._test(k, hamiltonian, convexity, lambda: Hull(p), p)
            functions = self._safe(hamiltonians) if convexity == "convex" and not control else hamiltonians
            return FLOWS[convexity](*neurons, functions, tolerance)

        function: Function = initial
        known = data is not None
        if isinstance(initial, LogSumExpHJ | ViscousHJ):
            function, known = partial(_smooth_layer, initial), True
        if convexity == "convex":
            self._test_near(function, known, hamiltonians, control is not None, x, times)
            return BundleFlow(
                function if known else self._safe([function], -1)[0],
                hamiltonians if control else self._safe(hamiltonians),
                control if control and is_gauge(control) else None,
                tolerance,
            )
        if (
            control
            and not control.squared
            and (pieces := vertices(form := written_out(control, dim, x.device)))
        ):
            self._test_near(function, known, hamiltonians, True, x, times)
            function = function if known else self._safe([function], -1)[0]
            return VertexFlow(function, form.slope - pieces[0], pieces[1] - form.radius)
        raise ValueError(
            f'With convexity="{convexity}", Hopf\'s formula is a non-convex problem, and for this initial '
            "and hamiltonian it has no closed form. It has one for polyhedral data (a MaxPlusHJ, Polytope, "
            "Box or infinity-norm) with any concave H; for any convex data with H = -|M p| in the "
            "infinity-norm, or in the 1-norm with up to 12 rows; and for balls, ellipsoids and norms with "
            "H = -|M p| if both are 2-norms, or if both matrices are diagonal. In few dimensions, "
            "pde.tangent_planes makes polyhedral data."
        )

    def _safe(self, functions: Sequence[Function], first: int = 0) -> list[Function]:
        """The functions with the keys from `first` on, such that autograd gives subgradients of each."""
        proved = {key for key, each in self._passed.items() if each.proved}
        return [f if key in proved else partial(off_kinks, f) for key, f in enumerate(functions, first)]

    @torch.no_grad()
    def _test_near(
        self,
        initial: Function,
        known: bool,
        hamiltonians: Sequence[Function],
        all_known: bool,
        x: Tensor,
        times: Tensor,
    ) -> None:
        """Test J about the points and their likely feet, and each H at the scale of J's gradients."""
        if known and all_known:
            return
        x, times = (a[a.isfinite().all(1)].double() for a in (x, times))
        if len(x) == 0 or len(times) == 0:
            return
        latest, covered = times.amax(0, keepdim=True), self._covered
        if covered is None or covered[0].shape != x.shape[1:] or covered[0].device != x.device:
            self._passed, covered = {}, None
        elif ((x - covered[0]).abs() > 10 * covered[1]).any() or latest.sum() > 10 * covered[2]:
            self._passed, covered = {k: each for k, each in self._passed.items() if each.proved}, None

        def slopes() -> Tensor:
            some = x[:: -(-len(x) // 16)]
            return value_and_gradient(partial(call, initial, name="initial"), some)[1].nan_to_num(0, 0, 0)

        if covered is None:
            centre = x.mean(0)
            moves = value_and_gradient(partial(energy, hamiltonians, times=latest), slopes())[1]
            size = (x - centre).abs().amax(0) + moves.nan_to_num(0, 0, 0).abs().median(0).values
            covered = centre, _positive(size), float(latest.sum())
        if not known:
            self._test(-1, initial, "convex", lambda: Space(covered[1], covered[0]))
        for k, function in enumerate(() if all_known else hamiltonians):
            self._test(k, function, "convex", lambda: Space(_positive(slopes().abs().amax(0))))
        self._covered = covered

    @torch.no_grad()
    def _test(
        self,
        key: int,
        function: Function,
        convexity: str,
        region: Callable[[], Region],
        points: Tensor | None = None,
    ) -> None:
        """Test Hamiltonian `key`, or for -1 the initial data, unless its values are as before."""
        name, before = "initial" if key < 0 else "hamiltonian", self._passed.get(key)
        if before is not None:
            at = before.points if points is None else points
            same = at.device == before.points.device and torch.equal(at, before.points)
            if same and torch.equal(call(function, at, name).nan_to_num(), before.values):
                return
        remedy = (
            DECLARE
            if key >= 0
            else "For a minimum of convex functions use convex.Union; for other data, nn.LaxOleinikHJ."
        )
        # Training changes the values at every step, so the search is then a shorter one.
        proved = require_convexity(
            function, convexity, within := region(), name, remedy, rounds=1 if before else 3
        )
        at = within.chords(9)[0] if points is None else points.clone()
        values = call(function, at, name)
        if before is None:
            require_separate(function, at, values, name)
        if not proved:
            require_autograd(function, within.chords(16)[0], name)
        if points is not None:
            require_finite(values, points, name)
        self._passed[key] = _Passed(at, values.nan_to_num(), proved)


def _neurons(initial: nn.Module, form: NormForm | None, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """The p and gamma of polyhedral data in float64, if there are few enough to list."""
    if isinstance(initial, MaxPlusHJ):
        return live_parameters(initial, "initial")
    if form is None:
        return None
    require_valid(form := written_out(form, x.shape[1], x.device), "initial")
    listed = None if form.squared else vertices(form)
    return None if listed is None else (listed[0] + form.slope, listed[1] + form.radius)


def _smooth_layer(layer: LogSumExpHJ | ViscousHJ, x: Tensor) -> Tensor:
    return log_sum_exp(x, layer.p.to(x), layer.gamma.to(x), eps=layer.eps)


def _positive(sizes: Tensor) -> Tensor:
    """With the largest in place of each 0, or 1 if all are."""
    return sizes.where(sizes > 0, sizes.amax().where(sizes.amax() > 0, 1))


def least(
    routes: Sequence[Route], parts: Sequence[Equation], quantity: Quantity, x: Tensor, times: Tensor
) -> Tensor:
    """A quantity for a union. With convex H, its solution is the least of its parts' solutions."""
    pairs = list(zip(routes, parts, strict=True))
    if quantity == "bounds":
        each = torch.stack([route.evaluate(part, quantity, x, times) for route, part in pairs])
        lower = each[..., 0].amin(0)
        return torch.stack([lower, (each[..., 0] - lower + each[..., 1]).amin(0)], 1)
    with torch.set_grad_enabled(torch.is_grad_enabled() and quantity == "value"):
        value, winner = torch.stack([route.evaluate(part, "value", x, times) for route, part in pairs]).min(0)
    if quantity == "value":
        return value
    rows = [(winner == k).nonzero()[:, 0] for k in range(len(pairs))]
    results = [
        route.evaluate(part, quantity, x[at], times if len(times) == 1 else times[at])
        for (route, part), at in zip(pairs, rows, strict=True)
        if len(at) or len(x) == 0
    ]
    return torch.cat(results)[torch.cat(rows).argsort()]


def sharing_solves(route: Route, equation: Equation, quantity: Quantity, x: Tensor, times: Tensor) -> Tensor:
    """Values for a layer's many points at one time, where neighbours may share a solve, or their gaps."""
    layer: Any = equation.initial
    tolerance = equation.tolerance
    assert tolerance is not None

    def is_recorded() -> bool:
        own = any(a.requires_grad for a in (x, times, layer.p, layer.gamma))
        return own or bool(trainable_tensors(equation.hamiltonians, layer.p[:2], "hamiltonian"))

    def solve(points: Tensor, gap: float) -> Tensor:
        return route.evaluate(equation._replace(tolerance=gap), "neuron", points, times)

    shared = None
    if isinstance(layer, MaxPlusHJ) and not (
        quantity == "value" and torch.is_grad_enabled() and is_recorded()
    ):
        with torch.no_grad():
            shared = by_boxes(solve, x, layer, tolerance, gap=quantity == "bounds")
    if shared is None or quantity == "bounds":
        own = route.evaluate(equation, quantity, x, times)
        return own if shared is None else torch.stack([own[:, 0], torch.fmax(own[:, 1], shared)], 1)
    if len(rest := shared.isnan().nonzero()[:, 0]):
        shared[rest] = route.evaluate(equation, quantity, x[rest], times).double()
    return shared
