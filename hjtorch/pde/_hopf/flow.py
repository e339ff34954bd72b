"""Flows carry initial data J = max_i (<p_i, x> - gamma_i) forward in time under some Hamiltonians.

All take points x [B, n] and times [B, N] or [1, N], one for each Hamiltonian. This module has the flow of
concave Hamiltonians, which is a net, and what the flows that search for Hopf's maximiser share.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from hjtorch._inputs.chunks import chunks
from hjtorch._inputs.functions import Function, call, trainable_tensors
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch.functional import max_plus
from hjtorch.pde._hopf.derivatives import Lagrangian, Stationary, Value, energy, mix
from hjtorch.pde._hopf.problem import HopfProblem, Maximiser, combine

# By default, the error is at most this share of the problem's size. Each flow defines that size.
RELATIVE_TOLERANCE = 1e-6
# On a large problem the flows go on towards this absolute error, but do not fail if it is out of reach.
ABSOLUTE_AIM = 1e-6

# S [B], its gradient [B, n], its derivatives in the times [B, N], and the foot [B, n]. The last two have no
# derivatives: "bounds" is S and its gap, [B, 2], and "neuron" is those and the gradient, [B, 2 + n].
Quantity = Literal["value", "momentum", "rates", "foot", "bounds", "neuron"]


def over_finite(evaluate: Callable[[Tensor, Tensor], Tensor], x: Tensor, times: Tensor) -> Tensor:
    """Evaluate at one or more finite points, with NaN for each point that is not finite."""
    times = times.double()
    if len(x) == 0:
        return evaluate(x.sum(0, keepdim=True), times.sum(0, keepdim=True))[:0]
    if (x.detach().sum() + times.detach().sum()).isfinite():
        return evaluate(x, times)
    finite = x.isfinite().all(1, keepdim=True) & times.isfinite().all(1, keepdim=True)
    result = evaluate(x.where(finite, 0), times.where(finite, 0))
    return result.where(finite.view(-1, *[1] * (result.ndim - 1)), torch.nan)


@dataclass
class Flow(ABC):
    p: Tensor  # [m, n]
    gamma: Tensor  # [m]
    hamiltonians: Sequence[Function]
    tolerance: float | None = None  # absolute, in the units of S; None for `RELATIVE_TOLERANCE`

    @abstractmethod
    def value(self, x: Tensor, times: Tensor) -> Tensor:
        """S, [B]."""

    @abstractmethod
    def momentum(self, x: Tensor, times: Tensor) -> Tensor:
        """The gradient of S, [B, n]."""

    @abstractmethod
    def velocities(self, x: Tensor, times: Tensor) -> Tensor:
        """The gradient of each Hamiltonian along the characteristic, [B, N, n]."""

    @abstractmethod
    def bounds(self, x: Tensor, times: Tensor) -> Tensor:
        """S, and how far the true solution may lie above it, [B, 2]."""

    def rates(self, x: Tensor, times: Tensor) -> Tensor:
        return -self.hamiltonians_at(self.momentum(x, times))

    def foot(self, x: Tensor, times: Tensor) -> Tensor:
        return x - (times[:, :, None] * self.velocities(x, times)).sum(1)

    def neuron(self, x: Tensor, times: Tensor) -> Tensor:
        return torch.cat([self.bounds(x, times), self.momentum(x, times).detach()], 1)

    def evaluate(self, quantity: Quantity, x: Tensor, times: Tensor) -> Tensor:
        return getattr(self, quantity)(x, times)

    def hamiltonians_at(self, momenta: Tensor) -> Tensor:
        """Each Hamiltonian at momenta [B, n], as [B, N]."""
        return torch.stack([call(h, momenta, "hamiltonian") for h in self.hamiltonians], 1)

    def _gradients(self, momenta: Tensor) -> Tensor:
        """Each Hamiltonian's gradient at momenta [B, n], as [B, N, n]."""
        return torch.stack(
            [value_and_gradient(partial(call, h, name="hamiltonian"), momenta)[1] for h in self.hamiltonians],
            1,
        )


@dataclass
class ConcaveFlow(Flow):
    """The net with theta_i = H(p_i). Hopf's objective is convex in the weights, so a vertex maximises it."""

    def __post_init__(self) -> None:
        self.theta = self.hamiltonians_at(self.p).masked_fill(self.gamma[:, None] == torch.inf, 0)

    def value(self, x: Tensor, times: Tensor) -> Tensor:
        return max_plus(x, self.p, self.gamma, t=times, theta=self.theta)

    def momentum(self, x: Tensor, times: Tensor) -> Tensor:
        value, index = max_plus(x, self.p, self.gamma, t=times, theta=self.theta, return_indices=True)
        # The product is NaN where the point is, and lets autograd find the derivative 0 in x and t.
        return self.p[index] + 0 * value[:, None]

    def velocities(self, x: Tensor, times: Tensor) -> Tensor:
        return self._gradients(self.momentum(x, times))

    def bounds(self, x: Tensor, times: Tensor) -> Tensor:
        value = self.value(x, times).detach()
        return torch.stack([value, 0 * value.abs()], 1)

    def advance(self, times: Tensor) -> tuple[Tensor, Tensor]:
        """The p and gamma of the solution at these times [N]."""
        return self.p, self.gamma + (self.theta * times.to(self.p)).sum(1)


class SearchFlow(Flow):
    """A flow that finds the maximiser for each point. Its p and gamma are float64, and gamma is finite."""

    @abstractmethod
    def maximise(self, problem: HopfProblem, x: Tensor, times: Tensor) -> Maximiser:
        """For finite x [B, n] and times [B, N] in float64, B >= 1."""

    def estimate(self, problem: HopfProblem, x: Tensor, times: Tensor) -> Tensor:
        """Only the values, which a flow may be able to find faster. Here x has any dtype."""
        return self.maximise(problem, x.double(), times.expand(len(x), -1)).value

    def value(self, x: Tensor, times: Tensor) -> Tensor:
        if self._trainable(x, times) is None:
            return over_finite(lambda x, t: self.estimate(self.problem(), x, t), x, times)
        return self._derive(
            lambda best, lagrangian, *inputs: Value.apply(lagrangian, best.value, *inputs), x, times
        )

    def momentum(self, x: Tensor, times: Tensor) -> Tensor:
        return self._derive(lambda best, _, weights, *__: mix(self.p, best.index, weights), x, times)

    def velocities(self, x: Tensor, times: Tensor) -> Tensor:
        def mean(
            best: Maximiser, lagrangian: Lagrangian, weights: Tensor, shares: Tensor, *_: Tensor
        ) -> Tensor:
            slopes = self._gradients(lagrangian.moving_probes(mix(self.p, best.index, weights)))
            return combine(shares, slopes.view(*shares.shape, -1)).view(len(shares), *slopes.shape[1:])

        return self._derive(mean, x, times)

    @torch.no_grad()
    def bounds(self, x: Tensor, times: Tensor) -> Tensor:
        return self._derive(lambda best, *_: best.bounds(), x, times)

    def problem(self) -> HopfProblem:
        return HopfProblem(
            self.p.detach(),
            self.gamma.detach(),
            partial(energy, self.hamiltonians),
            RELATIVE_TOLERANCE if self.tolerance is None else None,
        )

    def _trainable(self, x: Tensor, times: Tensor) -> list[Tensor] | None:
        """The Hamiltonians' tensors that need a gradient, or None if nothing at all needs one."""
        if not torch.is_grad_enabled():
            return None
        found = trainable_tensors(self.hamiltonians, self.p[:2], "hamiltonian")
        return found if found or any(a.requires_grad for a in (x, times, self.p, self.gamma)) else None

    def _derive(self, result: Callable[..., Tensor], x: Tensor, times: Tensor) -> Tensor:
        """result(maximiser, lagrangian, weights, shares, *data), in parts that bound the memory."""
        trainable = self._trainable(x, times)

        def whole(x: Tensor, times: Tensor) -> Tensor:
            x, times, problem = x.double(), times.expand(len(x), -1), self.problem()
            with torch.no_grad():
                best = self.maximise(problem, x.detach(), times.detach())
            parts = []
            for rows in chunks(x, best.shares.shape[1] * x.shape[1], iterative=True):
                part, data = best[rows], (x[rows], times[rows], self.p, self.gamma, *(trainable or ()))
                lagrangian = Lagrangian(
                    self.hamiltonians, trainable or (), part.index, part.probes, problem.basis
                )
                unknowns = part.weights, part.shares
                if trainable is not None:
                    unknowns = Stationary.apply(lagrangian, *unknowns, *data)
                parts.append(result(part, lagrangian, *unknowns, *data))
            return torch.cat(parts)

        return over_finite(whole, x, times)
