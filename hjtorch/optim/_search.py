"""Step control in a full batch: from CG's solution to a step that lowers the loss, and the next damping."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.optim._cg import Solution, shift
from hjtorch.optim._problem import Problem
from hjtorch.optim._report import Status

ARMIJO = 1e-4
HALVINGS = 20
CORRECTIONS = 6
RETRIES = 3  # with more damping, before halving
UP, DOWN = 4, 5  # λ grows by UP at each retry, and shrinks by at most DOWN in a step


class Found(NamedTuple):
    status: Status
    step: Tensor
    value: float
    size: float
    next_damping: float


class Search:
    """Tries steps from `start`, where the objective has this `gradient` and `loss`."""

    def __init__(
        self,
        problem: Problem,
        start: Tensor,
        gradient: Tensor,
        loss: float,
        damping: float,
        decay: Tensor | float | None,
    ) -> None:
        self.problem, self.ranks = problem, problem.ranks
        self.start, self.gradient, self.loss, self.damping, self.decay = start, gradient, loss, damping, decay

    def run(self, solution: Solution, bend: bool) -> Found:
        """Backtrack until the loss falls enough (Armijo), and adapt λ to how well the fall was foreseen."""
        space, loss, rates = self.problem.space, self.loss, self.problem.space.option("lr")
        rate, equal_rates = min(rates), len(set(rates)) == 1
        gauss_newton = self.start.new_tensor(self.problem.curvature == "gauss-newton")
        jitter, everywhere = self.ranks.numbers(
            torch.linalg.vector_norm(self.gradient * self.start, 1),
            self.ranks.mean(lambda: gauss_newton, 1).sum(),
        )
        # A smaller fall cannot be seen.
        rounding = 10 * space.epsilon() * (abs(loss) + jitter) + torch.finfo(space.dtype).tiny
        bend = bend and everywhere == 1 and self.problem.one_closure and equal_rates and rate == 1

        for retry in range(RETRIES + 1 if bend and self.damping and solution.complete else 1):
            if retry:
                solution = shift(solution, -self.gradient, (UP - 1) * self.damping)
                self.damping *= UP
            newton = self.ranks.agree(solution.step)
            descent, square = self.ranks.numbers(-(self.gradient @ newton), newton @ newton)
            foreseen = rate * (descent - min(rate, 1) * max(descent - self.damping * square, 0) / 2)
            step = newton * space.spread(rates)
            value = self._value(step)
            if bend and foreseen > rounding:
                step, value = self._bend(
                    step, value, solution.directions, goal=loss - 0.9 * foreseen + rounding
                )
            if self._enough(value, rate * descent) or foreseen <= rounding:
                break

        # Unequal rates need not give a descent direction, so halving starts afresh from the least of them.
        size, sizes = 1.0, (0.5**i for i in range(equal_rates, HALVINGS if foreseen > rounding else 3))
        while not self._enough(value, size * rate * descent) and (size := next(sizes, 0.0)):
            step = newton * (size * rate)
            value = self._value(step)

        if foreseen <= rounding:
            moved = size and not torch.equal(self.start + step, self.start)
            return Found("ok" if moved else "converged", step, value, size, self.damping / DOWN)
        if size == 1:  # Nielsen's rule
            factor = max(1 / DOWN, 1 - (2 * min((loss - value) / foreseen, 1) - 1) ** 3)
        else:
            factor = 2 / math.sqrt(size) if size else 100
        # After negative curvature, at least enough to cancel it.
        damping = max(self.damping * factor, self.damping - solution.lowest if solution.lowest else 0)
        return Found("ok" if size else "line search failed", step, value, size, damping)

    def _enough(self, value: float, descent: float) -> bool:
        return value <= self.loss - ARMIJO * max(descent, 0)

    def _value(self, step: Tensor) -> float:
        weights = self.start + step
        loss = self.problem.value(weights)
        if self.decay is not None:
            loss = self.ranks.agree(loss + weights @ (self.decay * weights) / 2)
        return value if math.isfinite(value := loss.item()) else math.inf

    def _bend(self, step: Tensor, value: float, directions: Tensor, goal: float) -> tuple[Tensor, float]:
        """Correct the step to follow a curved valley, while that helps and the loss is above `goal`.

        The outputs did not move quite as J δ said. Solving again for what is left, with the same J and within
        the directions that CG found, costs one backward pass and no products.
        """
        for _ in range(CORRECTIONS):
            if not goal < value < math.inf:
                break
            gradient = self.problem.frozen_gradient(self.start).add_(step, alpha=self.damping)
            if self.decay is not None:
                gradient += self.decay * (self.start + step)
            bent = self.ranks.agree(step - (directions @ gradient) @ directions)
            if not bent.isfinite().all() or not (better := self._value(bent)) < value:
                break
            step, value, gain = bent, better, value - better
            if gain < 0.1 * (value - goal):
                break
        return step, value
