"""Time, error and error estimate of `cole_hopf` by sampling, beside plain Monte Carlo on the heat kernel.

Targets: Han, Jentzen and E's values within 1e-3 in under a second, and estimates that cover the error for
95 seeds in 100.
"""

import argparse
import math
import statistics
import time

import torch
from torch import Tensor

from bench import viscous_problems as problems
from bench.measure import Table
from hjtorch import pde

# The data, the dimension, eps, the size of each coordinate of the points, and their number.
CASES = [
    (problems.quadratic, 100, 1e-4, 1.0, 10),
    (problems.ball, 10, 0.01, 1.0, 100),
    (problems.ball, 1000, 0.01, 0.1, 2),
    (problems.one_norm, 100, 0.01, 1.0, 5),
    (problems.rotated_one_norm, 10, 0.01, 1.0, 5),
    (problems.max_norm, 10, 0.1, 1.0, 10),
    (problems.cosines, 30, 0.1, 1.0, 10),
    (problems.four_wells, 10, 0.01, 0.003, 5),
]


def estimate(problem: problems.Problem, eps: float, x: Tensor, seed: int = 0) -> tuple[Tensor, Tensor, float]:
    """The true errors, their estimates, and the seconds taken."""
    start = time.perf_counter()
    values, estimates = (
        each.cpu() for each in pde.cole_hopf(problem.initial, eps=eps, seed=seed).estimate(x, 1.0)
    )
    seconds = time.perf_counter() - start
    return (values - exact(problem, x)).abs(), estimates, seconds


def exact(problem: problems.Problem, x: Tensor) -> Tensor:
    return torch.stack([problem.exact(point, point.new_tensor(1.0)) for point in x.cpu()])


def plain_error(problem: problems.Problem, eps: float, x: Tensor, seconds: float) -> float:
    """The largest error of -eps log mean exp(-J(x + sqrt(eps) z) / eps), in the same time."""
    start, logs, count = time.perf_counter(), [], 2**18 // x.numel()
    while time.perf_counter() - start < seconds:
        z = torch.randn(count, x.shape[1], device=x.device).double()
        logs.append((problem.initial(x[:, None] + eps**0.5 * z) / -eps).logsumexp(1).cpu())
    values = -eps * (torch.stack(logs).logsumexp(0) - math.log(count * len(logs)))
    return (values - exact(problem, x)).abs().max().item()


def han_jentzen_e(table: Table, device: str, seeds: range) -> None:
    """Errors are in S / 2, which is the published quantity."""
    problem = problems.han_jentzen_e(100, 2.0)
    for coordinate in 0, 1:
        x = torch.full((1, 100), coordinate, dtype=torch.float64, device=device)
        errors, estimates, times = zip(*(estimate(problem, 2.0, x, seed) for seed in seeds), strict=True)
        errors, estimates, seconds = torch.cat(errors), torch.cat(estimates), statistics.median(times)
        table.add(
            case=f"han_jentzen_e at {coordinate}",
            n=100,
            seconds=seconds,
            slowest=max(times),
            error=errors.max().item() / 2,
            estimate=estimates.max().item() / 2,
            covered=f"{(errors <= estimates).sum()}/{len(seeds)}",
            plain_error=plain_error(problem, 2.0, x, seconds) / 2,
        )


def others(table: Table, device: str) -> None:
    """Seconds are for each point, and errors are the largest among the points."""
    for make, dim, eps, size, count in CASES:
        torch.manual_seed(0)
        problem, x = make(dim, eps), size * torch.randn(count, dim, dtype=torch.float64).to(device)
        errors, estimates, seconds = estimate(problem, eps, x)
        table.add(
            case=make.__name__,
            n=dim,
            eps=eps,
            seconds=seconds / count,
            error=errors.max().item(),
            estimate=estimates.max().item(),
            covered=f"{(errors <= estimates).sum()}/{count}",
            plain_error=plain_error(problem, eps, x, seconds),
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="for Han, Jentzen and E's problem")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    table = Table("viscous", options.device)
    han_jentzen_e(table, options.device, range(options.seeds))
    others(table, options.device)


if __name__ == "__main__":
    main()
