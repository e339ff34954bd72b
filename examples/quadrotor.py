"""A quadrotor with 12 states, linearised about hovering, reaches a landing spot whatever the wind does."""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch import control, convex, plot

settings = options(__doc__)
torch.set_default_dtype(torch.float64)
HORIZON, STEPS, WIND = 2.5, 50, 0.4  # The wind accelerates by at most this many m/s^2, in any direction.

# The state is the position, the roll, pitch and yaw, and then their rates. The controls are accelerations:
# upwards, and of the three angles.
A, B, E = torch.diag(torch.ones(6), 6), torch.eye(12)[:, 8:], torch.eye(12)[:, 6:9]
A[6, 4], A[7, 3] = 9.81, -9.81
most, near = torch.tensor([3.0, 4, 4, 2]), torch.tensor([0.2] * 6 + [0.4] * 3 + [1.0] * 3)
spot = convex.Polytope(torch.cat([torch.eye(12), -torch.eye(12)]) / near, torch.ones(24))
problem = {"controls": convex.Box(-most, most), "target": spot, "horizon": HORIZON, "steps": STEPS}
V = control.reach(A, B, E=E, disturbances=convex.Ball(0.0, WIND), **problem).requires_grad_(False)

# One step of the plant, with both inputs held.
rates = torch.cat([torch.cat([A, B, E], 1), torch.zeros(7, 19)])
plant = torch.linalg.matrix_exp(rates * HORIZON / STEPS)[:12]


def fly(x, winds, choose):
    """The states [STEPS + 1, 12] under the control choose(step, x)."""
    states = [x]
    for step, wind in enumerate(winds):
        states.append(plant @ torch.cat([states[-1], choose(step, states[-1]), wind]))
    return torch.stack(states)


figure = Figure(figsize=(10, 4.2), layout="constrained")
plane, flights = figure.subplots(1, 2)
view = {"point": torch.zeros(12), "axes": (0, 6), "limits": ((-25, 25), (-12, 12)), "ax": plane}
view |= {"resolution": 8 if settings.quick else 60, "levels": [-1, 0], "colorbar": False}
plot(lambda x: V.bounds(x).lower, colors="gold", **view)
plot(V, colors="C0", **view)
plane.set(title="Guaranteed (blue), undecided (gold), impossible", xlabel="position, m", ylabel="speed, m/s")

torch.manual_seed(0)
x = torch.tensor([4.0, -2.0, 1.5] + [0.0] * 9)
gusts = torch.randn(2 if settings.quick else 12, STEPS // 10, 3).repeat_interleave(10, 1)
plan, times = V.trajectory(x).controls, torch.linspace(0, HORIZON, STEPS + 1)
print(f"V = {V(x):.2f}, so the spot is guaranteed.")
for winds in V.worst_disturbances(x), *(WIND * gusts / gusts.norm(dim=2, keepdim=True)):
    blind = fly(x, winds, lambda step, x: plan[step])
    steered = fly(x, winds, lambda step, x: V.control(x, times[step]))
    assert spot(steered[-1]) <= V(x) + 1e-6 < 0
    (first,) = flights.plot(blind[:, 0], blind[:, 1], "0.7", marker="x", markevery=[-1], zorder=1)
    (second,) = flights.plot(steered[:, 0], steered[:, 1], "C0", marker=".", markevery=[-1])
flights.fill([-0.2, 0.2, 0.2, -0.2], [-0.2, -0.2, 0.2, 0.2], fill=False, zorder=3)
flights.legend([second, first], ["V.control at every step", "the first plan alone"])
flights.set(title="Flights in gusts, from above", xlabel="m", ylabel="m", aspect="equal")
save(figure, settings)
