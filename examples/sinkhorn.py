"""Entropic optimal transport between two sets of points, without storing their distances.

For the cost |x - y|^2 / 2 the plan is P_ij = exp((<x_i, y_j> - f_i - g_j) / eps) / (len(x) len(y)). Choosing
f so that its rows have equal sums is one `log_sum_exp`, and choosing g for its columns is another. Sinkhorn's
method alternates the two. Anderson's method combines the last few steps, which saves most of them.
"""

import math

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch.functional import log_sum_exp


def sinkhorn(x, y, eps, tolerance=1e-3, iterations=1000):
    """f and g, such that the columns' sums have a relative error under `tolerance`, in root mean square.

    Centre x and y first, since float32 products lose accuracy far from the origin.
    """

    def balance(points, others, potential):
        return log_sum_exp(points, others, potential, eps=eps) - eps * math.log(len(others))

    g, history, lowest = y.square().sum(1) / 2, [], math.inf
    for _ in range(iterations):
        f = balance(x, y, g)
        objective = f.double().mean() + g.double().mean()
        if objective > lowest + eps * tolerance and len(history) > 1:  # A plain step never raises it.
            g, history = history[-1][0].to(y.dtype), []
            continue
        balanced, lowest = balance(y, x, f), objective
        if ((balanced - g) / eps).expm1().square().mean() < tolerance**2:
            return f, g
        history = [*history[-8:], torch.stack([balanced, balanced - g]).double()]
        results, steps = torch.stack(history, 1)
        gram = steps @ steps.T
        weights = (gram + 1e-8 * gram.diag().diag()).inverse().sum(1)
        g = (weights @ results / weights.sum()).to(y.dtype)
    raise RuntimeError(f"Sinkhorn did not reach {tolerance} in {iterations} iterations. Raise eps.")


if __name__ == "__main__":
    args = options(__doc__)
    torch.manual_seed(0)
    count, eps = 500 if args.quick else 20_000, 0.002
    x = 2 * torch.rand(count, 2) - 1
    angle = 2 * math.pi * torch.rand(count)
    y = torch.stack([angle.sin(), (2 * angle).sin() / 2], 1) + 0.05 * torch.randn(count, 2)

    f, g = sinkhorn(x, y, eps)
    # The gradient in x is the mean of the y under each row of the plan.
    targets = torch.func.grad(lambda x: log_sum_exp(x, y, g, eps=eps).sum())(x)
    print(f"mean squared distance moved: {(targets - x).square().sum(1).mean():.4f}")

    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, share in zip(figure.subplots(1, 3, sharex=True, sharey=True), (0, 0.5, 1), strict=True):
        axes.scatter(*y.T, s=1, color="0.85")
        axes.scatter(*x.lerp(targets, share).T, s=1, c=torch.atan2(*x.T), cmap="hsv")
        axes.set(title=f"{share:.0%} of the way", aspect="equal")
    save(figure, args)
