"""The full-batch step: choose how to solve the damped Newton system, search, and judge where it ended."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hjtorch._precision import full_precision
from hjtorch.optim import _kronecker, _offsets, _units
from hjtorch.optim._assembly import jacobian_root
from hjtorch.optim._cg import BASIS_ELEMENTS
from hjtorch.optim._cost import ROWS_PER_RANK, Costs, Survey
from hjtorch.optim._factor import FEW
from hjtorch.optim._report import StepReport
from hjtorch.optim._root import Root, dense_root
from hjtorch.optim._search import Found, Search
from hjtorch.optim._space import wide
from hjtorch.optim._step import Step
from hjtorch.optim._systems import FactoredSystem, IterativeSystem, System

FORCING = 0.05  # with the automatic preconditioner; the textbook's 0.5 otherwise
STALL = 0.8
# A stalled solve does not feel a λ far below the curvature along its step, so its success is no reason to
# lower λ. Otherwise λ would vanish, and the first solve that does not stall would go much too far.
UNFELT = 0.1  # of that curvature
JUMP = 1000  # such a rise of ‖g‖ means new data, for which λ may have decayed too far
SLOW_SOLVE = 15  # a solve of this many iterations switches the Kronecker factors on
REFRESH = 3  # steps between their updates
PAIRS = 100  # the most directions of earlier solves that are kept
FRESH_SOLVE = 2  # the iterations that CG needs with a new estimate for offsets
LEAST_DAMPING = 100  # times the rounding error of the largest curvature
QUICK_SOLVE = 5  # the iterations that CG is assumed to need at least


class NewtonStep(Step):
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
            iterations = max(QUICK_SOLVE, shared.get("cg_iterations", 0))
            if shared.get("factored"):
                iterations = self.settings["max_cg"]
            if height and (few or costs.pays(height, iterations)):
                root = jacobian_root(
                    objective, survey.residuals, height, costs.columns(iterations), shared["step"]
                )
                self.crowded = height < costs.residuals and wanted > 2 * height
                if root is None:
                    shared["next_jacobian"] = 2 * shared["step"] + 2
        if few and not (root and root.complete):
            root, self.crowded = dense_root(objective), False
        return root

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
            system.preconditioner = lambda *_: inverse
        elif self.automatic:
            self._find_units(system)
            if not self._precondition_offsets(system):
                self._precondition_from_products(system)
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

    def _precondition_offsets(self, system: IterativeSystem) -> bool:
        """An estimate is kept until a new one would save more products than it costs."""
        size, iterations = self.space.size, self.shared.get("cg_iterations", 0)
        rows = [state.get("offset_hessian") for state in self.states]
        known = [x for x in rows if x is not None and x.shape[1] == size]
        matrix = torch.cat(known) if len(known) == len(rows) else None
        saving = max(iterations, QUICK_SOLVE) if matrix is None else iterations - FRESH_SOLVE
        if (fresh := _offsets.estimate(self.objective, saving)) is not None:
            parts = zip(self.states, (matrix := fresh).split(self.space.sizes), strict=True)
            self.states = [state | {"offset_hessian": x} for state, x in parts]
        if matrix is None or (fresh is None and iterations >= 3 * SLOW_SOLVE):
            self.states = [{k: x for k, x in state.items() if k != "offset_hessian"} for state in self.states]
            return False
        system.preconditioner, system.options["stall"] = partial(_offsets.inverse, matrix), 0
        self.floor = max(self.floor, _offsets.LEAST_DAMPING)
        return True

    def _precondition_from_products(self, system: IterativeSystem) -> None:
        shared, space = self.shared, self.space
        pairs = [state.get("pairs") for state in self.states]
        if self._recycles and all(x is not None and x.shape[1] == shared.get("pairs") for x in pairs):
            system.pairs, system.options["stall"] = torch.cat(pairs, 2), 0  # type: ignore[arg-type]
        elif "last_step" in self.states[0] and self.settings["max_cg"] > 1:
            system.guess = self._read("last_step")
        if "probed" in shared and shared["step"] >= shared["probed"] + REFRESH:
            for repeat in range(1 if "eigenvalues" in self.states[0] else 2):
                seed = 2 * shared["step"] + repeat
                self.states = _kronecker.probe(system.scaled_product, space, self.states, seed) or self.states
            shared["probed"] = shared["step"]
        if all("eigenvalues" in state for state in self.states):
            system.preconditioner = partial(_kronecker.inverse, space, self.states)

    @property
    def _recycles(self) -> bool:
        """Whether CG's directions precondition the next solves. For matrices, Kronecker factors do better."""
        vectors = all(max(shape, default=1) == math.prod(shape) for shape in self.space.shapes)
        return vectors and self.automatic and not self.box and "offset_hessian" not in self.states[0]

    def _keep_pairs(self, system: IterativeSystem, found: Found) -> None:
        """They stay useful only while the curvature changes slowly."""
        last, most = system.solutions[-1], min(PAIRS, BASIS_ELEMENTS // self.space.size // 4)
        self.shared["pairs"] = 0
        if found.foreseen and most and len(last.directions):
            pairs = torch.stack([last.directions, last.images])
            pairs = (pairs if system.pairs is None else torch.cat([system.pairs, pairs], 1))[:, -most:]
            parts = zip(self.states, pairs.split(self.space.sizes, 2), strict=True)
            self.states, self.shared["pairs"] = [state | {"pairs": x} for state, x in parts], pairs.shape[1]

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
            if self.root is None:
                shared["cg_iterations"] = last.iterations
                if self._recycles:
                    self._keep_pairs(system, found)
            if last.iterations >= SLOW_SOLVE * (1 if system.pairs is None else 3):
                shared.setdefault("probed", -REFRESH)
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
        report = replace(self.report, preconditioner=self.root.kind if self.root else None, **outcome)
        if not isinstance(system, IterativeSystem):
            return report
        if self.root is None and self.settings["preconditioner"] is not None:
            learnt = "kronecker" if all("eigenvalues" in state for state in self.states) else None
            learnt = "offsets" if "offset_hessian" in self.states[0] else learnt
            report = replace(report, preconditioner=learnt if self.automatic else "custom")  # type: ignore[arg-type]
        iterations = sum(solution.iterations for solution in system.solutions)
        return replace(report, cg_iterations=iterations, cg_exit=system.solutions[0].exit)
