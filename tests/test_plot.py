import math

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

from hjtorch import convex, pde, plot
from hjtorch._inputs.chunks import MEMORY_BUDGET
from hjtorch.nn import MaxPlusHJ


@pytest.fixture
def ax():
    return Figure().subplots()


def zero_level(ax):
    """The vertices [k, 2] of the zero level."""
    ax.figure.canvas.draw()
    (lines,) = [drawn for drawn in ax.collections if not drawn.filled]
    return np.concatenate([path.vertices for path in lines.get_paths()])


def test_the_zero_level_of_a_ball_is_the_circle_in_which_the_plane_cuts_it(ax, device):
    ball = convex.Ball([0.0, 1.0, 0.0, -0.5], 1.0).to(device)
    assert plot(ball, [0.6, 9, 0, 9], axes=torch.tensor([-1, 1]), limits=((-2, 1), (0, 2)), ax=ax) is ax
    assert np.allclose(np.hypot(*(zero_level(ax) - [-0.5, 1]).T), 0.8, atol=1e-3)
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_xlim()) == ("x[3]", "x[1]", (-2, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_layer_gets_points_in_its_dtype_and_on_its_device(ax, dtype, device):
    p = torch.tensor([[1.0, 2.0, 0.0]])
    layer = MaxPlusHJ.from_parameters(p=p, gamma=torch.zeros(1), theta=torch.ones(1)).to(device, dtype)
    plot(layer, torch.zeros(3), limits=(-1, 1), t=0.5, ax=ax)
    assert np.allclose(zero_level(ax) @ [1, 2], 0.5, atol=0.03)


@pytest.mark.parametrize("axes", [(0, "t"), ("t", 0)])
def test_time_may_be_an_axis(ax, axes):
    shock = pde.riemann(lambda u: u * u / 2, left=2, right=-1)
    plot(shock, [0], axes=axes, limits=(0.1, 1), resolution=30, ax=ax)
    vertices = zero_level(ax)
    assert np.allclose(vertices[:, axes.index(0)], vertices[:, axes.index("t")] / 2, atol=0.04)


@pytest.mark.parametrize("inside", [0.0, -1e-30, -math.inf])
def test_a_set_has_its_boundary_drawn_beside_infinite_values_and_nan(ax, inside):
    def indicator(x):
        return torch.where(x[:, 1] > 1.5, torch.nan, torch.where(x.norm(dim=1) < 1, inside, torch.inf))

    plot(indicator, [0, 0], limits=(-2, 2), ax=ax)
    assert np.allclose(np.hypot(*zero_level(ax).T), 1, atol=0.05)


@pytest.mark.parametrize("value", [0.0, 3.0, math.nan, math.inf])
def test_a_constant_has_no_zero_level(ax, value):
    plot(lambda x: torch.full_like(x[:, 0], value), [0, 0], limits=(0, 1), ax=ax).figure.canvas.draw()
    assert all(drawn.filled for drawn in ax.collections)


def test_winners_are_drawn_as_cells(ax):
    layer = MaxPlusHJ.from_parameters(p=torch.tensor([[0.0, -1.0], [0.0, 1.0]]), gamma=torch.zeros(2))
    plot(layer.active, [0, 0], limits=(-1, 1), resolution=4, ax=ax)
    assert ax.images[0].get_array().tolist() == [[0] * 4, [0] * 4, [None] * 4, [1] * 4]


def test_many_dimensions_are_taken_in_chunks_and_without_a_graph(ax):
    point, sizes = torch.ones(10_000, requires_grad=True), []

    def function(x):
        sizes.append(x.nbytes)
        assert not torch.is_grad_enabled()
        return x[:, 0] - x[:, -1]

    plot(function, point, limits=(0, 3), resolution=41, ax=ax)
    assert max(sizes) <= MEMORY_BUDGET < sum(sizes) and np.allclose(zero_level(ax)[:, 0], 1)


def test_without_axes_it_makes_a_figure_with_a_colour_bar():
    ax = plot(convex.Norm(), np.zeros(2), limits=(-1, 1), levels=3)
    assert ax.figure is pyplot.gcf() and len(ax.figure.axes) == 2
    pyplot.close(ax.figure)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"axes": (0, 2)}, "axes must be two different"),
        ({"axes": (1, -1)}, "axes must be two different"),
        ({"axes": (0, "t"), "t": 1.0}, "t must be None"),
        ({"limits": (1, 0)}, "limits must"),
        ({"limits": (0, math.inf)}, "limits must"),
        ({"limits": (0, 1, 2)}, "limits must"),
        ({"resolution": 1}, "resolution must"),
        ({"point": torch.zeros(3, 2)}, r"point must have shape \[n\]"),
        ({"function": torch.sin}, "one number for each point"),
    ],
)
def test_bad_arguments_are_named_before_a_figure_is_made(change, message):
    before = pyplot.get_fignums()
    with pytest.raises(ValueError, match=message):
        plot(**{"function": convex.Norm(), "point": [0, 0], "limits": (0, 1)} | change)
    assert pyplot.get_fignums() == before
