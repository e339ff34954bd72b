"""Integrates the Riccati equation from the horizon back to a time t, in stages that meet the tolerance."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.nn._riccati.flows import Flows, has_eigenvalue_below
from hjtorch.nn._riccati.polynomials import NODES, last_coefficients
from hjtorch.nn._riccati.problem import Interval, Problem, semidefinite, symmetric

_MOST_STEPS = 2**14
# An error below this, that splitting a stage does not reduce, is rounding.
_MOST_ROUNDING = 1e-6
# Entries of a form that are smaller than this count as 0.
_TINY = 1e-150


class Stage(NamedTuple):
    flows: Flows
    forms: list[Tensor]  # [1, m, n + 1, n + 1] at the start, and after each step of the flows' top level


class _Pending(NamedTuple):
    """A range of the time to go that has yet to be integrated."""

    start: float
    end: float
    constant: bool
    error: float = math.inf  # that of the range of which this is a part
    restarts: int = 0  # how often the segment has been cut because the state grows quickly


def integrate(problem: Problem, to_go: Tensor) -> list[Stage]:
    """The stages from the horizon to the 0-d `to_go`. The last form is differentiable in `to_go`."""
    stop = float(to_go.detach())
    # At the horizon itself, a derivative in t still needs the coefficients over some interval.
    pending = [_Pending(*segment) for segment in problem.segments(max(stop, problem.horizon * 2**-16))][::-1]
    forms, stages, steps = problem.terminal_forms()[None], [], 0
    indefinite = not semidefinite(symmetric(problem.G), 1e-12)
    while True:
        part = pending.pop()
        start, end = part.start, min(part.end, stop)
        interval = Interval(problem, start, part.end, 1 if part.constant else NODES)
        indefinite |= "C" in interval.values and not semidefinite(interval.values["C"], 1e-12)
        length = to_go - start if part.end >= stop else to_go.new_tensor(end - start)
        origin = forms.detach()[0] if part.restarts else None
        flows = Flows(interval, start, length, origin=origin, indefinite=indefinite)

        # An unstable system allows only short steps. After a few of them the forms describe a control that
        # stabilises it, and the equation for the change from those forms allows long steps.
        excess = flows.top - 4 - part.restarts
        if excess > 0:
            cut = start + (end - start) * 2.0**-excess
            pending += [part._replace(start=cut, restarts=part.restarts + 1), part._replace(end=cut)]
            continue
        if flows.nodes > 1 and end - start > 1e-12 * problem.horizon:
            error = _estimate_error(flows, forms)
            excess_error = error / (4 * problem.tolerance)
            if not (excess_error <= 1 or part.error / 8 < error < _MOST_ROUNDING):
                # The error falls with a high power of the length.
                count = max(2, math.ceil(min(excess_error, 1e9) ** (1 / 11)))
                cuts = [*(start + (end - start) * k / count for k in range(count)), end]
                pending += [part._replace(start=a, end=b, error=error) for a, b in pairwise(cuts)][::-1]
                continue

        steps += 2**flows.top
        if steps > _MOST_STEPS:
            raise ArithmeticError(
                f"The integration may take {_MOST_STEPS} steps, but these reach back only to "
                f"t = {problem.horizon - start:.6g}. Either the coefficients vary too quickly, or a state "
                "that has no cost grows too quickly. Shorten the horizon, or remove that state."
            )
        stages.append(Stage(flows, _take_steps(problem, flows, forms)))
        forms = stages[-1].forms[-1]
        if part.end >= stop:
            return stages


def form_sizes(samples: Tensor) -> Tensor:
    """What errors in forms [S, ..., n + 1, n + 1] at S nearby times are relative to, [..., n + 1, n + 1].

    P_ij is measured against sqrt(P_ii P_jj), which makes the error independent of every unit.
    """
    largest = samples.abs().amax(0)
    diagonal = largest.diagonal(dim1=-2, dim2=-1)
    smallest = samples.diagonal(dim1=-2, dim2=-1)[..., :-1].abs().amin(0)
    # A large constant in the cost must not loosen q, so r counts only as far as q accounts for it.
    offset = (largest[..., -1, :-1].square() / (diagonal[..., :-1] + _TINY)).amax(-1, keepdim=True)
    offset = offset.minimum(diagonal[..., -1:])
    root = torch.cat([diagonal[..., :-1].minimum(16 * smallest), offset], -1).sqrt()
    diagonal[..., :-1] = 0
    return largest + root[..., None] * root[..., None, :] + _TINY


def with_probe(forms: Tensor) -> Tensor:
    """The forms with one more row, which `Flow.advance` carries along the optimal paths.

    Paths and gradients can vary where the forms do not, as when every cost is 0. This row varies with them.
    """
    width = forms.shape[-1]
    row = torch.arange(width, dtype=forms.dtype, device="cpu").sin() + 2
    return torch.cat([forms.detach(), row.expand(*forms.shape[:-2], 1, width)], -2)


def probe_sizes(samples: Tensor) -> Tensor:
    """`form_sizes` for samples with a probe row."""
    return torch.cat([form_sizes(samples[..., :-1, :]), 1 + samples[..., -1:, :].abs().amax(0)], -2)


@torch.no_grad()
def _estimate_error(flows: Flows, forms: Tensor) -> float:
    """The relative error of interpolating the flows between their nodes.

    It is largest for the longest steps that are interpolated. One of those is taken from each node, and the
    last Chebyshev coefficients of the results estimate the error. That is done with the forms from both
    ends of the stage.
    """
    ends = [with_probe(forms)] * 2
    for flow in flows.steps(flows.top):
        ends[1] = flow.advance(ends[1])
    flow = flows.levels[max(flows.top, flows.nodes.bit_length())]
    results = torch.cat([flow.advance(end) for end in ends], 1)
    # Forms that overflow are reported when the steps are taken.
    return float((last_coefficients(results) / probe_sizes(results)).nan_to_num(0).max())


def _take_steps(problem: Problem, flows: Flows, forms: Tensor) -> list[Tensor]:
    taken = [forms]
    for k, flow in enumerate(flows.steps(flows.top)):
        infinite = flows.indefinite and has_eigenvalue_below(flow.coupling(taken[-1]), 1e-13 - 1)
        taken.append(flow.advance(taken[-1]))
        if infinite or not taken[-1].isfinite().all():
            t = problem.horizon - flows.start - (k + 1) * float(flows.step.detach()) / 2**flows.top
            cause = (
                "G or C is not positive semidefinite" if infinite else "the control cannot stop its growth"
            )
            raise ArithmeticError(
                f"The value must be finite, but it blows up between t = {max(t, 0):.6g} and the horizon, "
                f"because {cause}. Change the problem, or shorten the horizon."
            )
    return taken
