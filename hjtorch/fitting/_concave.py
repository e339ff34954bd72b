"""The layer of a concave fit."""

from torch import Tensor, nn

from hjtorch.nn import LogSumExpHJ, MaxPlusHJ, ViscousHJ

ConvexLayer = MaxPlusHJ | LogSumExpHJ | ViscousHJ


class Concave(nn.Module):
    """f(x, t) = -convex(x, t) = min_i (<p_i, x> - t * theta_i - gamma_i), or the smooth form of that minimum.

    The shapes and methods are those of the layer `convex`, which holds the trainable parameters. The
    properties `p`, `theta` and `gamma` are its parameters negated, so `p` holds the slopes of f.

    >>> import torch
    >>> f = Concave(MaxPlusHJ.from_parameters(p=torch.tensor([[-1.0], [1.0]]), gamma=torch.zeros(2)))
    >>> x = torch.tensor([[-2.0], [3.0]])
    >>> f(x).tolist(), f.momentum(x).tolist()  # -|x|
    ([-2.0, -3.0], [[1.0], [-1.0]])
    """

    def __init__(self, convex: ConvexLayer) -> None:
        super().__init__()
        self.convex = convex
        self.dim, self.neurons, self.times = convex.dim, convex.neurons, convex.times

    def forward(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The value at x [..., dim] and time t."""
        return -self.convex(x, t)

    def momentum(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The gradient in x, [..., dim]."""
        return 0 - self.convex.momentum(x, t)  # Subtraction keeps a zero slope from becoming -0.0.

    def time_derivative(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The derivative in t."""
        return -self.convex.time_derivative(x, t)

    def laplacian(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The Laplacian in x, if the layer is smooth."""
        return -self.convex.laplacian(x, t)  # type: ignore[operator]

    def active(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The index of the neuron that gives the minimum, if the layer is not smooth."""
        return self.convex.active(x, t)  # type: ignore[operator]

    @property
    def p(self) -> Tensor:
        return 0 - self.convex.p

    @property
    def theta(self) -> Tensor:
        return -self.convex.theta

    @property
    def gamma(self) -> Tensor:
        return -self.convex.gamma

    @property
    def eps(self) -> float | Tensor:
        return self.convex.eps
