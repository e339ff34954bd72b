"""The mini-batch step: one preconditioned CG iteration on a quadratic model averaged over batches.

With m the running average of the gradient, d = P m, and κ the running average of dᵀG d / mᵀd:

    α = min(1/κ, √(trust / (κ mᵀd))),        w ← w − lr · α (d + weight_decay · w).
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from hjtorch.optim import _soap
from hjtorch.optim._report import PreconditionerName, StepReport
from hjtorch.optim._step import Step

CURVATURE_DECAY = 0.9
USUAL_LOSS = 0.3, 3.0
MAX_SHRINK = 0.05  # of the weights in a step: α is large on a flat start, where decay would erase them
WINDOW = 0.1  # the averaged iterate looks back over about this fraction of the steps so far


class StochasticStep(Step):
    def take(self, start: Tensor) -> StepReport:
        space, objective, every = self.space, self.objective, self.settings["curvature_every"]
        step = self.shared.get("step", 0) + 1
        measure = every > 0 and (step <= 2 * every or step % every == 0)
        objective.gauss_newton = "all" if self.settings["convexify"] else "none"
        weights = start + self._read("lead") if self.settings["average"] else start
        if self.box:
            start, weights = self.box.project(start), self.box.project(weights)
        if weights is not start:
            space.write(weights)
        loss, gradient, used = objective.start(weights, "quadratic" if measure else None)
        momentum = gradient.lerp(self._read("momentum"), space.spread(space.option("momentum")))
        if self.box:
            free = ~self.box.blocks(weights, -momentum)
            direction = self._precondition(gradient, momentum * free, used) * free
        else:
            direction = self._precondition(gradient, momentum, used)
        direction = self.ranks.agree(direction)

        scalars = [loss, torch.linalg.vector_norm(gradient), momentum @ direction]
        numbers = self.ranks.numbers(*scalars, *([objective.quadratic(direction)] if measure else []))
        if math.isfinite(sum(numbers[:3])) and not math.isfinite(numbers[-1]):
            objective.differences = True  # the second derivative of ‖w‖ at 0, say
            numbers[3:] = self.ranks.numbers(objective.quadratic(direction))
        given = self.settings["preconditioner"]
        name: PreconditionerName | None = "soap" if given == "auto" else None if given is None else "custom"
        report = StepReport(
            "ok", numbers[0], numbers[1], cg_iterations=1, cg_exit="iteration cap", preconditioner=name
        )
        if not math.isfinite(sum(numbers)):
            return replace(report, status="not finite")
        if report.gradient_norm == 0 or (numbers[2] <= 0 and not self.box):
            space.write(start)
            return replace(report, status="converged")

        self.shared["step"] = step
        size = 0.0 if numbers[2] <= 0 else self._step_size(abs(report.loss), *numbers[2:]) if every else 1.0
        rates = [size * rate * u for rate, u in zip(space.option("lr"), used, strict=True)]
        if any(decays := space.option("weight_decay")):
            shrinks = (min(rate * decay, MAX_SHRINK) for rate, decay in zip(rates, decays, strict=True))
            weights = weights * space.spread([1 - shrink for shrink in shrinks])
        weights = weights - space.spread(rates) * direction
        if self.box:
            weights = self.box.project(weights)
        self._write("momentum", momentum)
        if self.settings["average"]:
            objective.update_statistics(start)  # the average is the model that will be evaluated
            pull = 1 / (1 + WINDOW * (step - 1))
            average = start.lerp(weights, space.spread([pull * u for u in used]))
            average = self.box.project(average) if self.box else average
            self._write("lead", weights - average)
            weights = average
        space.write(weights)
        return replace(report, step_size=size)

    def _precondition(self, gradient: Tensor, momentum: Tensor, used: list[bool]) -> Tensor:
        space, preconditioner = self.space, self.settings["preconditioner"]
        if preconditioner != "auto":
            direction = momentum if preconditioner is None else space.operator(preconditioner)(momentum)
            return direction * space.spread([float(u) for u in used])
        parts = zip(self.states, space.views(gradient), used, strict=True)
        self.states = [_soap.update(state, g) if u else state for state, g, u in parts]
        parts = zip(self.states, space.views(momentum), used, strict=True)
        return space.join([_soap.apply(state, m) if u else None for state, m, u in parts])

    def _loss_scale(self, loss: float) -> float:
        """1 for a loss of the usual size. Beyond that, as for a sum over the batch, trust scales with it."""
        first = self.shared.setdefault("first_loss", loss)
        largest = self.shared["largest_loss"] = max(self.shared.get("largest_loss", 0.0), loss)
        return max(1, first / USUAL_LOSS[1]) * (min(1, largest / USUAL_LOSS[0]) or 1)

    def _step_size(self, loss: float, slope: float, quadratic: float | None = None) -> float:
        """α, from |loss|, mᵀd and, where it was measured, dᵀG d."""
        shared, scale = self.shared, self._loss_scale(loss)
        if quadratic is not None:
            count = shared["curvature_samples"] = shared.get("curvature_samples", 0) + 1
            weight = max(1 - CURVATURE_DECAY, 1 / count)
            sample = abs(quadratic) / slope
            shared["curvature"] = (1 - weight) * shared.get("curvature", 0.0) + weight * sample
        curvature, level = shared["curvature"], max(loss, 0.03 * scale)
        if slope > 20 * level * curvature:
            # The model foresees a fall of ten times the loss, so it is nearly flat, as for L1 and hinge
            # losses. Aim at a small part of the loss instead (Polyak's step).
            return 0.05 * level / slope
        return min(1 / curvature, math.sqrt(self.settings["trust"] * scale / curvature / slope))
