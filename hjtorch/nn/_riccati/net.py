"""`RiccatiHJ`, which integrates its Riccati equations in each call."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor, nn

from hjtorch._inputs.points import check_positive
from hjtorch._inputs.tracing import eager, readable
from hjtorch._torch_private import exporting
from hjtorch.nn._minimum import check_branches
from hjtorch.nn._riccati.integrated import IntegratedRiccatiHJ
from hjtorch.nn._riccati.paths import Trajectory, path_matrices
from hjtorch.nn._riccati.polynomials import chebyshev_nodes
from hjtorch.nn._riccati.problem import COEFFICIENTS, Coefficient, Problem
from hjtorch.nn._riccati.queries import Quantity, RiccatiQueries, answer, homogeneous
from hjtorch.nn._riccati.sampling import identify
from hjtorch.nn._riccati.source import Source
from hjtorch.nn._riccati.stages import Stage, integrate
from hjtorch.nn._riccati.table import Table, control_rows, tabulate


class RiccatiHJ(RiccatiQueries):
    """V(x, t) = min_i {x^T P_i(t) x / 2 + q_i(t)^T x + r_i(t)}, the least cost from x at a time t <= horizon.

    The state obeys x' = A x + B u, at a running cost of ((x - reference)^T C (x - reference) + u^T R u) / 2.
    At the horizon it pays min_i {x^T G_i x / 2 + a_i^T x + b_i}. With M = B R^-1 B^T and p = grad V,

        -V_t + p^T M p / 2 - p^T A x - (x - reference)^T C (x - reference) / 2 = 0.

    x [..., n] gives [...]. Each call integrates the Riccati equations in float64, to a relative error of
    about `tolerance`. `integrated()` does that once, for a module that answers in microseconds and exports.

    >>> one, zero = torch.ones(1, 1), torch.zeros(1, 1)
    >>> net = RiccatiHJ.from_parameters(G=one[None], a=zero, b=zero[0], B=one, horizon=1.0)
    >>> net(torch.tensor([2.0]), 0.0).item()  # x^2 / (2 (2 - t))
    1.0
    >>> net.control(torch.tensor([2.0]), 0.0).tolist()
    [-1.0]
    >>> net.trajectory(torch.tensor([2.0]), 0.0, samples=3).states.flatten().tolist()
    [2.0, 1.5, 1.0]
    """

    _restored_settings = ("horizon", "breakpoints", "tolerance")
    breakpoints: tuple[float, ...] = ()  # A net that hjtorch 0.1 saved whole has none of its own.

    def __init__(
        self,
        dim: int,
        neurons: int,
        *,
        horizon: float,
        A: Coefficient | None = None,
        M: Coefficient | None = None,
        B: Coefficient | None = None,
        R: Coefficient | None = None,
        C: Coefficient | None = None,
        reference: Coefficient | None = None,
        breakpoints: Iterable[float] = (),
        tolerance: float = 1e-9,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Each coefficient is a tensor, or a function of a 0-d tensor t that returns one. Pass M, or B and R.

        A, C and `reference` default to 0, and R to the identity. Pass an `nn.Parameter` to train one.
        `breakpoints` are times at which a function may jump. Without them jumps are still found, and so is
        every pulse that lasts 1/1000 of the horizon or whose ends the function compares t itself with.
        """
        super().__init__()
        if (M is None) == (B is None) or (B is None and R is not None):
            raise ValueError("The control's cost must be given once: as M, or as B and optionally R.")
        self.dim, self.neurons = dim, neurons
        self.horizon = check_positive(horizon, "horizon")
        self.tolerance = check_positive(tolerance, "tolerance")
        self.breakpoints = _check_breakpoints(breakpoints, self.horizon)
        self.G = nn.Parameter(torch.empty(neurons, dim, dim, device=device, dtype=dtype))
        self.a = nn.Parameter(torch.empty(neurons, dim, device=device, dtype=dtype))
        self.b = nn.Parameter(torch.empty(neurons, device=device, dtype=dtype))
        check_branches(G=self.G, a=self.a, b=self.b)
        for name, value in zip(COEFFICIENTS, (A, M, B, R, C, reference), strict=True):
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value.clone(memory_format=torch.contiguous_format))
            elif value is None or isinstance(value, Tensor) or callable(value):
                setattr(self, name, value)
            else:
                raise TypeError(
                    f"{name} must be a tensor or a function of t, got {type(value).__name__}. "
                    f"Use torch.as_tensor({name})."
                )
        if not self.a.is_meta:
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Make each terminal cost |x - target|^2 / 2, for a standard normal target."""
        self.G.zero_().diagonal(dim1=1, dim2=2).fill_(1)
        self.b.copy_(self.a.normal_().square().sum(1) / 2)

    @classmethod
    def from_parameters(cls, *, G: Tensor, a: Tensor, b: Tensor, **problem: Any) -> Self:
        """A net with trainable copies of G [m, n, n], a [m, n] and b [m]. See `__init__` for the rest."""
        check_branches(G=G, a=a, b=b)
        net = cls(a.shape[1], len(a), device="meta", **problem)
        net.G, net.a, net.b = (nn.Parameter(part.detach().contiguous().clone()) for part in (G, a, b))
        if readable(a):
            with torch.no_grad():  # Report bad coefficients now, not at the first call.
                net._problem().at(net.horizon * chebyshev_nodes(8))
        return net

    def forward(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """V, [...]."""
        return self.value(x, t)

    @eager
    def trajectory(self, x: Tensor, t: float | Tensor = 0.0, *, samples: int = 101) -> Trajectory:
        """The optimal paths from x [..., n] at one time t, at `samples` even times up to the horizon."""
        points, to_go, shape = self._points(x, t, self.a.device, self._workspace())
        if len(to_go) != 1 or to_go.isnan().any() or not isinstance(samples, Integral) or samples < 2:
            raise ValueError(f"trajectory needs one t and at least 2 samples, got {t!r} and {samples!r}.")
        problem, to_go = self._problem(), to_go.cpu()
        stages = integrate(problem, to_go[0])
        centre = problem.centre.to(points.device)
        z = homogeneous(points, centre)
        winners, owner = _answer_at_end("active", z, stages, to_go).unique(return_inverse=True)
        branches = winners.cpu() if len(z) else torch.zeros(1, dtype=torch.long, device="cpu")
        matrices = path_matrices(stages, to_go[0], samples, branches).to(z.device)
        order = owner.argsort()
        groups = zip(z[order].split(owner.bincount(minlength=1).tolist()), matrices.unbind(1), strict=True)
        paths = torch.cat([torch.einsum("bj,sij->bsi", *group) for group in groups])[order.argsort()]
        paths = paths.unflatten(0, shape) if shape else paths[0]
        times = self.horizon - to_go * torch.linspace(1, 0, samples, dtype=torch.float64, device="cpu")
        parts = times, paths[..., : self.dim] + centre, paths[..., self.dim + 1 :]
        return Trajectory(*(self._result(part, x) for part in parts))

    @eager
    def integrated(self, output: Quantity = "value") -> IntegratedRiccatiHJ:
        """This solution as a table over the whole horizon: a module that answers quickly, and exports.

        It has the same methods, apart from `trajectory`. Calling it gives the method that `output` names.
        """
        with torch.inference_mode(False), torch.no_grad():
            problem = self._problem()
            table = tabulate(integrate(problem, problem.b.new_tensor(self.horizon)), None, control=True)
            used = [
                tensor for function in problem.functions.values() for tensor in function.operands.values()
            ]
            used += [weight for child in self.children() for weight in child.parameters()]
            module = IntegratedRiccatiHJ(table, problem.centre, self.horizon, output, Source(self, used))
            return (module.float() if self.a.is_mps else module).to(self.a.device)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, neurons={self.neurons}, horizon={self.horizon}"

    def set_extra_state(self, state: Tensor | None) -> None:
        """Restore the horizon, the breakpoints and the tolerance."""
        super().set_extra_state(state)
        self.breakpoints = tuple(self.breakpoints)

    def _required_settings(self) -> dict[str, Any]:
        functions = {name: f for name in COEFFICIENTS if callable(f := getattr(self, name))}
        edges = 0.0, *self.breakpoints, self.horizon
        fingerprints = {name: identify(function, edges) for name, function in functions.items()}
        return {"list of functions of t": [*functions]} | fingerprints

    def _problem(self) -> Problem:
        coefficients = {name: getattr(self, name) for name in COEFFICIENTS}
        terminal = {"G": self.G, "a": self.a, "b": self.b}
        return Problem(terminal, coefficients, self.horizon, self.breakpoints, self.tolerance)

    def _workspace(self) -> Tensor:
        """An empty float64 tensor on the device where points are evaluated. MPS has no float64."""
        return torch.empty(0, dtype=torch.float64, device="cpu" if self.a.is_mps else self.a.device)

    def _result(self, result: Tensor, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, self.a.dtype) if result.is_floating_point() else result.dtype
        return result.to(dtype).to(x.device)

    def _evaluate(self, quantity: Quantity, x: Tensor, t: float | Tensor) -> Tensor:
        if exporting():
            raise NotImplementedError(
                "RiccatiHJ integrates in each call, so it cannot be exported. Export net.integrated() in its "
                'place, or net.integrated("control") for the controller.'
            )
        return self._integrate_and_evaluate(quantity, x, t)

    @eager
    def _integrate_and_evaluate(self, quantity: Quantity, x: Tensor, t: float | Tensor) -> Tensor:
        points, to_go, shape = self._points(x, t, self.a.device, self._workspace())
        problem = self._problem()
        z = homogeneous(points, problem.centre.to(points.device))
        slopes = quantity == "time_derivative"
        if len(to_go) == 1 and not slopes and not to_go.isnan().any():
            result = _answer_at_end(quantity, z, integrate(problem, to_go.cpu()[0]), to_go.cpu())
        else:
            needed = to_go.detach().cpu().nan_to_num(0).unique() if len(to_go) else problem.b.new_zeros(1)
            stages = integrate(problem, needed[-1].clamp_min(self.horizon * 2**-16))
            table = tabulate(stages, needed, control=quantity == "control")
            table = Table(*(part.to(z.device) for part in table))
            result = answer(quantity, z, table.coefficients, *table.weights(to_go, slopes=slopes))
        return self._result(result, x).reshape(shape + result.shape[1:])


def _answer_at_end(quantity: Quantity, z: Tensor, stages: list[Stage], to_go: Tensor) -> Tensor:
    """The quantity at the one time to go [1] at which the stages end. This needs no table."""
    forms = stages[-1].forms[-1]
    if quantity == "control":
        forms = control_rows(stages[-1].flows.interval.gain(to_go), forms)
    return answer(quantity, z, forms[None].to(z.device), z.new_zeros(1).long(), z.new_ones(1, 1), None)


def _check_breakpoints(breakpoints: Iterable[float], horizon: float) -> tuple[float, ...]:
    try:
        times = tuple(float(t) for t in breakpoints)
    except (TypeError, ValueError):
        raise TypeError(f"breakpoints must be a list of times, such as [0.5], got {breakpoints!r}.") from None
    # The slack admits the horizon itself, rounded to float32.
    if outside := [t for t in times if not 0 <= t <= horizon * (1 + 1e-7)]:
        raise ValueError(f"breakpoints must lie between 0 and the horizon, {horizon:g}, got {outside[0]:g}.")
    return times
