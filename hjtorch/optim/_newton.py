"""The full-batch step: choose how to solve the damped Newton system, search, and judge where it ended."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hjtorch._precision import full_precision
from hjtorch.optim import _offsets, _units
from hjtorch.optim._assembly import jacobian_root
from hjtorch.optim._cost import ROWS_PER_RANK, Costs, Survey
from hjtorch.optim._factor import FEW
from hjtorch.optim._preconditioning import QUICK_SOLVE, PreconditionedStep
from hjtorch.optim._report import PreconditionerName, StepReport
from hjtorch.optim._root import Root, dense_root
from hjtorch.optim._search import Found, Search
from hjtorch.optim._space import wide
from hjtorch.optim._systems import FactoredSystem, IterativeSystem, System

FORCING = 0.05  # with the automatic preconditioner; the textbook's 0.5 otherwise
STALL = 0.8
# A stalled solve does not feel a λ far below the curvature along its step, so its success is no reason to
# lower λ. Otherwise λ would vanish, and the first solve that does not stall would go much too far.
UNFELT = 0.1  # of that curvature
JUMP = 1000  # such a rise of ‖g‖ means new data, for which λ may have decayed too far
LEAST_DAMPING = 100  # times the rounding error of the largest curvature


class NewtonStep(PreconditionedStep):
    def take(self, start: Tensor) -> StepReport:
        exact = start.is_cpu and self.space.dtypes == {torch.float64}
        with full_precision(convolutions=not exact):  # TF32 would make the loss too noisy to search along.
            return self._take(start)

    def _take(self, start: Tensor) -> StepReport:
        shared, objective, space = self.shared, self.objective, self.space
        self.floor = 0.0  # the least λ, as a fraction of the largest curvature
        self.automatic = self.settings["preconditioner"] == "auto"
        if self.settings["convexify"]:
            objective.gauss_newton = "all" if shared.get("indefinite") else "least squares"
        if self.box:
            space.write(start := self.box.project(start))
        direct = self.automatic and (shared.get("factored") or space.size <= FEW)
        loss, gradient, reached = objective.start(start, "jacobian" if direct else "products")
        decays = [decay * used for decay, used in zip(space.option("weight_decay"), reached, strict=True)]
        self.decay = torch.ones_like(start) * space.spread(decays) if any(decays) else None
        if self.decay is not None:
            loss, gradient = loss + start @ (self.decay * start) / 2, gradient + self.decay * start
        self.start, self.gradient = start, gradient
        free = gradient * ~self.box.blocks(start, -gradient) if self.box else gradient
        value, norm = self.ranks.numbers(wide(loss), torch.linalg.vector_norm(wide(free)))
        report = StepReport("ok", value, norm, new_loss=value)
        if not math.isfinite(value + norm):
            return replace(report, status="not finite")
        if norm == 0 or shared.get("stationary") == [value, norm]:
            return replace(report, status="converged")

        shared["step"] = shared.get("step", 0) + 1
        shared.setdefault("first_gradient_norm", norm)
        self.norm, self.report = norm, report
        search = Search(objective, value, gradient, self.decay, self.box)
        for _ in range(2):
            system = self._system()
            found = search.run(system, self._damping(system, value))
            if self._finite(system) or objective.differences:
                break
            objective.differences = True  # The second derivative of ‖w‖ at 0 is NaN, for example.
        if not self._finite(system):
            return self._describe(system, status="not finite")
        shared["gradient_norm"], damping = norm, found.damping
        self._remember(system, found, search.mean_curvature)
        if found.weights is None:
            found, stationary = self._retry_in_own_units(search, system)
            if found.weights is None:
                shared.update({"stationary": [value, norm]} if stationary else {"damping": 100 * damping})
                status = "converged" if stationary else "line search failed"
                return self._describe(system, status=status, damping=damping)
        if search.stationary:
            shared["stationary"] = search.stationary
        space.write(found.weights)
        if space.size > FEW or not self.root:
            self._write("last_step", found.weights - start)
        return self._describe(system, new_loss=found.value, step_size=found.size, damping=found.damping)

    def _system(self) -> System:
        self.root = root = self._root() if self.automatic else None
        self.shared["factored"] = root is not None and root.kind != "dense"
        self.name: PreconditionerName | None = root.kind if root else None
        if root is None:
            return self._iterative()
        weights = wide(self.start)
        decay = torch.zeros_like(weights) if self.decay is None else wide(self.decay)
        self.factored = system = FactoredSystem(self.objective, root, decay, weights)
        if self.space.size <= FEW:
            past = self._read("sizes")
            self._write("sizes", sizes := past.maximum(self.start.abs()))
            if all("units" in state for state in self.states):
                system.units = _units.later_units(
                    system.lengths, wide(self._read("units")), wide(sizes / past)
                )
            else:
                system.units = _units.first_units(system.lengths, weights, system.gradient)
            self._write("units", system.units.to(self.start))
        else:
            system.units = _units.network_units(system.lengths, weights)
        if root.complete and not self.crowded:
            self.objective.linearisation = None  # The search then holds one graph, not two.
            return system
        iterative = self._iterative(system.units.to(self.start))
        iterative.preconditioner = system.inverse
        return iterative

    def _root(self) -> Root | None:
        """The Jacobian if it pays and passes its check. Otherwise G itself, for a few parameters."""
        shared, objective, few = self.shared, self.objective, self.space.size <= FEW
        root, self.crowded = None, False
        if shared["step"] >= shared.get("next_jacobian", 0) and (
            few or self.settings["max_cg"] >= QUICK_SOLVE
        ):
            survey = Survey.of(objective)
            costs, wanted = Costs(survey, self.space.size), shared.get("sketch_height", 0)
            height = costs.height(wanted, self.settings["max_memory"])
            iterations = self._expected_iterations()
            if shared.get("factored"):
                iterations = self.settings["max_cg"]
            if height and (few or costs.pays(height, iterations)):
                self.crowded = height < costs.residuals and wanted > 2 * height
                centre = None if few or self.crowded else self._may_centre()
                root = jacobian_root(
                    objective, survey.residuals, height, costs.columns(iterations), shared["step"], centre
                )
                if root is None:
                    shared["next_jacobian"] = 2 * shared["step"] + 2
        if few and not (root and root.complete):
            root, self.crowded = dense_root(objective), False
        return root

    def _may_centre(self) -> Tensor | None:
        """Bounds, weight decay and unequal rates all refer to the parameters as they are."""
        if len(set(self.space.option("lr"))) > 1:
            return None
        allowed = torch.ones_like(self.start, dtype=torch.bool) if self.decay is None else self.decay == 0
        return allowed & self.box.lower.isinf() & self.box.upper.isinf() if self.box else allowed

    def _iterative(self, units: Tensor | None = None) -> IterativeSystem:
        """CG stops at a residual of min(η, √(‖g‖/‖g₀‖)) ‖g‖."""
        shared, preconditioner = self.shared, self.settings["preconditioner"]
        forcing = min(
            FORCING if self.automatic else 0.5, math.sqrt(self.norm / shared["first_gradient_norm"])
        )
        options = {"cap": self.settings["max_cg"], "remember": preconditioner is not None}
        system = IterativeSystem(
            self.objective, self.gradient, self.decay, forcing, options | {"stall": STALL * self.automatic}
        )
        if preconditioner is not None and self.objective.same_data:
            objective = self.objective
            flags = self.ranks.gather(
                lambda: [objective.curvature == "gauss-newton", objective.least_squares], 2
            )
            system.bends, least_squares = map(all, zip(*flags, strict=True))
            # The gradient of a sum of squares has no large terms that cancel, once the residuals are small.
            self.floor = 0 if least_squares else LEAST_DAMPING * self.space.epsilon
        if units is not None:
            system.units = units
        elif callable(preconditioner):
            inverse = self.space.operator(preconditioner)
            system.preconditioner, self.name = lambda *_: inverse, "custom"
        elif self.automatic:
            self._find_units(system)
            self.name = self._precondition(system)
            if self.name == "offsets":
                self.floor = max(self.floor, _offsets.LEAST_DAMPING)
        system.least_damping = self.floor * shared.get("largest_curvature", 0)
        return system

    def _find_units(self, system: IterativeSystem) -> None:
        shared, space = self.shared, self.space
        if not shared.get("units_known"):
            # Measuring the lengths takes products, so first 1 / |g| stands in for them.
            shared["units_known"] = True
            guess = _units.network_units(1 / self.gradient.abs(), self.start, 1000)
            if self.ranks.numbers((guess != 1).sum())[0]:
                lengths = _units.measure_lengths(system.product, space)
                self._write("units", _units.network_units(lengths, self.start))
        if all("units" in state for state in self.states):
            system.units = self._read("units")

    def _damping(self, system: System, loss: float) -> float:
        """λ starts as a fraction of the curvature along the gradient."""
        shared, fraction = self.shared, self.settings["damping"]
        jumped = self.norm > JUMP * shared.get("gradient_norm", self.norm)
        if not fraction or ("damping" in shared and not jumped):
            return shared["damping"] if fraction else 0.0
        gradient = system.units * system.gradient
        largest = gradient.abs().max()
        direction = system.units * (gradient := gradient / largest)
        curvature, square, slope = self.ranks.numbers(
            direction @ system.product(direction), gradient @ gradient, largest
        )
        first = fraction * (
            abs(curvature) / square if abs(curvature) > 0 else slope**2 * square / (abs(loss) or 1)
        )
        return max(shared.get("damping", 0), first * min(1, self.norm / shared["first_gradient_norm"]) ** 2)

    def _finite(self, system: System) -> bool:
        return not isinstance(system, IterativeSystem) or all(
            s.exit != "not finite" for s in system.solutions
        )

    def _remember(self, system: System, found: Found, mean_curvature: float) -> None:
        shared, damping = self.shared, found.next_damping
        if isinstance(system, IterativeSystem):
            last = system.solutions[-1]
            if last.exit == "negative curvature":
                shared["indefinite"], damping = True, max(damping, found.damping - last.lowest)
            if last.exit == "stalled" and self.root is None:
                damping = max(damping, min(found.damping, UNFELT * mean_curvature))
            if self.floor and len(last.directions):  # Each has a curvature of 1.
                (shortest,) = self.ranks.numbers(last.directions.square().sum(1).min())
                largest = 1 / (shortest or math.inf) - found.damping
                shared["largest_curvature"] = max(largest, shared.get("largest_curvature", 0) / 10)
            if self.root is None and self.automatic:
                self._note_solve(system, found, self.report.loss)
        if self.root and self.root.kind == "sketch":
            (rank,) = self.ranks.numbers(self.root.factor.effective_rank(shared["step"]).nan_to_num(0, 0, 0))
            shared["sketch_height"] = int(ROWS_PER_RANK * min(rank, len(self.root.factor.matrix)))
        if found.weights is not None:
            shared["damping"] = min(max(damping, 1e-100), 1e100)

    def _retry_in_own_units(self, search: Search, system: System) -> tuple[Found, bool]:
        """After a search has found nothing: more in units that cannot hide a parameter, and the verdict.

        The first is nearly undamped, and the second follows the gradient. The point is stationary if neither
        helps and the loss behaves as its gradient says.
        """
        repeated = search.value(torch.zeros_like(system.gradient))
        if not abs(repeated - search.loss) <= search.rounding + self.space.epsilon**0.5 * abs(search.loss):
            return Found(None, search.loss, 0, 0, 0), False
        if self.root:
            lengths = self.factored.lengths.to(system.gradient)
        else:
            assert isinstance(system, IterativeSystem)
            lengths = _units.measure_lengths(system.product, self.space)
            system.preconditioner = system.guess = system.pairs = None
            system.options["stall"] = STALL * self.automatic
        system.units = _units.own_units(lengths, search.origin)
        system.least_damping = self.floor
        if (found := search.run(system, self.space.epsilon)).weights is None:
            system.bends = False
            found = search.run(system, self.space.size)
        stationary = not search.contradicts_the_gradient
        if found.weights is None and not stationary:
            # The lengths say nothing where the loss is flat or linear, as Huber's is far from its minimum.
            system.units = lengths = _units.size_units(search.origin)
            (slope,) = self.ranks.numbers((system.units * system.gradient).abs().max())
            system.least_damping = 0
            found = search.run(system, slope)
        if found.weights is not None:
            few = self.root and self.space.size <= FEW
            units = system.units if few else _units.network_units(lengths, found.weights.to(lengths))
            self._write("units", units.to(self.start))
        return found, stationary

    def _describe(self, system: System, **outcome: Any) -> StepReport:
        report = replace(self.report, preconditioner=self.name, **outcome)
        if not isinstance(system, IterativeSystem):
            return report
        iterations = sum(solution.iterations for solution in system.solutions)
        return replace(report, cg_iterations=iterations, cg_exit=system.solutions[0].exit)
