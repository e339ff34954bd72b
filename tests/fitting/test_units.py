"""A fit is the same function, whatever the units and origins of the columns, the values and the weights."""

import pytest
import torch

from hjtorch import fit
from tests.fitting.nets import paraboloid, rand, randn

OPTIONS = {
    "max-plus": {},
    "auto": {"neurons": "auto"},
    "fixed eps": {"eps": 0.2},
    "learned eps": {"eps": "learn"},
    "gradients": {"gradients": True},
    "gradients across a constant column": {"gradients": True, "constant": True},
    "bounded and concave": {"slopes": (-0.5, 0.7), "concave": True},
    "bounded and smooth": {"slopes": (-0.5, 0.7), "eps": "learn"},
    "robust": {"robust": True},
    "assumptions": {"enforce_assumptions": True},
}


def scales(*shape):
    return 10 ** (24 * rand(*shape) - 12)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", OPTIONS)
def test_rescaling_and_shifting_every_column(name, seed):
    torch.manual_seed(seed)
    options = {"neurons": 4} | OPTIONS[name]
    truth, x, t = paraboloid(3, 4, 0.2 if "eps" in options else 0.0), randn(400, 3), rand(400)
    if options.pop("constant", False):
        x[:, 1] = 0.3
    values, weights = truth(x, t) + 0.02 * randn(400), 0.5 + rand(400)
    values = -values if "concave" in options else values
    if "robust" in options:
        values[:15] += 10 * randn(15)
    if "gradients" in options:
        options["gradients"] = truth.gradient(x, t) + 0.02 * randn(400, 3)
    first = fit(x, values, t=t, weights=weights, **options)

    x_unit, t_unit, unit = scales(3), scales(1), scales(1).item()
    x_shift, shift = 1000 * randn(3), 1000 * randn(1)
    t_shift = 0 if name == "assumptions" else 1000 * randn(1)  # (A2) is about the time 0.
    if "gradients" in options:
        options["gradients"] *= unit / x_unit
    if "slopes" in options:
        options["slopes"] = [bound * unit / x_unit for bound in options["slopes"]]
    if name == "fixed eps":
        options["eps"] *= unit

    def moved(x, t):
        return (x + x_shift) * x_unit, (t + t_shift) * t_unit

    x, t = moved(x, t)
    second = fit(x, (values + shift) * unit, t=t, weights=weights * scales(1) ** 20, **options)
    fresh = randn(400, 3), rand(400)
    expected = first.layer(*fresh)
    torch.testing.assert_close(second.layer(*moved(*fresh)) / unit - shift, expected, rtol=0, atol=1e-5)
    assert second.rms_error / unit == pytest.approx(first.rms_error, rel=1e-6)
    assert second.unidentified == first.unidentified and torch.equal(second.outliers, first.outliers)


@pytest.mark.parametrize("seed", range(3))
def test_a_viscous_fit_follows_the_scalings_that_keep_its_equation(seed):
    """Lengths times a and values times b need times multiplied by a^2 / b."""
    torch.manual_seed(seed)
    truth, x, t = paraboloid(2, 3, 0.3), randn(400, 2), rand(400)
    values = truth._replace(theta=-truth.p.square().sum(1) / 2)(x, t) + 0.02 * randn(400)
    a, b = scales(2).tolist()
    other = a * (x + 100 * randn(2)), a**2 / b * (t + 100)
    first = fit(x, values, 3, t=t, eps="learn", viscous=True).layer(x, t)
    second = fit(other[0], b * (values + 100), 3, t=other[1], eps="learn", viscous=True).layer(*other)
    torch.testing.assert_close(second / b - 100, first, rtol=0, atol=1e-5)
