"""From an equation S_t + H(grad S) = 0 with convex initial data to its viscosity solution."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from hjtorch._inputs.convexity import chords, require_convexity
from hjtorch._inputs.functions import Function, call, hold, require_autograd, require_finite
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.points import check_floating, check_positive, describe, forward_points
from hjtorch._inputs.tracing import eager, readable
from hjtorch.functional import max_plus
from hjtorch.nn import MaxPlusHJ
from hjtorch.pde._hopf.convex import ConvexFlow
from hjtorch.pde._hopf.flow import ConcaveFlow, Flow
from hjtorch.pde._hopf.one_dimension import LineFlow
from hjtorch.pde._neurons import live_neurons, require_max_plus

Convexity = Literal["convex", "concave", "neither"]
FLOWS: dict[str, Callable[..., Flow]] = {"convex": ConvexFlow, "concave": ConcaveFlow, "neither": LineFlow}


def listed(hamiltonian: Function | Sequence[Function]) -> list[Function]:
    return list(hamiltonian) if isinstance(hamiltonian, Sequence | nn.ModuleList) else [hamiltonian]


class HopfSolution(nn.Module):
    """What `Solution` and `Chain` share: initial data, and Hamiltonians that are as declared.

    `initial` is a submodule, not a copy, and nothing derived from it is kept. So it may be trained through
    the solution, as may the Hamiltonians.
    """

    def __init__(
        self,
        initial: MaxPlusHJ,
        hamiltonians: Sequence[Function],
        convexities: Sequence[str],
        tolerance: float,
    ) -> None:
        super().__init__()
        require_max_plus(initial, "initial")
        for convexity in convexities:
            if convexity not in ("convex", "concave", "neither"):
                raise ValueError(f'convexity must be "convex", "concave" or "neither", got {convexity!r}.')
            if convexity == "neither" and initial.dim > 1:
                raise ValueError(
                    f'convexity="neither" needs one dimension, but initial has {initial.dim}: there Hopf\'s '
                    "formula is a non-convex problem, whose answer cannot be certified. Use a grid solver."
                )
        if len(hamiltonians) == 0:
            raise ValueError("hamiltonian must hold at least one function, but is empty.")
        self.initial = initial
        self.hamiltonians = nn.ModuleList(hold(function, "hamiltonian") for function in hamiltonians)
        self.convexities, self.tolerance = tuple(convexities), check_positive(tolerance, "tolerance")
        self._sampled_at: Tensor | None = None
        if readable(initial.p):
            self._verify()

    def extra_repr(self) -> str:
        return f"convexity={'/'.join(self.convexities)}, tolerance={self.tolerance}"

    def _neurons(self) -> tuple[Tensor, Tensor]:
        """The live neurons in float64."""
        p, gamma = self.initial.p, self.initial.gamma
        live = live_neurons(self.initial, "initial")
        return (
            (p.double(), gamma.double()) if len(live) == len(p) else (p[live].double(), gamma[live].double())
        )

    @torch.no_grad()
    def _verify(self, theta: Tensor | None = None) -> None:
        """Sample the Hamiltonians' convexity, at first and whenever their values at the neurons change."""
        before = self._sampled_at
        if before is not None:
            theta = self._theta() if theta is None else theta
            if before.device == theta.device and torch.equal(before, theta):
                return
        p = self._neurons()[0]
        remedy = 'Declare the convexity that it has; in one dimension, "neither" takes any.'
        for function, convexity in zip(self.hamiltonians, self.convexities, strict=True):
            require_convexity(function, convexity, p, "hamiltonian", remedy, 4096 if before is None else 256)
            if convexity != "convex":
                require_autograd(function, chords(p, 64)[0], "hamiltonian")
        theta = self._theta() if theta is None else theta
        self._sampled_at = require_finite(theta, self.initial.p, "hamiltonian").detach()

    def _theta(self) -> Tensor:
        return ConcaveFlow(self.initial.p, self.initial.gamma, list(self.hamiltonians), 0.0).theta

    def _dtype(self, x: Tensor) -> torch.dtype:
        return torch.promote_types(x.dtype, self.initial.p.dtype)


class Solution(HopfSolution):
    """The viscosity solution S(x, t) that `solve` returns.

    x is [..., n] and t >= 0 a number or a tensor that broadcasts with its leading shape. With N Hamiltonians,
    t ends in N.
    """

    def __init__(
        self, initial: MaxPlusHJ, hamiltonian: Function | Sequence[Function], convexity: str, tolerance: float
    ) -> None:
        functions = listed(hamiltonian)
        several = not functions or functions[0] is not hamiltonian
        if several and convexity == "neither":
            raise ValueError(
                'convexity must be "convex" or "concave" for several Hamiltonians, got "neither". Other '
                "flows need not commute: pde.commute tells, and pde.chain runs them in a given order."
            )
        super().__init__(initial, functions, [convexity] * len(functions), tolerance)
        self.times = len(functions) if several else None

    def forward(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """S, [...]."""
        if self.convexities == ("concave",) and not self.times and isinstance(t, float | int) and t >= 0:
            initial = self.initial
            p = initial.p
            # With nothing to convert or flatten, small calls skip that cost.
            if isinstance(x, Tensor) and x.dtype == p.dtype:
                return max_plus(x, p, initial.gamma, t=t, theta=self._concave_theta(p))
        return self._evaluate(lambda flow, x, t: flow.value(x, t), x, t)

    def momentum(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The gradient in x, [..., n]: the maximiser p in Hopf's formula."""
        return self._evaluate(lambda flow, x, t: flow.momentum(x, t), x, t)

    def time_derivative(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The derivative in t, -H(p): [...], or [..., N]."""
        rates = self._evaluate(lambda flow, x, t: -flow.energies(flow.momentum(x, t)), x, t)
        return rates if self.times else rates[..., 0]

    def foot(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The ResNet block u = x - t grad H(p), [..., n]: where the characteristic through (x, t) starts.

        Then S(x, t) = J(u) + <p, x - u> - t H(p). At a kink of H, grad H is a subgradient for which it holds.
        """
        return self._evaluate(lambda flow, x, t: x - (t[:, :, None] * flow.velocities(x, t)).sum(1), x, t)

    def gap(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """How far the true solution may lie above S, [...]: the duality gap for convex H, 0 for concave."""
        return self._evaluate(lambda flow, x, t: flow.gap(x, t), x, t)

    def as_layer(self) -> MaxPlusHJ:
        """For concave H, the solution as a layer of its own, with theta_i = H(p_i) computed once."""
        if self.convexities[0] != "concave":
            raise ValueError(
                f'Only a "concave" solution is a finite net, but this is "{self.convexities[0]}".'
            )
        theta = self._net(self.initial.p.dtype).theta
        return MaxPlusHJ.from_parameters(
            p=self.initial.p, gamma=self.initial.gamma, theta=theta if self.times else theta[:, 0]
        )

    def _concave_theta(self, p: Tensor) -> Tensor:
        """H(p_i), [m]. A bare call of H is much quicker, and serves if it gives what was verified."""
        if self._sampled_at is not None and readable(p):
            try:
                theta = next(iter(self.hamiltonians))(p).view(-1)
                if theta.dtype == p.dtype and torch.equal(theta, self._sampled_at.view(-1)):
                    return theta
            except RuntimeError:  # H closes over tensors of another dtype or device.
                pass
        return self._net(p.dtype).theta[:, 0]

    def _net(self, dtype: torch.dtype) -> ConcaveFlow:
        flow = ConcaveFlow(
            self.initial.p.to(dtype), self.initial.gamma.to(dtype), list(self.hamiltonians), 0.0
        )
        if readable(flow.p):
            self._verify(flow.theta)
        return flow

    def _evaluate(
        self, quantity: Callable[[Flow, Tensor, Tensor], Tensor], x: Tensor, t: float | Tensor
    ) -> Tensor:
        x, times, shape = forward_points(x, t, self.initial.dim, self.initial.p.device, self.times)
        dtype = self._dtype(x)
        if self.convexities[0] == "concave":
            result = quantity(self._net(dtype), x.to(dtype), times.to(dtype))
        else:
            result = self._search(quantity, x, times)
        return result.to(dtype).reshape(shape + result.shape[1:])

    @eager
    def _search(self, quantity: Callable[[Flow, Tensor, Tensor], Tensor], x: Tensor, times: Tensor) -> Tensor:
        self._verify()
        return quantity(
            FLOWS[self.convexities[0]](*self._neurons(), self.hamiltonians, self.tolerance), x, times
        )


def solve(
    initial: MaxPlusHJ,
    hamiltonian: Function | Sequence[Function],
    *,
    convexity: Convexity,
    tolerance: float = 1e-6,
) -> Solution:
    """The viscosity solution of S_t + H(grad S) = 0 with S(., 0) = initial(., 0), as a module S(x, t).

    `hamiltonian` maps [..., n] to [...] in torch operations, and may have kinks. Hopf's formula

        S(x, t) = max_p <p, x> - J*(p) - t H(p)

    is evaluated according to `convexity`, which is checked by sampling:

    - "concave": exactly, by the net with theta_i = H(p_i).
    - "convex": for each point, until a duality gap proves the error to be at most `tolerance`.
    - "neither", in one dimension: by a net that is refined to `tolerance`.

    A list of N Hamiltonians, all convex or all concave, gives the solution of the multi-time system
    S_{t_k} + H_k(grad S) = 0, and t then ends in N.

    >>> absolute = MaxPlusHJ.from_parameters(p=torch.tensor([[-1.0], [1.0]]), gamma=torch.zeros(2))
    >>> huber = solve(absolute, lambda p: p.square().sum(-1) / 2, convexity="convex")
    >>> x = torch.tensor([[0.5], [3.0]])
    >>> huber(x, 1.0).tolist(), huber.momentum(x, 1.0).tolist()
    ([0.125, 2.5], [[0.5], [1.0]])
    """
    return Solution(initial, hamiltonian, convexity, tolerance)


def tangent_planes(function: Function, points: Tensor) -> MaxPlusHJ:
    """The layer max_i {J(x_i) + <grad J(x_i), x - x_i>} of a convex function J's tangent planes.

    `function` maps [..., n] to [...], and `points` is [m, n]. The layer lies below J, and touches it at the
    points. A solution from it is in error by no more than the layer is at the feet of the characteristics.

    >>> layer = tangent_planes(lambda x: x.square().sum(-1), torch.tensor([[-1.0], [0.0], [2.0]]))
    >>> layer.p.flatten().tolist(), layer.gamma.tolist()
    ([-2.0, 0.0, 4.0], [1.0, 0.0, 4.0])
    """
    check_floating(points, "points")
    if points.ndim != 2 or points.numel() == 0:
        raise ValueError(f"points must have shape [m, n] with m, n >= 1, got {list(points.shape)}.")
    x = points.detach().double()
    remedy = "For other initial data and a convex Hamiltonian, use hjtorch.nn.LaxOleinikHJ."
    require_convexity(function, "convex", x, "function", remedy, 4096)
    with torch.no_grad():
        values, p = value_and_gradient(lambda x: call(function, x, "function"), x)
    require_finite(values, x, "function")
    require_finite(p, x, "The gradient of function")
    gamma = (p * x).sum(1) - values
    excess = max_plus(x, p, gamma) - values - 1e-6 * (values.abs() + gamma.abs().mean())
    if excess.max() > 0:
        where = describe(x[int(excess.argmax())])
        raise ValueError(
            f"function must be convex, but at {where} lies below one of its tangent planes. {remedy}"
        )
    return MaxPlusHJ.from_parameters(p=p.to(points.dtype), gamma=gamma.to(points.dtype))
