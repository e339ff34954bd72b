import copy
from pathlib import Path

import pytest
import torch

from hjtorch import fit
from hjtorch.fitting import Fit
from tests.fitting.nets import randn

RELEASED = Path(__file__).parents[1] / "released" / "fitting" / "fits.pt"


@pytest.mark.parametrize("name", ["max-plus", "auto", "log-sum-exp", "viscous"])
def test_a_fit_saved_by_the_first_release_opens(name):
    result, fields, state, points, expected = torch.load(RELEASED, weights_only=False)[name]
    assert type(result) is Fit and {key: getattr(result, key) for key in fields} == fields
    assert "rms_error" in repr(result)
    torch.testing.assert_close(result.predict(*points), expected)
    other = copy.deepcopy(result.layer)
    other.reset_parameters()
    other.load_state_dict(state, strict=True)
    torch.testing.assert_close(other(*points), expected)


@pytest.mark.parametrize("eps", [None, "learn"])
def test_a_concave_layer_saves_exports_and_cannot_load_as_a_convex_one(eps, tmp_path):
    x = randn(200, 2)
    result, other = (fit(x, -(x.norm(dim=1) ** power), 4, eps=eps, concave=True) for power in (1, 2))
    torch.save(result, tmp_path / "fit.pt")
    assert torch.equal(torch.load(tmp_path / "fit.pt", weights_only=False).predict(x), result.predict(x))
    other.layer.load_state_dict(result.layer.state_dict())
    assert torch.equal(other.predict(x), result.predict(x))
    torch.testing.assert_close(torch.export.export(result.layer, (x,)).module()(x), result.predict(x))
    with pytest.raises(RuntimeError, match="Missing key"):
        other.layer.convex.load_state_dict(result.layer.state_dict())
