"""Fits of 2 to 10 constants in SI units from rough guesses, beside scipy.optimize.least_squares.

Each constant's guess is off by a random factor of up to `--rough`. The data have 0.1% noise. A fit succeeds
if its loss is within 0.1% of the least that is known. SciPy has an exact Jacobian in NumPy, from complex
steps.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.optimize import least_squares

from bench.measure import Table
from hjtorch.optim import HessianFree


def peaks(m, x, w):
    return w[0] + sum(w[i] * m.exp(-(((x - w[i + 1]) / w[i + 2]) ** 2)) for i in range(1, len(w), 3))


LAWS = {  # y(module, x, constants), the range of x, and the true constants
    "arrhenius": (lambda m, x, w: w[0] * m.exp(-w[1] / (8.314 * x)), (300, 400), [2e7, 4e4]),
    "michaelis-menten": (lambda m, x, w: w[0] * x / (w[1] + x), (1e-6, 1e-3), [3e-8, 8e-5]),
    "planck": (
        lambda m, x, w: w[0] / x**5 / (m.exp(0.014388 / (x * w[1])) - 1),
        (3e-7, 3e-6),
        [1.2e-16, 5800],
    ),
    "van-der-waals": (lambda m, x, w: 2600 / (x - w[1]) - w[0] / x**2, (2e-4, 2e-3), [0.364, 4.27e-5]),
    "diode": (lambda m, x, w: w[0] * m.exp(x / w[1]) + x / w[2], (0.3, 0.6), [1e-12, 0.03, 1e4]),
    "resonance": (
        lambda m, x, w: 1 / m.sqrt(w[0] ** 2 + (x * w[1] - 1 / (x * w[2])) ** 2),
        (1e5, 3e6),
        [400, 1e-3, 1e-9],
    ),
    "hardening": (lambda m, x, w: w[0] + w[1] * x ** w[2], (1e-3, 0.2), [2.5e8, 6e8, 0.4]),
    "morse": (
        lambda m, x, w: w[0] * (1 - m.exp(w[1] * (w[2] - x))) ** 2,
        (5e-11, 3e-10),
        [7e-19, 2e10, 7e-11],
    ),
    "two-decays": (
        lambda m, x, w: w[0] * m.exp(-x / w[1]) + w[2] * m.exp(-x / w[3]),
        (0, 5e-6),
        [3e5, 2e-7, 1e5, 3e-6],
    ),
    "hill": (lambda m, x, w: w[0] + w[1] / (1 + (w[2] / x) ** w[3]), (1e-9, 5e-7), [2e-12, 4e-11, 8e-8, 2.2]),
    "ringing": (
        lambda m, x, w: w[0] * m.exp(-x / w[1]) * m.cos(w[2] * x + w[3]) + w[4],
        (0, 1e-8),
        [3e-3, 3e-9, 8e8, 0.5, 1e-3],
    ),
    "three-decays": (
        lambda m, x, w: sum(w[i] * m.exp(-x * w[i + 1]) for i in (0, 2, 4)),
        (0, 2e4),
        [5e9, 3e-3, 2e9, 5e-4, 1e9, 5e-5],
    ),
    "two-peaks": (peaks, (0, 1e-6), [20, 400, 3e-7, 1e-7, 250, 6.5e-7, 1.5e-7]),
    "three-peaks": (peaks, (0, 9e9), [1e-15, 4e-14, 1e9, 5e8, 2e-14, 3e9, 9e8, 3e-14, 6e9, 1.5e9]),
}


def hessian_free(law: Callable, x: np.ndarray, y: np.ndarray, guess: np.ndarray) -> np.ndarray:
    x, y, w = torch.tensor(x), torch.tensor(y), torch.tensor(guess, requires_grad=True)
    optimizer = HessianFree([w])
    for _ in range(200):
        optimizer.step(lambda: (law(torch, x, w) - y).square().sum())
        if optimizer.last_step.status != "ok":
            break
    return w.detach().numpy()


def scipy_fit(
    law: Callable, x: np.ndarray, y: np.ndarray, guess: np.ndarray, **options: object
) -> np.ndarray:
    def jacobian(w: np.ndarray) -> np.ndarray:
        h = 1e-20 * np.abs(guess)
        return law(np, x[:, None], w[:, None] + 1j * np.diag(h)).imag / h

    try:
        return least_squares(lambda w: law(np, x, w) - y, guess, jacobian, **options).x
    except ValueError:  # The residuals are not finite.
        return guess


METHODS = {
    "HessianFree": hessian_free,
    "SciPy": scipy_fit,
    "SciPy, scaled": partial(scipy_fit, x_scale="jac", gtol=None, xtol=None, ftol=1e-12),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--guesses", type=int, default=20)
    parser.add_argument("--rough", type=float, default=3)
    parser.add_argument("--seed", type=int, default=7)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    table, rng = Table("curve_fits"), np.random.default_rng(args.seed)
    successes, ratios = dict.fromkeys(METHODS, 0), []
    for name, (law, limits, true) in list(LAWS.items())[: 1 if args.quick else None]:
        x, true = np.linspace(*limits, 100), np.array(true)
        y = law(np, x, true) * (1 + 1e-3 * rng.standard_normal(len(x)))
        guesses = true * args.rough ** rng.uniform(-1, 1, (args.guesses, len(true)))
        least = min(np.square(law(np, x, fit(law, x, y, true)) - y).sum() for fit in METHODS.values())
        medians = {}
        for label, fit in METHODS.items():
            times, solved = [], 0
            for guess in guesses:
                start = time.perf_counter()
                w = fit(law, x, y, guess)
                times.append(time.perf_counter() - start)
                solved += np.square(law(np, x, w) - y).sum() <= 1.001 * least
            successes[label] += int(solved)
            medians[label] = statistics.median(times)
            table.add(law=name, method=label, solved=int(solved), ms=1e3 * medians[label])
        ratios.append(medians["HessianFree"] / medians["SciPy, scaled"])
    print(f"solved of {len(ratios) * args.guesses}: {successes}")
    print(f"time over scaled SciPy's: {statistics.geometric_mean(ratios):.1f}, at most {max(ratios):.1f}")


if __name__ == "__main__":
    main()
