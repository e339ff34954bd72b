"""The two Lax-Oleinik nets of Darbon and Meng (2021), and the Cole-Hopf form of the first."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hjtorch._inputs.convexity import require_convexity
from hjtorch._inputs.functions import Function, call, hold
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.points import flatten_points, forward_points
from hjtorch._inputs.tracing import readable
from hjtorch._ops.layer import evaluate
from hjtorch.functional import max_plus
from hjtorch.nn._minimum import check_branches, lowest_branch, lowest_value, only_values

# The most numbers in all branches for which a plain minimum beats the fused search.
_SMALL = 2**15


def _check_shape(function: Function, convexity: str, name: str, scale: Tensor) -> None:
    """Sample a function's convexity in a box on the scale of the rows of `scale`, and in a larger one."""
    if readable(scale):
        generator = torch.Generator().manual_seed(0)
        signs = torch.randn(16, scale.shape[1], generator=generator, device="cpu").sign().to(scale.device)
        size = 1 + scale.detach().double().abs().max()
        for reach in size, 8 * size:
            corners = reach * torch.cat([signs, -signs]).double()
            remedy = "Otherwise the net does not solve a Hamilton-Jacobi equation."
            require_convexity(function, convexity, corners, name, remedy, 1024, finite=False)


class LaxOleinikHJ(nn.Module):
    """f(x, t) = min_i {t L((x - u_i) / t) + a_i}, which solves f_t + H(grad f) = 0 for H = L* and t > 0.

    The Lagrangian L is convex, maps [..., dim] to [...], and defaults to |z|^2 / 2. With u_i samples and
    a_i = J(u_i), the initial data J need not be convex. x [..., dim] gives [...].

    With eps > 0 and the default L it solves f_t + |grad f|^2 / 2 = (eps / 2) laplacian f (Cole-Hopf):

        f(x, t) = -eps log sum_i exp(-(a_i + |x - u_i|^2 / (2 t)) / eps) + (eps dim / 2) log t.

    >>> net = LaxOleinikHJ.from_parameters(u=torch.tensor([[-1.0], [1.0]]), a=torch.tensor([0.0, 0.5]))
    >>> net(torch.tensor([[-3.0], [2.0]]), 2.0).tolist()
    [1.0, 0.75]
    """

    def __init__(
        self,
        dim: int,
        neurons: int,
        *,
        lagrangian: Function | None = None,
        eps: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(eps, int | float) or not 0 <= eps < torch.inf:
            raise ValueError(f"eps must be a number that is 0 or positive, got {eps!r}.")
        if eps and lagrangian is not None:
            raise ValueError(
                f"eps must be 0 beside a lagrangian, got {eps}: only |z|^2 / 2 has a Cole-Hopf form."
            )
        self.dim, self.neurons, self.eps = dim, neurons, float(eps)
        self.lagrangian = None if lagrangian is None else hold(lagrangian, "lagrangian")
        self.u = nn.Parameter(torch.empty(neurons, dim, device=device, dtype=dtype))
        self.a = nn.Parameter(torch.empty(neurons, device=device, dtype=dtype))
        check_branches(u=self.u, a=self.a)
        if not self.u.is_meta:
            self.reset_parameters()
        if self.lagrangian is not None:
            _check_shape(self.lagrangian, "convex", "lagrangian", self.u)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.u)
        nn.init.zeros_(self.a)

    @classmethod
    def from_parameters(
        cls, *, u: Tensor, a: Tensor, lagrangian: Function | None = None, eps: float = 0.0
    ) -> Self:
        """A net with trainable copies of u [m, dim] and a [m], in their dtype."""
        check_branches(u=u, a=a)
        net = cls(u.shape[1], len(u), lagrangian=lagrangian, eps=eps, device="meta")
        net.u, net.a = nn.Parameter(u.detach().clone()), nn.Parameter(a.detach().clone())
        if net.lagrangian is not None:
            _check_shape(net.lagrangian, "convex", "lagrangian", u)
        return net

    def forward(self, x: Tensor, t: float | Tensor) -> Tensor:
        """The value, [...]."""
        u = self.u

        def branches(points: Tensor) -> Tensor:
            costs = self._cost((points - u).div_(t).flatten(0, 1)).view(len(points), -1)
            return torch.add(self.a, costs, alpha=float(t))

        plain = not self.eps and only_values(x, t, u)
        if plain and (x.numel() * len(u) <= _SMALL or self.lagrangian is not None):
            return lowest_value(branches, x, len(u))
        return self._evaluate("value", x, t)

    def momentum(self, x: Tensor, t: float | Tensor) -> Tensor:
        """The gradient in x, [..., dim]."""
        return self._evaluate("momentum", x, t)

    def time_derivative(self, x: Tensor, t: float | Tensor) -> Tensor:
        """The derivative in t, [...]."""
        return self._evaluate("time_derivative", x, t)

    def active(self, x: Tensor, t: float | Tensor) -> Tensor:
        """The index of the lowest branch, [...]: the optimal path runs straight from that u_i to x."""
        return self._evaluate("index", x, t)

    def laplacian(self, x: Tensor, t: float | Tensor) -> Tensor:
        """The Laplacian in x of the Cole-Hopf form, [...]."""
        if not self.eps:
            raise ValueError("laplacian needs eps > 0, but eps is 0: the minimum has kinks.")
        return self._evaluate("laplacian", x, t)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, neurons={self.neurons}, eps={self.eps}"

    def _evaluate(self, quantity: str, x: Tensor, t: float | Tensor) -> Tensor:
        rule = "t must be positive, got {:.6g}: the limit at 0 is not a function that the net can evaluate."
        x, t, shape = flatten_points(x, t, self.dim, self.u.device, lambda t: t > 0, rule)
        dtype = torch.promote_types(x.dtype, self.u.dtype)
        if self.eps and quantity != "index":
            result = cole_hopf_net(
                quantity, x.double(), t.double(), self.u.double(), self.a.double(), self.eps
            )
        else:
            wide = torch.promote_types(dtype, torch.float32)
            result = self._lowest(quantity, x.to(wide), t.to(wide), self.u.to(wide), self.a.to(wide))
        return result.to(dtype if result.is_floating_point() else result.dtype).reshape(
            shape + result.shape[1:]
        )

    def _cost(self, velocity: Tensor) -> Tensor:
        if self.lagrangian is None:
            return velocity.square().sum(1) / 2
        return call(self.lagrangian, velocity, "lagrangian")

    def _lowest(self, quantity: str, x: Tensor, t: Tensor, u: Tensor, a: Tensor) -> Tensor:
        def branches(rows: slice, columns: slice) -> Tensor:
            time = t[rows] if len(t) > 1 else t
            velocity = (x[rows, None] - u[columns]).div_(time[:, :, None])
            return torch.addcmul(
                a[columns], time, self._cost(velocity.flatten(0, 1)).view(velocity.shape[:2])
            )

        if self.lagrangian is None:
            # In few dimensions a point lies so near its neurons that float32 scores cannot tell them apart.
            search = torch.float64 if self.dim <= 16 else x.dtype
            operands = _affine(*(part.detach().to(search) for part in (x, t, u, a)))
            index = evaluate("winners", *operands, None)[1]
        else:
            index = lowest_branch(branches, x, self.neurons, self.dim)
        if quantity == "index":
            return index
        velocity = (x - u[index]) / t
        if quantity == "value":
            return t[:, 0] * self._cost(velocity) + a[index]
        momentum = velocity if self.lagrangian is None else value_and_gradient(self._cost, velocity)[1]
        return momentum if quantity == "momentum" else self._cost(velocity) - (momentum * velocity).sum(1)


def _affine(x: Tensor, t: Tensor, u: Tensor, a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """(x, p, gamma, t, theta) whose scores are |x|^2 / (2 t) less the branches, in centred coordinates."""
    centre = u.detach().mean(0)
    return (x - centre) / t, u - centre, a, 1 / t[:, 0], (u - centre).square().sum(1) / 2


def cole_hopf_net(quantity: str, x: Tensor, t: Tensor, u: Tensor, a: Tensor, eps: float) -> Tensor:
    """A quantity of the smooth net for x [B, n] and t [B or 1, 1], through the fused log-sum-exp."""
    operands = _affine(x, t, u, a)
    velocity, time, dim = operands[0], t[:, 0], x.shape[1]

    def fused(quantity: str) -> Tensor:
        return evaluate(quantity, *operands, eps)

    if quantity == "value":
        return time * velocity.square().sum(1) / 2 - fused("value") + eps * dim / 2 * time.log()
    if quantity == "momentum":
        return velocity - fused("momentum") / t
    laplacian = dim / time - fused("laplacian") / time**2
    if quantity == "laplacian":
        return laplacian
    return (eps * laplacian - (velocity - fused("momentum") / t).square().sum(1)) / 2


class ConcaveLaxOleinikHJ(nn.Module):
    """f(x, t) = min_i {J(x - t v_i) + t b_i}, which solves f_t + H(grad f) = 0 for concave J.

    H(p) = max_i {<p, v_i> - b_i}, and J maps [..., dim] to [...]. x [..., dim] and t >= 0 give [...].

    >>> net = ConcaveLaxOleinikHJ.from_parameters(
    ...     v=torch.tensor([[-1.0], [1.0]]), b=torch.zeros(2), initial=lambda x: -x.square().sum(-1)
    ... )
    >>> net(torch.tensor([[0.0], [2.0]]), 1.0).tolist()  # -(|x| + t)^2
    [-1.0, -9.0]
    """

    def __init__(
        self,
        dim: int,
        neurons: int,
        *,
        initial: Function,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.neurons, self.initial = dim, neurons, hold(initial, "initial")
        self.v = nn.Parameter(torch.empty(neurons, dim, device=device, dtype=dtype))
        self.b = nn.Parameter(torch.empty(neurons, device=device, dtype=dtype))
        check_branches(v=self.v, b=self.b)
        if not self.v.is_meta:
            self.reset_parameters()
        _check_shape(self.initial, "concave", "initial", self.v)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.v)
        nn.init.zeros_(self.b)

    @classmethod
    def from_parameters(cls, *, v: Tensor, b: Tensor, initial: Function) -> Self:
        """A net with trainable copies of v [m, dim] and b [m], in their dtype."""
        check_branches(v=v, b=b)
        net = cls(v.shape[1], len(v), initial=initial, device="meta")
        net.v, net.b = nn.Parameter(v.detach().clone()), nn.Parameter(b.detach().clone())
        _check_shape(net.initial, "concave", "initial", v)
        return net

    def forward(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The value, [...]."""
        v = self.v

        def branches(points: Tensor) -> Tensor:
            starts = self._start((points - t * v).flatten(0, 1)).view(len(points), -1)
            return starts.add(self.b, alpha=float(t))

        if only_values(x, t, v):
            return lowest_value(branches, x, len(v))
        return self._evaluate(lambda foot, t, index: self._start(foot) + t * self.b[index], x, t)

    def momentum(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The gradient in x, [..., dim]."""
        return self._evaluate(lambda foot, *_: value_and_gradient(self._start, foot)[1], x, t)

    def time_derivative(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The derivative in t, -H(momentum): [...]."""
        return -max_plus(self.momentum(x, t).to(self.v.dtype), self.v, self.b)

    def active(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The index of the lowest branch, [...]: v_i is the optimal velocity."""
        return self._evaluate(lambda foot, t, index: index, x, t)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, neurons={self.neurons}"

    def _start(self, x: Tensor) -> Tensor:
        return call(self.initial, x, "initial")

    def _evaluate(self, quantity: Callable[..., Any], x: Tensor, t: float | Tensor) -> Tensor:
        x, t, shape = forward_points(x, t, self.dim, self.v.device)
        x = x.to(torch.promote_types(x.dtype, self.v.dtype))
        t = t.to(x.dtype)

        def branches(rows: slice, columns: slice) -> Tensor:
            time = t[rows] if len(t) > 1 else t
            feet = x[rows, None] - time[:, :, None] * self.v[columns]
            return self._start(feet.flatten(0, 1)).view(feet.shape[:2]) + time * self.b[columns]

        index = lowest_branch(branches, x, self.neurons, self.dim)
        if readable(t) and (t == 0).any():
            # At t = 0 all branches tie. The one that falls fastest gives the derivative in t.
            with torch.no_grad():
                momentum = value_and_gradient(self._start, x)[1].to(self.v.dtype)
                fastest = max_plus(momentum, self.v, self.b, return_indices=True)[1]
            index = fastest.where(t[:, 0] == 0, index)
        result = quantity(x - t * self.v[index], t[:, 0], index)
        return result.reshape(shape + result.shape[1:])
