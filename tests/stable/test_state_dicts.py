"""A state dict gives the saved function or an error, whatever ordinary code did with it in between."""

import copy
import io
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from hjtorch.nn import AntisymmetricNet, EulerNet, LeapfrogNet, StableClassifier, VerletNet
from tests.released.stable.save import MODELS

RELEASED = Path(__file__).parents[1] / "released" / "stable"


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))


def moving_average(state, dtype):
    average = {key: value.to(dtype, copy=True) for key, value in state.items()}
    for _ in range(200):
        for key, value in state.items():
            average[key].mul_(0.997).add_(0.003 * value.to(dtype))
    return average


def through_one_vector(state):
    parts = torch.cat([value.flatten() for value in state.values()]).split(
        [v.numel() for v in state.values()]
    )
    return {key: part.view_as(state[key]) for key, part in zip(state, parts, strict=True)}


HANDLING = {
    "as it is": lambda state: state,
    "weights_only": through_a_file,
    "safetensors": through_safetensors,
    "cpu clones": lambda state: {key: value.cpu().clone() for key, value in state.items()},
    "half": lambda state: {key: value.half() for key, value in state.items()},
    "bfloat16": lambda state: {key: value.bfloat16() for key, value in state.items()},
    "sum": lambda state: {key: sum(value / 7 for _ in range(7)) for key, value in state.items()},
    "mean": lambda state: {key: torch.stack(3 * [value]).mean(0) for key, value in state.items()},
    "moving average": partial(moving_average, dtype=torch.float32),
    "moving average in bfloat16": partial(moving_average, dtype=torch.bfloat16),
    "one vector": through_one_vector,
}


@pytest.mark.parametrize("handling", HANDLING)
def test_settings_survive_what_is_done_to_every_tensor(handling, device):
    def parent(cls, **options):
        return nn.Sequential(nn.Identity(), cls(3, 4, device=device, **options))

    state = HANDLING[handling](parent(AntisymmetricNet, step=1e-9 / 3, gamma=1e6 / 7).state_dict())
    loaded = parent(AntisymmetricNet)
    loaded.load_state_dict(state)
    assert (loaded[1].step, loaded[1].gamma) == (1e-9 / 3, 1e6 / 7)
    with pytest.raises(RuntimeError, match=r"AntisymmetricNet.*del state_dict\[\"1._extra_state\"\]"):
        parent(EulerNet).load_state_dict(state)


def test_a_refined_classifier_loads_into_one_of_its_depth():
    saved, loaded = StableClassifier(3, 2, step=2.0).refined(), StableClassifier(3, 2, depth=4)
    loaded.half().float().load_state_dict(saved.state_dict())
    x = torch.randn(5, 3)
    assert torch.equal(loaded(x), saved(x))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "saved, own, word",
    [
        (LeapfrogNet(2, 3), VerletNet(2, 3), "scheme was 'LeapfrogNet'"),
        (VerletNet(2, 3, tied=True), VerletNet(2, 9, tied=True), "depth was 3"),
        *(
            (VerletNet(2, 3, activation=first), VerletNet(2, 3, activation=second), "activation")
            for first, second in [
                (torch.tanh, torch.relu),
                (nn.ReLU(), nn.ReLU6()),
                (nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)),
                (nn.GELU(), nn.GELU("tanh")),
                (lambda y: y.sin(), lambda y: (2 * y).sin()),
                (nn.Sequential(nn.PReLU(), nn.Tanh()), nn.Sequential(nn.PReLU(), nn.ELU())),
            ]
        ),
    ],
)
def test_another_function_is_refused_until_the_settings_are_deleted(saved, own, word, strict):
    state, own = saved.state_dict(), copy.deepcopy(own)
    before = own.weight.clone()
    with pytest.raises(RuntimeError, match=word):
        own.load_state_dict(state, strict=strict)
    assert torch.equal(own.weight, before)
    del state["_extra_state"]
    own.load_state_dict(state, strict=strict)
    assert torch.equal(own.weight, saved.weight) and "_extra_state" not in state


def learned_slope(value):
    slope = torch.tensor(value, requires_grad=True)
    return lambda y: (slope * y).tanh()


@pytest.mark.parametrize(
    "first, second",
    [
        (torch.tanh, nn.Tanh()),
        (torch.relu, nn.ReLU(inplace=True)),
        (lambda y: y * y.sigmoid(), functional.silu),
        (partial(functional.leaky_relu, negative_slope=0.2), nn.LeakyReLU(0.2)),
        (nn.PReLU(init=0.1), nn.PReLU(init=0.7)),
        (nn.RReLU(), nn.RReLU().eval()),
        (lambda y: functional.dropout(y), lambda y: functional.dropout(y)),
        (nn.BatchNorm1d(2), nn.BatchNorm1d(2)),
        (nn.InstanceNorm2d(2), nn.InstanceNorm2d(2)),
        (learned_slope(1.0), learned_slope(2.0)),
    ],
)
def test_the_same_activation_loads_in_any_form_and_no_random_number_is_drawn(first, second):
    saved, own = VerletNet(2, 3, step=0.7, activation=first), VerletNet(2, 3, activation=second)
    random = torch.get_rng_state()
    with torch.inference_mode():
        state = saved.state_dict()
    own.load_state_dict(state)
    assert own.step == 0.7 and torch.equal(torch.get_rng_state(), random)


def test_an_average_over_different_settings_is_refused():
    first, second = (VerletNet(2, 3, step=step).state_dict() for step in (0.1, 0.5))
    with pytest.raises(RuntimeError, match="averaged"):
        VerletNet(2, 3).load_state_dict({key: (first[key] + second[key]) / 2 for key in first})


def test_torchs_own_tools_take_the_module_and_its_state_dict():
    net, x = VerletNet(2, 3, step=0.7), torch.randn(4, 2)
    other = VerletNet(2, 3, step=0.7)
    assert torch.equal(torch.func.functional_call(other, net.state_dict(), x), net(x))
    assert torch.equal(
        torch.func.functional_call(other, dict(net.named_parameters()), x, strict=True), net(x)
    )
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(), use_buffers=True)
    for _ in range(2):
        average.update_parameters(net)
    loaded = VerletNet(2, 3, device="meta")
    loaded.load_state_dict(average.module.state_dict(), assign=True)
    assert torch.equal(loaded(x), net(x))


def test_a_parametrised_net_is_the_same_scheme():
    saved, own = (nn.utils.parametrizations.weight_norm(VerletNet(2, 3, step=h)) for h in (0.7, 0.1))
    own.load_state_dict(saved.state_dict())
    VerletNet(2, 3).load_state_dict(saved.state_dict(), strict=False)
    assert own.step == 0.7


@pytest.mark.parametrize("name", MODELS)
def test_state_dicts_and_whole_models_of_the_first_release(name):
    saved = torch.load(RELEASED / "state_dicts.pt")[name]
    whole = torch.load(RELEASED / "models.pt", weights_only=False)[name]
    torch.testing.assert_close(whole(saved["x"]), saved["y"])
    rebuilt, again = MODELS[name][0](), MODELS[name][0]()
    rebuilt.load_state_dict(saved["state"], strict=True)
    again.load_state_dict(whole.state_dict(), strict=True)
    whole.load_state_dict(saved["state"], strict=True)
    for model in (rebuilt, again, copy.deepcopy(whole)):
        torch.testing.assert_close(model(saved["x"]), saved["y"])
    whole.refined()(saved["x"]).sum().backward()
