"""neurons="auto" on small noisy tables."""

import numpy as np
import pytest
import torch
from scipy.optimize import nnls

from hjtorch import fit
from tests.fitting.nets import rand, randn


def rms(errors):
    return float(np.sqrt(np.mean(np.square(np.asarray(errors)))))


@pytest.mark.parametrize("curved", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_beside_the_best_affine_function(seed, curved):
    torch.manual_seed(seed)
    rows, n = 40 + 29 * seed, 1 + seed % 5
    x = randn(rows + 1000, n)
    truth = x @ randn(n) + curved * x.norm(dim=1) ** (1 + seed % 2)
    values, z = truth[:rows] + 0.3 * randn(rows), torch.column_stack([x, torch.ones(len(x))])
    affine = z[rows:] @ torch.linalg.lstsq(z[:rows], values).solution
    result = fit(x[:rows], values, "auto")
    ratio = rms(result.predict(x[rows:]) - truth[rows:]) / rms(affine - truth[rows:])
    assert ratio < 0.9 if curved else ratio == pytest.approx(1)
    assert result.layer.neurons in result.held_out_errors


def test_no_worse_than_non_parametric_least_squares():
    """In one dimension, that is a non-negative combination of min(x, knot) with a knot at every sample."""
    ratios = []
    for rows in 50, 80, 100, 150, 200, 300:
        x, fresh = 1 + 9 * rand(rows), 1 + 9 * rand(1000)
        values = x.log() + 0.05 * randn(rows)

        def hinges(points, x=x):
            return torch.column_stack(
                [points[:, None].minimum(x), torch.ones(len(points), 2) * torch.tensor([1, -1])]
            ).numpy()

        weights = nnls(hinges(x), values.numpy())[0]
        result = fit(x, values, "auto", concave=True, slopes=(0, None))
        assert result.layer.p.min() >= 0
        ratios.append(
            rms(result.predict(fresh) - fresh.log()) / rms(hinges(fresh) @ weights - fresh.log().numpy())
        )
    assert np.mean(ratios) < 1 and max(ratios) < 1.3


def test_the_average_beats_each_size_on_a_curved_function(device):
    x, fresh = 2 * rand(400, 3) - 1, 2 * rand(2000, 3) - 1
    values = x.square().sum(1) + 0.1 * randn(400)
    auto, *fixed = (
        rms(fit(x.to(device), values, neurons).predict(fresh).cpu() - fresh.square().sum(1))
        for neurons in ("auto", 6, 12, 24)
    )
    assert auto < 0.8 * min(fixed)


def test_gentle_curvature_in_every_column_is_found():
    """No single kink stands out from this noise."""
    x, fresh = randn(150, 6), randn(2000, 6)
    result = fit(x, 0.15 * x.square().sum(1) + randn(150), "auto")
    assert result.layer.neurons > 1
    assert result.predict(3 * fresh).mean() > result.predict(fresh).mean() + 1


def test_a_clear_kink_gives_two_neurons():
    x = randn(100, 2)
    assert fit(x, x[:, 0].abs() + 0.05 * randn(100), "auto").layer.neurons == 2


def test_repeated_measurements_at_a_few_levels():
    """Holding out whole levels would test extrapolation, and choose a line."""
    dose = torch.tensor([0.0, 1, 2, 4, 8], dtype=torch.float64).repeat(20)
    result = fit(dose, dose.sqrt() + 0.1 * randn(100), "auto", concave=True)
    assert (result.predict(dose) - dose.sqrt()).abs().max() < 0.08


@pytest.mark.parametrize("eps", [None, 0.1, "learn"])
@pytest.mark.parametrize("rows", [6, 7, 12])
def test_tiny_and_constant_tables(rows, eps):
    x = randn(rows, 2)
    for values in x[:, 0], 0 * x[:, 0]:
        result = fit(x, values, "auto", eps=eps)
        assert result.layer.neurons == 1 and result.max_error < 1e-8
