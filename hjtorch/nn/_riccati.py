"""The Riccati net of Darbon, Dower and Meng (2023), for optimal control with a min-plus terminal cost.

In the coordinates z = (x, 1), each branch is a quadratic form z^T Q z / 2 with Q = [[P, q], [q^T, 2 r]],
and the equations for P, q and r are one matrix Riccati equation for Q.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hjtorch._inputs.functions import ConvertTensors
from hjtorch._inputs.points import check_positive, flatten_points
from hjtorch._inputs.tracing import eager, readable
from hjtorch.nn._minimum import check_branches, lowest_branch
from hjtorch.nn._runge_kutta import Step, integrate

Coefficient = Tensor | Callable[[Tensor], Tensor]

# Where coefficients vary, the longest step as a share of the horizon. A longer one could pass over a pulse.
_LONGEST = 0.032


class Trajectory(NamedTuple):
    """Optimal paths at S times."""

    times: Tensor  # [S]
    states: Tensor  # [..., S, n]
    controls: Tensor  # [..., S, l], or without B the velocity -M p that the control adds, [..., S, n]


class RiccatiHJ(nn.Module):
    """V(x, t) = min_i {x^T P_i(t) x / 2 + q_i(t)^T x + r_i(t)}, the least cost from x at a time t <= horizon.

    The state obeys x' = A x + B u, at a running cost of ((x - reference)^T C (x - reference) + u^T R u) / 2.
    At the horizon it pays min_i {x^T G_i x / 2 + a_i^T x + b_i}. With M = B R^-1 B^T and p = grad V,

        -V_t + p^T M p / 2 - p^T A x - (x - reference)^T C (x - reference) / 2 = 0.

    Each call integrates the Riccati equations in float64, by Runge-Kutta steps with a relative error of
    `tolerance`. They sample a coefficient that varies at least every 1/60 of the horizon. x [..., n]
    gives [...].

    >>> one, zero = torch.ones(1, 1), torch.zeros(1, 1)
    >>> net = RiccatiHJ.from_parameters(G=one[None], a=zero, b=zero[0], M=one, horizon=1.0)
    >>> round(net(torch.tensor([2.0]), 0.0).item(), 6)  # x^2 / (2 (2 - t))
    1.0
    >>> net.trajectory(torch.tensor([2.0]), 0.0, samples=3).states.flatten().tolist()
    [2.0, 1.5, 1.0]
    """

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
        tolerance: float = 1e-9,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Each coefficient is a tensor, or a function of a 0-d tensor t that returns one. Pass M, or B and R.

        A, C and `reference` default to 0, and R to the identity. Pass an `nn.Parameter` to train one.
        """
        super().__init__()
        if (M is None) == (B is None) or (B is None and R is not None):
            raise ValueError("The control's cost must be given once: as M, or as B and optionally R.")
        self.dim, self.neurons = dim, neurons
        self.horizon, self.tolerance = (
            check_positive(horizon, "horizon"),
            check_positive(tolerance, "tolerance"),
        )
        self.G = nn.Parameter(torch.empty(neurons, dim, dim, device=device, dtype=dtype))
        self.a = nn.Parameter(torch.empty(neurons, dim, device=device, dtype=dtype))
        self.b = nn.Parameter(torch.empty(neurons, device=device, dtype=dtype))
        check_branches(G=self.G, a=self.a, b=self.b)
        for name, value in {"A": A, "M": M, "B": B, "R": R, "C": C, "reference": reference}.items():
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value.clone())
            elif value is None or isinstance(value, Tensor) or callable(value):
                setattr(self, name, value)
            else:
                raise TypeError(f"{name} must be a tensor or a function of t, got {type(value).__name__}.")
        if not self.a.is_meta:
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Unit bowls about random targets."""
        self.G.zero_().diagonal(dim1=1, dim2=2).fill_(1)
        self.b.copy_(self.a.normal_().square().sum(1) / 2)

    @classmethod
    def from_parameters(cls, *, G: Tensor, a: Tensor, b: Tensor, **problem: Any) -> Self:
        """A net with trainable copies of G [m, n, n], a [m, n] and b [m]. See `__init__` for the rest."""
        check_branches(G=G, a=a, b=b)
        net = cls(a.shape[1], len(a), device="meta", **problem)
        net.G, net.a, net.b = (nn.Parameter(part.detach().clone()) for part in (G, a, b))
        if readable(a):
            net._check_problem()
        return net

    def forward(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """V, [...]."""
        return self._evaluate(lambda z, product, *_: (z * product).sum(1) / 2, x, t)

    def momentum(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The gradient in x, P_k x + q_k for the lowest branch k: [..., n]."""
        return self._evaluate(lambda z, product, *_: product[:, :-1], x, t)

    def time_derivative(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The derivative in t, [...]."""
        return self._evaluate(lambda z, _, rate, index: -(z * rate).sum(1) / 2, x, t)

    def active(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The index of the lowest branch, [...]: the terminal cost that the optimal path pays."""
        return self._evaluate(lambda z, product, rate, index: index, x, t)

    @eager
    def trajectory(self, x: Tensor, t: float | Tensor = 0.0, *, samples: int = 101) -> Trajectory:
        """The optimal paths from x [..., n] at one time t, at `samples` even times up to the horizon."""
        z, time, shape = self._points(x, t)
        if len(time) != 1 or not isinstance(samples, int) or samples < 2:
            raise ValueError(
                f"trajectory needs one t and at least 2 samples, got {len(time)} and {samples!r}."
            )
        steps = self._solve(time)
        starts, start = [step.start for step in steps], float(time.detach())
        index = self._branches(steps, z, time)[-1]
        winners, owner = index.unique(return_inverse=True)

        # Integrating over the share of the time that is left keeps t in the graph.
        def motion(share: float, z: Tensor) -> tuple[Tensor, Tensor]:
            now = time[0] + share * (self.horizon - time[0])
            step = steps[max(0, bisect_right(starts, (1 - share) * (self.horizon - start)) - 1)]
            forms = step._replace(coefficients=step.coefficients[:, winners]).at(self.horizon - now[None])[0]
            momentum = (z @ forms)[owner, torch.arange(len(z), device=z.device)]
            drift, steering, _, gain = self._matrices(now)
            return z @ drift.T - momentum @ steering, -momentum[:, :-1] @ gain.T

        shares = torch.linspace(0, 1, samples, dtype=torch.float64)
        states, pending = [], shares
        for step in integrate(
            lambda share, z: (self.horizon - time) * motion(share, z)[0],
            z,
            1.0,
            tolerance=self.tolerance,
            scale=lambda z: z.amax(1, keepdim=True),
            longest=_LONGEST if self._varying() else 1.0,
        ):
            reached = int((pending <= step.start + step.length + 1e-15).sum())
            states.append(step.at(pending[:reached].to(z.device)))
            pending = pending[reached:]
        path = torch.cat(states)
        controls = torch.stack([motion(share, z)[1] for share, z in zip(shares.tolist(), path, strict=True)])
        dtype = torch.promote_types(x.dtype, self.a.dtype)
        parts = (a.transpose(0, 1).reshape(*shape, samples, a.shape[2]) for a in (path[:, :, :-1], controls))
        times = time + shares.to(z.device) * (self.horizon - time)
        return Trajectory(*(part.to(dtype) for part in (times, *parts)))

    def extra_repr(self) -> str:
        return f"dim={self.dim}, neurons={self.neurons}, horizon={self.horizon}"

    def _varying(self) -> bool:
        return any(callable(getattr(self, name)) for name in (*"AMBRC", "reference"))

    def _coefficient(self, name: str, t: Tensor, *shape: int | None) -> Tensor | None:
        value = getattr(self, name)
        if callable(value):
            with ConvertTensors(t):
                value = value(t)
        if value is None:
            return None
        if (
            not isinstance(value, Tensor)
            or value.ndim != len(shape)
            or any(size not in (None, found) for size, found in zip(shape, value.shape, strict=True))
        ):
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"{name} must be a tensor of shape {[size or 'l' for size in shape]}, got {found}."
            )
        return value.to(self.a.device, torch.float64)

    def _matrices(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A, M and C at time t in the coordinates z, and the gain from the momentum to minus the control."""
        n, t = self.dim, t.to(self.a.device)
        drift, steering, cost = (self._coefficient(name, t, n, n) for name in "AMC")
        if steering is None:
            inputs = self._coefficient("B", t, n, None)
            assert inputs is not None
            price = self._coefficient("R", t, inputs.shape[1], inputs.shape[1])
            gain = inputs.T if price is None else torch.linalg.solve((price + price.T) / 2, inputs.T)
            steering = inputs @ gain
        else:
            gain = steering = (steering + steering.T) / 2
        steering = pad(steering, (0, 1, 0, 1))
        drift, cost = (
            torch.zeros_like(steering) if a is None else pad(a, (0, 1, 0, 1)) for a in (drift, cost)
        )
        reference = self._coefficient("reference", t, n)
        if reference is not None:
            shift = torch.eye(n + 1).to(cost) - pad(reference[:, None], (n, 0, 0, 1))
            cost = shift.T @ cost @ shift
        return drift, steering, cost, gain

    @torch.no_grad()
    def _check_problem(self) -> None:
        count = 9 if any(callable(getattr(self, name)) for name in "MR") else 1
        times = torch.linspace(0, self.horizon, count, dtype=torch.float64)
        values = torch.linalg.eigvalsh(torch.stack([self._matrices(t)[1] for t in times]))
        if not values.min() >= -1e-6 * values.abs().max():
            raise ValueError(
                f"M = B R^-1 B^T must be positive semidefinite, but has the eigenvalue {values.min():.3g}. "
                "Otherwise the Hamiltonian is not convex, and a minimum of solutions is no solution."
            )

    def _points(self, x: Tensor, t: float | Tensor) -> tuple[Tensor, Tensor, torch.Size]:
        rule = f"t must lie between 0 and the horizon, {self.horizon:g}, got {{:.6g}}."
        x, t, shape = flatten_points(
            x, t, self.dim, self.a.device, lambda t: (t >= 0) & (t <= self.horizon), rule
        )
        return pad(x.double(), (0, 1), value=1), t[:, 0].double(), shape

    def _solve(self, t: Tensor) -> list[Step]:
        """The forms Q [m, n + 1, n + 1], over the time to go, from 0 to that of the earliest t."""
        self._check_problem()
        varying = self._varying()
        fixed = self._matrices(torch.tensor(self.horizon, dtype=torch.float64))

        def rate(to_go: float, forms: Tensor) -> Tensor:
            now = torch.tensor(self.horizon - to_go, dtype=torch.float64)
            drift, steering, cost, _ = self._matrices(now) if varying else fixed
            half = forms @ (drift - steering @ forms / 2) + cost / 2
            return half + half.mT

        G, a, b = self.G.double(), self.a.double(), self.b.double()
        top = torch.cat([(G + G.mT) / 2, a[:, :, None]], 2)
        terminal = torch.cat([top, torch.cat([a, 2 * b[:, None]], 1)[:, None]], 1)
        earliest = float(pad(t.detach(), (0, 1), value=self.horizon).nan_to_num(self.horizon).min())
        stop = max(self.horizon - earliest, 1e-6 * self.horizon)
        longest = self.horizon * (_LONGEST if varying else 1)
        return list(integrate(rate, terminal, stop, tolerance=self.tolerance, scale=_scale, longest=longest))

    def _branches(self, steps: list[Step], z: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Q z and its derivative in the time to go, each [B, n + 1], for the lowest branch; and its index."""
        to_go = self.horizon - t
        stage = torch.bucketize(to_go.detach(), to_go.new_tensor([step.start for step in steps[1:]])).expand(
            len(z)
        )
        rows, parts = [stage[:0]], [(z[:0], z[:0], stage[:0])]
        for k in stage.unique().tolist():
            rows.append((stage == k).nonzero()[:, 0])
            parts.append(_lowest_form(steps[k], z[rows[-1]], to_go[rows[-1]] if len(t) > 1 else to_go))
        order = torch.cat(rows).argsort()
        product, rate, index = (torch.cat(part)[order] for part in zip(*parts, strict=True))
        return product, rate, index

    @eager
    def _evaluate(self, quantity: Callable[..., Tensor], x: Tensor, t: float | Tensor) -> Tensor:
        z, t, shape = self._points(x, t)
        result = quantity(z, *self._branches(self._solve(t), z, t))
        dtype = torch.promote_types(x.dtype, self.a.dtype) if result.is_floating_point() else result.dtype
        return result.to(dtype).reshape(shape + result.shape[1:])


def _scale(sizes: Tensor) -> Tensor:
    """What errors in the rows of Q are relative to, [m, n + 1, 1]. A large r must not loosen P and q."""
    rows = sizes.amax(2, keepdim=True)
    upper = rows[:, :-1].amax(1, keepdim=True)
    return torch.maximum(rows, upper)


def _lowest_form(step: Step, z: Tensor, to_go: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`RiccatiHJ._branches` for points whose times to go, [B] or [1], lie in one step."""
    powers = step.powers(to_go)
    slopes = pad(powers[:, :-1] * powers.new_tensor([1, 2, 3, 4]) / step.length, (1, 0))
    shared = len(to_go) == 1
    # A shared time leaves two forms for each branch, Q and its derivative. Otherwise each point mixes five.
    forms = (
        torch.tensordot(torch.cat([powers, slopes]), step.coefficients, 1) if shared else step.coefficients
    )
    terms, count, width = (1 if shared else 5), forms.shape[1], forms.shape[2]

    def values(rows: slice, columns: slice) -> Tensor:
        each = (z[rows] @ forms[:terms, columns]).mul_(z[rows]).sum(3)
        return each[0].T if shared else (each * powers[rows].T[:, None]).sum(0).T

    index = lowest_branch(values, z, count, terms * width)
    order = index.argsort()
    winners, sizes = index[order].unique_consecutive(return_counts=True)
    groups = zip(z[order].split(sizes.tolist()), forms[:, winners].unbind(1), strict=True)
    products = torch.cat([points @ form for points, form in groups], 1)[:, order.argsort()]
    if shared:
        return products[0], products[1], index
    return (products * powers.T[:, :, None]).sum(0), (products * slopes.T[:, :, None]).sum(0), index
