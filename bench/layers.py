"""Time max_plus and log_sum_exp beside every peer that is installed, forward and forward + backward.

Each result is first compared with float64. A peer counts as accurate within 2e-5 of the largest value.
"""

import argparse
import multiprocessing
import re
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

from bench.measure import RESULTS, Table, peak_megabytes, time_call
from bench.peers import PEERS, Unsuited, matmul_form
from hjtorch.functional import log_sum_exp, max_plus

# Points, neurons, dimension.
SHAPES = {
    "cpu": [
        (1, 64, 8),
        (4, 200_000, 16),
        (256, 256, 4),
        (1_000_000, 64, 1),
        (100_000, 500, 2),
        (50_000, 1000, 3),
        (20_000, 1000, 8),
        (10_000, 2000, 16),
        (8000, 2000, 32),
        (4000, 4000, 64),
        (2000, 2000, 256),
        (2000, 2000, 1024),
        (8, 16, 1_000_000),
    ],
    "cuda": [
        (1, 64, 8),
        (4, 1_000_000, 16),
        (2000, 1000, 32),
        (1_000_000, 500, 1),
        (500_000, 1000, 2),
        (250_000, 2000, 4),
        (200_000, 2000, 8),
        (100_000, 4000, 16),
        (100_000, 4000, 64),
        (65_536, 4096, 128),
        (40_000, 8000, 256),
        (16_384, 8192, 1024),
        (8, 128, 1_000_000),
    ],
}
BFLOAT16_SHAPES = [(131_072, 4096, 64), (131_072, 4096, 128), (131_072, 4096, 256)]
QUICK_SHAPES = [(1, 8, 2), (50, 40, 20)]
EPS = 1.0


class Case(NamedTuple):
    op: str
    dtype: str
    points: int
    neurons: int
    n: int


def ours(x: Tensor, p: Tensor, gamma: Tensor, eps: float | None) -> Tensor:
    return max_plus(x, p, gamma) if eps is None else log_sum_exp(x, p, gamma, eps=eps)


def contenders(case: Case, args: argparse.Namespace) -> Iterator[tuple[dict, Callable[[], object]]]:
    """Each implementation that works here: its row so far, and the call to time."""
    torch.manual_seed(args.seed)
    shapes = (case.points, case.n), (case.neurons, case.n), (case.neurons,)
    x, p, gamma = (
        torch.randn(shape, device=args.device, dtype=getattr(torch, case.dtype)) for shape in shapes
    )
    eps = EPS if case.op == "log_sum_exp" else None
    checked = slice(0, 512)
    exact = x[checked].double() @ p.double().T - gamma.double()
    expected = exact.amax(-1) if eps is None else eps * (exact / eps).logsumexp(-1)

    def row(name: str, call: Callable[[], Tensor]) -> dict:
        found = call().flatten()[checked]
        if not found.is_floating_point():
            found = exact.gather(1, found.long()[:, None])[:, 0]
        error = ((found - expected).abs().max() / expected.abs().max().clamp(min=1)).item()
        return case._asdict() | {"pass": "forward", "name": name, "error": error}

    own = {"hjtorch": partial(ours, x, p, gamma, eps)}
    if eps is None:
        own["hjtorch with indices"] = lambda: max_plus(x, p, gamma, return_indices=True)[1]
    for name, call in own.items():
        yield row(name, call), call
    for peer in (peer for peer in PEERS if re.search(args.peers, peer.__name__)):
        try:
            for name, call in peer(x, p, gamma, eps).items():
                yield row(name, call), call
        except (Unsuited, ImportError):
            pass
        except Exception as error:
            print(f"{peer.__name__} failed on {case}: {error!r:.300}")
    leaves = [a.detach().requires_grad_() for a in (x, p, gamma)]
    grad = torch.randn_like(x[:, 0])
    for name, layer in {"hjtorch": ours, "eager": matmul_form}.items():

        def call(layer: Callable[..., Tensor] = layer) -> object:
            return torch.autograd.grad(layer(*leaves, eps), leaves, grad)

        call()
        yield case._asdict() | {"pass": "forward+backward", "name": name}, call


def measure(row: dict, call: Callable[[], object], args: argparse.Namespace) -> dict:
    timing = time_call(call, args.device, args.budget)
    times = {f"{name}_ms": 1e3 * seconds for name, seconds in timing._asdict().items()}
    return row | times | {"peak_mb": peak_megabytes(call, args.device)}


def work(cases: list[Case], args: argparse.Namespace, ready, turn, rows) -> None:
    """Compile side by side with the other workers, then time alone."""
    try:
        try:
            prepared = []
            for case in cases:
                for contender in contenders(case, args):
                    prepared.append(contender)
                    torch.cuda.empty_cache()
        finally:
            ready.wait()
        with turn:
            for contender in prepared:
                rows.put(measure(*contender, args))
            torch.cuda.empty_cache()
    finally:
        rows.put(None)


def results(cases: list[Case], args: argparse.Namespace) -> Iterator[dict]:
    if args.jobs == 1:
        yield from (measure(*contender, args) for case in cases for contender in contenders(case, args))
        return
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(args.jobs), context.Lock(), (rows := context.Queue())
    for i in range(args.jobs):
        context.Process(target=work, args=(cases[i :: args.jobs], args, *shared)).start()
    for _ in range(args.jobs):
        yield from iter(rows.get, None)


def speedups(rows: list[dict], case: Case) -> dict[str, tuple[float, str]]:
    """Our speed over that of the best peer of each kind, and that peer's name."""
    rows = [row for row in rows if tuple(row[field] for field in Case._fields) == case]
    forward = [row for row in rows if row["pass"] == "forward"]
    tolerance = 2e-5 if case.dtype == "float32" else 1.6e-2
    if any(not row["error"] <= tolerance for row in forward if row["name"].startswith("hjtorch")):
        raise SystemExit(f"hjtorch is inaccurate on {case}")
    kinds = {
        "best accurate peer": [
            row for row in forward if row["error"] <= tolerance and "tf32" not in row["name"]
        ],
        "best TF32 peer": [row for row in forward if "tf32" in row["name"]],
        "eager, with backward": [row for row in rows if row["pass"] != "forward"],
    }
    own = {row["pass"]: row["median_ms"] for row in rows if row["name"] == "hjtorch"}
    found = {}
    for kind, group in kinds.items():
        if peers := [row for row in group if not row["name"].startswith("hjtorch")]:
            best = min(peers, key=lambda row: row["median_ms"])
            found[kind] = best["median_ms"] / own[best["pass"]], best["name"]
    return found


def report(table: Table, cases: list[Case]) -> None:
    ratios = {case: speedups(table.rows, case) for case in cases}
    for case, found in ratios.items():
        print(*case, *(f"| {ratio:.2f}x {kind} ({name})" for kind, (ratio, name) in found.items()))
    figure = Figure(figsize=(11, 5))
    for axes, op in zip(figure.subplots(1, 2, sharey=True), ("max_plus", "log_sum_exp"), strict=True):
        chosen = {case: found for case, found in ratios.items() if (case.op, case.dtype) == (op, "float32")}
        for kind in dict.fromkeys(kind for found in chosen.values() for kind in found):
            series = {
                " × ".join(map(str, case[2:])): found[kind][0]
                for case, found in chosen.items()
                if kind in found
            }
            mean, least = statistics.geometric_mean(series.values()), min(series.values())
            print(f"{op} against {kind}: geometric mean {mean:.2f}x, least {least:.2f}x")
            axes.plot(list(series.values()), list(series), "o", label=kind)
        axes.axvline(1, color="grey")
        axes.set(title=op, xscale="log", xlabel="speed of hjtorch over the peer's")
    figure.axes[0].set_ylabel("points × neurons × dimension")
    figure.axes[0].legend()
    figure.suptitle(table.context["hardware"])
    figure.savefig(table.path.with_suffix(".png"), dpi=100, bbox_inches="tight")


def report_bandwidth(table: Table, device: str) -> None:
    """A problem in a million dimensions can go no faster than its operands are read."""
    source = torch.randn(2**28, device=device)
    bandwidth = 2 * source.nbytes / time_call(source.clone, device).median
    for row in table.rows:
        if (row["n"], row["name"], row["pass"]) == (10**6, "hjtorch", "forward"):
            share = 4 * (row["points"] + row["neurons"]) * row["n"] / (row["median_ms"] / 1e3) / bandwidth
            print(f"{row['op']} at n = 1,000,000 against a copy: {share:.0%} of {bandwidth / 1e12:.2f} TB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to try the script")
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=("POINTS", "NEURONS", "N"))
    parser.add_argument("--peers", default="", help="a regular expression for the functions in peers.py")
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes that compile at once; each times alone"
    )
    parser.add_argument("--budget", type=float, default=0.1, help="seconds for each timing")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=RESULTS)
    args = parser.parse_args()
    kind = torch.device(args.device).type
    shapes = args.shape or (QUICK_SHAPES if args.quick else SHAPES[kind])
    cases = [Case(op, "float32", *shape) for op in ("max_plus", "log_sum_exp") for shape in shapes]
    table = Table(f"layers-{kind}", args.device, args.output)
    if shapes is SHAPES["cuda"]:
        cases += [Case("max_plus", "bfloat16", *shape) for shape in BFLOAT16_SHAPES]
    for row in results(cases, args):
        table.add(**row)
    report(table, [case for case in cases if any(tuple(row.values())[:5] == case for row in table.rows)])
    if shapes is SHAPES["cuda"]:
        report_bandwidth(table, args.device)


if __name__ == "__main__":
    main()
