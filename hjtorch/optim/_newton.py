"""The full-batch step: solve the damped Newton system by CG, then search."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hjtorch.optim import _probing
from hjtorch.optim._cg import Solution, conjugate_gradients
from hjtorch.optim._report import StepReport
from hjtorch.optim._search import Search
from hjtorch.optim._step import Step

FORCING = 0.05  # with the automatic preconditioner; the textbook's 0.5 otherwise
STALL = 0.7
JUMP = 1000  # such a rise of ‖g‖ means a new problem, so λ, which decays at a minimum, starts afresh
SLOW_SOLVE = 15  # a solve of this many iterations switches the automatic preconditioner on
REFRESH = 3  # steps between its updates


class NewtonStep(Step):
    def take(self, start: Tensor) -> StepReport:
        shared, problem = self.shared, self.problem
        problem.find_outputs = shared.get("indefinite", False)
        loss, gradient, reached = problem.start("products")
        decays = [
            decay * used for decay, used in zip(self.space.option("weight_decay"), reached, strict=True)
        ]
        self.decay = self.space.spread(decays) if any(decays) else None
        if self.decay is not None:
            loss, gradient = loss + start @ (self.decay * start) / 2, gradient + self.decay * start
        self.gradient = gradient
        value, norm = self.ranks.numbers(loss, torch.linalg.vector_norm(gradient, dtype=torch.float64))
        report = StepReport("ok", value, norm, new_loss=value)
        if not math.isfinite(value + norm):
            return replace(report, status="not finite")
        if norm == 0:
            return replace(report, status="converged")

        shared["step"] = shared.get("step", 0) + 1
        shared.setdefault("first_gradient_norm", norm)
        self.damping = shared.get("damping", self.settings["damping"] * norm)
        if norm > JUMP * shared.get("gradient_norm", norm):
            self.damping = max(self.damping, self.settings["damping"] * norm)
        shared["gradient_norm"] = norm
        solution = self._solve(norm)
        if solution.exit == "not finite":  # as is the second derivative of ‖w‖ at 0
            problem.differences = True
            solution = self._solve(norm)
        report = replace(
            report, damping=self.damping, cg_iterations=solution.iterations, cg_exit=solution.exit
        )
        if solution.exit == "not finite":
            return replace(report, status="not finite")
        if solution.exit == "negative curvature" and self.settings["convexify"]:
            shared["indefinite"] = True

        search = Search(problem, start, gradient, value, self.damping, self.decay)
        found = search.run(solution, bend=self.settings["preconditioner"] is not None)
        if self.settings["damping"]:
            shared["damping"] = min(max(found.next_damping, 1e-30), 1e30)
        if found.status == "ok":
            self.space.write(start + found.step)
            steps = self.space.views(found.step)
            self.states = [state | {"last_step": x} for state, x in zip(self.states, steps, strict=True)]
            report = replace(report, new_loss=found.value, step_size=found.size)
        return replace(report, status=found.status, damping=search.damping)

    def _product(self, vector: Tensor, damping: float = 0.0) -> Tensor:
        result = self.problem.product(vector).add_(vector, alpha=damping)
        return result if self.decay is None else result.add_(self.decay * vector)

    def _solve(self, norm: float) -> Solution:
        """(G + λ) δ = −g, to a residual of min(η, √(‖g‖/‖g₀‖)) ‖g‖."""
        space, shared, preconditioner = self.space, self.shared, self.settings["preconditioner"]
        options: dict[str, Any] = {"remember": preconditioner is not None}
        forcing = 0.5
        if callable(preconditioner):
            options["precondition"] = space.operator(preconditioner)
        elif preconditioner == "auto":
            forcing, options["stall"] = FORCING, STALL
            if "last_step" in self.states[0] and self.settings["max_cg"] > 1:
                options["first"] = space.join([state.get("last_step") for state in self.states])
            if "probed" in shared and shared["step"] >= shared["probed"] + REFRESH:
                for repeat in range(1 if "eigenvalues" in self.states[0] else 2):
                    seed = 2 * shared["step"] + repeat
                    self.states = _probing.probe(self._product, space, self.states, seed) or self.states
                shared["probed"] = shared["step"]
            if all("eigenvalues" in state for state in self.states):
                options["precondition"] = _probing.inverse(space, self.states, self.damping)
        solution = conjugate_gradients(
            lambda vector: self._product(vector, self.damping),
            -self.gradient,
            self.ranks,
            tolerance=min(forcing, math.sqrt(norm / shared["first_gradient_norm"])) * norm,
            cap=self.settings["max_cg"],
            **options,
        )
        if solution.iterations >= SLOW_SOLVE:
            shared.setdefault("probed", -REFRESH)
        return solution
