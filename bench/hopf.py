"""`pde.solve` on convex data, beside Clarabel and HiGHS."""

import argparse
import math
import statistics
from functools import partial
from itertools import cycle, product

import highspy
import numpy as np
import torch
from torch import Tensor

from bench.conic import Program
from bench.hopf_problems import darbon_osher, hide, points
from bench.measure import Table, peak_megabytes, time_call
from bench.pde import once
from hjtorch import convex, nn, pde


def each_point(solver, x: Tensor, t: Tensor) -> tuple[Tensor, float]:
    """A peer's values, and its seconds a point."""
    pairs = list(zip(x.numpy(), t.tolist(), strict=True))
    solver(*pairs[0])
    values, seconds = once(lambda: [solver(*pair) for pair in pairs], "cpu")
    return torch.tensor(values, dtype=torch.float64), seconds / len(x)


def one_point(solution: pde.Solution, x: Tensor, t: Tensor) -> float:
    """Seconds for a call with one point, which changes from call to call."""
    pairs = cycle(zip(x, t.tolist(), strict=True))
    return time_call(lambda: solution(*next(pairs)), budget=0.02).median


def error(values: Tensor, exact: Tensor) -> float:
    return ((values[: len(exact)] - exact).abs().max() / exact.abs().max()).item()


def summarise(table: Table, case: str, *columns: str) -> None:
    rows = [row for row in table.rows if row["case"] == case]
    for column in columns:
        figures = [row[column] for row in rows]
        mean = statistics.geometric_mean(max(figure, 1e-300) for figure in figures)
        table.add(case=f"all {case}", figure=column, least=min(figures), mean=mean, most=max(figures))


def pairs(table: Table, quick: bool) -> None:
    """Targets: 20x Clarabel in a batch, in geometric mean, and 3x at least; for one point, no slower."""
    for dim in (16,) if quick else (4, 8, 12, 16):
        (x, t), (data, hamiltonians) = points(4096, dim), darbon_osher(dim)
        for (j, (initial, _)), (h, (hamiltonian, _)) in product(data.items(), hamiltonians.items()):
            programs = [Program(initial, hamiltonian, dim, dual=dual) for dual in (False, True)]
            exact, peer = min((each_point(each, x[:40], t[:40]) for each in programs), key=lambda a: a[1])
            solution = pde.solve(initial, hamiltonian, convexity="convex")
            batch = time_call(partial(solution, x, t), budget=0.02).median / len(x)
            single = one_point(solution, x[:40], t[:40])
            table.add(
                case="pairs", n=dim, J=j, H=h, clarabel_us=1e6 * peer, batch_us=1e6 * batch,
                single_us=1e6 * single, batch_speedup=peer / batch, single_speedup=peer / single,
                error=error(solution(x, t), exact), gap=(solution.gap(x, t).max() / exact.max()).item(),
            )  # fmt: skip
    times = "clarabel_us", "batch_us", "single_us"
    summarise(table, "pairs", *times, "batch_speedup", "single_speedup", "error", "gap")


def dimensions(table: Table, quick: bool) -> None:
    """Target: time and memory about linear in n, for norms and diagonal quadratics."""
    for dim in (100, 10**4) if quick else (100, 10**4, 10**6):
        d, orders = torch.linspace(1, 2, dim, dtype=torch.float64), (1, 2, math.inf)
        x, case = points(max(16, 10**6 // dim), dim)[0], f"dimension {dim}"
        for j, h in product(orders, orders):
            solution = pde.solve(convex.SquaredNorm(j, matrix=d), convex.Norm(h), convexity="convex")
            t = torch.linalg.vector_norm(x, {1: math.inf, 2: 2, math.inf: 1}[h], dim=1) / 3
            megabytes = peak_megabytes(partial(solution, x[:1], t[:1]))
            values, seconds = once(partial(solution, x, t), "cpu")
            table.add(
                case=case, J=j, H=h, ns_per_coordinate=1e9 * seconds / x.numel(), megabytes=megabytes,
                gap=(solution.gap(x[:1], t[:1]) / values[0]).item(),
            )  # fmt: skip
        summarise(table, case, "ns_per_coordinate", "megabytes", "gap")


def functions(table: Table, quick: bool) -> None:
    """Target: 1e-6 from plain functions at n = 16, and at n = 100 for smooth J.

    `solve` reads the norms out of these functions. With J "hidden", it takes the general method.
    """
    for dim, hidden in product((16,) if quick else (16, 100), (False, True)):
        (x, t), (data, hamiltonians) = points(16 if hidden else 1024, dim), darbon_osher(dim)
        for (j, initial), (h, hamiltonian) in product(data.items(), hamiltonians.items()):
            smooth = j in ("2-norm", "diagonal")
            if dim > 16 and not smooth:
                continue
            exact = pde.solve(initial[0], hamiltonian[0], convexity="convex")(x, t)
            plain = hide(initial[1]) if hidden else initial[1]
            solution = pde.solve(plain, hamiltonian[1], convexity="convex")
            case = f"{'hidden' if hidden else 'plain'} {'smooth' if smooth else 'kinked'} {dim}"
            try:
                values, seconds = once(partial(solution, x, t), "cpu")
            except ArithmeticError as refusal:
                table.add(case=f"refused {case}", J=j, H=h, reason=str(refusal))
                continue
            table.add(case=case, J=j, H=h, us_per_point=1e6 * seconds / len(x), error=error(values, exact))
    for case in dict.fromkeys(row["case"] for row in table.rows if "us_per_point" in row):
        summarise(table, case, "us_per_point", "error")


class Highs:
    """The least of max(p y - gamma) over |y - x|_inf <= t. Each solve starts from the last one's basis."""

    def __init__(self, p: Tensor, gamma: Tensor) -> None:
        dim = p.shape[1]
        self.solver, self.columns = highspy.Highs(), np.arange(dim, dtype=np.int32)
        self.solver.silent()
        self.solver.addVars(dim + 1, np.full(dim + 1, -np.inf), np.full(dim + 1, np.inf))
        self.solver.changeColCost(dim, 1)
        for row, bound in zip(np.column_stack([p.numpy(), -np.ones(len(p))]), gamma.tolist(), strict=True):
            (used,) = row.nonzero()
            self.solver.addRow(-np.inf, bound, len(used), used.astype(np.int32), row[used])

    def __call__(self, x: np.ndarray, t: float) -> float:
        self.solver.changeColsBounds(len(x), self.columns, x - t, x + t)
        self.solver.run()
        return self.solver.getObjectiveValue()


def polyhedra(table: Table, quick: bool) -> None:
    """With H = |p|_1. Targets: no slower than HiGHS at any n, and 5x in geometric mean."""
    for dim, kind in product((4, 16) if quick else (2, 4, 8, 16, 32, 64, 100), ("max-norm", "4n", "16n")):
        if kind == "max-norm":
            p = torch.cat([torch.eye(dim), -torch.eye(dim)]).double()
            gamma = p.new_zeros(2 * dim)
        else:
            p = torch.randn(int(kind[:-1]) * dim, dim, dtype=torch.float64)
            gamma = torch.randn_like(p[:, 0])
        x = torch.randn(max(16, 20_000 // dim**2), dim, dtype=torch.float64)
        t, some = torch.rand_like(x[:, 0]), 8 if dim > 16 else 64
        exact, peer = each_point(Highs(p, gamma), x[:some], t[:some])
        layer = nn.MaxPlusHJ.from_parameters(p=p, gamma=gamma)
        solution = pde.solve(layer, convex.Norm(1), convexity="convex")
        batch = time_call(partial(solution, x, t), budget=0.02).median / len(x)
        single = each_point(lambda x, t, f=solution: f(torch.from_numpy(x), t), x[:some], t[:some])[1]
        table.add(
            case="polyhedra", n=dim, neurons=kind, highs_us=1e6 * peer, batch_us=1e6 * batch,
            single_us=1e6 * single, batch_speedup=peer / batch, single_speedup=peer / single,
            error=error(solution(x, t), exact),
        )  # fmt: skip
    summarise(table, "polyhedra", "batch_speedup", "single_speedup", "error")


CASES = {case.__name__: case for case in (pairs, dimensions, functions, polyhedra)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run at small sizes")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="the cases to run")
    options = parser.parse_args()
    table = Table("hopf")
    for name in options.only:
        torch.manual_seed(0)
        CASES[name](table, options.quick)


if __name__ == "__main__":
    main()
