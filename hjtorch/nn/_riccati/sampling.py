"""Calls a user's function of t at many times, and notes where it may switch from one formula to another."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from hjtorch._inputs.fingerprints import Fingerprint, as_samples, fingerprint
from hjtorch._inputs.functions import ConvertTensors

# A function is sampled at this many even times over the horizon.
PROBES = 1024
# Where one operand of these operations is t itself, the other is a time at which the function may jump.
_MARKING = {"lt", "le", "gt", "ge", "sub", "rsub", "searchsorted", "bucketize", "clamp"}
# Where the result of one of these changes, or a remainder wraps round, the function may jump too.
_ROUNDING = {"floor", "ceil", "round", "trunc", "sign", "heaviside", "floordiv", "floor_divide"}
_REMAINDERS = {"mod", "remainder", "fmod"}
# A larger result of a comparison or a rounding is not recorded.
_MOST_OUTCOMES = 64


def check_shape(value: Any, name: str, shape: tuple[int | None, ...]) -> Tensor:
    """`value`, if it is a tensor of this shape. None stands for the number of controls."""
    if (
        not isinstance(value, Tensor)
        or value.ndim != len(shape)
        or any(size not in (None, found) for size, found in zip(shape, value.shape, strict=True))
    ):
        wanted = ", ".join(str(size or "l") for size in shape)
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{name} must be a tensor of shape [{wanted}], got {found}.")
    return value


def identify(function: Callable[[Tensor], Tensor], edges: Sequence[float]) -> Fingerprint:
    """What a state dict records of a function of t. `edges` are 0, the breakpoints and the horizon.

    The record holds two averages over the horizon for each entry: of its positive and of its negative part.
    So nothing cancels, and no entry hides a smaller one. Later times weigh more, so a moved pulse shows.
    """
    horizon = max(edges)

    def averages(function: Callable[[Tensor], Tensor], grid: Tensor) -> Tensor:
        sampled = TimeFunction(lambda t: function(t).detach().flatten(), "function", (None,))
        first = sampled(grid[1::64])  # This also finds the times that the function compares t with.
        marks = grid.new_tensor([*edges, *(t for t in sampled.marks if 0 < t < horizon)])
        grid = torch.cat([grid, marks]).unique()
        times = (grid[:-1] + grid[1:]) / 2
        weights = grid.diff() / horizon * (4 * times / horizon).exp()
        total = first.new_zeros(2, first.shape[1])
        for some_times, some_weights in zip(times.split(256), weights.split(256), strict=True):
            values = sampled(some_times)
            total += some_weights @ torch.stack([values, -values]).relu()
        return total

    grid = torch.linspace(0, horizon, PROBES + 1, dtype=torch.float64, device="cpu")
    found = fingerprint(function, lambda f: as_samples(averages(f, grid)))
    return found._replace(name="a function of t") if found.samples else found


class TimeFunction:
    """A coefficient that is a function of a 0-d tensor t. It runs on the CPU in float64."""

    def __init__(
        self, function: Callable[[Tensor], Tensor], name: str, shape: tuple[int | None, ...]
    ) -> None:
        self.function, self.name, self.shape = function, name, shape
        self.marks: set[float] = set()  # the numbers that t was compared with or subtracted from
        # The tensors that it closes over. Those that it makes from NumPy arrays drop out again.
        self.operands: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.vectorized = True

    def __call__(self, times: Tensor) -> Tensor:
        """The values [U, ...] at times [U]."""
        return self._finite(self._run(_Observer(self, times), times)[0], times)

    def require_repeatable(self, t: float) -> None:
        with torch.no_grad():
            first, second = self(torch.tensor([t, t], dtype=torch.float64, device="cpu"))
        if not torch.allclose(first, second, rtol=1e-12, atol=0):
            raise ValueError(
                f"{self.name} must depend on t alone, but gave two different values at t = {t:.6g}. Draw any "
                "random numbers outside the function, and turn off dropout."
            )

    def probe(self, times: Tensor, *, for_gradient: bool) -> tuple[Tensor, list]:
        """Flat values [U, size] without a graph, and the outcomes of the comparisons made at each time.

        A gradient may vary faster than the values do, as in w * sin(50 t) with w = 0. So `for_gradient` adds
        to the values those of the same function with slightly different weights.
        """
        with torch.no_grad():
            observer = _Observer(self, times)
            values, outcomes = self._run(observer, times)
            other = self._finite(values, times)
            if for_gradient and observer.trainable:
                other = self._run(_Observer(self, times, perturb=True), times)[0].nan_to_num(0, 0, 0)
        return (values + other).flatten(1), outcomes

    def _run(self, observer: "_Observer", times: Tensor) -> tuple[Tensor, list]:
        def evaluate(t: Tensor) -> tuple[Tensor, list[Tensor]]:
            observer.t, observer.outcomes, observer.made = t, [], {id(t): t}
            with observer:
                value = self.function(t)
            # The function may fill and return the same tensor each time.
            return observer.operand(check_shape(value, self.name, self.shape)).clone(), observer.outcomes

        if self.vectorized and len(times) > 2:  # vmap costs as much as a few calls.
            try:
                values, outcomes = torch.vmap(evaluate)(times.clone())
            except Exception:  # It needs the value of t. Any other error is raised again by the loop below.
                self.vectorized = False
            else:
                columns = [times.new_zeros(len(times), 0), *(a.reshape(len(times), -1) for a in outcomes)]
                return values.cpu().double(), torch.cat(columns, 1).tolist()
        results = [evaluate(t) for t in times.clone().unbind()]
        values = torch.stack([value.cpu().double() for value, _ in results])
        return values, [[b for a in outcomes for b in a.flatten().tolist()] for _, outcomes in results]

    def _finite(self, values: Tensor, times: Tensor) -> Tensor:
        if not values.detach().sum().isfinite():
            t = times[values.flatten(1).sum(1).isfinite().byte().argmin()]
            raise ValueError(f"{self.name} must be finite, but has NaN or inf at t = {t:.6g}.")
        return values


class _Observer(ConvertTensors):
    """Runs a function in float64 throughout, and notes its comparisons and the tensors that it uses."""

    def __init__(self, owner: TimeFunction, times: Tensor, *, perturb: bool = False) -> None:
        super().__init__(times)
        self.owner, self.perturb, self.trainable = owner, perturb, False
        self.t = times
        self.outcomes: list[Tensor] = []
        self.made: dict[int, Tensor] = {}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name == "float" and func is Tensor.float:
            func = Tensor.double
        args = self.operand(args)
        kwargs = {key: self.operand(value) for key, value in kwargs.items()} if kwargs else {}
        if name == "setitem":  # A converted copy would take the assignment.
            return func(*args)
        result = super().__torch_function__(func, types, args, kwargs)
        if name in ("tensor", "as_tensor") and result.is_floating_point():
            # Python's numbers have been rounded to the default dtype.
            result = super().__torch_function__(func, types, args, kwargs | {"dtype": torch.float64})
        self.made.update((id(a), a) for a in (result if isinstance(result, tuple | list) else [result]))
        if not isinstance(result, Tensor):
            return result
        if name in _MARKING and any(operand is self.t for operand in args):
            self._mark(args)
        if result.numel() <= _MOST_OUTCOMES:
            if name in _ROUNDING or not (result.is_floating_point() or result.is_complex()):
                self.outcomes.append(result)
            elif name in _REMAINDERS and len(args) == 2:
                self.outcomes.append(((args[0] - result) / args[1]).round())
        return result

    def operand(self, value: Any) -> Any:
        """Note a value that the function uses, and return what it should use in its place."""
        if type(value) in (tuple, list):
            return type(value)(map(self.operand, value))
        if not isinstance(value, Tensor):
            return torch.float64 if value is torch.float32 else value
        if id(value) not in self.made and id(value) not in self.owner.operands:
            self.owner.operands[id(value)] = value
        if value.is_mps:  # It cannot be converted to float64 where it is.
            value = value.cpu()
        if not value.requires_grad or torch.is_grad_enabled():
            return value
        self.trainable = True
        if not self.perturb:
            return value
        pattern = torch.arange(value.numel(), device=value.device).view(value.shape).sin() + 2
        return value + 0.01 * pattern * (value.abs() + (value == 0))

    def _mark(self, operands: tuple) -> None:
        for operand in operands:
            if isinstance(operand, float | int):
                self.owner.marks.add(operand)
            elif isinstance(operand, Tensor) and operand is not self.t:
                with suppress(RuntimeError):  # Under vmap, a tensor that depends on t cannot be read.
                    self.owner.marks.update(operand.flatten().tolist())
