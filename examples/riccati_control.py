"""The Riccati net of Darbon, Dower and Meng steers through a swirling flow to the best of three targets."""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch import plot
from hjtorch.nn import RiccatiHJ

settings = options(__doc__)
targets = torch.tensor([[2.0, 0.0], [-1.0, 1.7], [-1.0, -1.7]])
net = RiccatiHJ.from_parameters(
    G=20 * torch.eye(2).expand(3, 2, 2),  # the terminal cost is 10 |x - target|^2
    a=-20 * targets,
    b=10 * targets.square().sum(1),
    A=lambda t: (2 - t) * torch.tensor([[0.0, -1.0], [1.0, 0.0]]),
    B=torch.eye(2),
    C=0.5 * torch.eye(2),
    horizon=1.5,
).requires_grad_(False)

angles = torch.linspace(0, 2 * torch.pi, 13)[:-1]
starts = 2.7 * torch.stack([angles.cos(), angles.sin()], 1)
paths = net.trajectory(starts, 0.0)

figure = Figure(figsize=(10, 4.2), layout="constrained")
plane, effort = figure.subplots(1, 2)
pixels = 20 if settings.quick else 200
plot(net, [0, 0], limits=(-3, 3), t=0.0, resolution=pixels, ax=plane, cmap="Greys", alpha=0.6)
for states, controls, winner in zip(paths.states, paths.controls, net.active(starts), strict=True):
    plane.plot(*states.T, f"C{winner}", marker="o", markevery=[0])
    effort.plot(paths.times, controls.norm(dim=1), f"C{winner}")
plane.plot(*targets.T, "k*", markersize=12)
plane.set(title="V(x, 0) and optimal paths")
effort.set(title="The size of the control", xlabel="t")
save(figure, settings)
