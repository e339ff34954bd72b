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
    rate: Callable[[float, Tensor], Tensor], state: Tensor, start: float, stop: float, tolerance: float
) -> Iterator[Step]:
    """The steps of Dormand and Prince's method for y' = rate(time, y), from `start` to a later `stop`.

    The error of each is at most the tolerance, relative to the largest entry in each y[i].
    """
    from scipy.integrate import RK45

    stages, weights, errors, dense = (state.new_tensor(part) for part in (RK45.A, RK45.B, RK45.E, RK45.P.T))
    time, length, slope = start, (stop - start) / 8, rate(start, state)
    for _ in range(_MOST_STEPS):
        last = length >= stop - time
        length = min(length, stop - time)
        slopes = [slope.flatten()]
        for k in range(1, 7):
            row, node = (stages[k, :k], RK45.C[k]) if k < 6 else (weights, 1.0)
            trial = torch.addmv(state.flatten(), torch.stack(slopes).T, row, alpha=length).view_as(state)
            slopes.append(rate(min(time + float(node) * length, stop), trial).flatten())
        stacked = torch.stack(slopes)
        with torch.no_grad():
            size = torch.maximum(state.abs(), trial.abs()).flatten(1).amax(1).clamp_min(1e-300)
            miss = (errors @ stacked).view(len(state), -1).abs().amax(1)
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
        f"The solution must stay finite over a time of {stop - start:.6g}, but after {time - start:.6g} "
        f"it blows up, or needs more than {_MOST_STEPS} steps. Check that G and C are positive semidefinite, "
        "or shorten the horizon."
    )
