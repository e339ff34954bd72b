"""Layers that take the maximum, or its smoothed form, of functions that are affine in space and time."""

import math
from numbers import Integral
from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor, nn

from hjtorch._ops.inputs import accumulator, check_eps, check_neurons
from hjtorch._ops.layer import evaluate


class _AffineHJ(nn.Module):
    """What the layers share: p [(heads,) neurons, dim], gamma [(heads,) neurons] and theta."""

    p: nn.Parameter
    gamma: nn.Parameter
    theta: Tensor

    def __init__(
        self, dim: int, neurons: int, heads: int | None, times: int | None, free_theta: bool, **factory: Any
    ) -> None:
        super().__init__()
        for name, size in ("dim", dim), ("neurons", neurons), ("heads", heads), ("times", times):
            optional = name in ("heads", "times")
            if not (isinstance(size, Integral) and size >= 1) and not (optional and size is None):
                remedy = f"Leave it out for no {name} axis." if optional else "Pass a whole number."
                raise ValueError(f"{name} must be an integer of at least 1, but is {size!r}. {remedy}")
        self.dim, self.neurons, self.heads, self.times = dim, neurons, heads, times
        shape = (neurons,) if heads is None else (heads, neurons)
        self.p = nn.Parameter(torch.empty(*shape, dim, **factory))
        if free_theta:
            self.theta = nn.Parameter(torch.empty(shape if times is None else (*shape, times), **factory))
        self.gamma = nn.Parameter(torch.empty(shape, **factory))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw p with rows of about unit length, and place the neurons so that each wins somewhere.

        With gamma_i = c |p_i|^2 / 2, neuron i wins the points nearest to its site c p_i, and for
        c = sqrt(dim) the sites are spread like standard normal inputs. The value is (|x|^2 - d^2) / (2 c),
        with d the distance to the nearest site, so an estimate of d^2 gives the offset that centres it.
        """
        if self.p.is_meta:  # There is nothing to fill, and arithmetic on this device imports torch._dynamo.
            return
        c = math.sqrt(self.dim)
        expected_maximum = NormalDist().inv_cdf((self.neurons - 0.375) / (self.neurons + 0.25))
        nearest = 2 * self.dim * math.exp(-math.sqrt(1.5) * expected_maximum / c)
        self.p.normal_(std=1 / c)
        lengths = torch.linalg.vector_norm(self.p, dim=-1, dtype=accumulator(self.p.dtype))
        self.gamma.copy_(c * lengths.square() / 2 + (self.dim - nearest) / (2 * c))
        if isinstance(self.theta, nn.Parameter):
            self.theta.normal_(std=0.1)

    def forward(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The value at x [..., dim] and time t: [...], or [..., heads]."""
        p, gamma, theta, eps = self._operands()
        return evaluate("value", x, p, gamma, t, theta, eps)

    def momentum(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The gradient in x, [..., (heads,) dim]: the winner's p, or the p averaged with softmax weights."""
        return self._derivative("momentum", x, t)

    def time_derivative(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The derivative in t, [..., (heads,) (times)]: as `momentum`, with -theta for p."""
        return self._derivative("time_derivative", x, t)

    def extra_repr(self) -> str:
        sizes = {"dim": self.dim, "neurons": self.neurons, "heads": self.heads, "times": self.times}
        return ", ".join(f"{name}={size}" for name, size in sizes.items() if size is not None)

    def _operands(self) -> tuple[Any, ...]:
        return self.p, self.gamma, self.theta, None

    def _derivative(self, quantity: str, x: Tensor, t: float | Tensor) -> Tensor:
        p, gamma, theta, eps = self._operands()
        return evaluate(quantity, x, p, gamma, t, theta, eps)

    @classmethod
    def _with_copies(cls, p: Tensor, gamma: Tensor, theta: Tensor | None, **options: Any) -> Self:
        check_neurons(p, gamma, theta)
        for name, a in ("gamma", gamma), ("theta", theta):
            if a is not None and (a.dtype, a.device) != (p.dtype, p.device):
                raise ValueError(
                    f"{name} must have the dtype and device of p, {p.dtype} on {p.device}, but has {a.dtype} "
                    f"on {a.device}. Use {name}.to(p)."
                )
        if theta is not None and theta.ndim == p.ndim:
            options["times"] = theta.shape[-1]
        heads = p.shape[0] if p.ndim == 3 else None
        # On the meta device the initialisation costs nothing and draws no random numbers.
        layer = cls(p.shape[-1], p.shape[-2], heads=heads, device="meta", dtype=p.dtype, **options)  # type: ignore[call-arg]
        given = {"p": p, "gamma": gamma, "theta": theta}
        for name, blank in list(layer.named_parameters()):
            values = p.new_zeros(blank.shape) if (source := given.get(name)) is None else source.detach()
            setattr(layer, name, nn.Parameter(values.clone(memory_format=torch.contiguous_format)))
        return layer


class MaxPlusHJ(_AffineHJ):
    """f(x, t) = max_i (<p_i, x> - t * theta_i - gamma_i), so f_t + H(grad f) = 0 if H(p_i) = theta_i.

    x [..., dim] gives [...], or [..., heads]. t is a number or broadcasts with the leading shape of x; with
    `times`, it ends in that length. `hjtorch.pde.check` tells whether f is the viscosity solution.

    >>> layer = MaxPlusHJ.from_parameters(
    ...     p=torch.tensor([[-1.0], [1.0]]), gamma=torch.zeros(2), theta=-torch.ones(2)
    ... )
    >>> layer(torch.tensor([[-2.0], [3.0]]), t=0.5).tolist()  # |x| + t
    [2.5, 3.5]
    """

    def __init__(
        self,
        dim: int,
        neurons: int,
        *,
        heads: int | None = None,
        times: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, neurons, heads, times, True, device=device, dtype=dtype)
        self.reset_parameters()

    @classmethod
    def from_parameters(cls, *, p: Tensor, gamma: Tensor, theta: Tensor | None = None) -> Self:
        """A layer with trainable copies of these tensors, in their dtype. theta defaults to 0."""
        return cls._with_copies(p, gamma, theta)

    @property
    def eps(self) -> float:
        """0. For smoothing, make a `LogSumExpHJ` from the same parameters."""
        return 0.0

    def active(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The index of the winning neuron, shaped like the value. Of equal scores the lowest index wins."""
        return evaluate("winners", x, self.p, self.gamma, t, self.theta, None)[1]


class _SmoothHJ(_AffineHJ):
    """Adds eps: a float, or with `learn_eps` the exponential of the parameter `log_eps`."""

    log_eps: nn.Parameter | None

    def _set_eps(self, eps: float | Tensor, learn_eps: bool) -> None:
        if isinstance(eps, nn.Parameter) and not learn_eps:
            raise TypeError(
                "eps is a Parameter, but the layer would keep only its value. Pass learn_eps=True."
            )
        self._eps = _eps_as_float(eps)
        self.learn_eps = learn_eps
        log_eps = nn.Parameter(self.p.new_full((), math.log(self._eps))) if learn_eps else None
        self.register_parameter("log_eps", log_eps)

    @property
    def eps(self) -> float | Tensor:
        """The smoothing. Assign to it to anneal. A learned eps is then trained from the new value."""
        log_eps = self.log_eps if self.learn_eps else None
        if log_eps is None:
            return self._eps
        wide = accumulator(log_eps.dtype)
        return log_eps.to(wide).exp() + torch.finfo(wide).tiny

    @eps.setter
    def eps(self, eps: float | Tensor) -> None:
        self._eps = _eps_as_float(eps)
        if self.log_eps is not None:
            nn.init.constant_(self.log_eps, math.log(self._eps))

    def get_extra_state(self) -> Tensor:
        """eps itself, in float64. So an average of state dicts averages eps, as it does the weights."""
        return torch.tensor(self._eps, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Restore eps. If `state` is this layer's own eps after a cast, the exact value stays."""
        if not self.get_extra_state().to(state).equal(state):
            self._eps = _eps_as_float(state)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.eps = self._eps

    def laplacian(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The Laplacian in x, shaped like the value: the variance of p under softmax weights, over eps."""
        return self._derivative("laplacian", x, t)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {'learn_eps=True' if self.learn_eps else f'eps={self._eps}'}"

    def _operands(self) -> tuple[Any, ...]:
        return self.p, self.gamma, self.theta, self.eps


class LogSumExpHJ(_SmoothHJ):
    """f(x, t) = eps * log sum_i exp((<p_i, x> - t * theta_i - gamma_i) / eps), a smooth `MaxPlusHJ`.

    The shapes are those of `MaxPlusHJ`. With `learn_eps`, eps is trained too and stays positive.

    >>> layer = LogSumExpHJ(3, 16, heads=4, eps=0.1)
    >>> layer(torch.randn(10, 3), t=torch.rand(10)).shape
    torch.Size([10, 4])
    """

    def __init__(
        self,
        dim: int,
        neurons: int,
        *,
        eps: float | Tensor,
        learn_eps: bool = False,
        heads: int | None = None,
        times: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, neurons, heads, times, True, device=device, dtype=dtype)
        self._set_eps(eps, learn_eps)
        self.reset_parameters()

    @classmethod
    def from_parameters(
        cls,
        *,
        p: Tensor,
        gamma: Tensor,
        theta: Tensor | None = None,
        eps: float | Tensor,
        learn_eps: bool = False,
    ) -> Self:
        """A layer with trainable copies of these tensors, in their dtype. theta defaults to 0."""
        layer = cls._with_copies(p, gamma, theta, eps=eps, learn_eps=learn_eps)
        layer.eps = _eps_as_float(eps)
        return layer


class ViscousHJ(_SmoothHJ):
    """`LogSumExpHJ` with theta_i = -|p_i|^2 / 2, so that f_t - |grad f|^2 / 2 = (eps / 2) laplacian f.

    theta follows p through training. x [..., dim] gives [...], or [..., heads].

    >>> f, x = ViscousHJ(3, 16, eps=0.2, dtype=torch.float64), torch.randn(10, 3, dtype=torch.float64)
    >>> left = f.time_derivative(x, 0.5) - f.momentum(x, 0.5).square().sum(-1) / 2
    >>> torch.allclose(left, 0.1 * f.laplacian(x, 0.5))
    True
    """

    def __init__(
        self,
        dim: int,
        neurons: int,
        *,
        eps: float | Tensor,
        learn_eps: bool = False,
        heads: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, neurons, heads, None, False, device=device, dtype=dtype)
        self._set_eps(eps, learn_eps)
        self.reset_parameters()

    @property
    def theta(self) -> Tensor:  # type: ignore[override]
        """-|p_i|^2 / 2, in float32 or better."""
        p = self.p
        return p.to(accumulator(p.dtype)).square().sum(-1) * -0.5

    @classmethod
    def from_parameters(
        cls, *, p: Tensor, gamma: Tensor, eps: float | Tensor, learn_eps: bool = False
    ) -> Self:
        """A layer with trainable copies of these tensors, in their dtype."""
        layer = cls._with_copies(p, gamma, None, eps=eps, learn_eps=learn_eps)
        layer.eps = _eps_as_float(eps)
        return layer


def _eps_as_float(eps: float | Tensor) -> float:
    return check_eps(eps.item() if isinstance(eps, Tensor) and eps.numel() == 1 else eps)
