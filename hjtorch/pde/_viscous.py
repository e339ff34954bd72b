"""Viscous equations: Cole-Hopf nets for any initial data, and the limit of smooth layers as eps goes to 0."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from hjtorch._inputs.functions import Function, call, hold, require_unchanged
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.identify import identify
from hjtorch._inputs.points import check_positive, forward_points, in_float64
from hjtorch._inputs.settings import ModuleWithSettings
from hjtorch._inputs.tracing import eager
from hjtorch.nn import LaxOleinikHJ, LogSumExpHJ, MaxPlusHJ, ViscousHJ
from hjtorch.pde._quadrature.groups import on_lattices
from hjtorch.pde._sampling.estimate import sampled

_QUANTITIES = ("value", "momentum", "time_derivative", "laplacian")
# Without a tolerance from the user, each method aims at the first of its two, and accepts the second.
_LATTICES, _SAMPLED_VALUES, _SAMPLED_DERIVATIVES = (1e-6, 1e-5), (1e-4, 1e-2), (1e-2, 1e-2)


class ColeHopfSolution(ModuleWithSettings):
    """The solution S(x, t) that `cole_hopf` returns. x is [..., n], and t >= 0 broadcasts with [...]."""

    _restored_settings = ("eps", "tolerance", "seed")
    initial: torch.nn.Module
    eps: float
    tolerance: float | None
    seed: int = 0  # for modules that were saved whole without one

    def __init__(self, initial: Function, eps: float, tolerance: float | None = None, seed: int = 0) -> None:
        super().__init__()
        if not isinstance(seed, Integral) or not 0 <= seed < 2**63:
            raise ValueError(f"seed must be a whole number from 0 to 2^63 - 1, got {seed!r}.")
        self.initial, self.eps, self.seed = hold(initial, "initial"), check_positive(eps, "eps"), int(seed)
        self.tolerance = None if tolerance is None else check_positive(tolerance, "tolerance")

    def forward(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """S, [...]."""
        return self.estimate(x, t, "value")[0]

    def momentum(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The gradient in x, [..., n]. It solves Burgers' equation with viscosity eps / 2."""
        return self.estimate(x, t, "momentum")[0]

    def time_derivative(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The derivative in t, [...]."""
        return self.estimate(x, t, "time_derivative")[0]

    def laplacian(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The Laplacian in x, [...]."""
        return self.estimate(x, t, "laplacian")[0]

    @eager
    def estimate(self, x: Tensor, t: float | Tensor = 0.0, quantity: str = "value") -> tuple[Tensor, Tensor]:
        """The "value", "momentum", "time_derivative" or "laplacian", and an estimate of each entry's error.

        The true error rarely exceeds the estimate, but that is not proved.

        >>> solution = cole_hopf(lambda x: 2 * ((1 + x.square().sum(-1)) / 2).log(), eps=2.0)
        >>> value, error = solution.estimate(torch.zeros(100), 1.0)
        >>> round(value.item() / 2, 3), error.item() < 2e-3
        (4.59, True)
        """
        if quantity not in _QUANTITIES:
            raise ValueError(f"quantity must be one of {_QUANTITIES}, got {quantity!r}.")
        dim = x.shape[-1] if isinstance(x, Tensor) and x.ndim else 1
        points, times, shape = forward_points(x, t, max(dim, 1), None)
        points, times = in_float64(points), in_float64(times).expand(len(points), 1)[:, 0]
        finite = points.isfinite().all(1) & times.isfinite()
        invalid, initial, later = (
            mask.nonzero()[:, 0] for mask in (~finite, finite & (times == 0), finite & (times > 0))
        )
        if finite.any():
            require_unchanged(self.initial, points[finite][:2], "initial")
        start = self._at_start(quantity, points[initial], times[initial])
        nan = start.new_full((len(invalid), *start.shape[1:]), torch.nan)
        parts = [(invalid, nan, nan), (initial, start, torch.zeros_like(start))]
        for at, *integral in self._integrals(quantity, points[later], times[later]) if len(later) else ():
            rows = later[at]
            parts.append((rows, *self._with_rounding(quantity, points[rows], times[rows], *integral)))
        rows, results, errors = map(torch.cat, zip(*parts, strict=True))
        errors = errors + results.detach().abs() * torch.finfo(x.dtype).eps
        order, shape = rows.argsort(), shape + results.shape[1:]
        result, error = (each[order].to(x.dtype).to(x.device).reshape(shape) for each in (results, errors))
        return result, error

    def extra_repr(self) -> str:
        return f"eps={self.eps}, tolerance={self.tolerance}, seed={self.seed}"

    def _required_settings(self) -> dict[str, Any]:
        return {"initial": identify(self.initial, None)}

    def _integrals(self, quantity: str, x: Tensor, t: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """For groups of points: their rows, the quantity, its error, and a bound [B] on its rounding."""
        given = None if self.tolerance is None else (self.tolerance, self.tolerance)

        def by_samples(rows: Tensor, wells: Tensor) -> tuple[Tensor, ...]:
            tolerances = given or (_SAMPLED_VALUES if quantity == "value" else _SAMPLED_DERIVATIVES)
            return rows, *sampled(
                self.initial, self.eps, quantity, x[rows], t[rows], tolerances, self.seed, wells
            )

        if x.shape[1] > 3:
            yield by_samples(torch.arange(len(x), device=x.device), x.detach()[:0])
            return
        for rows, results, wells in on_lattices(self.initial, self.eps, quantity, x, t, *given or _LATTICES):
            yield by_samples(rows, wells) if results is None else (rows, *results)

    def _with_rounding(
        self, quantity: str, x: Tensor, t: Tensor, result: Tensor, error: Tensor, rounding: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The result and its whole error. At very early times the data's own derivative is more accurate."""
        error, rounding = (
            each.view(*each.shape, *[1] * (result.ndim - each.ndim)) for each in (error, rounding)
        )
        if (
            quantity != "value"
            and rounding.max() > 0.1 * (self.tolerance or _LATTICES[0]) * result.abs().max()
        ):
            start = self._at_start(quantity, x, t)
            result = start.where((start - result).abs() <= rounding, result)
        return result, (error + rounding).expand_as(result)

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


def cole_hopf(
    initial: Function, *, eps: float, tolerance: float | None = None, seed: int = 0
) -> ColeHopfSolution:
    """The solution of S_t + |grad S|^2 / 2 = (eps / 2) laplacian S with S(., 0) = initial, as a module.

    `initial` maps [..., n] to [...]. It need not be convex, and may have kinks. Each call evaluates the
    Cole-Hopf integral: on lattices for n up to 3, and where those do not reach, from weighted samples that
    depend on `seed` alone. The solution's `estimate` gives a result together with its error.

    A call raises an error if it cannot reach `tolerance`, which is relative to the result's own size, in any
    units. By default, lattices aim at 1e-6. Samples aim at 1e-4 for values, and must reach 1e-2.

    >>> solution = cole_hopf(lambda x: x.square().sum(-1) / 2, eps=0.1)
    >>> solution.momentum(torch.tensor([[3.0]]), 2.0)  # x / (1 + t)
    tensor([[1.]])
    """
    return ColeHopfSolution(initial, eps, tolerance, seed)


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
