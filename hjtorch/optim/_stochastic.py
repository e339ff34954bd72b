"""The mini-batch step: one preconditioned CG iteration on a quadratic model averaged over batches.

With m a running average of the gradient, d = P m, and κ the running average of dᵀG d / mᵀd, an update is

    α = min(c/κ, √(trust / (κ mᵀd))),        w ← w − lr · α (d + s · weight_decay · w).

The factor s is that of P. The schedule gives c ≥ 1, the weights in m, and the steps that are updates.
"""

import math
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from hjtorch.optim import _soap
from hjtorch.optim._report import PreconditionerName, Status, StepReport
from hjtorch.optim._schedule import FixedSchedule, GrowingSchedule, counting_work, mean_losses, relative_cost
from hjtorch.optim._space import State
from hjtorch.optim._step import Step

LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d  # The first axis of their weights is that of the outputs.
CURVATURE_DECAY = 0.9
MAX_FALL = 0.15  # of the loss, to first order, in an update that goes beyond the quadratic model's minimum
MAX_GAIN = 1.3  # the growth of the preconditioner between products that κ need not follow
USUAL_LOSS = 0.3, 3.0
MAX_SHRINK = 0.05  # of the weights in an update: α is large on a flat start, where decay would erase them


class StochasticStep(Step):
    """It evaluates one batch. Once enough have been collected, their mean gradient makes an update."""

    def take(self, start: Tensor) -> StepReport:
        space, objective, shared = self.space, self.objective, self.shared
        every, averaging = self.settings["curvature_every"], self.settings["average"]
        losses = shared.get("losses", [0.0, 0.0])
        schedule = self.schedule = GrowingSchedule(losses) if every is None else FixedSchedule(every)
        step, batches = shared.get("step", 0) + 1, shared.get("batches", 0) + 1
        updates = shared.get("updates", step - 1) + 1
        update = batches >= schedule.batches(step, shared.get("cost", 0))
        unknown = every != 0 and "curvature" not in shared  # Bounds may have blocked every update so far.
        measure = update and (unknown or schedule.measures_curvature(updates))
        gap, most = schedule.statistics(step)
        inspects = objective.new_closure or self.ranks.count > 1  # Another rank's closure may be new.
        objective.evaluator.repeats = measure or inspects or (averaging and step % gap == 0)

        weights = start + self._read("lead") if averaging else start
        if self.box:
            start, weights = self.box.project(start), self.box.project(weights)
        if weights is not start:
            space.write(weights)
        loss, gradient, used = self._evaluate(weights, measure)
        value, norm = self.ranks.numbers(loss, torch.linalg.vector_norm(gradient))
        if norm == 0 or not math.isfinite(value + norm):
            status: Status = "converged" if math.isfinite(value + norm) else "not finite"
            return StepReport(status, value, norm, collected=batches - 1)

        report = StepReport("ok", value, norm, collected=batches - update)
        gradient, used = self._collect(gradient, used, batches, keep=not update)
        end = start
        if update:
            end, report = self._update(weights, gradient, used, report, measure, updates)
            if report.status != "ok":
                return report
        shared.update(step=step, updates=updates - (not update), batches=0 if update else batches)
        shared["losses"] = mean_losses(losses, value, step) if "losses" in shared else [value, value]
        if averaging:
            if step % gap:
                objective.evaluator.replay.undo_statistics()
            else:
                objective.update_statistics(start, gap, most)  # the average is what will be evaluated
        if averaging and update:
            pull = min(1, batches / (1 + schedule.window(step, shared.get("cost", 0)) * (step - 1)))
            average = start.lerp(end, space.spread([pull * u for u in used]))
            average = self.box.project(average) if self.box else average
            self._write("lead", end - average)
            end = average
        if end is not weights:
            space.write(end)
        return replace(report, collected=0) if update else report

    def _evaluate(self, weights: Tensor, measure: bool) -> tuple[Tensor, Tensor, list[bool]]:
        """The loss, its gradient, and which parameters have one. The first step also notes the cost."""
        self.objective.gauss_newton = "all" if self.settings["convexify"] else "none"
        if "cost" in self.shared or self.settings["curvature_every"] is not None:
            return self.objective.start(weights, "quadratic" if measure else None)
        with counting_work() as work:
            result = self.objective.start(weights, "quadratic" if measure else None)
        total = self.ranks.sum(weights.new_tensor(sum(work))).item()
        soap = self.settings["preconditioner"] == "auto"
        self.shared["cost"] = relative_cost(self.space.shapes, total, soap)
        return result

    def _collect(
        self, gradient: Tensor, used: list[bool], count: int, keep: bool
    ) -> tuple[Tensor, list[bool]]:
        """The mean gradient of the `count` batches since the last update, and which parameters have one."""
        if count > 1:
            gradient.lerp_(self._read("gradient"), 1 - 1 / count)
            used = [u or "gradient" in state for u, state in zip(used, self.states, strict=True)]
        if keep:
            earlier = self.states
            self._write("gradient", gradient)
            self.states = [new if u else old for old, new, u in zip(earlier, self.states, used, strict=True)]
        elif count > 1:
            self.space.joined.pop("gradient", None)
            self.states = [{key: x for key, x in state.items() if key != "gradient"} for state in self.states]
        return gradient, used

    def _update(
        self,
        weights: Tensor,
        gradient: Tensor,
        used: list[bool],
        report: StepReport,
        measure: bool,
        count: int,
    ) -> tuple[Tensor, StepReport]:
        """The next iterate, which is the `count`-th."""
        space, objective = self.space, self.objective
        momenta = [self.schedule.momentum(count, limit) for limit in space.option("momentum")]
        average = gradient.lerp(self._read("momentum"), space.spread(momenta))
        momentum = average.lerp(gradient, self.schedule.fresh)
        if self.box:
            free = ~self.box.blocks(weights, -momentum)
            direction = self._precondition(gradient, momentum * free, used) * free
        else:
            direction = self._precondition(gradient, momentum, used)
        direction = self.ranks.agree(direction)

        scalars = momentum @ direction, torch.linalg.vector_norm(direction)
        numbers = self.ranks.numbers(*scalars, *([objective.quadratic(direction)] if measure else []))
        if math.isfinite(sum(numbers[:2])) and not math.isfinite(numbers[-1]):
            objective.differences = True  # the second derivative of ‖w‖ at 0, say
            numbers[2:] = self.ranks.numbers(objective.quadratic(direction))
        given = self.settings["preconditioner"]
        name: PreconditionerName | None = "soap" if given == "auto" else None if given is None else "custom"
        report = replace(report, cg_iterations=1, cg_exit="iteration cap", preconditioner=name)
        if not math.isfinite(sum(numbers)):
            return weights, replace(report, status="not finite")
        if numbers[0] <= 0 and not self.box:
            return weights, replace(report, status="converged")

        if numbers[0] <= 0 or self.settings["curvature_every"] == 0:
            size = float(numbers[0] > 0)
        else:
            size = self._step_size(abs(report.loss), count, *numbers)
        rates = [size * rate * u for rate, u in zip(space.option("lr"), used, strict=True)]
        if any(decays := space.option("weight_decay")):
            factors = self._width_factors
            if self.ranks.count > 1:  # Their batches may have called different layers.
                factors = self.ranks.agree(weights.new_tensor(factors)).tolist()
            shrinks = (min(math.prod(term), MAX_SHRINK) for term in zip(rates, decays, factors, strict=True))
            weights = weights * space.spread([1 - shrink for shrink in shrinks])
        weights = weights - space.spread(rates) * direction
        self._write("momentum", average)
        return self.box.project(weights) if self.box else weights, replace(report, step_size=size)

    def _precondition(self, gradient: Tensor, momentum: Tensor, used: list[bool]) -> Tensor:
        space, preconditioner = self.space, self.settings["preconditioner"]
        if preconditioner != "auto":
            direction = momentum if preconditioner is None else space.operator(preconditioner)(momentum)
            return direction * space.spread([float(u) for u in used])
        parts = zip(self.states, space.views(gradient), used, strict=True)
        options = self.schedule.changes_basis, self.schedule.partial_bases
        self.states = [_soap.update(state, g, *options) if u else state for state, g, u in parts]
        layers = self._layer_weights()
        rows = zip(self.states, space.views(momentum), layers, self._width_factors, used, strict=True)
        return space.join([_soap.apply(state, m, layer, s) if u else None for state, m, layer, s, u in rows])

    @cached_property
    def _width_factors(self) -> list[float]:
        """The preconditioner's factors s. They do not pay where a scheduler shrinks the updates."""
        settings, weights = self.settings, set[int]()
        soap = settings["preconditioner"] == "auto"
        if soap and settings["average"] and settings["curvature_every"] is None:
            layers = (m for m in self.objective.evaluator.replay.modules if isinstance(m, LAYERS))
            weights = {id(p) for m in layers for p in m.parameters(recurse=False) if p.dim() > 1}
        return [_soap.width_factor(p) if id(p) in weights else 1.0 for p in self.space.params]

    def _layer_weights(self) -> list[State | None]:
        """In a model with batch norm, for each bias, the state of its layer's weight."""
        shapes, found = self.space.shapes, list[State | None]([None] * len(self.states))
        if not self.objective.evaluator.replay.statistics():
            return found
        for i in range(1, len(shapes)):
            if len(shapes[i - 1]) > 1 and shapes[i] == shapes[i - 1][:1] and "variance" in self.states[i - 1]:
                found[i] = self.states[i - 1]
        return found

    def _loss_scale(self, loss: float) -> float:
        """1 for a loss of the usual size. Beyond that, as for a sum over the batch, trust scales with it."""
        first = self.shared.setdefault("first_loss", loss)
        largest = self.shared["largest_loss"] = max(self.shared.get("largest_loss", 0.0), loss)
        return max(1, first / USUAL_LOSS[1]) * (min(1, largest / USUAL_LOSS[0]) or 1)

    def _step_size(
        self, loss: float, updates: int, slope: float, length: float, quadratic: float | None = None
    ) -> float:
        """α, from |loss|, mᵀd, ‖d‖ and, where it was measured, dᵀG d."""
        shared, scale = self.shared, self._loss_scale(loss)
        gain = length * length / slope  # of the preconditioner, to which κ is proportional
        if quadratic is not None:
            count = shared["curvature_samples"] = shared.get("curvature_samples", 0) + 1
            weight = max(1 - CURVATURE_DECAY, 1 / count)
            sample = abs(quadratic) / slope
            shared["curvature"] = (1 - weight) * shared.get("curvature", 0.0) + weight * sample
            shared["gain"] = (1 - weight) * shared.get("gain", gain) + weight * gain
        curvature, level = shared["curvature"], max(loss, 0.03 * scale)
        if slope > 20 * level * curvature:
            # The model foresees a fall of ten times the loss, so it is nearly flat, as for L1 and hinge
            # losses. Aim at a small part of the loss instead (Polyak's step).
            return 0.05 * level / slope
        reach = self.schedule.reach(self.schedule.momentum(updates, min(self.space.option("momentum"))))
        if self.settings["curvature_every"] is None and gain > MAX_GAIN * shared.get("gain", gain):
            reach *= MAX_GAIN * shared["gain"] / gain  # It grows between products if the gradient vanishes.
        longest = min(reach / curvature, max(1 / curvature, MAX_FALL * loss / slope))
        trust = self.settings["trust"] * (self.schedule.annealing(updates) if self.settings["average"] else 1)
        return min(longest, math.sqrt(trust * scale / curvature / slope))
