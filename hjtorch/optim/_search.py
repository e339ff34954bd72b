"""Step control in a full batch: from the Newton system to weights with a lower loss, and the next damping."""

import math
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.optim._bounds import Box, bounded_step
from hjtorch.optim._centring import centred
from hjtorch.optim._factor import FEW
from hjtorch.optim._objective import Objective
from hjtorch.optim._space import wide
from hjtorch.optim._systems import FactoredSystem, IterativeSystem, System

ARMIJO = 1e-4
SIZES = [1, 0.5, *(0.25**k for k in range(1, 24))]
BENT_TRIALS = 4  # the first ones
RETRIES, RISE = 3, 4  # After CG, λ rises so often by this factor before the step is shortened.
CORRECTIONS = 12
MEMORY = 6  # corrections that Anderson's method combines
GOAL, GAIN = 0.9, 0.15
FALL = [10, 5, 3, 2]  # of λ after a full step, by the number of corrections that it needed
FASTEST_FALL = 1e-3  # of λ, after a step whose fall was foreseen to this accuracy
ACCURATE = 0.3  # an error of the foreseen fall
LONGER, LONGEST = 1.1, 8  # After so many times the foreseen fall, sizes up to this are tried.
NOISE = 4  # times its usual error, by which the loss must fall
THROWN = 30  # times its own size, by which a parameter moves only if the loss needs it
TRUSTED = 0.75  # the share of the foreseen fall that a move beyond a parameter's own size must give
SETTLED = 0.1  # A step that leaves this share of the loss may be near a minimum, and is refined.
LEFT = 0.05  # of the possible fall; if a step leaves more, refinements would not shrink quickly
REFINEMENTS = 6
MARGIN = 0.1  # of a negligible fall, below which they have reached the minimum
CONTRACTION = 0.02  # of the foreseen fall from one refinement to the next, without which they end


class Found(NamedTuple):
    weights: Tensor | None  # None if no step helps
    value: float
    size: float
    damping: float
    next_damping: float
    foreseen: bool = False  # whether the quadratic model was accurate for the full, straight step


class Trial(NamedTuple):
    step: Tensor
    value: float
    corrections: int = 0


class Search:
    """Tries steps from the objective's start, where the loss with its weight decay is `loss`.

    Attributes:
        rounding: the least fall of the loss that can be trusted.
        rises: for the last run's straight steps, the change of the loss over the fall that its slope
            promised.
        mean_curvature: δᵀG δ / ‖δ / units‖² for the last run's direction δ.
        stationary: the loss and the gradient's norm where the step ends, if that was shown to be stationary.
    """

    def __init__(
        self, objective: Objective, loss: float, gradient: Tensor, decay: Tensor | None, box: Box | None
    ) -> None:
        self.objective, self.ranks, self.space = objective, objective.ranks, objective.space
        self.start, self.loss, self.gradient = objective.weights, loss, gradient
        self.decay, self.box = decay, box
        (jitter,) = self.ranks.numbers(torch.linalg.vector_norm(gradient * self.start, 1))
        epsilon = max(self.space.epsilon, torch.finfo(objective.loss.dtype).eps)
        tiny = torch.finfo(self.space.dtype).tiny
        self.rounding = 10 * (epsilon * abs(loss) + self.space.epsilon * jitter) + tiny
        self.rates = self.space.option("lr")
        self.stationary: list[float] | None = None

    def run(self, system: System, damping: float) -> Found:
        """Shorten the step until the loss falls enough (Armijo), and adapt λ to how easily it did."""
        self.system, self.rises, rate = system, list[float](), min(self.rates)
        self.rounding = max(self.rounding, NOISE * system.noise)
        self.cast = wide if system.gradient.dtype == torch.float64 else torch.clone
        self.origin = self.cast(self.start)
        self.room = self.box and Box(*(self.cast(side) - self.origin for side in self.box))
        newton, descent, curvature, damping = self._direction(damping)
        if not descent > system.negligible:
            return Found(None, self.loss, 0.0, damping, damping)

        def foreseen(size: float) -> float:
            return size * (descent - min(size, 1) * curvature / 2)

        if len(set(self.rates)) > 1:  # Unequal rates need not go downhill, so the least of them comes next.
            rates = self.space.spread(self.rates)
            step = newton * (self.cast(rates) if isinstance(rates, Tensor) else rates)
            if (value := self.value(step)) <= self.loss - ARMIJO * rate * descent:
                return Found(self._weights(step), value, 1.0, damping, damping / FALL[-1])
        slow = foreseen(rate) <= self.rounding < foreseen(1)  # Only a small lr hides the fall of the loss.
        if slow and (value := self.value(rate * newton)) <= self.loss + self.rounding:
            return Found(self._weights(rate * newton), value, 1.0, damping, damping)
        if foreseen(rate) <= self.rounding:
            # No step helps if merely rounding the weights would cost as much as it gains.
            error = self.origin * self.cast(self.space.random(0)).sign() * self.space.epsilon
            if descent <= 10 * abs(self.ranks.numbers(error @ system.product(error))[0]):
                return Found(None, self.loss, 0.0, damping, damping)
            return self._by_gradients(rate * newton, damping)

        bend = torch.zeros_like(newton)  # the correction that a step of size 1 is expected to need
        retries = isinstance(system, IterativeSystem) and system.can_redamp and damping and not self.room
        for i, size in enumerate([1] * RETRIES + SIZES if retries else SIZES):
            if i and size == 1 and isinstance(system, IterativeSystem):
                newton, bend = self.ranks.agree(system.redamp(damping := RISE * damping)), 0 * bend
                descent, curvature, _ = self._measure(newton, damping)
            if i and foreseen(size * rate) <= self.rounding:
                break
            straight, goal = size * rate * newton, self.loss - GOAL * foreseen(size * rate)
            if system.bends and i < BENT_TRIALS and rate <= 1:
                trial = self._bend(straight, straight + size**2 * bend, size * rate, goal)
                bend = (trial.step - straight) / size**2
            else:
                trial = Trial(straight, self.value(straight))
                if trial.value != self.loss and size * rate * descent > 10 * self.rounding:
                    self.rises.append((trial.value - self.loss) / (size * rate * descent))
            if trial.value <= self.loss - ARMIJO * size * rate * descent:
                ratio = (self.loss - trial.value) / foreseen(size * rate)
                if ratio < TRUSTED and self._is_far(trial.step):
                    continue
                factor = 1 / size if size < 1 else self._damping_factor(trial, ratio)
                accurate = size == 1 and not trial.corrections and abs(1 - ratio) < ACCURATE
                if size == rate == 1 and ratio > LONGER and damping:
                    trial, size = self._extend(trial)
                trial = self._withhold(trial)
                left = max(abs(1 - ratio), 1 - curvature / descent)  # by the model's error and by λ
                if accurate and size == rate == 1 and trial.value > SETTLED * self.loss and left < LEFT:
                    trial = self._refine(trial, descent)
                return Found(
                    self._weights(trial.step), trial.value, size, damping, damping * factor, accurate
                )
        return Found(None, self.loss, 0.0, damping, damping)

    def _damping_factor(self, trial: Trial, ratio: float) -> float:
        """For λ after a full step, which gave this share of the foreseen fall."""
        if ratio < 0.25:
            return 2
        factor = 1 / FALL[min(trial.corrections, len(FALL) - 1) if ratio > GOAL else -1]
        if min(self.rates) == 1 and (not trial.corrections or self.space.size <= FEW):
            factor = min(factor, max(abs(1 - ratio), FASTEST_FALL))
        return factor

    def _extend(self, trial: Trial) -> tuple[Trial, float]:
        """Double the step while the loss falls. Newton's steps are too short on exponentials and powers."""
        size = 1.0
        while size < LONGEST and not self._is_far(step := 2 * trial.step):
            if not (value := self.value(step)) < trial.value:
                break
            trial, size = Trial(step, value), 2 * size
        return trial, size

    def _refine(self, trial: Trial, descent: float) -> Trial:
        """Near a minimum of a few parameters, take more steps with this factor and new gradients.

        Each costs a fraction of a whole step, and G has hardly changed if they shrink quickly.
        """
        system, step = self.system, trial.step
        if self.space.size > FEW or not isinstance(system, FactoredSystem):
            return trial
        for _ in range(REFINEMENTS):
            value, gradient = self._value_and_gradient(step)
            change = self.ranks.agree(system.factor.solve(None, gradient))
            last, (descent,) = descent, self.ranks.numbers(gradient @ change)
            if not (value <= trial.value + self.rounding and descent < last):
                break
            trial = Trial(step, value)
            if descent <= MARGIN * system.negligible:
                if not (self.box or self._is_far(step)) and system.nearly_undamped:
                    self.stationary = [value, *self.ranks.numbers(gradient.norm())]
                break
            if descent > CONTRACTION * last:
                break
            step = self.room.project(step - change) if self.room else step - change
        return trial

    def _value_and_gradient(self, step: Tensor) -> tuple[float, Tensor]:
        weights = self._weights(step)
        loss, gradient = self.objective.value_and_gradient(weights)
        if self.decay is not None:
            loss, gradient = loss + weights @ (self.decay * weights) / 2, gradient + self.decay * weights
        return self.ranks.numbers(loss)[0], centred(self.cast(gradient), self.system.centring)

    def _withhold(self, trial: Trial) -> Trial:
        """Undo the moves that throw some of a few parameters away and add little to the fall of the loss."""
        if not self._is_far(trial.step, THROWN):
            return trial
        thrown = trial.step.abs() > THROWN * self._sizes
        enough = self.loss - GOAL * (self.loss - trial.value)
        if (value := self.value(step := trial.step * ~thrown)) <= enough:
            return Trial(step, value)
        for i in thrown.nonzero() if thrown.sum() > 1 else ():
            if (value := self.value(step := trial.step.index_fill(0, i, 0))) <= enough:
                trial = Trial(step, value)
        return trial

    def _is_far(self, step: Tensor, times: float = 1) -> bool:
        """Whether it moves one of a few parameters by over `times` its size, perhaps to a plateau."""
        if self.space.size > FEW:
            return False
        return self.ranks.numbers(torch.linalg.vector_norm(step / self._sizes, math.inf))[0] > times

    @cached_property
    def _sizes(self) -> Tensor:
        """A parameter that is 0 has no size to go beyond."""
        return self.origin.abs().masked_fill_(self.origin.logical_not(), math.inf)

    @property
    def contradicts_the_gradient(self) -> bool:
        """Whether the last run's short steps raised the loss in proportion to their length, or made it NaN.

        Curvature and rounding cannot do that. A kink or a wrong gradient does.
        """
        last = self.rises[-3:]
        return len(last) == 3 and all(0.7 * a <= b <= 1.4 * a for a, b in pairwise(last))

    def _direction(self, damping: float) -> tuple[Tensor, float, float, float]:
        """δ, −gᵀδ, δᵀG δ and λ, which is lowered for as long as it alone hides the fall of the loss."""
        system, ranks = self.system, self.ranks
        for attempt in range(8):
            damping = damping and max(damping / (1000 if attempt else 1), system.least_damping)
            step = ranks.agree(
                bounded_step(system, damping, self.room, ranks) if self.room else system.solve(damping)
            )
            descent, curvature, damped = self._measure(step, damping)
            if descent > 2 * self.rounding or not damped > descent / 2 or damping <= system.least_damping:
                break
        return step, descent, curvature, damping

    def _measure(self, step: Tensor, damping: float) -> tuple[float, float, float]:
        """For a solution δ: −gᵀδ, δᵀG δ and λ ‖δ / units‖²."""
        system, scaled = self.system, step / self.system.units
        descent, square = self.ranks.numbers(-(system.gradient @ step), scaled @ scaled)
        curvature = descent - damping * square
        if self.room:
            (curvature,) = self.ranks.numbers(step @ system.product(step))
        self.mean_curvature = curvature / square if square else 0.0
        return descent, min(max(curvature, 0), descent), damping * square

    def _weights(self, step: Tensor) -> Tensor:
        centring = self.system.centring
        weights = (self.origin + (centring.step(step) if centring else step)).to(self.start)
        if self.box and self.room:  # Rounding must not leave a parameter just short of its bound.
            below, above = (x.to(weights.device) for x in (step <= self.room.lower, step >= self.room.upper))
            weights = self.box.project(self.box.lower.where(below, self.box.upper.where(above, weights)))
        return weights

    def value(self, step: Tensor, slopes: bool = False) -> float:
        weights = self._weights(step)
        if not math.isfinite(weights.sum().item()) and not weights.isfinite().all():
            return math.inf
        loss = self.objective.value(weights, slopes)
        if self.decay is not None:
            loss = self.ranks.agree(loss + weights @ (self.decay * weights) / 2)
        return value if math.isfinite(value := loss.item()) else math.inf

    def _bend(self, straight: Tensor, step: Tensor, size: float, goal: float) -> Trial:
        """Correct the step to follow a curved valley, while that helps and the loss is above `goal`.

        The outputs did not move quite as J δ said. Solving for the difference with the same J is a
        fixed-point iteration, which Anderson's method makes converge for longer steps.
        """
        best, misses = Trial(step, math.inf), 0
        corrected, corrections = list[Tensor](), list[Tensor]()
        for count in range(CORRECTIONS + 1):
            step = self.room.project(step) if self.room else step
            value, last = self.value(step, slopes=True), best.value
            if value < last:
                best = Trial(step, value, count)
                if value <= goal + self.rounding or last - value < GAIN * (value - goal):
                    break
            elif value == math.inf or (misses := misses + 1) > self.system.misses:
                break
            change = self.system.correction(step, straight, size)
            corrected = [*corrected, step + change][-MEMORY:]
            corrections = [*corrections, change / self.system.units][-MEMORY:]
            step = self.ranks.agree(_anderson(corrected, corrections))
        return best

    def _by_gradients(self, newton: Tensor, damping: float) -> Found:
        """Where rounding hides the fall of the loss, the slopes at the two ends of the step still show it."""
        units, before = self.system.units, centred(self.cast(self.gradient), self.system.centring)
        moving = newton != 0

        def norm(g: Tensor) -> Tensor:
            return (g * units * moving).abs().max()

        for size in SIZES[:8]:
            step = size * newton
            if torch.equal(weights := self._weights(step), self.start):
                break
            if self._is_far(step):
                continue
            value, after = self._value_and_gradient(step)
            if not value <= self.loss + self.rounding:
                continue
            first, last, old, new = self.ranks.numbers(before @ step, after @ step, norm(before), norm(after))
            if not last <= -0.9 * first:
                continue
            if new > old / 2:  # The gradients may be rounding errors, and then they do not lie on a line.
                middle = self._value_and_gradient(step / 2)[1]
                (error,) = self.ranks.numbers(norm(middle - (before + after) / 2))
                if not (error < 0.1 * old and abs(last - first) > 0.01 * min(self.rates) * abs(first)):
                    continue
            return Found(weights, value, size, damping, damping / (size if size < 1 else FALL[0]))
        return Found(None, self.loss, 0.0, damping, damping)


def _anderson(points: list[Tensor], errors: list[Tensor]) -> Tensor:
    """The combination of the points, with weights that sum to 1, whose combined error is least."""
    if len(points) == 1:
        return points[0]
    stack = torch.stack(errors)
    stack /= torch.linalg.vector_norm(stack, math.inf)
    gram = wide(stack @ stack.T)
    gram.diagonal().mul_(1 + 1e-10)
    weights = torch.linalg.solve_ex(gram, gram.new_ones(len(points))).result
    return (weights / weights.sum()).to(stack) @ torch.stack(points)
