"""The modules: the equations that they solve, their state, and how they train."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hjtorch.nn import LogSumExpHJ, MaxPlusHJ, ViscousHJ
from tests.layers.oracle import assert_close, dense, fused, leaves, problem, scores

BUILDERS = {
    "max_plus": MaxPlusHJ,
    "log_sum_exp": lambda *sizes, **options: LogSumExpHJ(*sizes, eps=0.3, **options),
    "learned_eps": lambda *sizes, **options: LogSumExpHJ(*sizes, eps=0.3, learn_eps=True, **options),
    "viscous": lambda *sizes, **options: ViscousHJ(*sizes, eps=0.3, **options),
}


@pytest.fixture(params=BUILDERS)
def build(request):
    return BUILDERS[request.param]


def test_a_module_computes_its_formula(build, device):
    layer = build(3, 7, heads=2, device=device)
    x, t = torch.randn(4, 5, 3, device=device), torch.rand(5, device=device)
    assert_close(layer(x, t), dense(x, layer.p, layer.gamma, t, layer.theta, layer.eps or None))
    assert_close(layer(x), dense(x, layer.p, layer.gamma, eps=layer.eps or None))
    assert layer.momentum(x).shape == (4, 5, 2, 3) and layer.time_derivative(x).shape == (4, 5, 2)


def test_max_plus_solves_its_equation_in_every_time(device):
    layer = MaxPlusHJ(3, 9, times=2, device=device)
    with torch.no_grad():
        layer.theta.copy_(torch.stack([layer.p.norm(dim=-1), layer.p.sum(-1)], -1))
    x, t = torch.randn(50, 3, device=device), torch.rand(50, 2, device=device)
    p = layer.momentum(x, t)
    assert_close(-layer.time_derivative(x, t), torch.stack([p.norm(dim=-1), p.sum(-1)], -1))
    assert torch.equal(p, layer.p[layer.active(x, t)])


def test_log_sum_exp_is_within_eps_log_m_of_max_plus(device):
    arguments = problem(200, 30, 4, time="each", device=device, dtype=torch.float64)
    gap = fused(**arguments, eps=0.2) - fused(**arguments)
    assert gap.min() >= -1e-12 and gap.max() <= 0.2 * math.log(30)


def test_the_viscous_layer_solves_its_equation_also_after_training(device):
    layer = ViscousHJ(3, 12, eps=0.3, learn_eps=True, heads=2, device=device, dtype=torch.float64)
    x, t = (a.to(device, torch.float64) for a in (torch.randn(40, 3), torch.rand(40)))
    optimiser = torch.optim.Adam(layer.parameters(), 0.1)
    for _ in range(3):
        left = layer.time_derivative(x, t) - layer.momentum(x, t).square().sum(-1) / 2
        assert_close(left, layer.eps / 2 * layer.laplacian(x, t))
        layer(x, t).square().mean().backward()
        optimiser.step()


def test_three_waves_of_burgers_equation(device):
    nu, t, x = 0.01, 0.4, torch.linspace(0, 1, 101, dtype=torch.float64, device=device)
    p, gamma = x.new_tensor([-0.1, -0.5, -1]), x.new_tensor([-0.05, -0.25, -0.375])
    layer = ViscousHJ.from_parameters(p=p[:, None], gamma=gamma, eps=2 * nu)
    a, b, c = (
        (exponent / nu).exp()
        for exponent in (-0.05 * (x - 0.5 + 4.95 * t), -0.25 * (x - 0.5 + 0.75 * t), -0.5 * (x - 0.375))
    )
    assert_close(-layer.momentum(x[:, None], t)[:, 0], (0.1 * a + 0.5 * b + c) / (a + b + c))


def test_the_laplacian_is_the_trace_of_the_hessian(device):
    layer = LogSumExpHJ(3, 7, eps=0.3, heads=2, device=device, dtype=torch.float64)
    x = torch.randn(5, 3, device=device, dtype=torch.float64)
    hessians = torch.vmap(
        torch.func.jacrev(torch.func.jacrev(lambda x: dense(x, layer.p, layer.gamma, eps=0.3)))
    )(x)
    assert_close(layer.laplacian(x), hessians.diagonal(0, -1, -2).sum(-1))


@pytest.mark.parametrize("offset, eps", [(0, 0.02), (1e3, 1.0), ([[-1e3], [1e3]] * 3, 1.0)], ids=str)
def test_the_laplacian_does_not_cancel(device, offset, eps):
    """One weight near 1; neurons close together; and two such groups, far apart."""
    x, p, gamma = torch.randn(50, 2), torch.randn(6, 2), torch.tensor([0.5, 0.0] * 3)
    x[:, 0] = 2.0**-4
    p[:, :1] = (p[:, :1] * 4).round() + torch.tensor(offset)
    w = (scores(x.double(), p.double(), gamma.double()) / eps).softmax(-1)
    expected = ((w @ torch.cdist(p.double(), p.double()).square()) * w).sum(-1) / (2 * eps)
    layer = LogSumExpHJ.from_parameters(p=p, gamma=gamma, eps=eps).to(device)
    torch.testing.assert_close(layer.laplacian(x.to(device)).cpu().double(), expected, rtol=1e-4, atol=1e-25)


def test_nan_in_a_point_shows_in_its_derivatives(build, device):
    layer, x = build(3, 5, device=device), torch.randn(4, 3, device=device)
    x[2, 0] = math.nan
    for result in layer.momentum(x)[:, 0], layer.time_derivative(x):
        assert result.isnan().tolist() == [False, False, True, False]


def test_from_parameters_makes_trainable_copies_and_draws_nothing():
    p, gamma = torch.randn(3, 5, dtype=torch.float64).T, torch.randn(5, dtype=torch.float64)
    generator = torch.get_rng_state()
    layer = LogSumExpHJ.from_parameters(p=p, gamma=gamma, eps=0.25, learn_eps=True)
    assert torch.equal(generator, torch.get_rng_state())
    assert torch.equal(layer.p, p) and layer.p.data_ptr() != p.data_ptr() and not layer.theta.any()
    assert all(a.requires_grad and a.dtype == torch.float64 for a in layer.parameters())
    assert (layer.dim, layer.neurons, layer.heads, layer.times) == (3, 5, None, None)
    assert layer.eps.item() == pytest.approx(0.25)
    layer = MaxPlusHJ.from_parameters(p=p[None], gamma=gamma[None], theta=p[None, :, :2])
    assert (layer.heads, layer.times) == (1, 2)


def test_a_learned_eps_stays_positive():
    layer, x = LogSumExpHJ(2, 5, eps=0.1, learn_eps=True), torch.randn(20, 2)
    layer(x).sum().backward()
    torch.optim.SGD([layer.log_eps], 1e6).step()
    assert 0 < layer.eps < 1e-30
    assert_close(layer(x), dense(x, layer.p, layer.gamma))


def test_state_dict_keys():
    keys = {name: set(build(2, 3).state_dict()) for name, build in BUILDERS.items()}
    assert keys == {
        "max_plus": {"p", "theta", "gamma"},
        "log_sum_exp": {"p", "theta", "gamma", "_extra_state"},
        "learned_eps": {"p", "theta", "gamma", "log_eps", "_extra_state"},
        "viscous": {"p", "gamma", "_extra_state"},
    }


def test_copies_and_saved_state_compute_the_same(build, device):
    layer, x = build(3, 7, heads=2, device=device), torch.randn(5, 3, device=device)
    if layer.eps:
        layer.eps = 0.05
    torch.save(layer.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loaded = build(3, 7, heads=2, device=device)
    loaded.load_state_dict(state)
    with torch.device("meta"):
        assigned = build(3, 7, heads=2)
    assigned.load_state_dict(state, assign=True)
    for twin in loaded, assigned, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert torch.equal(twin(x, 0.5), layer(x, 0.5))
    assert_close(copy.deepcopy(layer).to("cpu", torch.float64)(x.cpu().double(), 0.5), layer(x, 0.5), x.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("eps", [0.3, 1e-9])
def test_a_state_dict_in_16_bits_keeps_eps(dtype, eps):
    saved, loaded = LogSumExpHJ(2, 3, eps=eps).to(dtype), LogSumExpHJ(2, 3, eps=1.0)
    loaded.load_state_dict(saved.state_dict())
    assert loaded.eps == eps
    loaded.load_state_dict({name: a.to(dtype) for name, a in saved.state_dict().items()})
    assert loaded.eps == eps


@pytest.mark.parametrize(("learn_eps", "mean"), [(False, 0.25), (True, 0.2)])
def test_an_average_of_state_dicts_averages_eps(learn_eps, mean):
    first, second, loaded = (LogSumExpHJ(2, 3, eps=eps, learn_eps=learn_eps) for eps in (0.1, 0.4, 1.0))
    loaded.load_state_dict(
        {name: a.lerp(second.state_dict()[name], 0.5) for name, a in first.state_dict().items()}
    )
    assert torch.as_tensor(loaded.eps).item() == pytest.approx(mean)


def test_a_state_dict_of_the_first_release_restores_eps():
    """Its `_extra_state` is eps itself."""
    model = torch.nn.Sequential(ViscousHJ(2, 3, eps=1.0))
    state = model.state_dict() | {"0._extra_state": torch.tensor(0.3, dtype=torch.float64)}
    for twin in model, pickle.loads(pickle.dumps(model)):
        twin[0].eps = 1.0
        twin.load_state_dict(state)
        assert twin[0].eps == 0.3


def test_on_the_meta_device(build):
    layer, x = build(3, 7, heads=2, device="meta"), torch.empty(5, 3, device="meta")
    assert layer(x, 0.5).shape == (5, 2) and layer.momentum(x).shape == (5, 2, 3)
    (layer(x).sum() + layer.momentum(x).sum()).backward()
    layer.to_empty(device="cpu").reset_parameters()
    assert layer(torch.randn(5, 3)).isfinite().all()
    assert not layer.eps or torch.as_tensor(layer.eps).item() == pytest.approx(0.3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_module(build, device, dtype):
    layer, x = build(3, 7, device=device, dtype=dtype), torch.randn(9, 3, device=device, dtype=dtype)
    exact = copy.deepcopy(layer).double()
    for method in "forward", "momentum", "time_derivative", *["laplacian"] * bool(layer.eps):
        result = getattr(layer, method)(x, 0.5)
        assert result.dtype == dtype
        assert_close(result, getattr(exact, method)(x.double(), 0.5))
        result.sum().backward()
    assert all(a.grad.dtype == dtype and a.grad.isfinite().all() for a in layer.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_keeps_float32_weights_exact(backend, eps, dtype):
    arguments = problem(20, 9, 3, time="each", device=backend.device)
    ours = leaves(arguments | {name: arguments[name].to(dtype) for name in ("x", "t")})
    exact = leaves(ours, exact=True)
    with torch.autocast(backend.device, torch.bfloat16):
        value = fused(**ours, eps=eps)
        value.sum().backward()
    expected = dense(**exact, eps=eps)
    expected.sum().backward()
    assert value.dtype == torch.float32
    assert_close(value, expected)
    for name, a in ours.items():
        assert_close(a.grad, exact[name].grad, name=name)


def test_inference_mode(build, device):
    layer, x = build(3, 7, device=device), torch.randn(5, 3, device=device)
    with torch.inference_mode():
        results = layer(x.clone()), layer.momentum(x.clone())
    assert_close(results[0], layer(x))
    assert_close(results[1], layer.momentum(x))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch.func has no forward mode under inference mode")
def test_forward_mode_under_inference_mode(build):
    layer, x = build(3, 7), torch.randn(3)
    with torch.inference_mode():
        slope = torch.func.jacfwd(layer)(x)
    assert_close(slope, layer.momentum(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(build, device, reentrant):
    layer, x = build(3, 7, heads=3, device=device), torch.randn(5, 3, device=device, requires_grad=True)

    def block(x):
        return layer(layer(x, 0.5).tanh()) + layer.momentum(x).square().sum(-1)

    inputs = [x, *layer.parameters()]
    expected = torch.autograd.grad(block(x).square().sum(), inputs)
    checkpoint(block, x, use_reentrant=reentrant).square().sum().backward()
    for a, grad in zip(inputs, expected, strict=True):
        assert_close(a.grad, grad)


@pytest.mark.parametrize("dim", [1, 2, 16, 256])
def test_at_initialisation_neurons_are_used_and_the_scale_is_kept(dim):
    layer, x = MaxPlusHJ(dim, 16, heads=32), torch.randn(2000, dim)
    value = layer(x)
    assert sum(len(column.unique()) for column in layer.active(x).T) > 0.95 * 16 * 32
    assert value.mean().abs() < 0.5 and 0.4 < value.std() < 1.5


@pytest.mark.parametrize("name", ["max_plus", "log_sum_exp"])
def test_a_stack_of_layers_trains_as_well_as_a_relu_network(name):
    x = torch.randn(1024, 4)
    y = (2 * x[:, 0]).sin() + x[:, 1] * x[:, 2] - x[:, 3].abs()

    def test_error(*layers):
        model = nn.Sequential(*layers, nn.Linear(16, 1), nn.Flatten(0))
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(150):
            optimiser.zero_grad()
            nn.functional.mse_loss(model(x[:768]), y[:768]).backward()
            optimiser.step()
        return nn.functional.mse_loss(model(x[768:]), y[768:]).item()

    ours = test_error(BUILDERS[name](4, 4, heads=16), BUILDERS[name](16, 4, heads=16))
    relu = test_error(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 16), nn.ReLU())
    assert ours < 0.1 * y.var() and ours < 1.5 * relu


def test_results_can_be_changed_in_place_and_share_no_memory_with_the_parameters(build):
    for heads in None, 2:
        layer = build(3, 4, heads=heads)
        before = layer.p.clone()
        for method in "momentum", "time_derivative", *["laplacian"] * bool(layer.eps):
            getattr(layer, method)(torch.ones(3)).mul_(0).sum().backward()
        assert torch.equal(layer.p, before) and not layer.p.grad.any()


def test_a_frozen_layer_stays_in_the_graph_of_x(build):
    assert build(3, 4).requires_grad_(False).momentum(torch.ones(3, requires_grad=True)).requires_grad


def test_batched_gradients_that_are_recorded(build):
    layer, x = build(3, 4), torch.randn(6, 3)
    jacobian = torch.autograd.functional.jacobian(layer, x, create_graph=True, vectorize=True)
    assert_close(jacobian.sum(0), layer.momentum(x))
