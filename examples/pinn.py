"""A physics-informed network trained with HessianFree, beside L-BFGS and Adam for the same time.

The equation is the viscous Hamilton-Jacobi equation S_t − ½ S_x² = (ε/2) S_xx. A `ViscousHJ` layer solves it
exactly, so it supplies the initial and boundary values and the answer to compare with.
"""

import time
from collections.abc import Callable

import torch
from _common import options, save
from matplotlib.figure import Figure
from torch import Tensor, nn

from hjtorch.nn import ViscousHJ
from hjtorch.optim import HessianFree

args = options(__doc__)
EPS = 0.3
torch.manual_seed(0)
p, gamma = torch.tensor([[[-1.0], [0.2], [1.5]], [[0.4], [0.0], [0.9]]], dtype=torch.float64)
layer = ViscousHJ.from_parameters(p=p, gamma=gamma[:, 0], eps=EPS).requires_grad_(False)


def exact(points: Tensor) -> Tensor:
    return layer(points[:, :1], t=points[:, 1])


def grid(xs: int, ts: int) -> Tensor:
    return torch.cartesian_prod(torch.linspace(-2, 2, xs), torch.linspace(0, 1, ts)).double()


inside, test = grid(31, 11).requires_grad_(), grid(121, 41)
edge = inside.detach()[(inside[:, 0].abs() == 2) | (inside[:, 1] == 0)]
known = exact(edge)


def loss_and_residuals(net: nn.Module) -> tuple[Tensor, tuple[Tensor, ...]]:
    (first,) = torch.autograd.grad(net(inside).sum(), inside, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), inside, create_graph=True)
    equation = first[:, 1] - first[:, 0] ** 2 / 2 - EPS / 2 * second[:, 0]
    boundary = net(edge)[:, 0] - known
    return equation.square().mean() + boundary.square().mean(), (equation, boundary)


def solve(
    make: Callable[..., torch.optim.Optimizer], seconds: float
) -> tuple[list[float], list[float], Tensor]:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)).double()
    optimizer = make(net.parameters())

    def closure() -> object:
        loss, residuals = loss_and_residuals(net)
        if isinstance(optimizer, HessianFree):
            return loss, residuals  # the residuals ask for Gauss-Newton products
        optimizer.zero_grad()
        loss.backward()
        return loss

    times, losses, start = [], [], time.perf_counter()
    while not times or times[-1] < seconds:
        losses.append(optimizer.step(closure).item())
        times.append(time.perf_counter() - start)
    return times, losses, (net(test)[:, 0].detach() - exact(test)).view(121, 41)


OPTIMIZERS = {
    "Adam": lambda params: torch.optim.Adam(params, 3e-3),
    "L-BFGS": lambda params: torch.optim.LBFGS(params, 1, 20, None, 0, 0, line_search_fn="strong_wolfe"),
    "HessianFree": HessianFree,
}
figure = Figure(figsize=(12, 3.3), layout="constrained")
solution, errors, curves = figure.subplots(1, 3)
for name, make in OPTIMIZERS.items():
    times, losses, error = solve(make, 0.2 if args.quick else 5)
    print(f"{name:12} loss {min(losses):.1e}, largest error {error.abs().max():.1e}")
    curves.semilogy(times, torch.tensor(losses).cummin(0).values, label=name)
curves.set(xlabel="seconds", title="Lowest loss so far")
curves.legend()
largest = error.abs().max().item()
for axes, values, title, style in (
    (solution, exact(test).view(121, 41) + error, "S from HessianFree", {}),
    (errors, error, "Its error", {"cmap": "RdBu", "vmin": -largest, "vmax": largest}),
):
    figure.colorbar(axes.imshow(values.T, origin="lower", extent=(-2, 2, 0, 1), aspect="auto", **style))
    axes.set(xlabel="x", ylabel="t", title=title)
save(figure, args)
