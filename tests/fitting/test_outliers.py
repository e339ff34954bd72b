import pytest
import torch

from hjtorch import fit
from tests.fitting.nets import paraboloid, rand, randn


def spoil(values, sizes):
    """The values with `sizes` added to random ones, and the mask of those."""
    rows = torch.randperm(len(values))[: len(sizes)]
    return values.index_add(0, rows, sizes), torch.zeros(len(values), dtype=torch.bool).index_fill(
        0, rows, True
    )


@pytest.mark.parametrize("eps", [None, 0.2])
@pytest.mark.parametrize("size", [5, -5, 1e30])
def test_outliers_are_marked_and_cost_little(size, eps, device):
    truth, x = paraboloid(3, 5, eps or 0.0), randn(800, 3)
    clean = truth(x) + 0.05 * randn(800)
    values, spoiled = spoil(clean, size * (0.5 + rand(40)))
    result = fit(x.to(device), values, 5, eps=eps, robust=True)
    assert torch.equal(result.outliers.cpu(), spoiled)
    assert truth.error(result.layer) < 1.3 * truth.error(fit(x, clean, 5, eps=eps).layer)
    errors = (result.predict(x).cpu() - values)[~spoiled]
    assert result.max_error == pytest.approx(errors.abs().max().item())
    assert result.rms_error == pytest.approx(errors.square().mean().sqrt().item())


def test_exact_samples_are_recovered_exactly_among_outliers():
    truth, x, t = paraboloid(2, 6), randn(6000, 2), rand(6000)
    values, spoiled = spoil(truth(x, t), 3 * randn(600).sign() * (0.3 + rand(600)))
    result = fit(x, -values, "auto", t=t, robust=True, concave=True)
    assert torch.equal(result.outliers, spoiled) and result.max_error < 1e-8 and result.layer.neurons == 6


def test_a_wrong_point_is_an_outlier():
    truth, x = paraboloid(2, 4), randn(300, 2)
    values = truth(x) + 0.05 * randn(300)
    x[17, 0] = 1e6
    result = fit(x, values, 4, robust=True)
    assert result.outliers.nonzero().tolist() == [[17]] and truth.error(result.layer) < 0.03


@pytest.mark.parametrize("place", ["inside, high", "inside, low", "edge, low", "beyond the edge"])
def test_a_cluster_of_outliers_is_marked(place, device):
    x = randn(300, 3)
    values = (1 + x.square().sum(1)).sqrt() + 0.05 * randn(300)
    rows = ((x - 0.5).norm(dim=1) if "inside" in place else -x[:, 0]).argsort()[:15]
    if place == "beyond the edge":
        rows = torch.arange(15)
        x[rows, 0] = 5 + 0.3 * rand(15)
    else:
        values[rows] += (3 if "high" in place else -3) * (1 + 0.2 * rand(15))
    result = fit(x.to(device), values, 1, robust=True)
    # The net is less accurate where the cluster leaves a hole, so one good neighbour may be marked too.
    assert result.outliers.cpu()[rows].all() and result.outliers.sum() <= len(rows) + 1


def test_a_cluster_is_marked_in_a_table_too_large_to_search_whole():
    x = rand(6000, 2)
    spoiled = (x - 0.4).norm(dim=1) < 0.12
    values = (x[:, 0] - 0.5).abs() + 0.03 * rand(6000) - spoiled.double()
    assert torch.equal(fit(x, values, 2, robust=True).outliers, spoiled)


@pytest.mark.parametrize("shape", [lambda x: 1 / x, lambda x: 20 * (x - 2.7).relu()], ids=["pole", "hinge"])
def test_a_steep_part_of_the_function_is_kept(shape):
    x = 0.01 + 3 * rand(300)
    assert not fit(x, shape(x) + 0.05 * randn(300), 1, robust=True).outliers.any()


@pytest.mark.parametrize("noise", ["none", "even", "growing"])
@pytest.mark.parametrize("neurons", [1, 6])
def test_clean_samples_are_kept_even_if_the_layer_is_too_small(neurons, noise):
    x = randn(500, 2)
    deviation = {"none": 0, "even": 0.1, "growing": 0.05 * x[:, 0].exp()}[noise]
    result = fit(x, x.square().sum(1) + deviation * randn(500), neurons, robust=True)
    assert result.outliers.sum() <= (2 if noise == "growing" else 0)


def test_weights_set_the_tolerance_and_rows_keep_their_places():
    truth, x = paraboloid(2, 3), randn(400, 2)
    deviation = torch.where(torch.arange(400) % 4 == 0, 1.0, 0.01).double()
    values, weights = truth(x) + deviation * randn(400), deviation**-2
    values[[5, 101, 333]] -= 1
    weights[:10] = 0
    result = fit(x.view(20, 20, 2), values.view(20, 20), 3, weights=weights.view(20, 20), robust=True)
    assert result.outliers.nonzero().tolist() == [[5, 1], [16, 13]]


def test_without_robust_the_largest_error_shows_an_outlier():
    x = randn(400, 2)
    values = x[:, 0].abs()
    values[3] -= 50
    result = fit(x, values, 2)
    assert not result.outliers.any() and result.max_error > 45 > 10 * result.rms_error


@pytest.mark.parametrize("rows", [4, 7, 12, 30])
def test_tiny_and_constant_tables(rows):
    x = randn(rows, 2)
    for values in x[:, 0], 0 * x[:, 0]:
        result = fit(x, values, 1, robust=True)
        assert result.max_error < 1e-9 and not result.outliers.any()
