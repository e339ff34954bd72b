"""From an equation S_t + H(grad S) = 0 with convex initial data to its viscosity solution."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hjtorch._inputs.convexity import require_convexity
from hjtorch._inputs.functions import Function, hold, identify, require_autograd, require_finite
from hjtorch._inputs.points import check_positive, forward_points, in_float64
from hjtorch._inputs.regions import Hull
from hjtorch._inputs.settings import ModuleWithSettings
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


class HopfSolution(ModuleWithSettings):
    """What `Solution` and `Chain` share: initial data, and Hamiltonians whose convexity has been tested.

    `initial` is a submodule, not a copy, and nothing derived from it is kept. So it may be trained through
    the solution, as may the Hamiltonians.
    """

    _restored_settings = ("tolerance",)

    def __init__(
        self,
        initial: MaxPlusHJ,
        hamiltonians: Sequence[Function],
        convexities: Sequence[str],
        tolerance: float | None,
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
        self.convexities = tuple(convexities)
        self.tolerance = None if tolerance is None else check_positive(tolerance, "tolerance")
        self._sampled_at: Tensor | None = None
        if readable(initial.p):
            self._verify()

    def extra_repr(self) -> str:
        return f"convexity={'/'.join(self.convexities)}, tolerance={self.tolerance}"

    def _required_settings(self) -> dict[str, Any]:
        functions = {
            f"hamiltonian {k}": identify(h, self.initial.dim) for k, h in enumerate(self.hamiltonians)
        }
        return {"convexity": list(self.convexities), **functions}

    def _neurons(self) -> tuple[Tensor, Tensor]:
        """The p and gamma of the neurons that are not switched off, in float64."""
        p, gamma, live = self.initial.p, self.initial.gamma, live_neurons(self.initial, "initial")
        if len(live) < len(p):
            return in_float64(p[live]), in_float64(gamma[live])
        return in_float64(p), in_float64(gamma)

    @torch.no_grad()
    def _verify(self, theta: Tensor | None = None) -> None:
        """Test the Hamiltonians' convexity, at first and whenever their values at the neurons change."""
        before = self._sampled_at
        theta = self._theta() if theta is None and before is not None else theta
        if (
            before is not None
            and theta is not None
            and before.device == theta.device
            and torch.equal(before, theta)
        ):
            return
        hull = Hull(self._neurons()[0])
        remedy = 'Declare the convexity that it has; in one dimension, "neither" takes any.'
        for function, convexity in zip(self.hamiltonians, self.convexities, strict=True):
            # Training changes the values at every step, so the search is then a shorter one.
            rounds = 3 if before is None else 1
            if not require_convexity(function, convexity, hull, "hamiltonian", remedy, rounds=rounds):
                require_autograd(function, hull.chords(16)[0], "hamiltonian")
        theta = self._theta() if theta is None else theta
        self._sampled_at = require_finite(theta, self.initial.p, "hamiltonian").detach()

    def _theta(self) -> Tensor:
        return ConcaveFlow(self.initial.p, self.initial.gamma, list(self.hamiltonians)).theta

    def _dtype(self, x: Tensor) -> torch.dtype:
        return torch.promote_types(x.dtype, self.initial.p.dtype)


class Solution(HopfSolution):
    """The viscosity solution S(x, t) that `solve` returns.

    x is [..., n] and t >= 0 a number or a tensor that broadcasts with its leading shape. With N Hamiltonians,
    t ends in N.
    """

    def __init__(
        self,
        initial: MaxPlusHJ,
        hamiltonian: Function | Sequence[Function],
        convexity: str,
        tolerance: float | None,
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
            # For few points, converting and flattening would cost more than the layer does.
            if isinstance(x, Tensor) and x.dtype == p.dtype:
                return max_plus(x, p, initial.gamma, t=t, theta=self._concave_theta(p))
        return self._evaluate(lambda flow, x, t: flow.value(x, t), x, t)

    def momentum(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The gradient in x, [..., n]: the maximiser p in Hopf's formula."""
        return self._evaluate(lambda flow, x, t: flow.momentum(x, t), x, t)

    def time_derivative(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The derivative in t, -H(p): [...], or [..., N]."""
        rates = self._evaluate(lambda flow, x, t: -flow.hamiltonians_at(flow.momentum(x, t)), x, t)
        return rates if self.times else rates[..., 0]

    def foot(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The ResNet block u = x - t grad H(p), [..., n]: where the characteristic through (x, t) starts.

        Then S(x, t) = J(u) + <p, x - u> - t H(p). At a kink of H, grad H is a subgradient for which it holds.
        """
        return self._evaluate(lambda flow, x, t: x - (t[:, :, None] * flow.velocities(x, t)).sum(1), x, t)

    def gap(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """How far the true solution may lie above S, [...]: the duality gap for convex H, 0 for concave."""
        return self._evaluate(lambda flow, x, t: flow.gap(x, t), x, t)

    @torch.no_grad()
    def as_layer(self, x: Tensor | None = None, t: float | Tensor = 0.0) -> MaxPlusHJ:
        """A `MaxPlusHJ` that does not call H, and so can be exported.

        For concave H, call it with no points: it is then the solution itself, with theta_i = H(p_i). For any
        H, pass points x [..., n] and their times. The layer then has a neuron for each, equals S at them to
        within the gap, and lies below S everywhere else.
        """
        if x is not None:
            x, times, _ = forward_points(x, t, self.initial.dim, self.initial.p.device, self.times)
            parts = self._evaluate(_tangent_neurons, x, times if self.times else times[:, 0])
            p, gamma, theta = parts.split([self.initial.dim, 1, self.times or 1], 1)
            return MaxPlusHJ.from_parameters(
                p=p, gamma=gamma[:, 0], theta=theta if self.times else theta[:, 0]
            )
        if self.convexities[0] != "concave":
            raise ValueError(
                f'Only a "concave" solution is a finite net, but this is "{self.convexities[0]}". Pass '
                "points, as in as_layer(x, t), for a net that equals it at those points."
            )
        theta = self._net(self.initial.p.dtype).theta
        return MaxPlusHJ.from_parameters(
            p=self.initial.p, gamma=self.initial.gamma, theta=theta if self.times else theta[:, 0]
        )

    def _concave_theta(self, p: Tensor) -> Tensor:
        """H(p_i), [m]. Calling H directly is much quicker, and is enough if it gives the verified values."""
        if self._sampled_at is not None and readable(p):
            try:
                theta = next(iter(self.hamiltonians))(p).view(-1)
                if theta.dtype == p.dtype and torch.equal(theta, self._sampled_at.view(-1)):
                    return theta
            except RuntimeError:  # H closes over tensors of another dtype or device.
                pass
        return self._net(p.dtype).theta[:, 0]

    def _net(self, dtype: torch.dtype) -> ConcaveFlow:
        flow = ConcaveFlow(self.initial.p.to(dtype), self.initial.gamma.to(dtype), list(self.hamiltonians))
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
        return result.to(dtype).to(x.device).reshape(shape + result.shape[1:])

    @eager
    def _search(self, quantity: Callable[[Flow, Tensor, Tensor], Tensor], x: Tensor, times: Tensor) -> Tensor:
        self._verify()
        return quantity(
            FLOWS[self.convexities[0]](*self._neurons(), self.hamiltonians, self.tolerance),
            x.cpu() if x.is_mps else x,
            in_float64(times),
        )


def _tangent_neurons(flow: Flow, x: Tensor, times: Tensor) -> Tensor:
    """For each point, the (p, gamma, theta) of the neuron that touches S there: [B, n + 1 + N]."""
    p = flow.momentum(x, times)
    theta = flow.hamiltonians_at(p)
    gamma = (p * x).sum(1) - (times * theta).sum(1) - flow.value(x, times)
    return torch.column_stack([p, gamma, theta])


def solve(
    initial: MaxPlusHJ,
    hamiltonian: Function | Sequence[Function],
    *,
    convexity: Convexity,
    tolerance: float | None = None,
) -> Solution:
    """The viscosity solution of S_t + H(grad S) = 0 with S(., 0) = initial(., 0), as a module S(x, t).

    `hamiltonian` is a function of the momentum alone, and not of x or t. It maps [..., n] to [...] in torch
    operations, and may have kinks. Hopf's formula

        S(x, t) = max_p <p, x> - J*(p) - t H(p)

    is evaluated according to `convexity`. H is refused if a search finds that it does not have it.

    - "concave": exactly, by the net with theta_i = H(p_i).
    - "convex": for each point, until a duality gap bounds the error by the tolerance.
    - "neither", in one dimension: by a net that is refined to the tolerance.

    By default the tolerance is 1e-6 of the problem's own size, in any units. A number is an absolute one.

    A list of N Hamiltonians, all convex or all concave, gives the solution of the multi-time system
    S_{t_k} + H_k(grad S) = 0, and t then ends in N.

    >>> absolute = MaxPlusHJ.from_parameters(p=torch.tensor([[-1.0], [1.0]]), gamma=torch.zeros(2))
    >>> huber = solve(absolute, lambda p: p.square().sum(-1) / 2, convexity="convex")
    >>> x = torch.tensor([[0.5], [3.0]])
    >>> huber(x, 1.0).tolist(), huber.momentum(x, 1.0).tolist()
    ([0.125, 2.5], [[0.5], [1.0]])
    """
    return Solution(initial, hamiltonian, convexity, tolerance)
