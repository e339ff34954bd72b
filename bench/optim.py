"""HessianFree on its defaults beside other optimisers, on full batches.

The figure is the time until a loss at or below the target is first evaluated, or else the lowest loss within
the budget.
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.measure import Table
from hjtorch.optim import HessianFree, _dense_layers


class Problem(NamedTuple):
    params: list[Tensor]
    outputs: Callable[[], Tensor]
    target: float
    loss: Callable[[Tensor], Tensor] | None = None  # None: the outputs are residuals; take their mean square


def mlp(*widths: int, activation: type[nn.Module] = nn.Tanh) -> nn.Module:
    layers = [m for a, b in zip(widths, widths[1:], strict=False) for m in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def rosenbrock(n: int) -> Problem:
    w = torch.tensor([-1.2, 1.0], dtype=torch.float64).repeat(n // 2).requires_grad_()
    return Problem([w], lambda: torch.cat([10 * (w[1:] - w[:-1] ** 2), 1 - w[:-1]]), 1e-10 / (2 * n - 2))


def tanh_fit() -> Problem:
    net, x = mlp(1, 32, 32, 1), torch.linspace(-1, 1, 256)[:, None]
    y = torch.sin(6 * x) * torch.exp(-(x**2))
    return Problem(list(net.parameters()), lambda: net(x) - y, 1e-6)


def surface_fit() -> Problem:
    net, x = mlp(2, 24, 24, 24, 1).double(), torch.rand(1000, 2, dtype=torch.float64) * 2 - 1
    y = torch.sin(3 * x[:, :1]) * torch.cos(2 * x[:, 1:] + x[:, :1])
    return Problem(list(net.parameters()), lambda: net(x) - y, 3e-6)


def poisson() -> Problem:
    net, x = mlp(1, 20, 20, 1).double(), torch.linspace(0, 1, 100, dtype=torch.float64)[:, None]
    x.requires_grad_()

    def residuals() -> Tensor:
        u = net(x)
        (u_x,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        return torch.cat([u_xx / 40 + torch.sin(2 * math.pi * x.detach()), 10 * u[[0, -1]]])

    return Problem(list(net.parameters()), residuals, 1e-7)


def logistic() -> Problem:
    """Ten classes from 100 correlated features; the target is the optimum plus 1e-6."""
    mix = torch.linalg.qr(torch.randn(100, 100)).Q * torch.logspace(0, -2, 100)[:, None]
    z = torch.randn(4000, 100)
    x, y = (z @ mix).double(), (z[:, :10] + torch.randn(4000, 10)).argmax(1)
    w = torch.zeros(100, 10, dtype=torch.float64, requires_grad=True)
    whitened = torch.zeros_like(w, requires_grad=True)
    solver = torch.optim.LBFGS([whitened], max_iter=200, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        solver.zero_grad()
        loss = F.cross_entropy(z.double() @ whitened, y)
        loss.backward()
        return loss

    solver.step(closure)
    return Problem([w], lambda: x @ w, closure().item() + 1e-6, partial(F.cross_entropy, target=y))


def completion() -> Problem:
    """A 200 x 200 matrix of rank 5 and condition 100, from a fifth of its entries."""
    matrix = (torch.randn(200, 5) * torch.logspace(0, -2, 5) @ torch.randn(5, 200)).double()
    seen = torch.rand(200, 200) < 0.2
    u, v = (torch.randn(200, 5, dtype=torch.float64).mul(0.1).requires_grad_() for _ in range(2))
    return Problem([u, v], lambda: (u @ v.T - matrix) * seen, 1e-12)


def autoencoder() -> Problem:
    net, s = mlp(30, 64, 3, 64, 30, activation=nn.SiLU), torch.rand(500, 2)
    x = torch.sin(s @ torch.randn(2, 30) * 2)
    return Problem(list(net.parameters()), lambda: net(x) - x, 1e-4)


def spirals() -> Problem:
    angle, label = torch.rand(600) * 9 + 1, torch.arange(600) % 3
    x = torch.stack([(angle + 2.094 * label).cos(), (angle + 2.094 * label).sin()], 1) * angle[:, None] / 5
    net = mlp(2, 32, 32, 3)
    return Problem(list(net.parameters()), lambda: net(x), 1e-4, partial(F.cross_entropy, target=label))


def relu_fit() -> Problem:
    net, x = mlp(10, 64, 64, 1, activation=nn.ReLU), torch.randn(500, 10)
    y = x[:, :1].sin() * x[:, 1:2] + x[:, 2:3].abs()
    return Problem(list(net.parameters()), lambda: net(x) - y, 1e-7)


def exponentials() -> Problem:
    """The rates and weights of four decays, from their sum."""
    t = torch.linspace(0, 5, 300, dtype=torch.float64)[:, None]
    y = (-t * torch.tensor([0.4, 1.1, 3.0, 7.0])).exp().sum(1)
    rates, weights = (torch.randn(4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    return Problem([rates, weights], lambda: (-t * rates.exp()).exp() @ weights - y, 1e-10)


PROBLEMS = {
    "rosenbrock-2": partial(rosenbrock, 2),
    "rosenbrock-30": partial(rosenbrock, 30),
    "tanh-fit": tanh_fit,
    "surface-fit": surface_fit,
    "poisson": poisson,
    "logistic": logistic,
    "completion": completion,
    "autoencoder": autoencoder,
    "spirals": spirals,
    "relu-fit": relu_fit,
    "exponentials": exponentials,
}


class Finished(Exception):
    pass


class Race:
    """A problem's closure, which ends the run at the target or when the budget is spent."""

    def __init__(self, problem: Problem, budget: float) -> None:
        self.problem, self.params, self.budget = problem, problem.params, budget
        self.best, self.seconds, self.start = math.inf, math.inf, time.perf_counter()

    def __call__(self) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            outputs = self.problem.outputs()
            loss = self.problem.loss(outputs) if self.problem.loss else outputs.square().mean()
        self.best = min(self.best, loss.item())
        elapsed = time.perf_counter() - self.start
        if self.best <= self.problem.target:
            self.seconds = elapsed
        if self.best <= self.problem.target or elapsed > self.budget:
            raise Finished
        return loss, outputs

    def with_backward(self, backward: bool = True) -> Tensor:
        loss = self()[0]
        if backward:
            for p in self.params:
                p.grad = None
            loss.backward()
        return loss


def hessian_free(race: Race, gauss_newton: bool = True) -> None:
    optimizer = HessianFree(race.params)
    while True:
        optimizer.step(race if gauss_newton else lambda: race()[0])


def learnt_factors(race: Race) -> None:
    """HessianFree without the Kronecker factors that it reads from dense layers."""
    with patch.object(_dense_layers, "_find", lambda head: {}):
        hessian_free(race)


def lbfgs(race: Race, history: int) -> None:
    optimizer = torch.optim.LBFGS(
        race.params, 1, 10**6, None, 0, 0, history_size=history, line_search_fn="strong_wolfe"
    )
    while True:
        optimizer.step(race.with_backward)


def torchmin(race: Race, method: str) -> None:
    from torchmin import Minimizer

    optimizer = Minimizer(race.params, method=method, tol=0, max_iter=10**6)

    def closure() -> Tensor:
        optimizer.zero_grad()
        return race()[0]

    while True:
        optimizer.step(closure)


def torchzero(race: Race, method: str) -> None:
    import torchzero as tz

    modules = {
        "newton-cg": lambda: [tz.m.NewtonCGSteihaug()],
        "l-bfgs": lambda: [tz.m.LBFGS(), tz.m.StrongWolfe()],
        "levenberg-marquardt": lambda: [tz.m.LevenbergMarquardt(tz.m.GaussNewton())],
    }[method]()
    optimizer = tz.Optimizer(race.params, *modules)
    residuals = method == "levenberg-marquardt"
    while True:
        optimizer.step((lambda backward=True: race()[1].flatten()) if residuals else race.with_backward)


def methods(problem: Problem) -> dict[str, Callable[[Race], None]]:
    """Every method that is installed, less those whose dense matrices are too large for this problem."""
    size = sum(p.numel() for p in problem.params)
    found = {"HessianFree": hessian_free, "HessianFree, loss only": partial(hessian_free, gauss_newton=False)}
    found["HessianFree, learnt factors"] = learnt_factors
    found |= {f"torch L-BFGS({history})": partial(lbfgs, history=history) for history in (10, 100)}
    if find_spec("torchmin"):
        names = (
            ["l-bfgs", "newton-cg", "trust-ncg"] + ["bfgs"] * (size < 2500) + ["trust-exact"] * (size < 100)
        )
        found |= {f"pytorch-minimize {name}": partial(torchmin, method=name) for name in names}
    if find_spec("torchzero"):
        dense = problem.loss is None and problem.outputs().numel() <= 2000
        names = ["l-bfgs", "newton-cg"] + ["levenberg-marquardt"] * dense
        found |= {f"torchzero {name}": partial(torchzero, method=name) for name in names}
    return found


def run(make: Callable[[], Problem], method: Callable[[Race], None], seed: int, budget: float) -> Race:
    torch.manual_seed(seed)
    race = Race(make(), budget)
    with suppress(Finished):
        method(race)
    return race


def typical_run(
    make: Callable[[], Problem], method: Callable[[Race], None], seed: int, budget: float
) -> Race:
    """A run of under 0.1 s is too noisy to time once, so it is the median of nine."""
    races = [run(make, method, seed, budget)]
    if min(races[0].seconds, budget) < 0.1:
        races += [run(make, method, seed, budget) for _ in range(8)]
    return sorted(races, key=lambda race: (race.seconds, race.best))[len(races) // 2]


def full_batch(table: Table, name: str, seed: int, budget: float) -> None:
    """A peer is stopped once it is slower than an earlier one."""
    fastest_peer = budget
    for label, method in methods(PROBLEMS[name]()).items():
        try:
            for _ in "imports", "first calls":
                run(partial(rosenbrock, 2), method, seed, 0.05)
            race = typical_run(PROBLEMS[name], method, seed, fastest_peer)
        except (RuntimeError, ValueError) as error:
            if label.startswith("HessianFree"):
                raise
            table.add(problem=name, method=label, error=type(error).__name__)
            continue
        table.add(problem=name, method=label, seconds=race.seconds, loss=race.best, allowed=fastest_peer)
        if not label.startswith("HessianFree"):
            fastest_peer = min(fastest_peer, race.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--budget", type=float, default=2, help="seconds for each run")
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.device != "cpu":
        torch.set_default_device(args.device)
    table = Table("optim", args.device)
    for name in args.problems or (["tanh-fit"] if args.quick else PROBLEMS):
        full_batch(table, name, args.seed, 0.2 if args.quick else args.budget)


if __name__ == "__main__":
    main()
