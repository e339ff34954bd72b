"""Time the CPU methods that skip neurons, beside our own brute force and the best peer.

Every time is that of a whole call, with all rounding and sorting on the clock.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bench.layers import ours
from bench.measure import RESULTS, Table, time_call
from bench.peers import PEERS, Unsuited, matmul_form
from hjtorch import mnist
from hjtorch._ops.backends import cpp

BRUTE_FORCE = "tiles", "rows", "columns", "wide"
CHECKED = 128  # Points compared with float64.


class Case(NamedTuple):
    name: str
    x: Tensor
    p: Tensor
    gamma: Tensor
    eps: float | None = None
    peers: str = ""  # A regular expression for the functions in peers.py.


def normal(points: int, neurons: int, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    return torch.randn(points, dim), torch.randn(neurons, dim), torch.randn(neurons)


def nearest(x: Tensor, p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The layer whose winner is the nearest row of p, so that every neuron wins somewhere."""
    return x, p, p.square().sum(1) / 2


def screen(args: argparse.Namespace) -> Iterator[Case]:
    for eps in None, 1.0, 4.0, 16.0:
        for dim in (64, 128, 256, 512, 1024) if eps in (None, 1.0) else (64, 1024):
            yield Case("normal", *normal(2000 // args.shrink, 4096 // args.shrink, dim), eps, "^(?!keops)")


def prune(args: argparse.Namespace) -> Iterator[Case]:
    for eps, dim in (None, 1), (None, 2), (None, 3), (None, 4), (1e-3, 2):
        x, p, _ = normal(100_000 // args.shrink, 4096 // args.shrink, dim)
        # Eager torch would store 1.6 GB of scores, and is slower than its chunked form.
        yield Case("all can win", *nearest(x, p), eps, "^(?!eager)")


def worst(args: argparse.Namespace) -> Iterator[Case]:
    """Nothing can be skipped, so the only comparison is with brute force."""
    for points, neurons, dim in (100_000, 4096, 2), (2000, 500, 2), (2000, 4096, 256), (256, 512, 64):
        x, p, gamma = normal(points // args.shrink, neurons // args.shrink, dim)
        yield Case("equal neurons", x, p[0] + 1e-7 * p, 0 * gamma, peers="^$")
        yield Case("large eps", x, p, gamma, 100.0, "^$")


def images(args: argparse.Namespace) -> Iterator[Case]:
    """MNIST: the nearest of all training images to each of some test images."""
    if args.quick and not args.data:
        return
    data = mnist.load(args.data)
    test, train = data.test.images[: 2000 // args.shrink], data.train.images[:: args.shrink]
    yield Case("MNIST", *nearest(test.flatten(1) / 255, train.flatten(1) / 255), peers="chunked|faiss")


SUITES = {suite.__name__: suite for suite in (screen, prune, worst, images)}


def compare(case: Case, args: argparse.Namespace) -> dict:
    x, p, gamma, eps = case[1:5]
    exact = x[:CHECKED].double(), p.double(), gamma.double()
    expected = matmul_form(*exact, eps)

    def error(call: Callable[[], Tensor]) -> float:
        found = call()[:CHECKED]
        if not found.is_floating_point():
            found = (exact[0] * exact[1][found]).sum(1) - exact[2][found]
        return ((found - expected).abs().max() / expected.abs().max().clamp(min=1)).item()

    def milliseconds(call: Callable[[], object]) -> float:
        return 1e3 * time_call(call, budget=args.budget).median

    call = partial(ours, x, p, gamma, eps)
    row = {"data": case.name, "points": len(x), "neurons": len(p), "n": x.shape[1], "eps": eps}
    with cpp.using() as settings:
        row |= {"error": error(call), "methods": "+".join(sorted(settings.methods_used))}
    if not row["error"] <= 2e-5:
        raise SystemExit(f"hjtorch is inaccurate on {row}")
    row["ms"] = own = milliseconds(call)
    with cpp.using(methods=BRUTE_FORCE):
        row["over_brute_force"] = milliseconds(call) / own

    peers = {}
    for peer in PEERS:
        if re.search(case.peers, peer.__name__) and re.search(args.peers, peer.__name__):
            with suppress(Unsuited, ImportError):
                calls = peer(x, p, gamma, eps)
                peers |= {name: milliseconds(other) for name, other in calls.items() if error(other) <= 2e-5}
    if peers:
        best = min(peers, key=peers.__getitem__)
        row |= {"best_peer": best, "over_best_peer": peers[best] / own}
    return row | {f"{name} ms": ms for name, ms in peers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, action="append", help="default: all")
    parser.add_argument("--quick", action="store_true", help="small shapes, to try the script")
    parser.add_argument("--device", choices=["cpu"], default="cpu")
    parser.add_argument("--data", help="MNIST's four IDX files (default: download them)")
    parser.add_argument("--peers", default="", help="a regular expression for the functions in peers.py")
    parser.add_argument("--budget", type=float, default=0.2, help="seconds for each timing")
    parser.add_argument("--output", type=Path, default=RESULTS)
    args = parser.parse_args()
    args.shrink = 16 if args.quick else 1
    torch.manual_seed(0)
    print("instruction set:", cpp.instruction_sets()[0])
    table = Table("skipping", folder=args.output)
    # New threads can share one core for a second or so, before the system spreads them out.
    until = time.monotonic() + 2 / args.shrink
    while time.monotonic() < until:
        ours(*normal(1000, 1000, 8), None)
    for name in args.suite or SUITES:
        for case in SUITES[name](args):
            table.add(suite=name, **compare(case, args))
    for eps in None, 1.0:
        rows = [row for row in table.rows if row["suite"] == "screen" and row["eps"] == eps]
        if ratios := [row["over_best_peer"] for row in rows if "best_peer" in row]:
            mean = statistics.geometric_mean(ratios)
            print(f"n = 64 to 1024, eps = {eps}: geometric mean {mean:.2f}x, least {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
