"""A spacecraft docks with a station in low orbit, under the Clohessy-Wiltshire equations, in SI units."""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch import control, convex, plot

settings = options(__doc__)
torch.set_default_dtype(torch.float64)
RATE, THRUST, HORIZON = 0.00113, 0.002, 1800.0  # The orbit's rad/s, the most m/s^2, and seconds.

# The state is the position (upwards, forwards, sideways) relative to the station, and then the velocity.
A, B = torch.diag(torch.ones(3), 3), torch.eye(6)[:, 3:]
A[3, 0], A[3, 4], A[4, 3], A[5, 2] = 3 * RATE**2, 2 * RATE, -2 * RATE, -(RATE**2)
dock = convex.Ellipsoid(0.0, [1.0] * 3 + [1 / 0.02] * 3)  # Within 1 m and 2 cm/s.
V = control.reach(A, B, controls=convex.Ball(0.0, THRUST), target=dock, horizon=HORIZON, steps=60)

figure = Figure(figsize=(10, 4.2), layout="constrained")
plane, thrust = figure.subplots(1, 2, width_ratios=[3, 2])
limits, pixels = ((-2000, 2000), (-900, 900)), 12 if settings.quick else 120
view = {"axes": (1, 0), "limits": limits, "resolution": pixels, "ax": plane, "alpha": 0.5}
plot(lambda x: V.time_to_reach(x) / 60, torch.zeros(6), **view)
starts = [[0, -1200, 0], [300, 900, 200], [-400, -400, -100], [450, 200, 0]]
for colour, position in enumerate(starts):
    x = torch.tensor([*position, 0, 0, 0.0])
    duration = V.time_to_reach(x)
    times, states, controls = V.trajectory(x, HORIZON - duration)
    assert dock(states[-1]) <= 0
    print(f"From {position} m, docking takes {duration / 60:.1f} minutes.")
    plane.plot(states[:, 1], states[:, 0], f"C{colour}", marker="o", markevery=[0])
    thrust.stairs(1000 * controls[:, 1], (times - times[0]) / 60, baseline=None, color=f"C{colour}")
plane.plot(0, 0, "k*", markersize=12)
plane.set(
    title="Minutes to dock from rest. White is out of reach.", xlabel="forwards, m", ylabel="upwards, m"
)
thrust.set(title="Forward thrust on those paths, mm/s²", xlabel="minutes")
save(figure, settings)
