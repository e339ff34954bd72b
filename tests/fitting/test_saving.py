import copy
from pathlib import Path

import pytest
import torch

from hjtorch.fitting import Fit

RELEASED = Path(__file__).parents[1] / "released" / "fitting" / "fits.pt"


@pytest.mark.parametrize("name", ["max-plus", "auto", "log-sum-exp", "viscous"])
def test_a_fit_saved_by_the_first_release_opens(name):
    result, fields, state, points, expected = torch.load(RELEASED, weights_only=False)[name]
    assert type(result) is Fit and {key: getattr(result, key) for key in fields} == fields
    assert "rms_error" in repr(result)
    torch.testing.assert_close(result.layer(*points), expected)
    other = copy.deepcopy(result.layer)
    other.reset_parameters()
    other.load_state_dict(state, strict=True)
    torch.testing.assert_close(other(*points), expected)
