"""Bounds on the parameters, and the Newton step that respects them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hjtorch.optim._ranks import Ranks
from hjtorch.optim._space import Space
from hjtorch.optim._systems import System

ROUNDS = 8  # solves in one step, each with more parameters held at their bounds
HALVINGS = 8


def limits(bounds: Any, param: Tensor) -> list[Tensor]:
    """The lower and the upper bound as tensors like `param`."""
    pairs = zip(bounds or (None, None), (-torch.inf, torch.inf), strict=True)
    values = (default if bound is None else bound for bound, default in pairs)
    return [
        torch.as_tensor(x, dtype=param.dtype, device=param.device).detach().expand_as(param) for x in values
    ]


def check_bounds(bounds: Any, params: list[Tensor]) -> None:
    if bounds is None:
        return
    if not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise TypeError(f"bounds must be a pair (lower, upper) of numbers, tensors or None; got {bounds!r}.")
    for param in params:
        try:
            lower, upper = limits(bounds, param)
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"bounds must be numbers, None, or tensors that broadcast to {tuple(param.shape)}, the shape "
                f"of a parameter in their group; got {bounds!r}. Give that parameter a group of its own."
            ) from error
        if not ((lower <= upper) & (lower < torch.inf) & (upper > -torch.inf)).all():
            raise ValueError(f"bounds must have lower <= upper, and a finite value between; got {bounds!r}.")


class Box(NamedTuple):
    lower: Tensor
    upper: Tensor

    @staticmethod
    def of(space: Space, everywhere: bool = False) -> "Box | None":
        """The groups' bounds. Unless `everywhere` is set, None if there are none."""
        if not everywhere and all(group["bounds"] is None for group in space.groups):
            return None
        pairs = [limits(group["bounds"], p) for p, group in zip(space.data, space.groups, strict=True)]
        return Box(*(space.join(side) for side in zip(*pairs, strict=True)))

    def project(self, x: Tensor) -> Tensor:
        return x.clamp(self.lower, self.upper)

    def blocks(self, x: Tensor, direction: Tensor) -> Tensor:
        """Where x is at a bound that `direction` points through."""
        return ((x <= self.lower) & (direction <= 0)) | ((x >= self.upper) & (direction >= 0))


def bounded_step(system: System, damping: float, room: Box, ranks: Ranks) -> Tensor:
    """Lower the damped quadratic model within `room`, the bounds on the step (Lin and Moré, 1999).

    Each round solves for the free parameters, searches along the projection of that direction, and holds
    the parameters that have reached a bound.
    """
    step, gradient, value = torch.zeros_like(system.gradient), system.gradient, 0.0
    free = ~room.blocks(step, -ranks.agree(gradient.clone()))

    def model(x: Tensor) -> float:
        return ranks.numbers(
            x @ (gradient + system.product(x) / 2) + damping * (x / system.units).square().sum() / 2
        )[0]

    for i in range(ROUNDS):
        direction = ranks.agree(system.solve(damping, step if i else None, free))
        if torch.equal(room.project(step + direction), step + direction):
            return step + direction
        reach = (room.upper.where(direction > 0, room.lower) - step) / direction
        first = min(1.0, reach.where(reach > 0, torch.inf).min().item() * (1 + 1e-6))
        for size in [*(s for s in (0.5**k for k in range(HALVINGS)) if s > first), first]:
            if (lower := model(trial := room.project(step + size * direction))) < value:
                step, value = trial, lower
                break
        free &= ~room.blocks(step, direction)
        if not free.any():
            break
    return step if value < 0 else room.project(system.solve(damping, None, _downhill(room, gradient)))


def _downhill(room: Box, gradient: Tensor) -> Tensor:
    """The parameter at a bound that most wants to leave it, and those that are at none."""
    free = (room.lower < 0) & (room.upper > 0)
    free[(gradient * ~room.blocks(0 * gradient, -gradient) * ~free).abs().argmax()] = True
    return free
