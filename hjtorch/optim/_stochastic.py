"""The mini-batch step: one preconditioned CG iteration on an averaged quadratic model."""

import math
from dataclasses import replace
from typing import Any, Literal

import torch

from hjtorch.optim import _kronecker
from hjtorch.optim._kronecker import State
from hjtorch.optim._problem import Problem
from hjtorch.optim._report import StepReport
from hjtorch.optim._space import Preconditioner

CURVATURE_DECAY = 0.9
WINDOW = 0.1  # the averaged iterate looks back over about this fraction of the steps so far


def stochastic_step(
    problem: Problem,
    settings: dict[str, Any],
    preconditioner: Preconditioner | Literal["auto"] | None,
    shared: State,
    states: list[State],
) -> tuple[StepReport, State, list[State]]:
    space, ranks = problem.space, problem.ranks
    step = shared.get("step", 0) + 1
    every = settings["curvature_every"]
    measure = every > 0 and (step <= 2 * every or step % every == 0)

    average = weights = space.read()
    if settings["average"]:
        weights = average + space.join([state.get("lead") for state in states])
        space.write(weights)
    loss, gradient, used = problem.start("quadratic" if measure else None)

    momentum = gradient.lerp(
        space.join([s.get("momentum") for s in states]), space.spread(space.option("momentum"))
    )
    momenta = space.views(momentum)
    if preconditioner == "auto":
        triples = zip(states, space.views(gradient), used, strict=True)
        states = [_kronecker.update(s, g) if u else s for s, g, u in triples]
        direction = space.join(
            [_kronecker.apply(s, m) if u else None for s, m, u in zip(states, momenta, used)]
        )
    else:
        direction = momentum if preconditioner is None else space.operator(preconditioner)(momentum)
    rates = [rate * u for rate, u in zip(space.option("lr"), used, strict=True)]
    direction = ranks.agree(direction * space.spread([float(rate > 0) for rate in rates]))

    scalars = [loss, torch.linalg.vector_norm(gradient), momentum @ direction]
    numbers = ranks.numbers(*scalars, *([problem.quadratic(direction)] if measure else []))
    report = StepReport("ok", numbers[0], numbers[1], cg_iterations=1, cg_exit="iteration cap")
    if not all(map(math.isfinite, numbers)):
        return replace(report, status="not finite"), shared, states
    slope = numbers[2]
    if report.gradient_norm == 0 or slope <= 0:
        return replace(report, status="converged"), shared, states

    shared = shared | {"step": step}
    if measure:
        count = shared["curvature_samples"] = shared.get("curvature_samples", 0) + 1
        weight = max(1 - CURVATURE_DECAY, 1 / count)
        shared["curvature"] = (1 - weight) * shared.get("curvature", 0.0) + weight * abs(numbers[3]) / slope
    size = 1.0
    if every:
        curvature = max(shared["curvature"], 1e-12)
        size = min(1 / curvature, math.sqrt(settings["trust"] / (curvature * slope)))

    if any(decays := space.option("weight_decay")):
        direction = direction + space.spread(decays) * weights
    weights = weights - space.spread([size * rate for rate in rates]) * direction
    states = [s | {"momentum": m} for s, m in zip(states, momenta, strict=True)]
    if settings["average"]:
        pull = 1 / (1 + WINDOW * (step - 1))
        average = average.lerp(weights, space.spread([pull * (rate > 0) for rate in rates]))
        states = [s | {"lead": x} for s, x in zip(states, space.views(weights - average), strict=True)]
        weights = average
    space.write(weights)
    return replace(report, step_size=size), shared, states
