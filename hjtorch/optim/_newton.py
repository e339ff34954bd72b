"""The full-batch step: damped Newton-CG with a line search."""

import math
from dataclasses import replace

from hjtorch.optim._cg import conjugate_gradients
from hjtorch.optim._report import StepReport


def newton_step(problem, settings, preconditioner, shared, states):  # type: ignore[no-untyped-def]
    space, ranks = problem.space, problem.ranks
    weights = space.read()
    loss, gradient, _ = problem.start("products")
    loss, norm = ranks.numbers(loss, gradient.norm())
    report = StepReport("ok", loss, norm, loss)
    if not math.isfinite(loss + norm):
        return replace(report, status="not finite"), shared, states
    if norm == 0:
        return replace(report, status="converged"), shared, states
    shared = {"first_gradient_norm": norm, "damping": settings["damping"] * norm} | shared
    damping = shared["damping"]
    tolerance = min(0.5, math.sqrt(norm / shared["first_gradient_norm"])) * norm
    precondition = space.operator(preconditioner) if callable(preconditioner) else None
    step, iterations, why = conjugate_gradients(
        lambda v: problem.product(v) + damping * v,
        -gradient,
        precondition,
        tolerance,
        settings["max_cg"],
        ranks,
    )
    step = ranks.agree(step * space.spread(space.option("lr")))
    report = replace(report, damping=damping, cg_iterations=iterations, cg_exit=why)
    (slope,) = ranks.numbers(gradient @ step)
    for size in (0.5**k for k in range(20)):
        space.write(weights + size * step)
        if (new := problem.value()) <= loss + 1e-4 * size * slope:
            shared["damping"] *= 1 / 3 if size == 1 else 2
            return replace(report, new_loss=new, step_size=size), shared, states
    shared["damping"] *= 10
    return replace(report, status="line search failed"), shared, states
