"""The two Lax-Oleinik nets of Darbon and Meng (2021), and the Cole-Hopf form of the first."""

import math
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from hjtorch._distances import FEW_DIFFERENCES, lowest_site, soft_minimum
from hjtorch._inputs.convexity import require_convexity
from hjtorch._inputs.functions import Function, call, hold
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.identify import identify
from hjtorch._inputs.points import flatten_points, forward_points, in_float64
from hjtorch._inputs.regions import Space
from hjtorch._inputs.settings import ModuleWithSettings
from hjtorch._inputs.tracing import readable
from hjtorch.functional import lax_oleinik, max_plus
from hjtorch.nn._minimum import add_product, check_branches, lowest_value, values_only, winners


def _check_convexity(function: Function, convexity: str, name: str, rows: Tensor) -> None:
    """Test a function on all of space, most closely at the size of each column of `rows`."""
    if readable(rows):
        rows = in_float64(rows.detach()).nan_to_num(0, 0, 0)
        size = rows.amax(0) - rows.amin(0)
        remedy = "Otherwise the net does not solve a Hamilton-Jacobi equation."
        require_convexity(function, convexity, Space(size.where(size > 0, 1)), name, remedy)


class LaxOleinikHJ(ModuleWithSettings):
    """f(x, t) = min_i {t L((x - u_i) / t) + a_i}, which solves f_t + H(grad f) = 0 for H = L* and t > 0.

    The Lagrangian L is convex, maps [..., dim] to [...], and defaults to |z|^2 / 2. x [..., dim] gives [...].
    The initial data are a_i at each site u_i, and +inf elsewhere. With a_i = J(u_i), the net approximates the
    solution from J only at times when the characteristics have moved farther than the sites are apart.

    With eps > 0 and the default L it solves f_t + |grad f|^2 / 2 = (eps / 2) laplacian f (Cole-Hopf):

        f(x, t) = -eps log sum_i exp(-(a_i + |x - u_i|^2 / (2 t)) / eps) + (eps dim / 2) log t.

    Its initial data are then point masses. For data that are a function, use `hjtorch.pde.cole_hopf`.

    >>> net = LaxOleinikHJ.from_parameters(u=torch.tensor([[-1.0], [1.0]]), a=torch.tensor([0.0, 0.5]))
    >>> net(torch.tensor([[-3.0], [2.0]]), 2.0).tolist()
    [1.0, 0.75]
    """

    _restored_settings = ("eps",)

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
            _check_convexity(self.lagrangian, "convex", "lagrangian", self.u)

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
            _check_convexity(net.lagrangian, "convex", "lagrangian", u)
        return net

    def forward(self, x: Tensor, t: float | Tensor) -> Tensor:
        """The value, [...]."""
        u = self.u
        if not self.eps and values_only(x, t, u) and not self._fused(x):
            return lowest_value(partial(self._branches, u, self.a), x, float(t), u.numel())
        if self.lagrangian is not None:
            return self._evaluate("value", x, t)
        value = lax_oleinik(x, u, self.a, t=t, eps=self.eps)
        if not self.eps:
            return value
        log_t = math.log(t) if isinstance(t, float | int) else torch.as_tensor(t).log().to(value)
        return value + self.eps * self.dim / 2 * log_t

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

    def _required_settings(self) -> dict[str, Any]:
        return {"lagrangian": None if self.lagrangian is None else identify(self.lagrangian, self.dim)}

    def _evaluate(self, quantity: str, x: Tensor, t: float | Tensor) -> Tensor:
        rule = "t must be positive, got {:.6g}: the limit at 0 is not a function that the net can evaluate."
        u, a = self.u, self.a
        x, t, shape = flatten_points(x, t, self.dim, u.device, lambda t: t > 0, rule)
        dtype = torch.promote_types(x.dtype, u.dtype)
        if self.eps and quantity != "index":
            result = soft_minimum(
                quantity, in_float64(x), in_float64(t), in_float64(u), in_float64(a), self.eps
            )
        else:
            wide = torch.promote_types(dtype, torch.float32)
            result = self._lowest(
                quantity, *(part if part.dtype == wide else part.to(wide) for part in (x, t, u, a))
            )
        if quantity != "index":
            result = (
                result
                if result.dtype == dtype and result.device == x.device
                else result.to(dtype).to(x.device)
            )
        return result.reshape(shape + result.shape[1:])

    def _cost(self, velocity: Tensor) -> Tensor:
        if self.lagrangian is None:
            return velocity.square().sum(1) / 2
        return call(self.lagrangian, velocity, "lagrangian")

    def _fused(self, x: Tensor) -> bool:
        """Whether the kernels find the winners. A traced graph must not depend on the number of points."""
        return self.lagrangian is None and (
            torch.compiler.is_compiling() or x.numel() * self.neurons > FEW_DIFFERENCES
        )

    def _branches(self, u: Tensor, a: Tensor, x: Tensor, t: float | Tensor) -> Tensor:
        velocity = (x[:, None] - u).div_(t[:, None] if isinstance(t, Tensor) else t)
        return add_product(a, t, self._cost(velocity.flatten(0, 1)).view(velocity.shape[:2]))

    def _lowest(self, quantity: str, x: Tensor, t: Tensor, u: Tensor, a: Tensor) -> Tensor:
        if self.lagrangian is None:
            index = lowest_site(x, t, u, a)
        else:
            index = winners(partial(self._branches, u, a), x, t, u.numel())
        if quantity == "index":
            return index
        velocity, height = (x - u.index_select(0, index)) / t, a.index_select(0, index)
        if quantity == "value":
            return torch.addcmul(height, t[:, 0], self._cost(velocity))
        momentum = velocity if self.lagrangian is None else value_and_gradient(self._cost, velocity)[1]
        return momentum if quantity == "momentum" else self._cost(velocity) - (momentum * velocity).sum(1)


class ConcaveLaxOleinikHJ(ModuleWithSettings):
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
        _check_convexity(self.initial, "concave", "initial", self.v)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.v)
        nn.init.zeros_(self.b)

    @classmethod
    def from_parameters(cls, *, v: Tensor, b: Tensor, initial: Function) -> Self:
        """A net with trainable copies of v [m, dim] and b [m], in their dtype."""
        check_branches(v=v, b=b)
        net = cls(v.shape[1], len(v), initial=initial, device="meta")
        net.v, net.b = nn.Parameter(v.detach().clone()), nn.Parameter(b.detach().clone())
        _check_convexity(net.initial, "concave", "initial", v)
        return net

    def forward(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The value, [...]."""
        v = self.v
        if values_only(x, t, v):
            return lowest_value(partial(self._branches, v, self.b), x, float(t), v.numel())
        return self._evaluate("value", x, t)

    def momentum(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The gradient in x, [..., dim]."""
        return self._evaluate("momentum", x, t)

    def time_derivative(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The derivative in t, -H(momentum): [...]."""
        momentum = self.momentum(x, t)
        return -max_plus(momentum, self.v.to(momentum.dtype), self.b.to(momentum.dtype))

    def active(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The index of the lowest branch, [...]: v_i is the optimal velocity."""
        return self._evaluate("index", x, t)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, neurons={self.neurons}"

    def _required_settings(self) -> dict[str, Any]:
        return {"initial": identify(self.initial, self.dim)}

    def _initial(self, x: Tensor) -> Tensor:
        return call(self.initial, x, "initial")

    def _branches(self, v: Tensor, b: Tensor, x: Tensor, t: float | Tensor) -> Tensor:
        feet = add_product(x[:, None], -t[:, None] if isinstance(t, Tensor) else -t, v)
        return add_product(self._initial(feet.flatten(0, 1)).view(feet.shape[:2]), t, b)

    def _evaluate(self, quantity: str, x: Tensor, t: float | Tensor) -> Tensor:
        v, b = self.v, self.b
        x, t, shape = forward_points(x, t, self.dim, v.device)
        x = x.to(torch.promote_types(x.dtype, v.dtype))
        t = t.to(x.dtype)
        index = winners(partial(self._branches, v, b), x, t, v.numel())
        if readable(t) and (t == 0).any():
            # At t = 0 all branches tie. The one that falls fastest gives the derivative in t.
            with torch.no_grad():
                momentum = value_and_gradient(self._initial, x)[1].to(v.dtype)
                fastest = max_plus(momentum, v, b, return_indices=True)[1]
            index = fastest.where(t[:, 0] == 0, index)
        if quantity == "index":
            return index.view(shape)
        foot = x - t * v[index]
        if quantity == "momentum":
            return value_and_gradient(self._initial, foot)[1].reshape(*shape, self.dim)
        return (self._initial(foot) + t[:, 0] * b[index]).view(shape)
