"""Saving, loading, exporting and calling the equation modules as users' programs do."""

from pathlib import Path

import numpy as np
import pytest
import torch

from hjtorch import nn, pde
from tests.layers.tf32 import tf32
from tests.pde.problems import huber, kinetic, one_norm
from tests.released.equations.save import MODELS, norm

RELEASED = Path(__file__).parents[1] / "released" / "equations"


@pytest.mark.parametrize("name", MODELS)
def test_models_saved_by_the_first_release_open(name):
    saved = torch.load(RELEASED / "state_dicts.pt", weights_only=True)[name]
    whole, rebuilt, again = (
        torch.load(RELEASED / "models.pt", weights_only=False)[name],
        *(MODELS[name][0]() for _ in "ab"),
    )
    rebuilt.load_state_dict(saved["state"], strict=True)
    whole.load_state_dict(saved["state"], strict=True)
    again.load_state_dict(whole.state_dict(), strict=True)
    for model in whole, rebuilt, again:
        torch.testing.assert_close(model(saved["x"], 0.7), saved["y"])


def test_reports_saved_by_the_first_release_open():
    saved = torch.load(RELEASED / "models.pt", weights_only=False)
    assert str(saved["verdict"]) == "No (proved): why" and saved["assumptions"].a2 == (1,)


def line():
    return nn.MaxPlusHJ(1, 5)


@pytest.mark.parametrize(
    "build",
    [
        lambda value: nn.LogSumExpHJ(1, 5, eps=value),
        lambda value: nn.LaxOleinikHJ(1, 5, eps=value),
        lambda value: nn.LaxOleinikHJ(1, 5, eps=0.5 - value),
        lambda value: pde.cole_hopf(torch.cos, eps=value),
        lambda value: pde.solve(line(), torch.sin, convexity="neither", tolerance=value**20),
        lambda value: pde.chain(line(), [kinetic, norm], [value], convexity="convex"),
    ],
)
def test_loading_restores_the_settings(build):
    saved, fresh, x = build(0.5), build(0.3), torch.randn(5, 1)
    fresh.load_state_dict(saved.state_dict())
    assert torch.equal(fresh(x, 1.0), saved(x, 1.0)) and repr(fresh) == repr(saved)


@pytest.mark.parametrize(
    "build",
    [
        lambda c: nn.LaxOleinikHJ(1, 5, lagrangian=lambda z: c * norm(z)),
        lambda c: nn.LaxOleinikHJ(1, 5, lagrangian=norm if c == 1 else None),
        lambda c: nn.ConcaveLaxOleinikHJ(1, 5, initial=lambda x: -c * norm(x)),
        lambda c: pde.solve(line(), lambda p: c * kinetic(p), convexity="convex"),
        lambda c: pde.solve(line(), kinetic, convexity="convex" if c == 1 else "neither"),
        lambda c: pde.riemann(lambda u: u**c, 0, 1),
        lambda c: pde.cole_hopf(lambda x: c * x[..., 1], eps=0.1),
    ],
)
def test_the_state_of_another_equation_is_refused(build):
    build(1).load_state_dict(build(1).state_dict())
    with pytest.raises(RuntimeError, match="different function"):
        build(2).load_state_dict(build(1).state_dict())


@pytest.mark.parametrize("name", MODELS)
def test_a_column_of_times_and_a_numpy_array_are_refused(name):
    build, shape = MODELS[name]
    model, x, times = build(), torch.randn(4, *shape), (3,) * (name == "max-plus")
    with pytest.raises(ValueError, match="column"):
        model(x, torch.ones(4, 1, *times))
    assert model(x[None], torch.ones(4, 1, *times)).shape[:2] == (4, 4)
    with pytest.raises(TypeError, match=r"ndarray\. Use torch\.as_tensor\(x\)"):
        model(np.zeros(x.shape), 1.0)


def test_a_hamiltonian_of_x_and_p_is_refused():
    with pytest.raises(TypeError, match="momentum p alone"):
        pde.solve(line(), lambda x, p: (x * p).sum(-1), convexity="convex")


@pytest.mark.parametrize(
    "name", ["lax-oleinik", "smooth-lax-oleinik", "lagrangian", "concave-lax-oleinik", "concave"]
)
def test_finite_nets_export_for_any_number_of_points(name):
    model, x = MODELS[name][0](), torch.randn(9, 2)
    shapes = {0: torch.export.Dim("points")}, None
    program = torch.export.export(model, (x[:4], 0.5), dynamic_shapes=shapes)
    assert "hjtorch" not in " ".join(str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(x, 0.5), model(x, 0.5))


@pytest.mark.parametrize("name", ["convex", "neither", "chain", "entropy", "cole-hopf"])
def test_solutions_that_iterate_refuse_export_and_name_the_way(name):
    build, shape = MODELS[name]
    with pytest.raises(NotImplementedError, match="as_layer"):
        torch.export.export(build(), (torch.randn(4, *shape), 0.5))


@torch.no_grad()
def test_a_layer_touches_a_convex_solution_from_below(device):
    x, t = (
        torch.randn(2, 40, 2, dtype=torch.float64, device=device),
        2 * torch.rand(2, 40, device=device).double(),
    )
    layer = pde.solve(one_norm(2).to(device), kinetic, convexity="convex").as_layer(x[0], t[0])
    torch.testing.assert_close(layer(x[0], t[0]), huber(x[0], t[0, :, None]), atol=1e-6, rtol=0)
    assert (layer(x[1], t[1]) <= huber(x[1], t[1, :, None]) + 1e-6).all()
    exported = torch.export.export(layer, (x[1], t[1])).module()
    torch.testing.assert_close(exported(x[1], t[1]), layer(x[1], t[1]))


def test_no_product_follows_tf32():
    matrix, x, t = torch.randn(20, 20), torch.randn(300, 20), 1 + torch.rand(300)
    models = [
        nn.LaxOleinikHJ(20, 30),
        nn.LaxOleinikHJ(20, 30, lagrangian=lambda z: kinetic(z @ matrix)),
        nn.ConcaveLaxOleinikHJ(20, 30, initial=lambda x: -kinetic(x @ matrix)),
        pde.solve(nn.MaxPlusHJ(20, 30), lambda p: -kinetic(p @ matrix), convexity="concave"),
    ]

    def results():
        return [(f(x, t), f(x, 1.0), f.momentum(x, t), f.time_derivative(x, t)) for f in models]

    with tf32():
        reduced = results()
    torch.testing.assert_close(reduced, results(), atol=1e-4, rtol=1e-5)
