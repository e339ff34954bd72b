"""All that is computed from a `Reach` module's tensors, for as long as they keep their values."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hjtorch import convex
from hjtorch._minimax.cpp import Packed
from hjtorch._minimax.first_step import FirstStep
from hjtorch._minimax.search import Alternatives
from hjtorch._minimax.sets import UnitSet, unit_set
from hjtorch._minimax.targets import Target, as_target
from hjtorch.control._dynamics import Dynamics
from hjtorch.control._schedule import Schedule, Setting, transitions

_MOST_VERTICES = 20_000  # Of a polytope of disturbances.
_MOST_NUMBERS = 2**29  # In the matrices that are kept.
_MOST_CACHED = 4096


class Moment(NamedTuple):
    """The problems whose least value is V at one time."""

    alternatives: Alternatives
    schedule: Schedule
    left: int  # Steps.


class Horizons(NamedTuple):
    """The problems from one time to itself and to the end of each later step."""

    alternatives: Alternatives
    durations: Tensor  # The time that each takes, and then infinity.


def parts_of(target: Any) -> list[Any]:
    return list(target.parts) if isinstance(target, convex.Union) else [target]


class Problem:
    """Builds schedules when they are first needed. Their tensors have a graph if autograd is on then."""

    def __init__(self, module: Any, sources: Sequence[Tensor] = ()) -> None:
        """`sources` are the tensors in which the problem will be differentiated."""
        self.horizon, self.count = module.horizon, module.steps
        coefficients = {name: getattr(module, name) for name in "ABE" if getattr(module, name) is not None}
        self.dynamics = Dynamics(coefficients, self.horizon, sources)
        self.dim, self.inputs = self.dynamics.shapes["B"]
        disturbances = self._disturbances(module)
        controls: Any = unit_set(module.controls, self.inputs, "controls")
        if controls is None and disturbances:
            raise ValueError(
                f"controls must be bounded if there are disturbances, but this {module.controls} is not. "
                "Give the actuators' limits."
            )
        controls = controls or partial(unit_set, module.controls, self.inputs, "controls", 256)
        targets = [as_target(part, self.dim, "target") or part for part in parts_of(module.target)]
        self.functions = [target for target in targets if not isinstance(target, Target)]
        self.varying = {name: value for name, value in coefficients.items() if not isinstance(value, Tensor)}
        self.probe = self.dynamics.time + self.horizon / math.e  # The time at which those are compared.
        # How many numbers a schedule holds.
        self._per_step = len(targets) * (self.dim + self.inputs) * self.dim * 3
        self._per_pair_of_steps = (
            len(targets) * 8 * controls.faces if disturbances and isinstance(controls, UnitSet) else 0
        )
        self._check_size(1)

        self.times = [self.horizon * step / self.count for step in range(self.count)] + [self.horizon]
        self.steps = self.dynamics.steps(self.times)
        transition = transitions(self.steps)
        rate = math.log(max(torch.linalg.eigvals(transition[-1].detach()).abs().max(), 1)) / self.horizon
        # How far the inputs can move each state in the last tenth of the time.
        recent = 1 + self.count // 10
        moves = transition[:recent] @ self.steps[-recent:, :, self.dim :].flip(0)
        if isinstance(controls, UnitSet):
            moves = moves @ torch.block_diag(*(each.axes for each in (controls, disturbances) if each))
        extent = moves.abs().sum((0, 2))
        self.setting = Setting(
            controls, disturbances, targets, module.measured, extent.where(extent > 0, 1), rate
        )
        self._on_grid: dict[int, Schedule] = {}
        self._off_grid: tuple[float, dict[int, Schedule]] = math.nan, {}
        self._moments: dict[float, Moment] = {}
        self._first_steps: dict[int, FirstStep] = {}
        self.tubes: dict[float, Horizons] = {}

    def _disturbances(self, module: Any) -> UnitSet | None:
        if module.disturbances is None:
            return None
        found = unit_set(module.disturbances, self.dynamics.shapes["E"][1], "disturbances", _MOST_VERTICES)
        if found is None:
            raise ValueError(
                f"disturbances must be bounded, but this {module.disturbances} is not, so no control can "
                "guarantee anything that it affects."
            )
        if found.normals is not None and found.vertices is None:
            raise ValueError(
                f"disturbances must have at most {_MOST_VERTICES} vertices, but a polytope with "
                f"{found.faces} faces in {found.size} dimensions may have more. Enclose it in a Box or an "
                "Ellipsoid."
            )
        return found

    def _check_size(self, schedules: int) -> None:
        numbers = schedules * self.count * (self._per_step + self._per_pair_of_steps * self.count)
        if numbers > _MOST_NUMBERS:
            raise ValueError(
                f"steps must be few enough for the matrices to fit in {_MOST_NUMBERS // 2**27} GB, but "
                f"{self.count} would need {numbers / 2**27:.0f} GB. Use fewer steps."
            )

    def locate(self, t: float) -> tuple[int, bool]:
        """The step that holds t, and whether t is its start. That allows for rounding to float32."""
        place = t / self.horizon * self.count
        nearest = round(place) if math.isfinite(place) else -1
        if 0 <= nearest <= self.count and abs(place - nearest) <= 4e-7 * self.count:
            return nearest, True
        if not 0 < place < self.count:
            raise ValueError(
                f"t must lie between 0 and the horizon, {self.horizon:.6g}, got {t:.6g}. It is the present "
                "time, so for a time s to go pass t = horizon - s."
            )
        return int(place), False

    def moment(self, t: float) -> Moment:
        """V's problems at time t."""
        return self.at_step(t) or self._moment(t)

    def at_step(self, t: float) -> Moment | None:
        """The same if t is the start of a step, in which case they are kept."""
        if (found := self._moments.get(t)) is None and self.locate(t)[1]:
            found = self._moment(t)
            if len(self._moments) < _MOST_CACHED:
                self._moments[t] = found
        return found

    @torch.no_grad()
    def between_steps(self, t: float) -> Packed | None:
        """The same for the C++ solver alone, at a t inside a step. None unless only that step differs."""
        first = self.locate(t)[0]
        if first not in self._first_steps:
            packed = self.moment(self.times[first]).alternatives.packed
            if not packed or self.setting.disturbances or self.count == 1:
                return None
            self._first_steps[first] = FirstStep(packed)
        return self._first_steps[first].replaced_by(self.dynamics.step(t, self.times[first + 1]))

    def horizons(self, t: float) -> Horizons:
        """The tube's problems at time t."""
        if t in self.tubes:
            return self.tubes[t]
        first, on_grid = self.locate(t)
        shared = on_grid and not self.dynamics.varying  # Then only the number of steps matters.
        self._check_size(1 if shared else (self.count - first) // 2)
        problems, durations = [], []
        for end in range(first, self.count + 1):
            schedule = self._schedule(t, self.count if shared or end == first else end)
            found = [(each, end - first) for part in schedule.guaranteed for each in part]
            problems += found
            durations += [max(0.0, self.times[end] - (self.times[first] if on_grid else t))] * len(found)
        result = Horizons(Alternatives(problems), self.steps.new_tensor([*durations, math.inf]))
        if on_grid and len(self.tubes) < _MOST_CACHED:
            self.tubes[t] = result
        return result

    def _moment(self, t: float) -> Moment:
        schedule, left = self._schedule(t, self.count), self.count - self.locate(t)[0]
        problems = [(each, left) for part in schedule.guaranteed for each in part]
        return Moment(Alternatives(problems), schedule, left)

    def _schedule(self, t: float, end: int) -> Schedule:
        """One that ends after `end` steps, and that has a step starting at t."""
        first, on_grid = self.locate(t)
        if not on_grid and self._off_grid[0] != t:
            self._off_grid = t, {}
        known = self._on_grid if on_grid else self._off_grid[1] if self._off_grid[0] == t else {}
        if end not in known:
            times, steps = self.times[: end + 1], self.steps[:end]
            if not on_grid:
                times = [t, *times[first + 1 :]]
                steps = torch.cat([self.dynamics.steps(times[:2]), steps[first + 1 :]])
            known[end] = Schedule(self.setting, steps, steps.new_tensor(times).diff())
        return known[end]
