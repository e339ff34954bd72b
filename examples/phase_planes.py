"""Phase planes of identical layers, after the poster of Abidi and Mang (2021).

Three features go through 21 Euler layers, which spread or collapse them as K's eigenvalues dictate, and
through 21 antisymmetric layers, which keep them apart. Verlet layers hold them on bounded orbits.
The poster does not print its matrices; these have the three kinds of spectrum.
"""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch.nn import AntisymmetricNet, EulerNet, VerletNet

FEATURES = torch.tensor([[0.0, 0.5], [0.1, 0.1], [-0.1, -0.1]])
COLOURS = ["tab:green", "tab:blue", "tab:red"]
GROWING, DECAYING, TURNING = [[2, -2], [0, 2]], [[-2, 0], [2, -2]], [[0, -1], [1, 0]]


def draw(axes, title, scheme, matrix, depth, limit):
    net = scheme(2, depth, step=0.1, tied=True).requires_grad_(False)
    net.weight.copy_(torch.tensor(matrix))
    paths = net.states(FEATURES)
    for path, colour in zip(paths.unbind(1), COLOURS, strict=True):
        axes.plot(*path.T, color=colour, linewidth=1.2 if depth < 100 else 0.3)
        axes.plot(*path[0], "o", color=colour, markerfacecolor="white")
        axes.plot(*path[-1], "o", color=colour, markeredgecolor="black")
    axes.set(xlim=(-limit, limit), ylim=(-limit, limit), aspect="equal")
    axes.set_title(f"{title}\nK = {matrix}", fontsize=10)
    print(f"{title}: |y| goes from {paths[0, 0].norm():.3f} to {paths[-1, 0].norm():.3f}")


settings = options(__doc__)
figure = Figure(figsize=(9, 10.2), layout="constrained")
euler, antisymmetric, verlet = figure.subplots(3, 3, gridspec_kw={"hspace": 0.06})
for column, (name, matrix) in enumerate(
    {"growing": GROWING, "decaying": DECAYING, "turning": TURNING}.items()
):
    draw(euler[column], f"Euler, 21 layers, {name}", EulerNet, matrix, 21, 2.7 if column == 0 else 0.7)
    draw(antisymmetric[column], "Antisymmetric, 21 layers", AntisymmetricNet, matrix, 21, 0.7)
for axes, depth in zip(verlet, (50, 100, 500) if settings.quick else (500, 1000, 5000), strict=True):
    draw(axes, f"Verlet, {depth:,} layers", VerletNet, [[2, -1], [1, 1]], depth, 0.7)
figure.supxlabel("Open circles are the inputs, filled circles the outputs.", fontsize=10)
save(figure, settings)
