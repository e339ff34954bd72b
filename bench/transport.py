"""HessianFree beside L-BFGS on the smoothed dual of semi-discrete optimal transport.

The loss is mean f(x) + mean gamma for a `LogSumExpHJ` f. Its gradient is each site's missing mass, and the
figure is the time until the sum of their absolute values is at most `--tolerance`. Measuring that error is
off the clock. The last rows switch off HessianFree's estimate of the Hessian, and then also its reuse of
directions.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

from bench.measure import Table
from bench.optim import Finished
from hjtorch.nn import LogSumExpHJ
from hjtorch.optim import HessianFree, _offsets, _preconditioning

Note = Callable[[Callable[[], Tensor]], None]  # takes a function that gives the gradient
Method = Callable[[Tensor, Callable[[], Tensor], Note], None]


def hessian_free(gamma: Tensor, loss: Callable[[], Tensor], note: Note) -> None:
    optimizer = HessianFree([gamma])
    while True:
        optimizer.step(loss)
        note(lambda: torch.autograd.grad(loss(), gamma)[0])


def without_estimate(gamma: Tensor, loss: Callable[[], Tensor], note: Note, pairs: int) -> None:
    with patch.object(_offsets, "MAX_SIZE", 0), patch.object(_preconditioning, "PAIRS", pairs):
        hessian_free(gamma, loss, note)


def lbfgs(gamma: Tensor, loss: Callable[[], Tensor], note: Note, history: int) -> None:
    optimizer = torch.optim.LBFGS([gamma], 1, 10**6, None, 0, 0, history, "strong_wolfe")
    scale = 1e6  # L-BFGS drops every update whose yᵀs is under 1e-10.

    def closure() -> Tensor:
        gamma.grad = None
        (value := scale * loss()).backward()
        note(lambda: gamma.grad / scale)
        return value

    while True:
        optimizer.step(closure)


METHODS: dict[str, Method] = {
    "HessianFree": hessian_free,
    "L-BFGS(10)": partial(lbfgs, history=10),
    "L-BFGS(100)": partial(lbfgs, history=100),
    "no estimate": partial(without_estimate, pairs=_preconditioning.PAIRS),
    "no estimate, no reuse": partial(without_estimate, pairs=0),
}


def run(method: Method, seed: int, args: argparse.Namespace) -> tuple[float, float]:
    """The seconds, or inf if the budget ran out, and the least mass error."""
    torch.manual_seed(seed)
    x, p = (torch.rand(n, 2, dtype=torch.float64, device=args.device) for n in (args.points, args.sites))
    layer = LogSumExpHJ.from_parameters(p=p, gamma=p.square().sum(1) / 2, eps=args.eps).requires_grad_(False)
    gamma, least, start = layer.gamma.requires_grad_(), math.inf, time.perf_counter()

    def note(gradient: Callable[[], Tensor]) -> None:
        nonlocal least, start
        pause = time.perf_counter()
        least = min(least, gradient().abs().sum().item())
        start += time.perf_counter() - pause
        if least <= args.tolerance or time.perf_counter() > start + args.budget:
            raise Finished

    with suppress(Finished):
        method(gamma, lambda: layer(x).mean() + gamma.mean(), note)
    return time.perf_counter() - start if least <= args.tolerance else math.inf, least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--points", type=int, default=20000)
    parser.add_argument("--sites", type=int, default=200)
    parser.add_argument("--eps", type=float, default=1e-3)
    parser.add_argument("--tolerance", type=float, default=1e-7)
    parser.add_argument("--budget", type=float, default=8, help="seconds for each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    args = parser.parse_args()
    if args.quick:
        args.points, args.sites, args.seeds = 1000, 40, args.seeds[:1]
    table = Table("transport", args.device)
    for label, method in METHODS.items():
        run(method, 0, argparse.Namespace(**vars(args) | {"points": 200, "budget": 0.05}))  # first calls
        results = [run(method, seed, args) for seed in args.seeds]
        seconds, errors = zip(*results, strict=True)
        table.add(method=label, seconds=statistics.median(seconds), error=statistics.median(errors))


if __name__ == "__main__":
    main()
