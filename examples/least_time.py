"""The least time in which a double integrator can come to rest at 0, beside its closed form."""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch import control, convex, plot

settings = options(__doc__)
torch.set_default_dtype(torch.float64)
A, B = torch.tensor([[0.0, 1.0], [0.0, 0.0]]), torch.tensor([[0.0], [1.0]])
HORIZON = 6.0


def value_function(steps):
    return control.reach(A, B, controls=convex.Box(-1, 1), target=convex.Norm(), horizon=HORIZON, steps=steps)


def exact_time(x):
    position, speed = (x * torch.where(x[:, :1] > -x[:, 1:] * x[:, 1:].abs() / 2, 1, -1)).T
    return speed + 2 * (position + speed**2 / 2).sqrt()


figure = Figure(figsize=(10, 4.2), layout="constrained")
plane, convergence = figure.subplots(1, 2)
V = value_function(120)
plot(V.time_to_reach, [0, 0], limits=(-1.5, 1.5), resolution=20 if settings.quick else 150, ax=plane)
for x in torch.tensor([[-1.3, -0.4], [-0.2, 1.2], [1.2, 0.6], [0.6, -1.4]]):
    # The dynamics are constant, so the fastest path is the one that starts when just enough time is left.
    path = V.trajectory(x, HORIZON - V.time_to_reach(x))
    plane.plot(*path.states.T, "w", marker="o", markevery=[0])
plane.set(title="The least time, and four fastest paths", xlabel="position", ylabel="speed")

torch.manual_seed(0)
x, counts = 3 * torch.rand(300, 2) - 1.5, [15, 30, 60] if settings.quick else [15, 30, 60, 120, 240, 480]
excess = torch.stack([value_function(steps).time_to_reach(x) - exact_time(x) for steps in counts])
convergence.loglog(counts, excess.amax(1), "o-", label="largest")
convergence.loglog(counts, excess.mean(1), "o-", label="mean")
convergence.loglog(counts, [HORIZON / steps for steps in counts], "k:", label="one step")
convergence.set(title="Its excess over the closed form", xlabel="steps", xticks=counts, xticklabels=counts)
convergence.set_xticks([], minor=True)
convergence.legend()
print(
    f"With {counts[-1]} steps the least time exceeds the closed form by {excess[-1].mean():.4f} on average."
)
save(figure, settings)
