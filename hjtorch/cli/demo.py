"""Solve a Hamilton-Jacobi equation in 32 dimensions, check it, time it and draw it.

The equation is S_t + H(grad S) = 0 with H(p) = -sum_k c_k p_k^2 / 2, and S(x, 0) is the sum of the three
largest coordinates of x. H is concave, so one neuron for each triple of coordinates gives the viscosity
solution exactly. In closed form it is the sum of the three largest of x_k + t c_k / 2.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hjtorch import backend_for, plot
from hjtorch.nn import MaxPlusHJ

DIM, LARGEST, POINTS = 32, 3, 10_000
TIMES, PIXELS = (0.0, 0.4, 0.8), 400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default="hjtorch-demo.png", help="the picture (%(default)s)")


def _seconds(call: Callable[[], Tensor]) -> float:
    """The best of three runs, after one to warm up. Reading a value back waits for the GPU."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call()[0].item()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def _draw(solution: MaxPlusHJ, path: Path) -> None:
    """Colour a plane through the space by the momentum, and leave the shocks between the colours white."""
    from matplotlib.colors import LinearSegmentedColormap, ListedColormap
    from matplotlib.figure import Figure

    # On the plane x = sites @ u - |sites|^2 / 2, x_k is largest near site k. The sites form a spiral.
    k = torch.arange(DIM).to(solution.p)
    angle = k * math.pi * (3 - math.sqrt(5))
    sites = 1.15 * ((k + 0.5) / DIM).sqrt()[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    p, gamma = solution.p @ sites, solution.gamma + solution.p @ sites.square().sum(1) / 2
    restricted = MaxPlusHJ.from_parameters(p=p, gamma=gamma, theta=solution.theta)

    wheel = ["#1d3f8f", "#1b8fb5", "#35b8a0", "#f2c14e", "#f2804a", "#d63e6c", "#74308f", "#1d3f8f"]
    hue = p[:, 1].atan2(p[:, 0]) / (2 * math.pi) + 0.02 * solution.p @ (7 * k).sin()
    palette = LinearSegmentedColormap.from_list("wheel", wheel)(hue.remainder(1).cpu().numpy())[:, :3]
    palette += (1 - palette) * 0.6 * (-p.square().sum(1, keepdim=True)).exp().cpu().numpy()
    colours: dict[str, Any] = {"cmap": ListedColormap(palette), "vmin": -0.5, "vmax": len(palette) - 0.5}

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    figure.suptitle(f"A plane through a {DIM}-dimensional solution: momentum in colour, shocks in white")
    for axes, t in zip(figure.subplots(1, len(TIMES)), TIMES, strict=True):
        plot(
            restricted.active, [0, 0], axes=(1, 0), limits=(-1, 1), t=t, resolution=PIXELS, ax=axes, **colours
        )
        axes.set_title(f"t = {t:g}")
        axes.set_axis_off()
    figure.savefig(path, dpi=100)


def run(args: argparse.Namespace) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    triples = torch.combinations(torch.arange(DIM), LARGEST)
    p = torch.zeros(len(triples), DIM).scatter_(1, triples, 1).to(device)
    c = torch.linspace(0.05, 0.65, DIM, device=device) + 0.15 * (torch.arange(DIM, device=device) % 3 == 0)
    theta, gamma = -(p.square() @ c) / 2, p.new_zeros(len(p))
    solution = MaxPlusHJ.from_parameters(p=p, theta=theta, gamma=gamma).requires_grad_(False)

    x, t = torch.randn(POINTS, DIM, generator=torch.Generator().manual_seed(0)).to(device), 1.0
    exact = (x.double() + t * c.double() / 2).topk(LARGEST).values.sum(1)
    error = float((solution(x, t) - exact).abs().max() / exact.abs().max())
    ours = _seconds(lambda: solution(x, t))
    plain = _seconds(lambda: torch.addmm(-t * theta - gamma, x, p.T).amax(1))

    print(f"Equation  S_t + H(grad S) = 0 in {DIM} dimensions, solved by {len(p):,} neurons")
    print(f"Backend   {backend_for(x)} on {device}")
    print(f"Error     {error:.1e}, relative to the closed form at {POINTS:,} points")
    print(f"Time      {1e3 * ours:.2f} ms; plain torch {1e3 * plain:.2f} ms ({plain / ours:.1f}x)")
    if not error < 2e-5:
        raise FloatingPointError(f"the error must be under 2e-5, got {error:.1e}. Please report this.")
    _draw(solution, args.output)
    print(f"Picture   {args.output}")
    return 0
