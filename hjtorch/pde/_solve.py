"""From an equation S_t + H(grad S) = 0 with convex initial data to its viscosity solution."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hjtorch import convex
from hjtorch._inputs.convexity import require_convexity
from hjtorch._inputs.functions import (
    Function,
    hold,
    require_autograd,
    require_finite,
)
from hjtorch._inputs.identify import identify
from hjtorch._inputs.points import check_floating, check_positive, forward_points, in_float64
from hjtorch._inputs.regions import Hull
from hjtorch._inputs.settings import ModuleWithSettings
from hjtorch._inputs.tracing import eager, readable
from hjtorch._torch_private import forward_mode_active
from hjtorch._unaltered import require_unaltered
from hjtorch.functional import max_plus
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ, ViscousHJ
from hjtorch.pde._hopf.flow import ConcaveFlow, Quantity
from hjtorch.pde._neurons import live_parameters, require_one_head
from hjtorch.pde._routes import DECLARE, NEEDS_A_LINE, Equation, Route, least, sharing_solves

Convexity = Literal["convex", "concave", "neither"]
_WITH_DIM = MaxPlusHJ, LogSumExpHJ, ViscousHJ, convex.ConvexFunction, convex.Union


def listed(hamiltonian: Function | Sequence[Function]) -> list[Function]:
    return list(hamiltonian) if isinstance(hamiltonian, Sequence | nn.ModuleList) else [hamiltonian]


class HopfSolution(ModuleWithSettings):
    """What `Solution` and `Chain` share: initial data, and Hamiltonians whose convexity is tested.

    `initial` is a submodule, not a copy, and nothing derived from it is used once it has changed. So it may
    be trained through the solution, as may the Hamiltonians.
    """

    initial: Any
    _restored_settings = ("tolerance",)

    def __init__(
        self,
        initial: Function,
        hamiltonians: Sequence[Function],
        convexities: Sequence[str],
        tolerance: float | None,
    ) -> None:
        super().__init__()
        if isinstance(initial, MaxPlusHJ | LogSumExpHJ | ViscousHJ):
            require_one_head(initial, "initial")
        if len(hamiltonians) == 0:
            raise ValueError("hamiltonian must hold at least one function, but is empty.")
        self.initial = hold(initial, "initial")
        self.hamiltonians = nn.ModuleList(hold(function, "hamiltonian") for function in hamiltonians)
        self.convexities = tuple(convexities)
        self.tolerance = None if tolerance is None else check_positive(tolerance, "tolerance")
        dims = {each.dim for each in (initial, *hamiltonians) if isinstance(each, _WITH_DIM) and each.dim}
        if len(dims) > 1:
            raise ValueError(f"initial and hamiltonian must have one dimension, but have {sorted(dims)}.")
        self._dim: int | None = dims.pop() if dims else None
        for convexity in convexities:
            if convexity not in ("convex", "concave", "neither"):
                raise ValueError(f'convexity must be "convex", "concave" or "neither", got {convexity!r}.')
            if convexity == "neither" and (self._dim or 1) > 1:
                raise ValueError(NEEDS_A_LINE.format(self._dim))
        self._sampled_at: Tensor | None = None
        if isinstance(initial, MaxPlusHJ) and readable(initial.p):
            self._verify()

    def extra_repr(self) -> str:
        return f"convexity={'/'.join(self.convexities)}, tolerance={self.tolerance}"

    def _required_settings(self) -> dict[str, Any]:
        is_layer = isinstance(self.initial, MaxPlusHJ)
        dim = self.initial.dim if is_layer else self._dim
        functions = {f"hamiltonian {k}": identify(h, dim) for k, h in enumerate(self.hamiltonians)}
        data = {} if is_layer else {"initial": identify(self.initial, dim)}
        return {"convexity": list(self.convexities), **functions, **data}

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
        hull = Hull(live_parameters(self.initial, "initial")[0])
        for function, convexity in zip(self.hamiltonians, self.convexities, strict=True):
            # Training changes the values at every step, so the search is then a shorter one.
            rounds = 3 if before is None else 1
            if not require_convexity(function, convexity, hull, "hamiltonian", DECLARE, rounds=rounds):
                require_autograd(function, hull.chords(16)[0], "hamiltonian")
        theta = self._theta() if theta is None else theta
        self._sampled_at = require_finite(theta, self.initial.p, "hamiltonian").detach()

    def _theta(self) -> Tensor:
        return ConcaveFlow(self.initial.p, self.initial.gamma, list(self.hamiltonians)).theta

    def _dtype(self, x: Tensor) -> torch.dtype:
        initial = self.initial
        return torch.promote_types(x.dtype, initial.p.dtype) if isinstance(initial, MaxPlusHJ) else x.dtype


class Solution(HopfSolution):
    """The viscosity solution S(x, t) that `solve` returns.

    x is [..., n] and t >= 0 a number or a tensor that broadcasts with its leading shape. With N Hamiltonians,
    t ends in N.
    """

    _routes: Sequence[Route] = ()  # One for each convex part of the data. They are neither saved nor copied.

    def __init__(
        self,
        initial: Function,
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
        if isinstance(initial, convex.Union) and convexity != "convex":
            raise ValueError(
                f'convexity must be "convex" if initial is a union, got "{convexity}". Only then is the '
                "solution from a minimum the minimum of the solutions. Solve for each part alone, or use a "
                "grid solver."
            )
        tensors = list(chain(self.parameters(), self.buffers()))
        if self._dim and not isinstance(initial, MaxPlusHJ) and all(map(readable, tensors)):
            # With no points, this only chooses the method, and so refuses at once a pair that has none.
            self.gap(torch.zeros(0, self._dim, device=tensors[0].device if tensors else None))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_routes"}

    def forward(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """S, [...]."""
        if self.convexities == ("concave",) and not self.times and isinstance(t, float | int) and t >= 0:
            initial = self.initial
            # For few points, converting and flattening would cost more than the layer does.
            if isinstance(initial, MaxPlusHJ) and isinstance(x, Tensor) and x.dtype == initial.p.dtype:
                require_unaltered(initial, x, "initial")
                p = initial.p
                return max_plus(x, p, initial.gamma, t=t, theta=self._concave_theta(p))
        return self._evaluate("value", x, t)

    def momentum(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The gradient in x, [..., n]: the maximiser p in Hopf's formula."""
        return self._evaluate("momentum", x, t)

    def time_derivative(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The derivative in t, -H(p): [...], or [..., N]."""
        rates = self._evaluate("rates", x, t)
        return rates if self.times else rates[..., 0]

    def foot(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The ResNet block u = x - t grad H(p), [..., n]: where the characteristic through (x, t) starts.

        Then S(x, t) = J(u) + <p, x - u> - t H(p). At a kink of H, grad H is a subgradient for which it holds.
        """
        return self._evaluate("foot", x, t)

    def gap(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """A proved bound on the error of S, [...]: the duality gap, and an allowance for rounding."""
        value, gap = self._evaluate("bounds", x, t, wide=True).unbind(-1)
        if isinstance(self.initial, MaxPlusHJ):
            return gap.to(self._dtype(x)).to(x.device)
        eps = torch.finfo(x.dtype).eps  # S is rounded to the dtype of x, and so is this.
        return ((gap + eps * value.abs()) * (1 + eps)).to(x.dtype).to(x.device)

    @torch.no_grad()
    def as_layer(self, x: Tensor | None = None, t: float | Tensor = 0.0) -> MaxPlusHJ:
        """A `MaxPlusHJ` that does not call H, and so can be exported.

        For a `MaxPlusHJ` and concave H, call it with no points: it is then the solution itself, with theta_i
        = H(p_i). Otherwise pass points x [..., n] and their times. The layer then has a neuron for each,
        equals S at them to within the gap, and lies below S everywhere else.
        """
        if isinstance(self.initial, convex.Union):
            raise ValueError(
                "The solution from a union is not convex, as a MaxPlusHJ is. Solve for each of "
                "initial.parts, and take the minimum of their layers."
            )
        require_unaltered(self.initial, torch.empty(0), "initial")
        if x is not None:
            points, times, _ = self._points(x, t)
            value, _, p = self._flow("neuron", in_float64(points), times).tensor_split([1, 2], 1)
            theta = ConcaveFlow(p, value[:, 0], list(self.hamiltonians)).theta
            gamma = (p * points.to(p)).sum(1) - (times.to(p) * theta).sum(1) - value[:, 0]
            p, gamma, theta = (a.to(self._dtype(x)).to(x.device) for a in (p, gamma, theta))
        elif self.convexities[0] == "concave" and isinstance(self.initial, MaxPlusHJ):
            p, gamma, theta = self.initial.p, self.initial.gamma, self._net(self.initial.p.dtype).theta
        else:
            raise ValueError(
                f'Only a "concave" solution from a MaxPlusHJ is a finite net, but this is '
                f'"{self.convexities[0]}", from a {type(self.initial).__name__}. Pass points, as in '
                "as_layer(x, t), for a net that equals it at those points."
            )
        return MaxPlusHJ.from_parameters(p=p, gamma=gamma, theta=theta if self.times else theta[:, 0])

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

    def _points(self, x: Tensor, t: float | Tensor) -> tuple[Tensor, Tensor, torch.Size]:
        if isinstance(initial := self.initial, MaxPlusHJ):
            return forward_points(x, t, initial.dim, initial.p.device, self.times)
        check_floating(x, "x")
        return forward_points(x, t, self._dim or (x.ndim and x.shape[-1]) or 1, None, self.times)

    def _evaluate(self, quantity: Quantity, x: Tensor, t: float | Tensor, wide: bool = False) -> Tensor:
        """The quantity in the shape of the points. With `wide`, it stays in float64."""
        if not wide and self._is_simple(x, t):
            require_unaltered(self.initial, x, "initial")
            (route,), (hamiltonian,) = self._routes, self.hamiltonians
            if (result := route.directly(self.initial, hamiltonian, quantity, x, t)) is not None:  # type: ignore[arg-type]
                return result
        points, times, shape = self._points(x, t)
        require_unaltered(self.initial, points, "initial")
        dtype = self._dtype(x)
        result = self._flow(quantity, in_float64(points) if wide or x.is_mps else points.to(dtype), times)
        result = result if wide else result.to(dtype).to(x.device)
        return result if len(shape) == 1 else result.reshape(shape + result.shape[1:])

    def _is_simple(self, x: Tensor, t: float | Tensor) -> bool:
        """Whether a call needs no conversion. For one point, converting would cost more than solving does."""
        return (
            isinstance(t, (float, int)) and t >= 0 and type(x) is Tensor and x.is_cpu and x.ndim > 0
            and readable(x) and not forward_mode_active()
            and len(self._routes) == 1 and not self.times and self.tolerance is None
            and (x.dtype is torch.float64 or x.dtype is torch.float32 is self._dtype(x))
        )  # fmt: skip

    def _flow(self, quantity: Quantity, x: Tensor, times: Tensor) -> Tensor:
        if self.convexities[0] == "concave" and isinstance(self.initial, MaxPlusHJ):
            return self._net(x.dtype).evaluate(quantity, x, times.to(x))
        return self._search(quantity, x, times)

    @eager
    def _search(self, quantity: Quantity, x: Tensor, times: Tensor) -> Tensor:
        initial, rest = self.initial, (list(self.hamiltonians), self.convexities[0], self.tolerance)
        parts = [
            Equation(part, *rest)
            for part in (initial.parts if isinstance(initial, convex.Union) else [initial])
        ]
        if len(routes := self._routes) != len(parts):
            routes = self._routes = [Route() for _ in parts]
        times = in_float64(times)
        if len(parts) > 1:
            return least(routes, parts, quantity, x, times)
        if (
            self.tolerance
            and len(times) == 1
            and quantity in ("value", "bounds")
            and self.convexities[0] == "convex"
        ):
            return sharing_solves(routes[0], parts[0], quantity, x, times)
        return routes[0].evaluate(parts[0], quantity, x, times)


def solve(
    initial: Function,
    hamiltonian: Function | Sequence[Function],
    *,
    convexity: Convexity,
    tolerance: float | None = None,
) -> Solution:
    """The viscosity solution of S_t + H(grad S) = 0 with S(., 0) = initial, as a module S(x, t).

    `initial` is a norm, a set or a union from `hjtorch.convex`, a `MaxPlusHJ` or `LogSumExpHJ` at t = 0, or
    any convex function. `hamiltonian` is a function of the momentum alone, and not of x or t. Both map [...,
    n] to [...] in torch operations, and may have kinks. Hopf's formula

        S(x, t) = max_p <p, x> - J*(p) - t H(p)

    is evaluated according to the `convexity` of H. A function is refused if a search finds that it lacks its
    own.

    - "convex": for each point, until a duality gap bounds the error by the tolerance.
    - "concave": exactly, for polyhedral data, and for other data with some norms as -H.
    - "neither", for polyhedral data in one dimension: by a net that is refined to the tolerance.

    By default the tolerance is 1e-6 of the problem's own size, in any units. A number is an absolute one.
    Where J and H are both norms, squared norms or sets, the answer is exact up to rounding.

    A list of N Hamiltonians, all convex or all concave, gives the solution of the multi-time system
    S_{t_k} + H_k(grad S) = 0, and t then ends in N.

    >>> from hjtorch import convex
    >>> front = solve(convex.Ball(torch.zeros(12), 1.0), convex.Norm(2), convexity="convex")
    >>> x = 4 * torch.eye(12)[0]
    >>> front(x, 2.0).item(), front.foot(x, 2.0)[0].item()  # The radius is 3 at t = 2.
    (1.0, 2.0)
    >>> huber = solve(lambda x: x.abs().sum(-1), lambda p: p.square().sum(-1) / 2, convexity="convex")
    >>> huber(torch.tensor([[0.5], [3.0]]), 1.0).tolist()
    [0.125, 2.5]
    """
    return Solution(initial, hamiltonian, convexity, tolerance)
