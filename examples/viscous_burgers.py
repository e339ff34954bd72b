"""Viscous Burgers by a Cole-Hopf net, and a log-sum-exp solution as its viscosity vanishes."""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch import pde, plot
from hjtorch.nn import ViscousHJ

settings = options(__doc__)
viscosity = 0.01 / torch.pi
solution = pde.cole_hopf(lambda x: (torch.pi * x[..., 0]).cos() / torch.pi, eps=2 * viscosity)
steepest = solution.laplacian(torch.zeros(1, dtype=torch.float64), 1.6037 / torch.pi)
print(f"steepest slope {steepest.item():.5f}; Basdevant et al. give -152.00516")

figure = Figure(figsize=(12, 3.4), layout="constrained")
field, profiles, limit = figure.subplots(1, 3)
pixels = 10 if settings.quick else 200
plot(solution.momentum, [0], axes=(0, "t"), limits=((-0.99, 0.99), (0, 1)), resolution=pixels, ax=field)
field.set(title="u from -sin(pi x), viscosity 0.01 / pi", xlabel="x")
x = torch.linspace(-1, 1, 512)[:, None]
for t in 0.0, 0.25, 0.5, 1.0:
    profiles.plot(x, solution.momentum(x, t), label=f"t = {t:g}")
profiles.set(title="u", xlabel="x")
profiles.legend()

p, x = torch.tensor([[-1.0], [0.2], [1.0]]), torch.linspace(-3, 3, 600)[:, None]
for eps in 0.5, 0.1, 0.02:
    layer = ViscousHJ.from_parameters(p=p, gamma=torch.tensor([0.5, -0.8, 0.5]), eps=eps)
    limit.plot(x, layer.momentum(x, 1.0).detach(), label=f"eps = {eps}")
limit.plot(x, pde.inviscid_limit(layer).momentum(x, 1.0).detach(), "k:", label="the limit")
limit.set(title="The momentum of a ViscousHJ", xlabel="x")
limit.legend()
save(figure, settings)
