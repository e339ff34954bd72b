"""Two Hamiltonians with a time each: flows that commute, and flows that do not."""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch import pde, plot
from hjtorch.nn import MaxPlusHJ

settings = options(__doc__)
initial = MaxPlusHJ.from_parameters(p=torch.tensor([[-1.0], [1.0]]), gamma=torch.zeros(2)).requires_grad_(
    False
)
convex = [lambda p: p.square().sum(-1) / 2, lambda p: p.abs().sum(-1) - 1]
mixed = [lambda p: 1 - p.abs().sum(-1), lambda p: p.abs().sum(-1) - 1]
x = torch.linspace(-3, 3, 31 if settings.quick else 301)[:, None]

figure = Figure(figsize=(12, 3.4), layout="constrained")
*panels, last = figure.subplots(1, 3)
cases = (
    ("p^2 / 2 and |p| - 1", convex, ["convex", "convex"]),
    ("1 - |p| and |p| - 1", mixed, ["concave", "convex"]),
)
for axes, (title, pair, kinds) in zip(panels, cases, strict=True):
    verdict = pde.commute(initial, pair, convexity=kinds)
    print(f"Do {title} commute? {verdict}")
    axes.plot(x, pde.chain(initial, pair, [1.0], convexity=kinds)(x, 2.0), label="first, then second")
    axes.plot(
        x,
        pde.chain(initial, pair[::-1], [1.0], convexity=kinds[::-1])(x, 2.0),
        "--",
        label="second, then first",
    )
    axes.set(title=f"{title} {'commute' if verdict else 'do not'}", xlabel="x")
panels[0].legend()
both, pixels = pde.solve(initial, convex, convexity="convex"), 10 if settings.quick else 100
plot(lambda times: both(torch.tensor([2.0]), times), [0, 0], limits=(0, 3), resolution=pixels, ax=last)
last.set(title="S(2, t_1, t_2) for the first pair", xlabel="t_1", ylabel="t_2")
save(figure, settings)
