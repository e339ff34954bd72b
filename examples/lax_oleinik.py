"""The two Lax-Oleinik nets of Darbon and Meng, on initial data that are not convex."""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch.nn import ConcaveLaxOleinikHJ, LaxOleinikHJ

settings = options(__doc__)
u = torch.linspace(-9, 9, 200 if settings.quick else 4000)[:, None]
samples = {"u": u, "a": (2 * u[:, 0]).sin() + 0.1 * u[:, 0].abs()}
velocities = {"v": torch.tensor([[-2.0], [0.0], [2.0]]), "b": torch.tensor([0.5, -5.0, 1.0])}
nets = {
    "L = z^2 / 2": LaxOleinikHJ.from_parameters(**samples),
    "L = z^4": LaxOleinikHJ.from_parameters(**samples, lagrangian=lambda z: z.sum(-1) ** 4),
    "J = -x^2 / 2, three velocities": ConcaveLaxOleinikHJ.from_parameters(
        **velocities, initial=lambda x: -x.square().sum(-1) / 2
    ),
}
x = torch.linspace(-5, 5, 500)[:, None]
figure = Figure(figsize=(12, 3.4), layout="constrained")
for axes, (title, net) in zip(figure.subplots(1, 3), nets.items(), strict=True):
    for t in 0.05, 1.0, 3.0:
        axes.plot(x, net(x, t).detach(), label=f"t = {t:g}")
    axes.set(title=title, xlabel="x")
axes.legend()
save(figure, settings)
