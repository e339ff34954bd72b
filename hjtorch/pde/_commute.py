"""Whether the flows of several Hamiltonians give the same result in any order."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.composition import prove_convexity
from hjtorch._inputs.functions import Function, call
from hjtorch._inputs.points import describe
from hjtorch._inputs.regions import Hull
from hjtorch.nn import MaxPlusHJ
from hjtorch.pde._chain import chain, one_for_each
from hjtorch.pde._equation import conjugate
from hjtorch.pde._hopf.flow import RELATIVE_TOLERANCE
from hjtorch.pde._hopf.one_dimension import lower_hull
from hjtorch.pde._neurons import live_parameters, require_max_plus
from hjtorch.pde._solve import Convexity, solve
from hjtorch.pde._verdicts import Verdict

# The times for which each pair of flows is run, in the units of `_Scaled`.
_TIMES = (1.0, 1.0), (0.1, 0.1), (10.0, 10.0), (0.1, 1.0), (1.0, 0.1)


@torch.no_grad()
def commute(
    initial: MaxPlusHJ,
    hamiltonians: Sequence[Function],
    *,
    convexity: Convexity | Sequence[Convexity],
    tolerance: float | None = None,
) -> Verdict:
    """Whether the flows of these Hamiltonians, from this initial data, give the same result in any order.

    Only then does the multi-time system have a viscosity solution. They do if all are convex or all concave.
    Otherwise each pair is run in both orders, for short and long times, and compared at sampled points. The
    values must agree to 1e-6 of the problem's own size, or to `tolerance` if that is given.

    >>> absolute = MaxPlusHJ.from_parameters(p=torch.tensor([[-1.0], [1.0]]), gamma=torch.zeros(2))
    >>> pair = [lambda p: 1 - p.abs().sum(-1), lambda p: p.abs().sum(-1) - 1]
    >>> commute(absolute, pair, convexity=["concave", "convex"]).ok
    False
    """
    require_max_plus(initial, "initial")
    kinds = one_for_each(convexity, len(hamiltonians))
    for function, kind in zip(hamiltonians, kinds, strict=True):
        solve(initial, function, convexity=kind, tolerance=tolerance)
    if len(hamiltonians) == 1:
        return Verdict(True, True, "there is only one flow.")
    p, gamma = live_parameters(initial, "initial")
    facts = [prove_convexity(function, p[:2], "hamiltonian") for function in hamiltonians]
    if set(kinds) in ({"convex"}, {"concave"}):
        proved = all(getattr(each, kinds[0]) for each in facts)
        basis = "" if proved else f", and a search found nothing against their being {kinds[0]}"
        return Verdict(True, proved, f"{kinds[0]} Hamiltonians add up in Hopf's formula{basis}.")

    problem = _Scaled(p, gamma, torch.finfo(initial.p.dtype).eps)
    flows = [problem.flow(function, kind) for function, kind in zip(hamiltonians, kinds, strict=True)]
    for pair in combinations(range(len(flows)), 2):
        i, j = sorted(pair, key=lambda k: kinds[k] != "concave")
        # An affine Hamiltonian only translates the solution, which commutes with every flow.
        if kinds[i] == kinds[j] != "neither" or flows[i].affine or flows[j].affine:
            continue
        for s, t in _TIMES:
            allowed = RELATIVE_TOLERANCE * (s + t) if tolerance is None else tolerance / problem.value_unit
            allowed += s * flows[i].rounding + t * flows[j].rounding
            if (x := _disagreement(problem.initial, flows[i], flows[j], s, t, allowed)) is None:
                continue
            s, t = s * flows[i].time_unit, t * flows[j].time_unit
            x = (
                problem.origin
                + (x * problem.value_unit + s * flows[i].drift + t * flows[j].drift) / problem.unit
            )
            # On a line, the error bound of each flow is rigorous if its Hamiltonian is convex or concave.
            proved = initial.dim == 1 and all(facts[k].convex or facts[k].concave for k in pair)
            reason = f"the order of flow {i} for {s:g} and flow {j} for {t:g} matters at x = {describe(x)}."
            return Verdict(False, proved, reason)
    return Verdict(True, False, "each pair of flows gave the same values in both orders.")


class _Flow(NamedTuple):
    """A Hamiltonian in the coordinates of `_Scaled`, less its affine part, and scaled to a range of 1."""

    hamiltonian: Function
    convexity: Convexity
    time_unit: float
    drift: Tensor  # [n], the slope of the affine part
    rounding: float  # of the scaled values

    @property
    def affine(self) -> bool:
        return self.rounding > 0.1


class _Scaled:
    """The initial data in coordinates where p and gamma are near 1, so that fixed test times suit them."""

    def __init__(self, p: Tensor, gamma: Tensor, precision: float) -> None:
        self.centre, unit = p.mean(0), (p.amax(0) - p.amin(0)) / 2
        self.unit = unit.where(unit > 0, 1)
        self.p = (p - self.centre) / self.unit
        slope, _, rest = _affine_fit(self.p, gamma)
        self.origin, size = slope / self.unit, float(gamma.abs().max())
        # If gamma is affine in p, the data are a cone, which looks the same at every scale.
        cone = rest.abs().max() <= 64 * precision * size
        self.value_unit = (size or 1.0) if cone else float(rest.abs().max())
        self.initial = MaxPlusHJ.from_parameters(p=self.p, gamma=0 * rest if cone else rest / self.value_unit)

    def flow(self, function: Function, convexity: Convexity) -> _Flow:
        def original(p: Tensor) -> Tensor:
            return call(function, self.centre + p * self.unit, "hamiltonian")

        points = torch.cat([self.p, *Hull(self.p).chords(2 * min(self.p.shape) + 64)])
        values = original(points)
        slope, offset, rest = _affine_fit(points, values)
        size = float(rest.max() - rest.min()) or 1e-300
        terms = values.abs().max() + (slope.abs() + size) @ (self.centre / self.unit).abs()
        rounding = 64 * torch.finfo(torch.float64).eps * float(terms) / size if rest.any() else 1.0
        time_unit = self.value_unit / size
        return _Flow(
            lambda p: (original(p) - p @ slope - offset) / size, convexity, time_unit, slope, rounding
        )


def _affine_fit(points: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The slope [n] and offset of the affine function nearest to the values, and what it leaves over."""
    centre, mean = points.mean(0), values.mean()
    slope = torch.linalg.pinv(points - centre, rtol=1e-9) @ (values - mean)
    return slope, mean - centre @ slope, values - mean - (points - centre) @ slope


def _disagreement(
    initial: MaxPlusHJ, first: _Flow, second: _Flow, s: float, t: float, allowed: float
) -> Tensor | None:
    """A point, if any, at which the order of the first flow for s and the second for t matters."""
    functions, kinds = [first.hamiltonian, second.hamiltonian], [first.convexity, second.convexity]
    x = _test_points(initial, s + t)
    forwards = chain(initial, functions, [s], convexity=kinds, tolerance=allowed / 10)
    value = forwards(x, s + t)
    if initial.dim == 1:
        other = chain(initial, functions[::-1], [t], convexity=kinds[::-1], tolerance=allowed / 10)(x, s + t)
    else:
        # The convex flow and then the concave one gives the maximum of this objective. The order that was
        # run maximises one that is nowhere smaller. So where that has a single maximiser p, the orders agree
        # only if this objective reaches the same value at p.
        p = forwards.momentum(x, s + t)
        other = (p * x).sum(1) - conjugate(initial, p) - s * first.hamiltonian(p) - t * second.hamiltonian(p)
    excess = (other - value).abs() - 1e-12 * value.abs()
    return x[excess.argmax()] if excess.max() > allowed else None


def _test_points(initial: MaxPlusHJ, time: float) -> Tensor:
    """Points at many distances from the kinks of the initial data, where the order of flows shows."""
    p, gamma = initial.p, initial.gamma
    count = 1024 if initial.dim == 1 else max(8, min(128, 2**20 // initial.dim))
    noise, width = Hull(p).normal(2, count, initial.dim + 1), p.norm(dim=1).max()
    if initial.dim == 1 and len(hull := lower_hull(p[:, 0], gamma)) > 1:
        kinks = gamma[hull].diff() / p[hull, 0].diff()
        x = kinks[torch.arange(count, device=p.device) % len(kinks), None]
    else:
        x = noise[0, :, 1:] * noise[0, :, :1].exp() * gamma.abs().max() / width
    return x + noise[1, :, 1:] * (2 * noise[1, :, :1] - 1).exp() * time / width
