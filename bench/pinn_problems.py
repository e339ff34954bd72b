"""Physics-informed problems with known solutions, for bench/pinn.py."""

from collections.abc import Callable
from functools import cache, partial
from math import pi, sqrt
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.optim import mlp

Function = Callable[[Tensor], Tensor]
Field = Callable[..., Tensor]  # u(k) is component k, u(k, i) its derivative along axis i, u(k, i, j) a second


def autograd_field(net: Function, x: Tensor) -> Field:
    """Derivatives for a batch of points, as most people take them."""
    x = x.detach().requires_grad_()
    values = net(x)

    def gradient(y: Tensor) -> Tensor:
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    first = cache(lambda k: gradient(values[:, k]))
    second = cache(lambda k, i: gradient(first(k)[:, i]))
    orders = [lambda k: values[:, k], lambda k, i: first(k)[:, i], lambda k, i, j: second(k, i)[:, j]]
    return lambda k, *axes: orders[len(axes)](k, *axes)


def func_field(net: Function, x: Tensor) -> Field:
    """Derivatives for one point, to be used under vmap."""
    orders = [net, torch.func.jacrev(net), torch.func.jacrev(torch.func.jacrev(net))]
    value = cache(lambda order: orders[order](x))
    return lambda k, *axes: value(len(axes))[(k, *axes)]


class Condition(NamedTuple):
    """Its part of the loss is weight · the sum of the mean squares of residuals(field, x, constants)."""

    x: Tensor
    residuals: Callable[[Callable[[Tensor], Field], Tensor, Tensor], list[Tensor]]
    weight: float = 1.0


class Pinn(NamedTuple):
    net: nn.Module
    conditions: list[Condition]
    exact: Function
    box: Tensor  # [2, dimensions]: the corners of the domain
    constants: Tensor = torch.zeros(0)  # the unknowns of an inverse problem
    true_constants: Tensor = torch.zeros(0)

    def parameters(self) -> list[Tensor]:
        return [*self.net.parameters(), *[self.constants][: len(self.constants)]]

    def loss(self) -> Tensor:
        field = partial(autograd_field, self.net)
        return sum(
            weight * (r**2).mean()
            for x, residuals, weight in self.conditions
            for r in residuals(field, x, self.constants)
        )

    @torch.no_grad()
    def error(self) -> float:
        """The relative L2 error on fresh points, or that of a constant if it is larger."""
        x = torch.quasirandom.SobolEngine(self.box.shape[1]).draw(4096, dtype=self.box.dtype).to(self.box)
        exact = self.exact(x := self.box[0].lerp(self.box[1], x))
        error = (self.net(x)[:, : exact.shape[1]] - exact).norm() / exact.norm()
        return max([error.item(), *(self.constants / self.true_constants - 1).abs().tolist()])


def inside(box: Tensor, count: int) -> Tensor:
    return box[0].lerp(box[1], torch.rand(count, box.shape[1]))


def faces(box: Tensor, count: int, sides: list[tuple[int, int]] | None = None) -> Tensor:
    """Points shared equally among these sides (axis, 0 or 1) of the box; by default, all."""
    sides = sides or [(axis, end) for axis in range(box.shape[1]) for end in (0, 1)]
    x = inside(box, count)
    for i, (axis, end) in enumerate(sides):
        x[i :: len(sides), axis] = box[end, axis]
    return x


def known(exact: Function, x: Tensor, weight: float = 1.0) -> Condition:
    def residuals(field, x, _):
        u = field(x)
        return [u(k) - value for k, value in enumerate(exact(x).unbind(-1))]

    return Condition(x, residuals, weight)


def equations(box: Tensor, points: int, function: Callable[..., list[Tensor]]) -> Condition:
    return Condition(inside(box, points), lambda field, x, constants: function(field(x), x, *constants))


def periodic() -> Condition:
    """Equal values at x = 0 and x = 2π."""
    shift, edge = torch.tensor([2 * pi, 0]), torch.linspace(0, 1, 300)[:, None] * torch.tensor([0, 1])
    return Condition(edge, lambda field, x, _: [field(x)(0) - field(x + shift)(0)])


def poisson() -> Pinn:
    box = torch.tensor([[0.0] * 5, [1.0] * 5])

    def exact(x):
        return (pi * x).sin().sum(-1, keepdim=True)

    pde = equations(box, 1000, lambda u, x: [sum(u(0, i, i) for i in range(5)) + pi**2 * exact(x)[..., 0]])
    return Pinn(mlp(5, 64, 1), [pde, known(exact, faces(box, 500))], exact, box)


def helmholtz(widths: tuple[int, ...] = (20, 20, 20), points: int = 1000) -> Pinn:
    box = torch.tensor([[-1.0, -1], [1, 1]])

    def exact(x):
        return (pi * x[..., :1]).sin() * (4 * pi * x[..., 1:]).sin()

    pde = equations(box, points, lambda u, x: [u(0, 0, 0) + u(0, 1, 1) + u(0) - source(x)])

    def source(x):
        return (1 - 17 * pi**2) * exact(x)[..., 0]

    return Pinn(mlp(2, *widths, 1), [pde, known(exact, faces(box, max(200, points // 20)), 100)], exact, box)


def wave() -> Pinn:
    box = torch.tensor([[0.0, 0], [1, 1]])

    def exact(z):
        x, t = (pi * z).split(1, -1)
        return x.sin() * (2 * t).cos() + (3 * x).sin() * (6 * t).cos() / 2

    pde = equations(box, 1000, lambda u, x: [u(0, 1, 1) - 4 * u(0, 0, 0)])
    values = known(exact, faces(box, 300, [(0, 0), (0, 1), (1, 0)]), 100)
    at_rest = Condition(faces(box, 100, [(1, 0)]), lambda field, x, _: [field(x)(0, 1)], 100)
    return Pinn(mlp(2, 20, 20, 20, 1), [pde, values, at_rest], exact, box)


def reaction() -> Pinn:
    box = torch.tensor([[0.0, 0], [2 * pi, 1]])

    def exact(z):
        start = (-8 * (z[..., :1] / pi - 1) ** 2).exp()
        grown = start * (5 * z[..., 1:]).exp()
        return grown / (grown + 1 - start)

    pde = equations(box, 1000, lambda u, x: [u(0, 1) - 5 * u(0) * (1 - u(0))])
    return Pinn(mlp(2, 20, 20, 20, 1), [pde, known(exact, faces(box, 100, [(1, 0)])), periodic()], exact, box)


class Centred(nn.Module):
    """Maps a box to [−1, 1] along each axis."""

    def __init__(self, box: Tensor) -> None:
        super().__init__()
        self.centre, self.radius = box.mean(0), (box[1] - box[0]) / 2

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.radius


def convection(centred: bool = True) -> Pinn:
    """Unless the inputs are centred, a net often lowers the loss by a jump that lies between the points."""
    box = torch.tensor([[0.0, 0], [2 * pi, 1]])

    def exact(z):
        return (z[..., :1] - 40 * z[..., 1:]).sin()

    pde = equations(box, 1000, lambda u, x: [u(0, 1) + 40 * u(0, 0)])
    net = nn.Sequential(Centred(box) if centred else nn.Identity(), mlp(2, 20, 20, 20, 1))
    return Pinn(net, [pde, known(exact, faces(box, 100, [(1, 0)])), periodic()], exact, box)


def kovasznay() -> Pinn:
    """The steady Navier-Stokes equations at a Reynolds number of 40, for (u, v, p)."""
    box, rate = torch.tensor([[-0.5, -0.5], [1, 1.5]]), 20 - sqrt(400 + 4 * pi**2)

    def exact(z):
        decay, angle = (rate * z[..., :1]).exp(), 2 * pi * z[..., 1:]
        velocity = [1 - decay * angle.cos(), rate / (2 * pi) * decay * angle.sin()]
        return torch.cat([*velocity, (1 - decay**2) / 2], -1)

    def navier_stokes(u, x):
        transport = [u(0) * u(k, 0) + u(1) * u(k, 1) - (u(k, 0, 0) + u(k, 1, 1)) / 40 for k in (0, 1)]
        return [transport[0] + u(2, 0), transport[1] + u(2, 1), u(0, 0) + u(1, 1)]

    conditions = [equations(box, 600, navier_stokes), known(exact, faces(box, 160))]
    return Pinn(mlp(2, 20, 20, 20, 3), conditions, exact, box)


def inverse_burgers(widths: tuple[int, ...] = (20, 20, 20), points: int = 1000) -> Pinn:
    """The two constants of u_t + a u u_x = ν u_xx, and u itself, from 200 of its values."""
    box, nu = torch.tensor([[-1.0, 0], [1, 1]]), 0.05

    def exact(z):  # by the Cole-Hopf transform
        x, decay = pi * z[..., :1], (-nu * pi**2 * z[..., 1:]).exp()
        return 2 * nu * pi * decay * x.sin() / (1.1 + decay * x.cos())

    pde = equations(box, points, lambda u, x, a, nu: [u(0, 1) + a * u(0) * u(0, 0) - nu * u(0, 0, 0)])
    guess = torch.zeros(2, requires_grad=True)
    conditions = [pde, known(exact, inside(box, 200))]
    return Pinn(mlp(2, *widths, 1), conditions, exact, box, guess, torch.tensor([1, nu]))


class Constrained(nn.Module):
    """Fourier features, a residual block and SiLU. The factor in front imposes all conditions exactly."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", 3 * torch.randn(2, 8))
        self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 1)
        self.block = mlp(16, 16, 16, activation=nn.SiLU)

    def forward(self, z: Tensor) -> Tensor:
        angles, (x, t) = z @ self.frequencies, z.split(1, -1)
        hidden = nn.functional.silu(self.first(torch.cat([angles.sin(), angles.cos()], -1)))
        return (pi * x).sin() + x * (1 - x) * t**2 * self.last(hidden + self.block(hidden))


def klein_gordon() -> Pinn:
    """u_tt − u_xx + u³ = f."""
    box = torch.tensor([[0.0, 0], [1, 1]])

    def exact(z):
        return (pi * z[..., :1]).sin() * (5 * pi * z[..., 1:]).cos()

    def equation(u, x):
        value = exact(x)[..., 0]
        return [u(0, 1, 1) - u(0, 0, 0) + u(0) ** 3 + 24 * pi**2 * value - value**3]

    return Pinn(Constrained(), [equations(box, 1000, equation)], exact, box)


PROBLEMS = {
    make.__name__.replace("_", "-"): make
    for make in (poisson, helmholtz, wave, reaction, convection, kovasznay, inverse_burgers, klein_gordon)
}
UNSOLVED = {"raw-convection": partial(convection, centred=False)}
LARGE = {  # 20,601 weights and 10,000 points
    "large-helmholtz": partial(helmholtz, (100, 100, 100), 10000),
    "large-burgers": partial(inverse_burgers, (100, 100, 100), 10000),
}
