"""`hjtorch.fit` on noisy tables: accuracy and speed beside a peer, outliers, and few rows.

The peer is convex non-parametric least squares (CNLS).
An error is the RMS difference from the true function on fresh points. The noise is a fraction of that
function's standard deviation.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import NamedTuple

import numpy as np

import hjtorch
from bench.measure import Table

FRESH = 4000
# Increasing concave functions on [1, 10]^n, with weights w that sum to 1.
PRODUCTION = {
    "Cobb-Douglas": lambda x, w: np.exp(np.log(x) @ (0.8 * w)),
    "CES": lambda x, w: (x**-1.0 @ w) ** -0.7,
    "logarithmic": lambda x, w: np.log(x) @ w,
    "saturating": lambda x, w: (1 - np.exp(-x / 3)) @ w,
    "Leontief": lambda x, w: np.minimum((x * (0.5 + w)).min(1), 5),
}
# Convex functions, with a random matrix a [n, 5].
CURVED = {
    "quadratic": lambda x, a: np.square(x).sum(1),
    "hinge": lambda x, a: np.abs(x @ a[:, 0]),
    "max-plus": lambda x, a: (x @ a).max(1),
    "log-sum-exp": lambda x, a: np.logaddexp.reduce(2 * x @ a, 1),
    "norm": lambda x, a: np.linalg.norm(x, axis=1),
}


class Dataset(NamedTuple):
    x: np.ndarray
    values: np.ndarray
    fresh: np.ndarray
    truth: np.ndarray

    @classmethod
    def draw(cls, rng: np.random.Generator, x: np.ndarray, truth: np.ndarray, noise: float) -> "Dataset":
        truth, rows = truth / truth.std(), len(x) - FRESH
        return cls(x[:rows], truth[:rows] + noise * rng.standard_normal(rows), x[rows:], truth[rows:])

    def measure(self, method: Callable, **options: object) -> tuple[float, float]:
        """The error and the seconds of `method`, which returns a predictor."""
        start = time.perf_counter()
        predict = method(self.x, self.values, **options)
        seconds = time.perf_counter() - start
        return float(np.sqrt(np.mean(np.square(predict(self.fresh) - self.truth)))), seconds


def production(seed: int, name: str, rows: int, n: int, noise: float) -> Dataset:
    rng = np.random.default_rng([seed, rows, n, list(PRODUCTION).index(name)])
    x = rng.uniform(1, 10, (rows + FRESH, n))
    return Dataset.draw(rng, x, PRODUCTION[name](x, rng.dirichlet(np.full(n, 4.0))), noise)


def convex(rng: np.random.Generator, name: str, rows: int, n: int, noise: float) -> Dataset:
    """An affine function, plus one of `CURVED` with the same variance unless `name` is "affine"."""
    shape = rows + FRESH, n
    x = rng.standard_normal(shape) if rng.integers(2) else rng.uniform(-1.7, 1.7, shape)
    affine = x @ rng.standard_normal(n)
    if name == "affine":
        return Dataset.draw(rng, x, affine, noise)
    a = rng.standard_normal((n, 5))
    curved = CURVED[name](x, a - a.mean(1, keepdims=True))
    return Dataset.draw(rng, x, affine / affine.std() + curved / curved.std(), noise)


def ours(x: np.ndarray, values: np.ndarray, neurons: int | str = "auto", **options: object) -> Callable:
    return hjtorch.fit(x, values, neurons, progress=False, **options).predict


def increasing_concave(x: np.ndarray, values: np.ndarray, **options: object) -> Callable:
    return ours(x, values, concave=True, slopes=(0, None), **options)


def affine_fit(x: np.ndarray, values: np.ndarray) -> Callable:
    *slope, intercept = np.linalg.lstsq(np.column_stack([x, np.ones(len(x))]), values)[0]
    return lambda fresh: fresh @ slope + intercept


def cvxreg(x: np.ndarray, values: np.ndarray) -> Callable:
    from cvxreg.models import CR

    return CR(shape="concave", monotonic="increasing", solver="osqp").fit(x, values).predict


def summarise(table: Table, ratios: list[float], limit: float, **label: object) -> None:
    within = f"{sum(ratio <= limit for ratio in ratios)}/{len(ratios)}"
    mean = statistics.geometric_mean(ratios)
    table.add(**label, geometric_mean=mean, worst=max(ratios), **{f"at most {limit}": within})


def accuracy(table: Table, args: argparse.Namespace) -> None:
    """The error of `fit` over that of CNLS, which is so slow on large tables that they are fewer."""
    from bench.cnls import cnls

    for rows in args.rows or (50, 200, 1000, 5000):
        count, widest = (20, 4) if rows <= 200 else (7, 4) if rows <= 1000 else (1, 1)
        ratios = []
        for i, name, noise in zip(range(count), cycle(PRODUCTION), cycle((0.05, 0.2, 0.5))):
            data = production(args.seed, name, rows, n := 1 + i % widest, noise)
            error = data.measure(cnls)[0]
            ratios.append(data.measure(increasing_concave, eps="learn" if args.smooth else None)[0] / error)
            table.add(rows=rows, n=n, kind=name, noise=noise, cnls=error, ratio=ratios[-1])
        summarise(table, ratios, 1, rows=rows)


def speed(table: Table, args: argparse.Namespace) -> None:
    """cvxreg builds a dense matrix of rows^3 numbers, and needs over 10 GB at 1,000 rows.

    So it runs above 200 rows only if --rows asks for them.
    """
    from bench.cnls import cnls

    for rows in args.rows or (200, 1000):
        data = production(args.seed, "Cobb-Douglas", rows, 3, 0.2)
        methods = {
            "hjtorch, auto": increasing_concave,
            "hjtorch, 8 neurons": partial(increasing_concave, neurons=8),
            "CNLS, violated pairs": cnls,
            "CNLS, all pairs": partial(cnls, all_pairs=True),
        } | ({"cvxreg": cvxreg} if (rows <= 200 or args.rows) and find_spec("cvxreg") else {})
        for name, method in methods.items():
            error, seconds = data.measure(method)
            table.add(rows=rows, method=name, error=error, seconds=seconds)


def robust(table: Table, args: argparse.Namespace) -> None:
    """Errors over that of plain least squares on the clean table. The outliers are 5% of the values."""
    cases = zip(range(3 if args.quick else 20), cycle((200, 1000)), cycle((1, 2, 4)), cycle(CURVED))
    for i, rows, n, name in cases:
        rng = np.random.default_rng([args.seed, i])
        clean = convex(rng, name, rows, n, noise=rng.choice((0.05, 0.1, 0.2)))
        count = rows // 20
        signs = [rng.choice((-1, 1), count), 1, -1][rng.integers(3)]
        values = clean.values.copy()
        values[rng.permutation(rows)[:count]] += signs * rng.uniform(3, 30, count)
        dirty, error = clean._replace(values=values), clean.measure(ours)[0]
        errors = {
            "clean, robust": clean.measure(ours, robust=True)[0],
            "outliers, robust": dirty.measure(ours, robust=True)[0],
            "outliers, plain": dirty.measure(ours)[0],
        }
        table.add(rows=rows, n=n, kind=name, **{key: found / error for key, found in errors.items()})
    rows = table.rows.copy()
    for key, limit in zip(errors, (1.1, 1.3, 1.3), strict=True):
        summarise(table, [row[key] for row in rows], limit, kind=key)


def small(table: Table, args: argparse.Namespace) -> None:
    """The error of "auto" over that of the least-squares affine function, on 40 to 300 rows."""
    for label, names, limit in ("affine", ["affine"], 1.1), ("curved", CURVED, 0.999):
        ratios, times = [], []
        for i, name in zip(range(5 if args.quick else 20), cycle(names)):
            rng = np.random.default_rng([args.seed, i])
            rows, n = int(40 * 7.5 ** rng.random()), int(rng.integers(1, 7))
            data = convex(rng, name, rows, n, noise=rng.choice((0.1, 0.2, 0.4)))
            error, seconds = data.measure(ours)
            ratios.append(error / data.measure(affine_fit)[0])
            times.append(seconds)
        summarise(table, ratios, limit, kind=label, median_seconds=statistics.median(times))


def main() -> None:
    sections = {run.__name__: run for run in (accuracy, speed, robust, small)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--quick", action="store_true", help="a few problems from each section")
    parser.add_argument("--rows", nargs="+", type=int, help="for the accuracy and speed sections")
    parser.add_argument("--smooth", action="store_true", help="fit log-sum-exp in the accuracy section")
    parser.add_argument("--seed", type=int, default=1000, help="of the problems")
    args = parser.parse_args()
    args.rows = args.rows or ([50] if args.quick else None)
    production(0, "CES", 100, 2, 0.1).measure(increasing_concave)  # Imports happen off the clock.
    for name in args.only:
        print(f"# {name}")
        sections[name](Table(f"regression-{name}"), args)


if __name__ == "__main__":
    main()
