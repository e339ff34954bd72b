"""The data of a control problem in float64 on the CPU: its checks, terminal forms and Hamiltonian matrix."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from hjtorch.nn._riccati.polynomials import chebyshev_nodes, interpolate, lagrange_weights
from hjtorch.nn._riccati.sampling import TimeFunction, check_shape
from hjtorch.nn._riccati.segments import Segment, find_segments

Coefficient = Tensor | Callable[[Tensor], Tensor]
COEFFICIENTS = ("A", "M", "B", "R", "C", "reference")


class Problem:
    """What one call of a `RiccatiHJ` integrates. Its tensors stay in the graph of the net's."""

    def __init__(
        self,
        terminal: Mapping[str, Tensor],
        coefficients: Mapping[str, Coefficient | None],
        horizon: float,
        breakpoints: Sequence[float],
        tolerance: float,
    ) -> None:
        self.horizon, self.breakpoints, self.tolerance = horizon, breakpoints, max(tolerance, 1e-13)
        self.G, self.a, self.b = (_finite(terminal[name], name) for name in "Gab")
        self.dim = n = self.a.shape[1]
        shapes: dict[str, tuple[int | None, ...]] = {"B": (n, None), "R": (None, None), "reference": (n,)}
        self.constants: dict[str, Tensor] = {}
        self.functions: dict[str, TimeFunction] = {}
        for name, value in coefficients.items():
            shape = shapes.get(name, (n, n))
            if callable(value):
                self.functions[name] = TimeFunction(value, name, shape)
            elif value is not None:
                self.constants[name] = _finite(check_shape(value, name, shape), name)[None]

    def at(self, times: Tensor) -> dict[str, Tensor]:
        """The given coefficients at times [U]. Each has U rows, or one if it is constant."""
        values = self.constants | {name: function(times) for name, function in self.functions.items()}
        if "R" in values:
            check_shape(values["R"][0], "R", (values["B"].shape[2],) * 2)
        values |= {name: symmetric(values[name]) for name in "MRC" if name in values}
        if "M" in values and not semidefinite(values["M"], 1e-5):
            raise _not_convex("M = B R^-1 B^T must be positive semidefinite", values["M"])
        if "R" in values and torch.linalg.cholesky_ex(values["R"].detach()).info.any():
            raise _not_convex("R must be positive definite", values["R"])
        return values

    def segments(self, to_go: float) -> list[Segment]:
        """Segments of the time to go, from 0 to `to_go`, on which the coefficients are smooth."""
        earliest = self.horizon - to_go
        edges = [
            earliest,
            *sorted({t for t in self.breakpoints if earliest < t < self.horizon}),
            self.horizon,
        ]
        found = find_segments([*self.functions.values()], edges, self.tolerance)[::-1]
        segments = [Segment(self.horizon - end, self.horizon - start, flat) for start, end, flat in found]
        segments[-1] = segments[-1]._replace(end=to_go)
        return [segment for segment in segments if segment.end > segment.start]

    @cached_property
    def centre(self) -> Tensor:
        """The origin of z: the final reference, if the costs are smaller there than at 0, and otherwise 0.

        The value is a difference of terms as large as the costs at the centre, and is rounded like them.
        """
        if "reference" not in self.constants and "reference" not in self.functions:
            return self.a.new_zeros(self.dim)
        with torch.no_grad():
            values = self.at(self.a.new_tensor([self.horizon * (1 - 1e-9)]))
            point = values["reference"][0].detach()
            running = self.horizon * (point @ values["C"][0] @ point).abs() / 2 if "C" in values else 0
            terminal = (self.G @ point / 2 + self.a) @ point + self.b
            return point * (terminal.abs().max() < self.b.abs().max() + running)

    def terminal_forms(self) -> Tensor:
        """[m, n + 1, n + 1]."""
        G = symmetric(self.G)
        a = self.a + G @ self.centre
        corner = 2 * self.b + (a + self.a) @ self.centre
        return torch.cat([torch.cat([G, a[:, :, None]], 2), torch.cat([a, corner[:, None]], 1)[:, None]], 1)


class Interval:
    """The coefficients from one time to go to another, as polynomials through `count` nodes."""

    def __init__(self, problem: Problem, start: float, end: float, count: int) -> None:
        self.start, self.end, self.nodes = start, end, chebyshev_nodes(count)
        self.tolerance = problem.tolerance
        self.values = problem.at(problem.horizon - (start + (end - start) * self.nodes))
        self.hamiltonian = _hamiltonian(self.values, problem.centre)  # [count or 1, 2 n + 2, 2 n + 2]

    def weights(self, to_go: Tensor) -> Tensor:
        """The weights [U, count] of the nodes at times to go [U]."""
        return lagrange_weights(self.nodes, (to_go - self.start) / (self.end - self.start))

    def gain(self, to_go: Tensor) -> Tensor:
        """The matrices [U or 1, l, n] that take the momentum to minus the control."""
        weights = self.weights(to_go)
        return _gain({name: interpolate(weights, self.values[name]) for name in "MBR" if name in self.values})


def symmetric(matrices: Tensor) -> Tensor:
    return (matrices + matrices.mT).mul_(0.5)


def semidefinite(matrices: Tensor, slack: float) -> bool:
    """Whether all the symmetric matrices are positive semidefinite, up to `slack` times their diagonals."""
    size = matrices.detach().diagonal(dim1=-2, dim2=-1).abs()
    size = size + 1e-15 * size.amax(-1, keepdim=True) + 1e-200
    return not torch.linalg.cholesky_ex(matrices.detach() + torch.diag_embed(slack * size)).info.any()


def _gain(values: Mapping[str, Tensor]) -> Tensor:
    if "M" in values:
        return values["M"]
    if "R" not in values:
        return values["B"].mT
    return torch.cholesky_solve(values["B"].mT, torch.linalg.cholesky(values["R"]))


def _hamiltonian(values: Mapping[str, Tensor], centre: Tensor) -> Tensor:
    """[[-A, M], [C, A^T]] in the coordinates z."""
    M = pad(values["M"] if "M" in values else symmetric(values["B"] @ _gain(values)), (0, 1, 0, 1))
    A = C = torch.zeros_like(M[:1])
    if "A" in values:
        A = pad(torch.cat([values["A"], values["A"] @ centre[:, None]], 2), (0, 0, 0, 1))
    if "C" in values:
        offset = (centre[None] - values.get("reference", 0))[:, :, None]
        error = torch.cat([torch.diag_embed(torch.ones_like(offset[:, :, 0])), offset], 2)
        C = error.mT @ values["C"] @ error  # error @ z is x - reference.
    A, M, C = torch.broadcast_tensors(A, M, C)
    return torch.cat([torch.cat([-A, M], 2), torch.cat([C, A.mT], 2)], 1)


def _finite(tensor: Tensor, name: str) -> Tensor:
    tensor = tensor.cpu().double()
    if not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite, but has NaN or inf.")
    return tensor


def _not_convex(rule: str, matrices: Tensor) -> ValueError:
    return ValueError(
        f"{rule}, but has the eigenvalue {torch.linalg.eigvalsh(matrices.detach()).min():.3g}. Otherwise the "
        "cost of a control is not convex, and has no minimum."
    )
