"""Entropy solutions of u_t + flux(u)_x = 0: shocks, fans, and both at once."""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch import pde

settings = options(__doc__)
problems = {
    "Buckley-Leverett": pde.riemann(lambda u: u**2 / (u**2 + (1 - u) ** 2 / 2), left=1, right=0),
    "flux sin(3u) / 2": pde.riemann(lambda u: (3 * u).sin() / 2, left=-1.5, right=2),
    "Burgers, from a step function": pde.entropy_solution(
        lambda u: u**2 / 2, [0, 1.5, -0.5, 0], [-1.5, 0, 1]
    ),
}
x = torch.linspace(-2, 2.5, 100 if settings.quick else 1500)
figure = Figure(figsize=(12, 3.4), layout="constrained")
for axes, (title, u) in zip(figure.subplots(1, 3), problems.items(), strict=True):
    for t in 0.0, 0.5, 1.5:
        axes.plot(x, u(x, t), "-" if t else "k:", label=f"t = {t:g}")
    axes.set(title=title, xlabel="x", ylabel="u")
axes.legend()
save(figure, settings)
