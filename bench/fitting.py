"""Recovering nets from samples: `hjtorch.fit` beside Adam, least-squares partition and gpfit.

Errors are relative RMS errors on fresh points. A problem is "determined" if every neuron that wins a sample
or a fresh point wins more samples than it has unknowns. In the others, many nets match the samples exactly.
"""

import argparse
import contextlib
import itertools
import math
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import hjtorch
from bench.measure import Table, time_call
from hjtorch.nn import LogSumExpHJ, ViscousHJ

TARGET = 1e-5
PAUSE = 0.15  # seconds for the threads of NumPy and torch to stop spinning, so that neither slows the other
KINDS = ("gaussian-random", "uniform-paraboloid", "uniform-random", "gaussian-paraboloid")


class Problem(NamedTuple):
    label: dict
    z: Tensor  # [N, n + timed + 1]: x, t and 1
    values: Tensor
    fresh: Tensor
    planes: Tensor  # the true p, -theta and -gamma

    def error(self, planes: Tensor) -> float:
        truth = (self.fresh @ self.planes.T).amax(1)
        return float(((self.fresh @ planes.to(truth).T).amax(1) - truth).norm() / truth.norm())

    @property
    def determined(self) -> bool:
        wins = (self.z @ self.planes.T).argmax(1).bincount(minlength=len(self.planes))
        needed = (torch.cat([self.z, self.fresh]) @ self.planes.T).argmax(1)
        return bool(wins[needed].min() > self.z.shape[1])


def problem(
    seed: int, kind: str, n: int, m: int, device: str, count: int = 20_000, noise: float = 0
) -> Problem:
    """Random neurons, of which some rarely or never win, or tangent planes of a paraboloid; half have t.

    Planes that touch the paraboloid on a sphere win about equally often.
    """
    rng = np.random.default_rng([seed, n, m])
    timed = int(rng.integers(2))
    draw = rng.standard_normal if "gaussian" in kind else lambda shape: rng.uniform(-1, 1, shape)
    z = np.hstack(
        [draw((count + 10_000, n)), rng.random((count + 10_000, timed)), np.ones((count + 10_000, 1))]
    )
    if "random" in kind:
        planes = rng.standard_normal((m, n + timed + 1))
    else:
        p = draw((m, n))
        if "sphere" in kind:
            p /= np.linalg.norm(p, axis=1, keepdims=True)
        planes = np.hstack([p, 0.3 * rng.standard_normal((m, timed)), -(p**2).sum(1, keepdims=True) / 2])
    values = (z[:count] @ planes.T).max(1)
    values += noise * values.std() * rng.standard_normal(count)
    arrays = (torch.from_numpy(a).to(device) for a in (z[:count], values, z[count:], planes))
    return Problem({"kind": kind, "n": n, "m": m, "timed": timed}, *arrays)


def suite(args: argparse.Namespace, every: int = 1, noise: float = 0) -> Iterator[Problem]:
    shapes = list(itertools.product((1, 2, 4, 8, 16, 32), (4, 8, 16, 32), range(3)))
    for i, (n, m, _) in list(enumerate(shapes))[:: 19 if args.quick else every]:
        yield problem(args.seed + i, KINDS[(i + i // 12) % 4], n, m, args.device, noise=noise)


def ours(case: Problem) -> Tensor:
    n, timed = case.label["n"], case.label["timed"]
    t = case.z[:, n] if timed else None
    layer = hjtorch.fit(case.z[:, :n], case.values, case.label["m"], t=t, progress=False).layer
    return torch.column_stack([layer.p, *[-layer.theta][:timed], -layer.gamma]).detach()


def alternate(z: np.ndarray, values: np.ndarray, cell: np.ndarray) -> Iterator[np.ndarray]:
    """Least-squares partition (Magnani and Boyd, 2009), from the given cells until they stop changing."""
    for _ in range(50):
        order = cell.argsort(kind="stable")
        borders = np.flatnonzero(np.diff(cell[order])) + 1
        parts = zip(np.split(z[order], borders), np.split(values[order], borders), strict=True)
        planes = np.array([np.linalg.solve(a.T @ a + 1e-9 * np.eye(z.shape[1]), b @ a) for a, b in parts])
        before, cell = cell, (z @ planes.T).argmax(1).astype(np.int16)
        if np.array_equal(before, cell):
            break
        yield planes
    yield planes


def partition(case: Problem) -> Iterator[Tensor]:
    z, values, rng = case.z.cpu().numpy(), case.values.cpu().numpy(), np.random.default_rng(0)
    while True:
        sites = z[rng.choice(len(z), case.label["m"], replace=False)]
        *_, planes = alternate(z, values, (z @ sites.T - (sites**2).sum(1) / 2).argmax(1))
        yield torch.from_numpy(planes)


def adam(case: Problem) -> Iterator[Tensor]:
    z, values, steps = case.z.float(), case.values.float(), 1500
    while True:
        planes = (0.1 * torch.randn_like(case.planes)).float().requires_grad_()
        optimizer = torch.optim.Adam([planes], lr=0.05, fused=True)
        for step, batch in enumerate(torch.randint(len(z), (steps, 512), device=z.device)):
            optimizer.param_groups[0]["lr"] = 0.05 * min(1, 1e-5 ** (2 * step / steps - 1))
            optimizer.zero_grad()
            ((z[batch] @ planes.T).max(1).values - values[batch]).square().mean().backward()
            optimizer.step()
        yield planes.detach()


def gpfit(case: Problem) -> Iterator[Tensor]:
    from gpfit.fit import fit

    x, values = case.z[:, :-1].T.cpu().numpy(), case.values.cpu().numpy()
    for seed in itertools.count():
        # gpfit raises on fits whose exponentiated coefficients overflow.
        with contextlib.suppress(ValueError, np.linalg.LinAlgError), np.errstate(all="ignore"):
            found = fit(x, values, case.label["m"], fit_type="ma", seed=seed)
            yield torch.from_numpy(
                np.column_stack([np.reshape(found.A, (found.d, -1), order="F").T, found.B])
            )


def restart(method: Callable[[Problem], Iterator[Tensor]], case: Problem, cap: float) -> tuple[float, float]:
    """Restart until the target is met or `cap` seconds are up. The best run is picked by its true error."""

    def interrupt(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, interrupt)
    time.sleep(PAUSE)
    error, start = math.inf, time.perf_counter()
    with contextlib.suppress(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, cap)
        for planes in method(case):
            seconds = time.perf_counter() - start
            if (error := min(error, case.error(planes))) <= TARGET:
                signal.setitimer(signal.ITIMER_REAL, 0)
                return error, seconds
    return error, cap


def timed(case: Problem) -> tuple[float, float]:
    time.sleep(PAUSE)
    start = time.perf_counter()
    planes = ours(case).cpu()
    seconds = time.perf_counter() - start
    return case.error(planes), seconds


def summarise(table: Table, method: str, rows: list[dict]) -> None:
    solved = sum(row["error"] <= TARGET for row in rows)
    medians = {key: statistics.median(row[key] for row in rows) for key in ("error", "seconds")}
    table.add(kind="median", method=method, solved=f"{solved}/{len(rows)}", **medians)


def recover(table: Table, cases: Iterator[Problem]) -> None:
    for case in cases:
        error, seconds = timed(case)
        table.add(**case.label, determined=case.determined, error=error, seconds=seconds)
    rows = table.rows.copy()
    summarise(table, "all", rows)
    summarise(table, "determined", [row for row in rows if row["determined"]])


def recovery(table: Table, args: argparse.Namespace) -> None:
    recover(table, suite(args))


def large(table: Table, args: argparse.Namespace) -> None:
    shapes = [(n, KINDS[1]) for n in (1, 2, 4, 8, 16)] + [(n, "gaussian-sphere") for n in (8, 16, 32)]
    shapes = shapes[:1] if args.quick else shapes + [(n, KINDS[0]) for n in (2, 8, 32)]
    recover(table, (problem(args.seed, kind, n, 128, args.device) for n, kind in shapes))


def smooth_problem(seed: int, n: int, m: int, viscous: bool, device: str) -> tuple:
    """A layer whose eps is 3% to 30% of the spread of a score, its samples (x, t), and fresh ones."""
    case, rng = problem(seed, KINDS[seed // 2 % 4], n, m, device), np.random.default_rng(seed)
    p, gamma = case.planes[:, :n], -case.planes[:, -1]
    eps = 0.03 * 10 ** rng.random() * float((case.z[:, :n] @ p.T).std())
    if viscous:
        truth = ViscousHJ.from_parameters(p=p, gamma=gamma, eps=eps)
    else:
        truth = LogSumExpHJ.from_parameters(p=p, gamma=gamma, theta=p[:, 0].sin(), eps=eps)
    sets = ((z[:, :n], torch.from_numpy(rng.random(len(z))).to(z)) for z in (case.z, case.fresh))
    return truth.requires_grad_(False), *sets


def smooth(table: Table, args: argparse.Namespace) -> None:
    """Log-sum-exp and viscous layers, with eps given and learned."""
    cases = itertools.product((1, 2, 4, 8, 16, 32), (4, 16, 32), (False, True))
    for i, (n, m, viscous) in list(enumerate(cases))[:: 13 if args.quick else 1]:
        truth, (x, t), fresh = smooth_problem(args.seed + i, n, m, viscous, args.device)
        eps = "learn" if i % 3 == 0 else float(truth.eps)
        start = time.perf_counter()
        layer = hjtorch.fit(x, truth(x, t), m, t=t, eps=eps, viscous=viscous, progress=False).layer
        seconds = time.perf_counter() - start
        error = float((layer(*fresh).detach() - truth(*fresh)).norm() / truth(*fresh).norm())
        table.add(kind=type(layer).__name__, n=n, m=m, eps=eps, error=error, seconds=seconds)
    for kind in "LogSumExpHJ", "ViscousHJ":
        summarise(table, kind, [row for row in table.rows if row["kind"] == kind])


def peers(table: Table, args: argparse.Namespace) -> None:
    methods = [partition, adam, *([gpfit] if find_spec("gpfit") else [])]
    for method in methods:
        next(method(problem(0, KINDS[1], 1, 2, args.device, 100)))
    ratios = []
    for case in (case for case in suite(args, every=5) if case.determined):
        results = {"hjtorch": timed(case)} | {
            peer.__name__: restart(peer, case, args.cap) for peer in methods
        }
        for method, (error, seconds) in results.items():
            table.add(**case.label, method=method, error=error, seconds=seconds)
        mine, *theirs = (seconds for _, seconds in results.values())
        ratios.append(min(theirs) / mine)
    for method in results:
        summarise(table, method, [row for row in table.rows if row["method"] == method])
    table.add(
        kind="speed-up on the best peer", geometric_mean=statistics.geometric_mean(ratios), least=min(ratios)
    )


def noise(table: Table, args: argparse.Namespace) -> None:
    """Beside the least-squares partition started from the true weights, at its lowest training loss."""
    for case in itertools.chain(suite(args, every=7, noise=0.01), suite(args, every=7, noise=0.1)):
        error, seconds = timed(case)
        z, values = case.z.cpu().numpy(), case.values.cpu().numpy()
        path = alternate(z, values, (case.z @ case.planes.T).argmax(1).cpu().numpy())
        oracle = min(path, key=lambda planes: np.square((z @ planes.T).max(1) - values).sum())
        table.add(
            **case.label, error=error, ratio=error / case.error(torch.from_numpy(oracle)), seconds=seconds
        )
    ratios, times = ([row[key] for row in table.rows] for key in ("ratio", "seconds"))
    table.add(
        kind="median", ratio=statistics.median(ratios), worst=max(ratios), seconds=statistics.median(times)
    )


def posynomial(table: Table, args: argparse.Namespace) -> None:
    """The problem of gpfit's own tests."""
    u = np.logspace(0, math.log10(3), 101)
    x, values = np.log(u), np.log((u**2 + 3) / (u + 1) ** 2)
    for name, eps in ("ma", None), ("sma", "learn"):
        calls = {"hjtorch": lambda eps=eps: hjtorch.fit(x, values, 3, eps=eps).rms_error}
        if find_spec("gpfit"):
            from gpfit.fit import fit

            calls["gpfit"] = lambda name=name: fit(x, values, 3, name, seed=33404).errors["rms_log"]
        for method, call in calls.items():
            table.add(kind=name, method=method, rms_error=float(call()), seconds=time_call(call).median)


def scaling(table: Table, args: argparse.Namespace) -> None:
    for level, count in itertools.product((0, 0.05), (10**4, 10**5, 10**6)[: 2 if args.quick else 3]):
        error, seconds = timed(problem(args.seed, KINDS[1], 4, 16, args.device, count, level))
        table.add(noise=level, samples=count, error=error, seconds=seconds)


def main() -> None:
    sections = {run.__name__: run for run in (recovery, large, smooth, peers, noise, posynomial, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--quick", action="store_true", help="a few problems from each section")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="of the problems")
    parser.add_argument("--cap", type=float, default=1.5, help="seconds that a peer has for each problem")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    import_module("scipy.optimize")  # off the clock, like the peers' imports
    ours(problem(0, KINDS[1], 2, 4, args.device, 500, noise=0.1))
    for name in args.only:
        print(f"# {name}")
        sections[name](Table(f"fitting-{name}", args.device), args)


if __name__ == "__main__":
    main()
