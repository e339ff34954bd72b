"""Viscous equations: Cole-Hopf nets for any initial data, and the limit of smooth layers as eps goes to 0."""

import math
from typing import Any

import torch
from torch import Tensor

from hjtorch._inputs.functions import Function, call, hold, identify
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.points import check_positive, forward_points, in_float64
from hjtorch._inputs.settings import ModuleWithSettings
from hjtorch._inputs.tracing import eager
from hjtorch.nn import LaxOleinikHJ, LogSumExpHJ, MaxPlusHJ, ViscousHJ
from hjtorch.pde._quadrature.integrand import Integrand
from hjtorch.pde._quadrature.refinement import TooManyNodes, converged_net

# Points share a lattice if they span at most this many widths of the heat kernel, in 1, 2 and 3 dimensions.
_GROUP_WIDTHS = (512, 48, 16)


class ColeHopfSolution(ModuleWithSettings):
    """The solution S(x, t) that `cole_hopf` returns. x is [..., n], and t >= 0 broadcasts with [...]."""

    _restored_settings = ("eps", "tolerance")

    def __init__(self, initial: Function, eps: float, tolerance: float) -> None:
        super().__init__()
        self.initial = hold(initial, "initial")
        self.eps, self.tolerance = check_positive(eps, "eps"), check_positive(tolerance, "tolerance")

    def forward(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """S, [...]."""
        return self._evaluate("value", x, t)

    def momentum(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The gradient in x, [..., n]. It solves Burgers' equation with viscosity eps / 2."""
        return self._evaluate("momentum", x, t)

    def time_derivative(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The derivative in t, [...]."""
        return self._evaluate("time_derivative", x, t)

    def laplacian(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The Laplacian in x, [...]."""
        return self._evaluate("laplacian", x, t)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, tolerance={self.tolerance}"

    def _required_settings(self) -> dict[str, Any]:
        # The dimension is not known until a call, so take the first that the data accept.
        found = [identify(self.initial, dim) for dim in (1, 2, 3)]
        return {"initial": next((each for each in found if each.values is not None), found[0])}

    @eager
    def _evaluate(self, quantity: str, x: Tensor, t: float | Tensor) -> Tensor:
        dim = x.shape[-1] if isinstance(x, Tensor) and x.ndim else 1
        points, times, shape = forward_points(x, t, dim, None)
        if dim > 3:
            raise ValueError(
                f"x must have shape [..., n] with n at most 3, got {list(x.shape)}: the integral is taken "
                "on a lattice. In one dimension pass x[..., None]."
            )
        points, times = in_float64(points), in_float64(times).expand(len(points), 1)
        finite = points.isfinite().all(1) & times[:, 0].isfinite()
        started = times[:, 0] > 0
        rows = [(~finite).nonzero()[:, 0], (finite & ~started).nonzero()[:, 0]]
        start = self._at_start(quantity, points[rows[1]], times[rows[1], 0])
        parts = [start.new_full((len(rows[0]), *start.shape[1:]), torch.nan), start]
        pending = [(finite & started).nonzero()[:, 0]]
        while pending and len(at := pending.pop()):
            own, own_times = points[at], times[at]
            # A second derivative loses more to rounding, which grows with the square of the group's width.
            widths = min(_GROUP_WIDTHS[dim - 1], 512 if quantity in ("value", "momentum") else 64)
            if (half := self._half(own.detach(), own_times.detach()[:, 0], widths, 16 ** (1 / dim))) is None:
                try:
                    parts.append(self._integrate(quantity, own, own_times))
                    rows.append(at)
                    continue
                except TooManyNodes:  # Points that lie closer together need fewer nodes.
                    if (half := self._half(own.detach(), own_times.detach()[:, 0], 3, 1.5)) is None:
                        raise
            pending += [at[half], at[~half]]
        result = torch.cat(parts)[torch.cat(rows).argsort()]
        return result.to(x.dtype).to(x.device).reshape(shape + result.shape[1:])

    def _half(self, x: Tensor, t: Tensor, widths: float, ratio: float) -> Tensor | None:
        """A mask of half of the points, if their times exceed this ratio or they span more kernel widths."""
        (earliest, latest), (low, high) = t.aminmax(), x.aminmax(dim=0)
        if latest > ratio * earliest:
            return t < earliest.sqrt() * latest.sqrt()
        axis = int((high - low).argmax())
        if (high - low)[axis] > widths * math.sqrt(self.eps * earliest):
            return x[:, axis] <= (low[axis] + (high - low)[axis] / 2.001)
        return None

    def _integrate(self, quantity: str, x: Tensor, t: Tensor) -> Tensor:
        integrand = Integrand(self.initial, self.eps, x, t)
        nodes, shifts, result = converged_net(integrand, quantity, self.tolerance)
        if torch.is_grad_enabled() and (
            x.requires_grad or t.requires_grad or integrand.data(nodes[:2]).requires_grad
        ):
            result = integrand.evaluate(quantity, nodes, integrand.data(nodes) + shifts)
        if quantity == "value":
            return result
        rounding = integrand.rounding(quantity).view(-1, *[1] * (result.ndim - 1))
        if rounding.max() <= 0.1 * self.tolerance * result.abs().max():
            return result
        # At very early times a derivative's rounding error is large, and the data's own is more accurate.
        start = self._at_start(quantity, x, t[:, 0])
        return start.where((start - result).abs() <= rounding, result)

    def _at_start(self, quantity: str, x: Tensor, t: Tensor) -> Tensor:
        """The initial data and their derivatives, by autograd. They get the derivative in t, near 0, too."""
        if len(x) == 0:
            return x if quantity == "momentum" else t

        def value(x: Tensor) -> Tensor:
            return call(self.initial, x, "initial")

        def momentum(x: Tensor) -> Tensor:
            return value_and_gradient(value, x)[1]

        def laplacian(x: Tensor) -> Tensor:
            def second(k: int) -> Tensor:
                return value_and_gradient(lambda x: momentum(x)[:, k], x)[1][:, k]

            return torch.stack([second(k) for k in range(x.shape[1])]).sum(0)

        def rate(x: Tensor) -> Tensor:
            return (self.eps * laplacian(x) - momentum(x).square().sum(1)) / 2

        moving = torch.is_grad_enabled() and t.requires_grad
        if quantity == "value":
            return value(x) + t * rate(x) if moving else value(x)
        if quantity == "momentum":
            return momentum(x) + t[:, None] * value_and_gradient(rate, x)[1] if moving else momentum(x)
        return laplacian(x) if quantity == "laplacian" else rate(x)


def cole_hopf(initial: Function, *, eps: float, tolerance: float = 1e-6) -> ColeHopfSolution:
    """The solution of S_t + |grad S|^2 / 2 = (eps / 2) laplacian S with S(., 0) = initial, as a module.

    `initial` maps [..., n] to [...] for n up to 3. It need not be convex, and may have kinks. Each call
    searches for the places that carry weight in the Cole-Hopf integral, and refines lattices there until the
    result changes by less than `tolerance`. That is relative to the result's own size, in any units.
    For analytic data the result is usually exact to rounding.

    >>> solution = cole_hopf(lambda x: x.square().sum(-1) / 2, eps=0.1)
    >>> solution.momentum(torch.tensor([[3.0]]), 2.0)  # x / (1 + t)
    tensor([[1.]])
    """
    return ColeHopfSolution(initial, eps, tolerance)


def inviscid_limit(layer: LogSumExpHJ | ViscousHJ | LaxOleinikHJ) -> MaxPlusHJ | LaxOleinikHJ:
    """The layer that a smooth one tends to as eps goes to 0, with copies of its parameters.

    For m neurons it lies below a log-sum-exp layer by at most eps log m. The limit of a `ViscousHJ` is the
    viscosity solution of f_t - |grad f|^2 / 2 = 0.

    >>> smooth = ViscousHJ.from_parameters(p=torch.tensor([[-1.0], [1.0]]), gamma=torch.zeros(2), eps=0.1)
    >>> inviscid_limit(smooth)(torch.zeros(1), 1.0).item()
    0.5
    """
    if isinstance(layer, LaxOleinikHJ):
        return LaxOleinikHJ.from_parameters(u=layer.u, a=layer.a, lagrangian=layer.lagrangian)
    if not isinstance(layer, LogSumExpHJ | ViscousHJ):
        raise TypeError(
            f"layer must be a LogSumExpHJ, ViscousHJ or LaxOleinikHJ, got {type(layer).__name__}."
        )
    return MaxPlusHJ.from_parameters(p=layer.p, gamma=layer.gamma, theta=layer.theta.to(layer.p.dtype))
