"""Time and error of the equation solvers, beside hj-reachability and plain torch."""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from bench.measure import Table, time_call
from hjtorch import pde
from hjtorch.nn import LaxOleinikHJ, MaxPlusHJ


def kinetic(p: Tensor) -> Tensor:
    return (p * p).sum(-1) / 2


def anisotropic(p: Tensor) -> Tensor:
    return (p * p * torch.logspace(-1, 1, p.shape[-1], device=p.device)).sum(-1) / 2


HAMILTONIANS = {
    "quadratic": kinetic,
    "anisotropic": anisotropic,
    "quartic": lambda p: kinetic(p) ** 2,
    "two-norm": lambda p: p.norm(dim=-1),
    "max-norm": lambda p: p.abs().amax(-1),
    "one-norm": lambda p: p.abs().sum(-1),
}


def once(call: Callable, device: str) -> tuple:
    """The result and the seconds of a single call, with whatever set-up it does."""
    synchronise = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None
    synchronise()
    start = time.perf_counter()
    result = call()
    synchronise()
    return result, time.perf_counter() - start


def random_net(dim: int, neurons: int, device: str) -> MaxPlusHJ:
    """Standard normal parameters, whose maximisers rest on many neurons."""
    p, gamma = torch.randn(neurons, dim, dtype=torch.float64), torch.randn(neurons, dtype=torch.float64)
    return MaxPlusHJ.from_parameters(p=p, gamma=gamma, theta=torch.randn_like(gamma)).to(device)


def grid(table: Table, device: str, quick: bool) -> None:
    """At t = 1 and every node of a grid on [-2, 2]^n, set-up included.

    Target: ahead of hj-reachability's default scheme for each n, and 100x at n = 4, with no larger error.
    """
    for dim, size in ((2, 101), (3, 31), (4, 15)) if quick else ((2, 401), (3, 101), (4, 41)):
        corners = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=dim)), device=device)
        race(table, "Huber", corners, torch.zeros_like(corners[:, 0]), kinetic, size, 1.0)


def random_grid(table: Table, device: str, quick: bool) -> None:
    """The same race at n = 4, with two random neurons in each orthant and a quartic term in H."""
    signs = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=4))).repeat(2, 1)
    p, gamma = (signs * (0.4 + 0.6 * torch.rand(32, 4))).to(device), (torch.rand(32) / 2).to(device)
    race(table, "random", p, gamma, lambda p: (p**2 / 4 + p**4 / 8).sum(-1), 15 if quick else 41, 1.0)


def race(
    table: Table, name: str, p: Tensor, gamma: Tensor, hamiltonian: Callable, size: int, speed: float
) -> None:
    """The peer, then `solve` at the peer's error and at its default. `speed` bounds each |dH/dp_k|."""
    dim, device = p.shape[1], str(p.device)
    x = torch.stack(torch.meshgrid(*[torch.linspace(-2, 2, size, device=device)] * dim, indexing="ij"), -1)

    def ours(tolerance: float) -> Tensor:
        initial = MaxPlusHJ.from_parameters(p=p, gamma=gamma)
        return pde.solve(initial, hamiltonian, convexity="convex", tolerance=tolerance)(x, 1.0)

    tight, tight_seconds = once(lambda: ours(1e-6), device)
    exact, judged = tight, ...
    if name == "Huber":
        exact = torch.where(x.abs() < 1, x.double() ** 2 / 2, x.double().abs() - 0.5).sum(-1)
    else:  # The peer has to guess what flows in, so it is judged only where nothing from outside arrives.
        judged = (x.abs() <= 2 - speed).all(-1)
    row, tolerance, peer = {"case": name, "n": dim, "points": size**dim}, dim / size, math.nan
    if find_spec("hj_reachability") is not None:
        from bench.grid_solver import solve_on_grid

        start = MaxPlusHJ.from_parameters(p=p, gamma=gamma)(x)
        values, peer = once(lambda: solve_on_grid(start, hamiltonian, 2.0, 1.0, "very_high", speed), device)
        tolerance = (values - exact)[judged].abs().max().item()
        table.add(**row, solver="hj-reachability", seconds=peer, error=tolerance)
    runs = {tolerance: once(lambda: ours(tolerance), device), 1e-6: (tight, tight_seconds)}
    for wanted, (values, seconds) in runs.items():
        figures = {
            "seconds": seconds,
            "error": (values - exact).abs().max().item(),
            "speedup": peer / seconds,
        }
        table.add(**row, solver="hjtorch", tolerance=wanted, **figures)


def convex(table: Table, device: str, quick: bool) -> None:
    """Target: under 100 us a point at n = 16 with 256 neurons, to a gap of 1e-6."""
    initial = random_net(16, 256, device)
    for name, t in [*((name, 1.0) for name in HAMILTONIANS), ("quadratic", 100.0)]:
        count = 256 if quick else 4000 if name == "one-norm" else 20_000
        x = torch.randn(count, 16, dtype=torch.float64).to(device)
        solution = pde.solve(initial, HAMILTONIANS[name], convexity="convex")
        gaps, seconds = once(lambda solution=solution, x=x, t=t: solution.gap(x, t), device)
        figures = {"us_per_point": 1e6 * seconds / count, "error": gaps.max().item()}
        table.add(case="convex", n=16, neurons=256, hamiltonian=name, t=t, points=count, **figures)


def dimensions(table: Table, device: str, quick: bool) -> None:
    """Sixteen neurons of unit length in up to a million dimensions, where no grid can follow."""
    for dim in 10 ** torch.arange(1, 5 if quick else 7):
        dim, count = int(dim), max(4, min(500 if quick else 10_000, 10**6 // int(dim)))
        initial, x = random_net(dim, 16, device), torch.randn(count, dim, dtype=torch.float64).to(device)
        initial.p /= dim**0.5
        for name, hamiltonian in ("convex", kinetic), ("concave", lambda p: -kinetic(p)):
            solution = pde.solve(initial, hamiltonian, convexity=name)
            gaps, seconds = once(lambda solution=solution, x=x: solution.gap(x, 1.0), device)
            figures = {"us_per_point": 1e6 * seconds / count, "error": gaps.max().item()}
            table.add(case="dimensions", n=dim, neurons=16, hamiltonian=name, points=count, **figures)


def waves(table: Table, device: str, quick: bool) -> None:
    """Targets: `riemann` within 1e-3; viscous Burgers within 1e-10 on a 256 x 100 grid in under a second."""

    def flux(u: Tensor) -> Tensor:
        return u**2 / (u**2 + (1 - u) ** 2 / 2)

    u = torch.linspace(0.58, 1, 1000 if quick else 100_000, dtype=torch.float64, device=device)
    x = u * (1 - u) / (u**2 + (1 - u) ** 2 / 2) ** 2
    pde.riemann(flux, 1, 0)(x[:1], 1.0)  # imports SciPy
    values, seconds = once(lambda: pde.riemann(flux, 1, 0)(x, 1.0), device)
    table.add(case="Buckley-Leverett", points=len(x), seconds=seconds, error=(values - u).abs().max().item())

    def initial(x: Tensor) -> Tensor:
        return (math.pi * x[..., 0]).cos() / math.pi

    eps = 0.02 / math.pi
    x = torch.linspace(-1, 1, 32 if quick else 256, dtype=torch.float64, device=device)
    t = torch.linspace(0, 0.99, 100, dtype=torch.float64, device=device)
    values, seconds = once(
        lambda: pde.cole_hopf(initial, eps=eps).momentum(x[:, None, None], t)[..., 0], device
    )
    # The reference averages the initial velocity over each point's own heat kernel.
    z = torch.linspace(-24, 24, 385, dtype=torch.float64, device=device)
    feet = x[:, None, None] + (eps * t).sqrt()[:, None] * z
    exact = -((-initial(feet[..., None]) / eps - z**2 / 2).softmax(-1) * (math.pi * feet).sin()).sum(-1)
    error = ((values - exact).norm() / exact.norm()).item()
    table.add(case="viscous Burgers", points=values.numel(), seconds=seconds, error=error)


def rough(table: Table, device: str, quick: bool) -> None:
    """`cole_hopf` on |x|_1, whose solution is a sum over the coordinates. Target: within 1e-6."""
    for dim in (1, 2) if quick else (1, 2, 3):
        x = torch.randn(5, dim, dtype=torch.float64).to(device)
        solution = pde.cole_hopf(HAMILTONIANS["one-norm"], eps=0.5)
        values, seconds = once(lambda solution=solution, x=x: solution(x, 1.0), device)
        sides = [1 - 2 * s * x + torch.special.log_ndtr((s * x - 1) / 0.5**0.5) for s in (1, -1)]
        error = (values + 0.5 * torch.logaddexp(*sides).sum(-1)).abs().max().item()
        table.add(case="kinked Cole-Hopf", n=dim, points=5, seconds=seconds, error=error)


def convexity(table: Table, device: str, quick: bool) -> None:
    """Building a solution, with a Hamiltonian that the rules prove convex and with one that is searched."""
    for dim in (4, 32) if quick else (4, 32, 256):
        initial = random_net(dim, 4 * dim, device)
        for name in "quadratic", "searched":
            function = HAMILTONIANS.get(name, lambda p: p.cosh().sum(-1))
            seconds = time_call(partial(pde.solve, initial, function, convexity="convex"), device).median
            table.add(case="convexity", n=dim, neurons=4 * dim, hamiltonian=name, seconds=seconds)


def theory(table: Table, device: str, quick: bool) -> None:
    """Target: seconds at 1,000 neurons in 10 dimensions."""
    layer = random_net(10, 100 if quick else 1000, device)
    for function in pde.check, pde.prune:
        seconds = once(lambda function=function: function(layer), device)[1]
        table.add(case=function.__name__, n=10, neurons=layer.neurons, seconds=seconds)
    # Each of these is within float32's rounding of a mixture of its neighbours.
    close = pde.tangent_planes(kinetic, torch.linspace(-1, 1, 200 if quick else 2000, device=device)[:, None])
    table.add(
        case="prune, float32", n=1, neurons=close.neurons, seconds=once(lambda: pde.prune(close), device)[1]
    )


def min_plus(table: Table, device: str, quick: bool) -> None:
    """The Lax-Oleinik net beside its formula in plain torch."""
    for dim, neurons, count in (2, 1024, 1024), (64, 256, 1024):
        count = count if quick else 8 * count
        u, a, x = (torch.randn(*shape, device=device) for shape in ((neurons, dim), (neurons,), (count, dim)))
        for name, lagrangian, plain in [
            ("quadratic", None, lambda u=u, a=a, x=x: (torch.cdist(x, u).square_() / 2 + a).amin(1)),
            (
                "two-norm",
                HAMILTONIANS["two-norm"],
                lambda u=u, a=a, x=x: ((x[:, None] - u).norm(dim=-1) + a).amin(1),
            ),
        ]:
            net = LaxOleinikHJ.from_parameters(u=u, a=a, lagrangian=lagrangian)
            seconds = time_call(lambda net=net, x=x: net(x, 1.0), device).median
            figures = {
                "error": (net(x, 1.0) - plain()).abs().max().item(),
                "speedup": time_call(plain, device).median / seconds,
            }
            table.add(
                case="Lax-Oleinik",
                n=dim,
                neurons=neurons,
                lagrangian=name,
                points=count,
                seconds=seconds,
                **figures,
            )


CASES = {
    case.__name__: case
    for case in (convex, grid, random_grid, dimensions, waves, rough, convexity, theory, min_plus)
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run at small sizes")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="the cases to run")
    options = parser.parse_args()
    table = Table("pde", options.device)
    # Loading the kernels is part of importing the package, not of setting up a problem.
    pde.solve(random_net(2, 4, options.device), kinetic, convexity="convex")(
        torch.ones(2, device=options.device), 1.0
    )
    for name in options.only:
        torch.manual_seed(0)
        CASES[name](table, options.device, options.quick)


if __name__ == "__main__":
    main()
