"""State dicts and whole saved nets, also those of hjtorch 0.1."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from hjtorch.nn import RiccatiHJ
from tests.released.riccati.save import MODELS
from tests.riccati.problems import ONE, tracker

RELEASED = Path(__file__).parents[1] / "released" / "riccati"


def test_a_state_dict_restores_the_settings():
    saved, fresh, x = tracker(horizon=3.0, breakpoints=[1.0], tolerance=1e-6), tracker(), torch.randn(5, 2)
    fresh.load_state_dict(saved.state_dict())
    assert (fresh.horizon, fresh.breakpoints, fresh.tolerance) == (3.0, (1.0,), 1e-6)
    assert torch.equal(fresh(x, 2.5), saved(x, 2.5))


@pytest.mark.parametrize("other", [None, ONE, lambda t: 2 * t * ONE])
def test_a_state_dict_of_other_dynamics_is_refused(other):
    saved = RiccatiHJ(1, 1, B=ONE, A=lambda t: t * ONE, horizon=1)
    with pytest.raises(RuntimeError, match="different function"):
        RiccatiHJ(1, 1, B=ONE, A=other, horizon=1).load_state_dict(saved.state_dict())


@pytest.mark.parametrize("name", MODELS)
def test_what_the_first_release_saved_opens(name):
    torch.set_default_dtype(torch.float32)
    saved = torch.load(RELEASED / "state_dicts.pt")[name]
    loaded, whole = MODELS[name](), torch.load(RELEASED / "models.pt", weights_only=False)[name]
    for net in loaded, copy.deepcopy(whole):
        net.load_state_dict(saved["state"], strict=True)
    again = MODELS[name]()
    again.load_state_dict(whole.state_dict())
    for net in loaded, whole, again, whole.integrated(), pickle.loads(pickle.dumps(loaded)):
        assert_close(net(saved["x"], saved["t"]), saved["y"])
