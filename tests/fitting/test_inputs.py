import numpy as np
import pytest
import torch

from hjtorch import fit
from tests.fitting.nets import paraboloid, rand, randn


@pytest.fixture
def case():
    truth, x = paraboloid(3, 4), randn(600, 3)
    return truth, x, truth(x)


@pytest.mark.parametrize("name", ["x", "values", "t", "weights", "gradients"])
def test_bad_samples_are_named(case, name):
    _, x, values = case
    arguments = {"x": x, "values": values, "t": rand(600), "weights": rand(600), "gradients": randn(600, 3)}
    with pytest.raises(ValueError, match="must have the length of x"):
        fit(**arguments | {name: arguments[name][:-1]}, neurons=4)
    for bad in torch.nan, -torch.inf:
        arguments[name][17] = bad
        with pytest.raises(ValueError, match=rf"^{name} must be finite.*first at index \[17"):
            fit(**arguments, neurons=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neurons": 0}, "neurons must be"),
        ({"neurons": 2.5}, "neurons must be"),
        ({"neurons": 151}, "too few samples"),
        ({"neurons": 10**12}, "too few samples"),
        ({"eps": 0.0}, "eps must be"),
        ({"eps": "auto"}, "eps must be"),
        ({"eps": 0.1, "viscous": True}, "needs eps and one time"),
        ({"eps": 0.1, "enforce_assumptions": True}, "needs a max-plus"),
        ({"weights": -np.ones(600)}, "non-negative"),
        ({"weights": np.zeros(600)}, "not all zero"),
        ({"weights": np.arange(600) < 5}, "too few samples"),
        ({"values": np.zeros((600, 2))}, "length of x"),
        ({"values": np.ma.masked_less(np.arange(600), 1)}, "masked"),
        ({"x": 1e-170 * np.eye(600, 3)}, "Change the units"),
        ({"values": np.full(600, 1e170)}, "Change the units"),
        ({"x": np.zeros((0, 3)), "values": np.zeros(0)}, "too few samples"),
        ({"x": np.eye(3), "values": np.ones(3), "neurons": 1}, "too few samples"),
    ],
)
def test_bad_options_are_named(case, options, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"x": case[1], "values": case[2], "neurons": 4} | options)


@pytest.mark.parametrize("values", [np.full(600, "a"), np.full(600, 1j)])
def test_samples_must_be_real(case, values):
    with pytest.raises(TypeError, match="real numbers"):
        fit(case[1], values, 4)


def test_arrays_as_users_have_them(case):
    truth, x, values = case
    frozen = np.asfortranarray(x.numpy())[::-1]
    frozen.flags.writeable = False
    for points, samples in [
        (frozen, values.numpy()[::-1, None]),
        (x.tolist(), values.tolist()),
        (x.view(20, 30, 3), values.view(20, 30)),
        (x.clone().requires_grad_(), values),
    ]:
        assert truth.error(fit(points, samples, 4).layer) < 1e-8
    assert fit(np.arange(50), abs(np.arange(50) - 20), 2, t=np.array([0.5])).rms_error < 1e-8


def test_float32_gives_a_float32_layer_as_exact_as_its_samples(case):
    truth, x, values = case
    result = fit(x.float(), values.float(), 9)
    assert result.layer.p.dtype == torch.float32
    assert truth.error(result.layer) < 1e-6 and len(result.unidentified) == 5


def test_float32_points_keep_offsets_that_float32_cannot_hold(case):
    truth, x, t = case[0], case[1].float(), rand(600)
    values = truth(x.double(), t)
    assert fit(x, values + 1e7, 4, t=t).rms_error < 1e-5
    assert fit(x, values, 4, t=1.7e9 + 100 * t).rms_error < 1e-5
    assert fit(x + 1e4, values.float() + 1e4, 4, t=t).layer.p.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("eps", [None, 0.2])
def test_redundant_columns_rows_and_neurons(dtype, eps):
    truth = paraboloid(2, 4, eps or 0.0)

    def widen(x):
        return torch.column_stack([x, 0 * x[:, 0] + 0.1, x[:, 0], 3 * x[:, 1] + 5, 0 * x[:, 0]]).to(dtype)

    x, fresh = randn(300, 2).repeat(3, 1), randn(300, 2)
    result = fit(widen(x), truth(x).to(dtype), 10, t=0.7, eps=eps)
    assert (result.layer(widen(fresh), 0.7) - truth(fresh)).abs().max() < 1e-4
    assert result.layer.p.abs().max() < 10 and len(result.unidentified) == 6


@pytest.mark.parametrize("eps", [None, 0.5, "learn"])
@pytest.mark.parametrize("slope", [0, 2])
def test_affine_and_constant_values(case, slope, eps):
    x = case[1]
    for points in x, 0 * x:
        assert fit(points, slope * points[:, 0], 3, eps=eps).rms_error < 1e-7


def test_concave_values_get_the_best_affine_function():
    x = torch.linspace(-1, 1, 101, dtype=torch.float64)
    assert fit(x, -x.square(), 4).rms_error == pytest.approx(float(x.square().std(correction=0)))


def test_a_column_of_times_is_one_time_for_each_sample(case):
    truth, x, t = *case[:2], rand(600)
    layer = fit(x, truth(x, t)[:, None], 4, t=t[:, None]).layer
    assert layer.theta.shape == (4,) and truth.error(layer, timed=True) < 1e-8


def test_weights(case):
    truth, x, values = case
    weights = (torch.arange(600) >= 100).double()
    assert truth.error(fit(x, values + 9 * (1 - weights), 4, weights=weights).layer) < 1e-8

    weights, z = rand(600), torch.column_stack([x, torch.ones(600)])
    line = torch.linalg.lstsq(z * weights.sqrt()[:, None], values * weights.sqrt()).solution
    result = fit(x, values, 1, weights=weights)
    torch.testing.assert_close(result.layer(x), z @ line)
    assert result.rms_error**2 == pytest.approx(float(weights @ (z @ line - values) ** 2 / weights.sum()))

    sigma = torch.where(torch.arange(600) < 300, 1.0, 1e-3).double()
    assert truth.error(fit(x, values + sigma * randn(600), 4, weights=sigma**-2).layer) < 1e-3


def test_the_seed_decides_and_nothing_else_is_touched(case, device, capsys):
    x = case[1].to(device)
    values, before, state = x.square().sum(1), x.clone(), torch.get_rng_state()
    first, second, other = (fit(x, values, 7, seed=seed, progress=False).layer.p for seed in (1, 1, 2))
    assert torch.equal(first, second) and not torch.equal(first, other)
    assert torch.equal(x, before) and torch.equal(state, torch.get_rng_state())
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(mode):
    truth, x = paraboloid(2, 3, 0.3), randn(500, 2)
    with mode():
        layer = fit(x + 0, truth(x), 3, eps=0.3).layer
    assert truth.error(layer) < 1e-7
    layer(x).sum().backward()
    assert layer.p.grad.abs().sum() > 0


def test_a_long_fit_shows_progress(case, monkeypatch, capsys):
    monkeypatch.setattr("hjtorch.fitting._fit._QUIET_SECONDS", 0)
    fit(case[1], case[2], 4)
    assert "Fitting" in capsys.readouterr().err
