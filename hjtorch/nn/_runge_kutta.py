"""An adaptive Runge-Kutta integrator in torch operations: a ResNet whose depth the tolerance sets."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_STEPS = 20_000


class Step(NamedTuple):
    """From `start` to `start + length`, the solution is sum_j coefficients[j] s^j, with s from 0 to 1."""

    start: float
    length: float
    coefficients: Tensor  # [5, ...]

    def powers(self, time: Tensor) -> Tensor:
        """[B] -> [B, 5]."""
        s = (time - self.start) / self.length
        return torch.stack([torch.ones_like(s), s, s * s, s * s * s, s * s * s * s], -1)

    def at(self, time: Tensor) -> Tensor:
        """[B] -> [B, ...]."""
        return torch.tensordot(self.powers(time), self.coefficients, 1)


def integrate(
    rate: Callable[[float, Tensor], Tensor],
    state: Tensor,
    stop: float,
    *,
    tolerance: float,
    scale: Callable[[Tensor], Tensor],
    longest: float,
) -> Iterator[Step]:
    """The steps of Dormand and Prince's method for y' = rate(time, y), from time 0 to `stop`.

    None is longer than `longest`, and the error of each is at most the tolerance times scale(|y|).
    """
    from scipy.integrate import RK45

    stages, weights, errors, dense = (state.new_tensor(part) for part in (RK45.A, RK45.B, RK45.E, RK45.P.T))
    time, length, slope = 0.0, stop / 8, rate(0.0, state)
    for _ in range(_MOST_STEPS):
        length = min(length, longest, stop - time)
        last = length == stop - time
        slopes = [slope.flatten()]
        for k in range(1, 7):
            row, node = (stages[k, :k], RK45.C[k]) if k < 6 else (weights, 1.0)
            trial = torch.addmv(state.flatten(), torch.stack(slopes).T, row, alpha=length).view_as(state)
            slopes.append(rate(min(time + float(node) * length, stop), trial).flatten())
        stacked = torch.stack(slopes)
        with torch.no_grad():
            # From rest, no step across a jump in the rate has a small error beside its own result.
            size = scale(state.abs())
            reach = scale(stop * stacked.abs().amax(0).view_as(state))
            size = torch.maximum(size, scale(trial.abs())).where(size > 0, reach).clamp_min(1e-30)
            miss = (errors @ stacked).view_as(state).abs()
            error = float((miss / size).max().nan_to_num(torch.inf)) * length / tolerance
        if error <= 1:
            yield Step(
                time, length, torch.cat([state[None], (length * dense @ stacked).view(4, *state.shape)])
            )
            if last:
                return
            time, state, slope = time + length, trial, slopes[-1].view_as(state)
        length *= min(5.0, max(0.1, 0.9 * max(error, 1e-10) ** -0.2))
        if time + length / 16 == time:
            break
    raise ArithmeticError(
        f"The solution must stay finite over a time of {stop:.6g}, but after {time:.6g} "
        f"it blows up, or needs more than {_MOST_STEPS} steps. Check that G and C are positive semidefinite, "
        "or shorten the horizon."
    )
