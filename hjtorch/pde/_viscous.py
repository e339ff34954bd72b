"""Viscous equations: Cole-Hopf nets for any initial data, and the limit of smooth layers as eps goes to 0."""

import math

import torch
from torch import Tensor, nn

from hjtorch._inputs.functions import Function, call, hold
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.points import check_positive, describe, forward_points
from hjtorch._inputs.tracing import eager
from hjtorch.nn import LaxOleinikHJ, LogSumExpHJ, MaxPlusHJ, ViscousHJ
from hjtorch.nn._lax_oleinik import cole_hopf_net

_MOST_NEURONS = 2**22
# In units of the heat kernel's width sqrt(eps t): the first lattice's spacing, and its margin.
_SPACING, _MARGIN = 0.7, 8.0
# Wells in the data are sought on this many nested lattices, each twice as wide as the last.
_SHELLS = 12
# The nodes along an axis, in 1, 2 and 3 dimensions, of those and of the lattice that seeks narrow wells.
_SHELL_NODES, _FINE_NODES = (1024, 48, 16), (8192, 96, 24)


class ColeHopfSolution(nn.Module):
    """The solution S(x, t) that `cole_hopf` returns. x is [..., n], and t >= 0 broadcasts with [...]."""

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

    @eager
    def _evaluate(self, quantity: str, x: Tensor, t: float | Tensor) -> Tensor:
        dim = x.shape[-1] if isinstance(x, Tensor) and x.ndim else 1
        points, times, shape = forward_points(x, t, dim, None)
        if dim > 3:
            raise ValueError(
                f"x must have shape [..., n] with n at most 3, got {list(x.shape)}: the net is a lattice. In "
                "one dimension pass x[..., None]; in many, give hjtorch.nn.LaxOleinikHJ samples of your own."
            )
        points, times = points.double(), times.double().expand(len(points), 1)
        finite = points.isfinite().all(1) & times[:, 0].isfinite()
        started = times[:, 0] > 0
        rows = [(~finite).nonzero()[:, 0], (finite & ~started).nonzero()[:, 0]]
        start = self._at_start(quantity, points[rows[1]], times[rows[1], 0])
        parts = [start.new_full((len(rows[0]), *start.shape[1:]), torch.nan), start]
        pending = [(finite & started).nonzero()[:, 0]]
        while pending and len(at := pending.pop()):
            own, own_times = points[at], times[at]
            if (half := self._split(quantity, own.detach(), own_times.detach()[:, 0])) is not None:
                pending += [at[half], at[~half]]
                continue
            rows.append(at)
            parts.append(self._converged(quantity, own, own_times))
        result = torch.cat(parts)[torch.cat(rows).argsort()]
        return result.to(x.dtype).reshape(shape + result.shape[1:])

    def _split(self, quantity: str, x: Tensor, t: Tensor) -> Tensor | None:
        """Half of the points, if one lattice would be too fine for the latest or too wide for the nearest."""
        earliest, latest = t.aminmax()
        if latest > 16 ** (1 / x.shape[1]) * earliest:
            return t < (earliest.sqrt() * latest.sqrt())
        low, high = x.aminmax(dim=0)
        axis = int((high - low).argmax())
        width, extent = math.sqrt(self.eps * earliest), float((high - low)[axis])
        cancels = (
            extent > 16 * width and self._rounding(quantity, extent, float(earliest), 0) > self.tolerance
        )
        if cancels or extent > (512, 48, 16)[x.shape[1] - 1] * width:
            return x[:, axis] <= (low[axis] + (high - low)[axis] / 2.001)
        return None

    def _rounding(self, quantity: str, reach: float, t: float, size: float) -> float:
        """A bound on a net's rounding error: its scores are as large as reach^2 / t, and cancel."""
        order = {"value": 0, "momentum": 1}.get(quantity, 2)
        return 2e-16 * (reach**2 / t + size) / (self.eps * t) ** (order / 2)

    def _converged(self, quantity: str, x: Tensor, t: Tensor) -> Tensor:
        """Widen the lattice until that changes nothing, then refine it until that changes nothing."""
        earliest, latest = (float(time) for time in t.detach().aminmax())
        spacing, margin = _SPACING * math.sqrt(self.eps * earliest), _MARGIN * math.sqrt(self.eps * latest)
        low, high = x.detach().aminmax(dim=0)

        def net(spacing: float, margin: float, quantity: str, every: int = 1) -> Tensor:
            neurons = self._lattice(low - margin, high + margin, spacing)
            return cole_hopf_net(quantity, x[::every], t[::every], *neurons, self.eps)

        def close(a: Tensor, b: Tensor, rounding: float) -> bool:
            return bool(((a - b).abs() <= (self.tolerance + rounding) * (1 + b.abs())).all())

        with torch.no_grad():
            u, a, distance = self._surroundings(low, high, margin)

            def well_beyond(margin: float, values: Tensor) -> bool:
                ceiling = values - self.eps * math.log(self.tolerance)
                rivals = (distance > margin) & (a + distance.square() / (2 * latest) < ceiling.max())
                if not rivals.any():
                    return False
                heights = a[rivals] + self._cell(spacing, len(low))
                return bool((cole_hopf_net("value", x, t, u[rivals], heights, self.eps) < ceiling).any())

            # Steep data and deep wells pull weight from afar. S / eps is the logarithm of the total weight.
            narrow = net(spacing, margin, "value")
            while True:
                wide = net(spacing, 2 * margin, "value")
                if close(narrow / self.eps, wide / self.eps, 1e-14) and not well_beyond(2 * margin, wide):
                    break
                narrow, margin = wide, 2 * margin
            margin *= 1.25

            # Successive lattices may all miss a narrow well, so a few points are tried on a much finer one.
            finest = (float((high - low).max()) + 2 * margin) / _FINE_NODES[len(low) - 1]
            if spacing > finest:
                every = len(x) // 32 + 1
                found, seen = net(finest, margin, "value", every), narrow[::every]
                while spacing > finest and not close(seen, found, 0):
                    spacing *= 0.618
                    seen = net(spacing, margin, "value", every)
            coarse = narrow if quantity == "value" else net(spacing, margin, quantity)
        rounding = self._rounding(
            quantity, float((high - low).max()) + margin, earliest, float(narrow.abs().max())
        )
        if rounding > max(1e-3, self.tolerance) * (1 + coarse.abs().max()):
            raise ValueError(
                f"t must be 0, or large enough that rounding leaves the {quantity}, got {earliest:.3g}."
            )
        agreed = 0
        while True:
            spacing *= 0.618  # no two lattices meet a kink of the data in the same way
            fine = net(spacing, margin, quantity)
            agreed = agreed + 1 if close(coarse, fine.detach(), rounding) else 0
            if agreed == 2 or (agreed and close(coarse, fine.detach(), rounding - 0.999 * self.tolerance)):
                return fine
            coarse = fine.detach()

    def _surroundings(self, low: Tensor, high: Tensor, margin: float) -> tuple[Tensor, Tensor, Tensor]:
        """Samples u ever farther around a box; the data there, or +inf on overflow; their distances."""
        ticks = torch.linspace(0, 1, _SHELL_NODES[len(low) - 1] + 1).to(low)
        unit = torch.cartesian_prod(*[ticks] * len(low)).view(-1, len(low))
        reach = margin * 2 ** torch.arange(2, 2 + _SHELLS).to(low)[:, None, None]
        u = (low - reach + unit * (high - low + 2 * reach)).flatten(0, 1)
        a = call(self.initial, u, "initial").nan_to_num(torch.inf, torch.inf, torch.inf)
        return u, a, (u - u.clamp(low, high)).abs().amax(1)

    def _cell(self, spacing: float, dim: int) -> float:
        """What a neuron adds to its sample of the data, to stand for one cell of a lattice."""
        return self.eps * dim * (math.log(2 * math.pi * self.eps) / 2 - math.log(spacing))

    def _lattice(self, low: Tensor, high: Tensor, spacing: float) -> tuple[Tensor, Tensor]:
        """Neurons (u, a) that make the net the trapezoidal rule for the Cole-Hopf integral."""
        first, counts = (low / spacing).floor(), ((high - low) / spacing + 3).tolist()
        if math.prod(counts) > _MOST_NEURONS:
            raise ValueError(
                f"The Cole-Hopf integral must reach a tolerance of {self.tolerance:.3g} on {_MOST_NEURONS} "
                "neurons, but does not. Either it diverges, or initial is too rough or steep for this eps "
                "and t; then pass a larger tolerance or eps."
            )
        axes = [
            (start + torch.arange(int(count)).to(low)) * spacing
            for start, count in zip(first, counts, strict=True)
        ]
        u = torch.cartesian_prod(*axes).view(-1, len(axes))
        a = call(self.initial, u, "initial")
        if not (a > -torch.inf).all():
            where = describe(u[~(a > -torch.inf)][0])
            raise ValueError(f"initial must be defined on all of space, but is NaN or -inf at {where}.")
        return u, a + self._cell(spacing, len(axes))

    def _at_start(self, quantity: str, x: Tensor, t: Tensor) -> Tensor:
        """The initial data and their derivatives, by autograd. `t` is 0, and there for its gradient."""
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

    `initial` maps [..., n] to [...] for n up to 3, and need not be convex. Each call lays Cole-Hopf
    nets on lattices about its points, and widens and refines them until the result changes by less than
    `tolerance` times (1 + its size). For analytic data it is then usually exact to rounding.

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
