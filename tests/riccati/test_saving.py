"""State dicts and whole saved nets, also those of hjtorch 0.1."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from hjtorch.nn import RiccatiHJ
from tests.released.riccati.save import MODELS
from tests.riccati.problems import ONE, tensor, tracker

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


# Each gives a horizon and two functions B that a few samples at fixed times would not tell apart.
NEARLY_ALIKE = {
    "a moved burn": (2, lambda t: ONE * (0.5 < t < 0.52), lambda t: ONE * (0.6 < t < 0.62)),
    "a stronger impulse": (2, lambda t: ONE * (0.5 < t < 0.50001), lambda t: 2 * ONE * (0.5 < t < 0.50001)),
    "microseconds": (1e-6, lambda t: ONE * (t > 2e-7), lambda t: ONE * (t > 7e-7)),
    "days": (1e6, lambda t: ONE * (t < 2e5), lambda t: ONE * (t < 7e5)),
    "a table": (2, lambda t: ONE * [1, 2][int(t)], lambda t: ONE * [1, 3][int(t)]),
    "a small entry": (2, lambda t: t * tensor([[1e6, 1]]), lambda t: t * tensor([[1e6, -1]])),
}


@pytest.mark.parametrize("kind", NEARLY_ALIKE)
def test_functions_are_compared_over_the_saved_horizon(kind):
    horizon, function, other = NEARLY_ALIKE[kind]
    state = RiccatiHJ(1, 1, B=function, horizon=horizon).state_dict()
    same, different = (RiccatiHJ(1, 1, B=B, horizon=0.1) for B in (function, other))
    same.load_state_dict(state)
    with pytest.raises(RuntimeError, match="its B was a function of t, and here it is one that gives other"):
        different.load_state_dict(state)
    assert (same.horizon, different.horizon) == (horizon, 0.1)


def test_a_function_matches_itself_in_another_dtype_or_as_a_module():
    class Turning(torch.nn.Module):
        def forward(self, t):
            return tensor([[0.1, -0.3]]) * t.cos()

    B = torch.tensor([[0.1, -0.3]], dtype=torch.float32)
    saved = RiccatiHJ(1, 1, B=lambda t: B * math.cos(t), horizon=9)
    loaded = RiccatiHJ(1, 1, B=Turning(), horizon=1)
    loaded.load_state_dict(saved.state_dict())
    assert_close(loaded(ONE), saved(ONE))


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
