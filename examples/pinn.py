"""A hard physics-informed network, trained by HessianFree on new points at every step.

The equation is the viscous Hamilton-Jacobi equation S_t − ½ S_x² = (ε/2) S_xx. At a small ε its solution has
two thin layers of high curvature, which meet. A `ViscousHJ` layer solves it exactly, so it supplies the
initial and boundary values and the answer to compare with.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from _common import options, save
from matplotlib.figure import Figure
from torch import Tensor, nn

from hjtorch.nn import ViscousHJ
from hjtorch.optim import HessianFree

args = options(__doc__)
EPS, SECONDS = 0.05, 0.2 if args.quick else 10
torch.set_default_dtype(torch.float64)
p, gamma = torch.tensor([[-1.0], [0.2], [1.5]]), torch.tensor([0.4, 0.0, 0.9])
layer = ViscousHJ.from_parameters(p=p, gamma=gamma, eps=EPS).requires_grad_(False)
test = torch.cartesian_prod(torch.linspace(-2, 2, 241), torch.linspace(0, 1, 41))


def exact(points: Tensor) -> Tensor:
    return layer(points[:, :1], t=points[:, 1])


def draw(count: int = 750) -> tuple[Tensor, Tensor]:
    """Points (x, t) inside the domain, and 250 on its edges t = 0 and x = ±2."""
    points = torch.rand(250 + count, 2) * torch.tensor([4, 1]) - torch.tensor([2, 0])
    points[:200, 1], points[200:225, 0], points[225:250, 0] = 0, -2, 2
    return points[250:], points[:250]


def residual(net: nn.Module, inside: Tensor) -> Tensor:
    inside = inside.detach().requires_grad_()
    (first,) = torch.autograd.grad(net(inside).sum(), inside, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), inside, create_graph=True)
    return first[:, 1] - first[:, 0] ** 2 / 2 - EPS / 2 * second[:, 0]


def loss(net: nn.Module, inside: Tensor, edge: Tensor) -> Tensor:
    return residual(net, inside).square().mean() + 100 * (net(edge)[:, 0] - exact(edge)).square().mean()


def new_points(net: nn.Module) -> Iterator[object]:
    """Each step prefers points with a large residual. That choice uses the net, so it precedes the step."""
    optimizer = HessianFree(net.parameters())
    while True:
        candidates, edge = draw(6000)
        sizes = residual(net, candidates).detach().abs()
        inside = candidates[torch.multinomial(sizes + sizes.mean(), 750)]
        yield optimizer.step(partial(loss, net, inside, edge))


def fixed_points(net: nn.Module) -> Iterator[object]:
    optimizer, points = HessianFree(net.parameters()), draw()
    while True:
        yield optimizer.step(lambda: loss(net, *points))


def adam_then_lbfgs(net: nn.Module) -> Iterator[object]:
    adam, points, switch = torch.optim.Adam(net.parameters(), 3e-3), draw(), time.perf_counter() + SECONDS / 5
    lbfgs = torch.optim.LBFGS(net.parameters(), 1, 20, None, 0, 0, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        net.zero_grad()
        (value := 1e6 * loss(net, *points)).backward()  # L-BFGS stalls on small losses.
        return value

    while True:
        yield (adam if time.perf_counter() < switch else lbfgs).step(closure)


def solve(train: Callable[[nn.Module], Iterator[object]]) -> tuple[list[float], list[float], Tensor]:
    """The times and largest errors along the way, and the last error on the test grid."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1))
    steps, times, errors = train(net), [0.0], []
    next(steps)  # The first step imports parts of torch.
    while times[-1] < SECONDS:
        start = time.perf_counter()
        while time.perf_counter() < start + SECONDS / 40:
            next(steps)
        times.append(times[-1] + time.perf_counter() - start)
        error = net(test)[:, 0].detach() - exact(test)
        errors.append(error.abs().max().item())
    return times[1:], errors, error.view(241, 41)


METHODS = {
    "Adam, then L-BFGS": adam_then_lbfgs,
    "HessianFree, fixed points": fixed_points,
    "HessianFree, new points": new_points,
}
figure = Figure(figsize=(12, 3.3), layout="constrained")
solution, difference, curves = figure.subplots(1, 3)
for name, train in METHODS.items():
    times, errors, error = solve(train)
    print(f"{name:26} largest error {errors[-1]:.1e}")
    curves.semilogy(times, errors, label=name)
curves.set(xlabel="seconds", title="Largest error")
curves.legend()
slope = (exact(test).view_as(error) + error).diff(dim=0) * 60
for axes, values, title, style in (
    (solution, slope, "∂S/∂x from HessianFree", {}),
    (difference, error, "The error of S", {"cmap": "RdBu", "vmin": -errors[-1], "vmax": errors[-1]}),
):
    figure.colorbar(axes.imshow(values.T, origin="lower", extent=(-2, 2, 0, 1), aspect="auto", **style))
    axes.set(xlabel="x", ylabel="t", title=title)
save(figure, args)
