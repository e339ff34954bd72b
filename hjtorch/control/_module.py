"""How a value function holds its problem, keeps what it has computed up to date, and evaluates it."""

from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from hjtorch._inputs.convexity import require_convexity
from hjtorch._inputs.fingerprints import as_samples, fingerprint
from hjtorch._inputs.functions import hold, trainable_tensors
from hjtorch._inputs.identify import identify
from hjtorch._inputs.points import check_positive, describe, flatten_points
from hjtorch._inputs.regions import Space
from hjtorch._inputs.settings import ModuleWithSettings
from hjtorch._minimax.program import COSTATE, UPPER, Request
from hjtorch._unaltered import require_unaltered
from hjtorch.control._derivatives import Query, Value
from hjtorch.control._dynamics import coefficient
from hjtorch.control._problem import Problem, parts_of
from hjtorch.control._watch import Watch
from hjtorch.convex import Union

VALUE, TUBE, EARLIEST = range(3)  # What a search looks for.
_ATTRIBUTES = "A", "B", "E", "disturbances", "horizon", "steps", "measured", "tolerance"
_DIRECT_DTYPES = torch.float64, torch.float32
_FEW_POINTS = 500  # For more than these at a time between two steps, new programs repay their cost.


class ReachModule(ModuleWithSettings):
    """All of `Reach` but its public methods. `reach` explains the arguments."""

    _restored_settings = ("horizon", "steps", "measured")

    def __init__(
        self, A: Any, B: Any, E: Any, controls: Any, disturbances: Any, target: Any,
        horizon: float, steps: int, measured: bool, tolerance: float,
    ) -> None:  # fmt: skip
        super().__init__()
        for name, given in ("A", A), ("B", B), ("E", E):
            value = None if given is None and name == "E" else coefficient(given, name)
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)
        self.controls, self.disturbances, self.target = controls, disturbances, hold(target, "target")
        self.horizon, self.steps, self.measured, self.tolerance = horizon, steps, measured, tolerance
        self._cached: tuple[Watch, Problem] | None = None
        problem = self._current()
        if isinstance(self.target, Union):
            require_unaltered(self.target, problem.setting.extent, "target")
        for part in problem.functions:
            remedy = "Write a target of several convex parts as a convex.Union."
            require_convexity(part, "convex", Space(problem.setting.extent), "target", remedy)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in (*self._restored_settings, "tolerance"))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cached": None}

    def _required_settings(self) -> dict[str, Any]:
        problem, parts = self._current(), enumerate(parts_of(self.target))
        settings = {
            name: fingerprint(function, lambda f: as_samples(f(problem.probe.clone())))
            for name, function in problem.varying.items()
        }
        plain = ((i, part) for i, part in parts if not isinstance(part, ModuleWithSettings))
        return settings | {f"target {i}": identify(part, problem.dim) for i, part in plain}

    def _current(self) -> Problem:
        """The problem that the module's tensors state now."""
        cached = self._cached
        if cached is None or not cached[0].unchanged():
            self._check_settings()
            with torch.inference_mode(False), torch.no_grad():
                problem = Problem(self)
                problem.moment(0.0)
                functions = list(problem.varying.values())
                cached = self._cached = (
                    Watch(self, _ATTRIBUTES, self._closed_over(problem), functions, problem.probe),
                    problem,
                )
        return cached[1]

    def _check_settings(self) -> None:
        self.horizon, self.tolerance = (
            check_positive(self.horizon, "horizon"),
            check_positive(self.tolerance, "tolerance"),
        )
        if not isinstance(self.steps, Integral) or self.steps < 1:
            raise ValueError(f"steps must be a whole number of at least 1, got {self.steps!r}.")
        self.steps = int(self.steps)
        if not 1e-10 <= self.tolerance < 1:
            raise ValueError(f"tolerance must be at least 1e-10 and below 1, got {self.tolerance:g}.")
        if (self.E is None) != (self.disturbances is None) or self.measured and self.E is None:
            raise ValueError(
                "E and disturbances must be given together, and measured=True needs both. For a disturbance "
                "that enters with the control, pass E=B."
            )

    def _closed_over(self, problem: Problem) -> list[Tensor]:
        """The tensors that require grad among those that the user's functions use."""

        def of_points(function: Callable, points: Tensor) -> Tensor:
            function(problem.probe.clone())
            return points[:, 0]

        functions = [*problem.functions, *(partial(of_points, each) for each in problem.varying.values())]
        return trainable_tensors(functions, problem.probe.new_zeros(1, problem.dim), "target")

    def _value(self, x: Tensor, t: float | Tensor, search: int) -> Tensor:
        """V or the tube, with its derivatives."""
        problem = self._current()
        if not torch.is_grad_enabled():
            return self._columns(problem, x, t, search, UPPER, None)
        if not isinstance(t := _as_number(t), float) or not isinstance(x, Tensor):
            return self._at_times(partial(self._value, search=search), x, t, record=True)
        assert self._cached
        watch = self._cached[0]
        tensors = [tensor for tensor in watch.tensors if tensor.requires_grad]
        if problem.functions or problem.varying:
            tensors = list(dict.fromkeys(tensors + self._closed_over(problem)))
        if x.requires_grad:
            table = self._columns(problem, x, t, search, UPPER, COSTATE + 2 * problem.dim)
            results = [table[..., UPPER].clone(), table[..., -problem.dim :]]
        else:
            results = [self._columns(problem, x, t, search, UPPER, None)]
            if not tensors:
                return results[0]
        return Value.apply(Query(self, problem, watch.named, t, search == TUBE), results, x, *tensors)

    def _columns(
        self, problem: Problem, x: Tensor, t: float | Tensor, search: int, first: int, count: int | None
    ) -> Tensor:
        """Columns of the table at x [..., n]: [..., count], or [...] for one column with a count of None."""
        width = count or 1
        # The usual call goes straight to the C++ solver, since the checks would cost more than the solve.
        t = _as_number(t)
        if type(x) is Tensor and x.is_cpu and x.dtype in _DIRECT_DTYPES and isinstance(t, float):
            found, shape = problem.at_step(t) if search == VALUE else problem.tubes.get(t), x.shape
            packed = found and found.alternatives.packed
            if not found and search == VALUE and x.numel() <= _FEW_POINTS * problem.dim:
                packed = problem.between_steps(t)
            if packed and shape and shape[-1] == problem.dim and x.is_contiguous() and not x.is_neg():
                results = x.new_empty(size=(*shape[:-1], count) if count else shape[:-1])
                points = x.numel() // problem.dim
                if not packed.run(x, results, points, first, width, self.tolerance, search == EARLIEST):
                    return results

        def columns(x: Tensor, t: float) -> Tensor:
            alternatives = (problem.moment(t) if search == VALUE else problem.horizons(t))[0]
            if search == EARLIEST:
                return alternatives.earliest(x, self.tolerance)
            table = alternatives.least(x, Request(self.tolerance, max(first + width, COSTATE)))
            return table[:, first : first + count] if count else table[:, first]

        return self._at_times(columns, x, t)

    def _at_times(
        self, function: Callable[[Tensor, float], Tensor], x: Tensor, t: float | Tensor,
        dim: int | None = None, record: bool = False,
    ) -> Tensor:  # fmt: skip
        """Check x and t, and call function(x [B, n] in float64, t) for each distinct time."""
        if isinstance(t, Tensor) and t.requires_grad and record:
            raise NotImplementedError(
                "V has no derivative in t, since it has a kink at each step. Pass t.detach()."
            )
        with torch.set_grad_enabled(record):
            points, times, shape = flatten_points(
                x, t, dim or self._current().dim, None, lambda t: t == t, ""
            )
            points, times = points.double().resolve_neg(), times[:, 0]
            if not (finite := points.isfinite().all(1)).all():
                raise ValueError(f"x must be finite, but has the state {describe(points[~finite][0])}.")
            if len(times) == 1 or not len(points):
                results = function(points, float(times[0]) if len(times) else 0.0)
            else:
                times, order = times.sort()
                distinct, counts = times.unique_consecutive(return_counts=True)
                groups = points[order].split(counts.tolist())
                results = torch.cat(list(map(function, groups, distinct.tolist())))[order.argsort()]
            return (
                results.to(x.dtype)
                .reshape(shape + results.shape[1:])
                .clone(memory_format=torch.contiguous_format)
            )

    @staticmethod
    def _one_time(t: float | Tensor) -> float:
        if not isinstance(t, Real) and not (isinstance(t, Tensor) and t.numel() == 1):
            raise ValueError(
                f"t must be one time for all the states here, got {t!r}. Call once for each time."
            )
        return float(t)


def _as_number(t: Any) -> Any:
    """A single time as a float, and anything else as it is."""
    if isinstance(t, (float, int)):
        return float(t)
    return t.item() if isinstance(t, Tensor) and t.ndim == 0 and not t.requires_grad else t
