"""Solving S_t + H(grad S) = 0 for convex H, where setting theta = H(p) gives the wrong answer."""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch import pde, plot
from hjtorch.nn import MaxPlusHJ

settings = options(__doc__)


def kinetic(p):
    return p.square().sum(-1) / 2


p = torch.tensor([[-1.0], [1.0]])
naive = MaxPlusHJ.from_parameters(p=p, gamma=torch.zeros(2), theta=kinetic(p)).requires_grad_(False)
print(pde.solves(naive, kinetic))
x = torch.linspace(-2, 2, 201)[:, None]
figure = Figure(figsize=(13, 3.4), layout="constrained")
first, *panels = figure.subplots(1, 4)
first.plot(x, naive(x), "k:", label="J = |x|")
first.plot(x, pde.solve(naive, kinetic, convexity="convex")(x, 1.0), label="solve")
first.plot(x, naive(x, 1.0), "--", label="theta = H(p)")
first.set(title="H = p^2 / 2, t = 1", xlabel="x")
first.legend()

# A plane through a problem in eight dimensions.
torch.manual_seed(0)
initial = MaxPlusHJ.from_parameters(p=torch.randn(24, 8), gamma=torch.rand(24)).requires_grad_(False)
cases = (
    ("J, n = 8", kinetic, 0.0),
    ("H = |p|^2 / 2, t = 1", kinetic, 1.0),
    ("H = |p|_1, t = 1", lambda p: p.abs().sum(-1), 1.0),
)
for axes, (title, hamiltonian, t) in zip(panels, cases, strict=True):
    solution, resolution = pde.solve(initial, hamiltonian, convexity="convex"), 15 if settings.quick else 150
    plot(solution, torch.zeros(8), limits=(-4, 4), t=t, resolution=resolution, ax=axes, colorbar=False)
    axes.set(title=title)
save(figure, settings)
