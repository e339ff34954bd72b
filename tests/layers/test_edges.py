"""Ties, infinities, NaN, tiny eps and shared state, on every backend."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from hjtorch.functional import log_sum_exp, max_plus
from hjtorch.nn import LogSumExpHJ
from tests.layers.oracle import REGIMES, assert_close, check, dense, fused, leaves, problem


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_lowest_of_identical_neurons_wins_and_alone_gets_gradient(backend, any_sizes, dtype):
    if backend.interpreted and dtype == torch.float64:
        pytest.skip("too slow in the interpreter")
    points, neurons, dim = any_sizes
    arguments = problem(points, neurons, dim, time="each", device=backend.device, dtype=dtype)
    original = torch.randint(max(2, neurons // 9), (neurons,))
    for name in "p", "theta", "gamma":
        arguments[name] = arguments[name][original]
    first = (original[:, None] == original).int().argmax(1)
    arguments = leaves(arguments)
    value, index = max_plus(**arguments, return_indices=True)
    assert torch.equal(first[index.cpu()], index.cpu())
    value.sum().backward()
    assert torch.equal(-arguments["gamma"].grad.long(), index.bincount(minlength=neurons))
    assert_close(value, dense(**leaves(arguments, exact=True)))


@pytest.mark.parametrize("dim", [1, 2, 3, 40])
def test_the_lowest_of_different_neurons_with_equal_scores_wins(backend, dim):
    points, neurons = (40, 70) if backend.interpreted else (3000, 700)
    x = torch.randint(-3, 4, (points, dim), device=backend.device).float()
    p = torch.randint(-3, 4, (neurons, dim), device=backend.device).float()
    gamma = torch.randint(3, (neurons,), device=backend.device).float()
    value, index = max_plus(x, p, gamma, return_indices=True)
    expected = (x.cpu() @ p.cpu().T - gamma.cpu()).max(-1)
    assert torch.equal(value.cpu(), expected.values)
    assert torch.equal(index.cpu(), expected.indices)


def gradients(arguments, eps, keep=slice(None)):
    eps = eps and torch.tensor(eps, device=arguments["x"].device)
    arguments = leaves(arguments | {"eps": eps})
    value = fused(**arguments)
    value[keep].sum().backward()
    return value, {name: a.grad for name, a in arguments.items() if a is not None}


def test_a_leading_run_of_infinite_gamma_is_ignored(backend, eps, any_sizes):
    arguments = problem(*any_sizes, time="each", device=backend.device)
    arguments["gamma"][:-2] = math.inf
    value, grads = gradients(arguments, eps)
    live = {name: a if name in ("x", "t") else a[-2:] for name, a in arguments.items()}
    exact = leaves(live | {"eps": eps and torch.tensor(eps)}, exact=True)
    expected = dense(**exact)
    expected.sum().backward()
    assert_close(value, expected)
    for name, grad in grads.items():
        if name in ("p", "theta", "gamma"):
            assert not grad[:-2].any()
            grad = grad[-2:]
        assert_close(grad, exact[name].grad, name=name)


def test_a_head_whose_gamma_is_all_infinite_gives_minus_infinity(backend, eps, sizes):
    arguments = problem(*sizes, heads=2, time="each", device=backend.device)
    arguments["gamma"][0] = math.inf
    value, grads = gradients(arguments, eps)
    assert (value[:, 0] == -math.inf).all() and value[:, 1].isfinite().all()
    assert all(grad.isfinite().all() for grad in grads.values())
    if eps is None:
        assert not max_plus(**arguments, return_indices=True)[1][:, 0].any()
    else:
        assert not grads["p"][0].any() and not grads["gamma"][0].any()


@pytest.mark.parametrize("name", ["x", "t"])
def test_nan_in_one_point_stays_there(backend, eps, sizes, name):
    arguments = problem(*sizes, time="each", device=backend.device)
    arguments[name].view(len(arguments["x"]), -1)[1, -1] = math.nan
    value, grads = gradients(arguments, eps)
    assert value.isnan().nonzero().tolist() == [[1]]
    assert_close(value, dense(**leaves(arguments, exact=True), eps=eps))
    assert grads["x"][0].isfinite().all() and grads["x"][2:].isfinite().all()
    index = max_plus(**arguments, return_indices=True)[1]
    assert index.min() >= 0 and index.max() < len(arguments["p"])


@pytest.mark.parametrize("neurons", [5, 20])
@pytest.mark.parametrize("name, gradient", [("x", "p"), ("t", "theta")])
def test_nan_in_one_point_spoils_only_the_gradient_of_its_winner(backend, neurons, name, gradient):
    arguments = problem(30, neurons, 3, heads=2, time="each", device=backend.device)
    arguments[name].view(30, -1)[0, -1] = math.nan
    index, found = max_plus(**arguments, return_indices=True)[1], gradients(arguments, None)[1][gradient]
    spoiled = torch.nn.functional.one_hot(index[0], neurons).bool()
    assert torch.equal(found.view(2, neurons, -1).isnan().any(-1), spoiled)
    without = gradients(arguments | {"x": arguments["x"][1:], "t": arguments["t"][1:]}, None)[1]
    assert_close(found[~spoiled], without[gradient][~spoiled])


def test_a_gradient_of_zeros_that_torch_never_stores(backend, eps):
    """The backward pass of sgn returns a tensor without memory, and that of cat takes a slice of it."""
    arguments = leaves(problem(6, 4, 3, device=backend.device))
    torch.cat([fused(**arguments, eps=eps), fused(**arguments, eps=eps)]).sgn().sum().backward()
    assert not any(a.grad.any() for a in arguments.values())


def test_a_minus_sign_that_torch_has_not_applied_yet(backend, eps):
    arguments = problem(1, 4, 1, device=backend.device)
    x = torch.complex(arguments["x"], -arguments["x"]).conj().imag
    assert x.is_neg() and x.is_contiguous()
    assert_close(fused(**arguments | {"x": x}, eps=eps), dense(**arguments, eps=eps))


@pytest.mark.parametrize("name, neuron", [("p", 0), ("p", -1), ("gamma", 3), ("theta", -2)])
def test_nan_in_one_neuron_reaches_every_point(backend, eps, sizes, name, neuron):
    arguments = problem(*sizes, time="each", device=backend.device)
    arguments[name].view(len(arguments["p"]), -1)[neuron, 0] = math.nan
    assert fused(**arguments, eps=eps).isnan().all()
    index = max_plus(**arguments, return_indices=True)[1]
    assert index.min() >= 0 and index.max() < len(arguments["p"])


@pytest.mark.parametrize("dim", [1, 2, 8, 64])
def test_nan_and_infinity_among_many_tiles(backend, eps, dim):
    if backend.interpreted:
        pytest.skip("too slow in the interpreter")
    arguments = problem(4200 if dim < 3 else 600, 1030, dim, device=backend.device)
    arguments["gamma"][:300] = math.inf
    arguments["x"][77, -1] = math.nan
    assert_close(fused(**arguments, eps=eps), dense(**leaves(arguments, exact=True), eps=eps))
    arguments["p"][900, 0] = math.nan
    assert fused(**arguments, eps=eps).isnan().all()


def test_tiny_eps_with_two_large_scores_tied(backend, any_sizes):
    points, neurons, dim = any_sizes
    x, p = torch.zeros(points, dim), torch.randn(neurons, dim)
    x[:, 0], p[:, 0] = 1e3, 100 - torch.rand(neurons) - 0.01
    p[[1, -1], 0] = 100
    layer = LogSumExpHJ.from_parameters(p=p, gamma=torch.zeros(neurons), eps=1e-8).to(backend.device)
    x = x.to(backend.device)
    value = layer(x)
    assert_close(value, torch.full((points,), 1e5))
    assert_close(layer.momentum(x), ((p[1] + p[-1]) / 2).expand(points, dim))
    value.mean().backward()
    assert_close(layer.gamma.grad[[1, -1]], torch.full((2,), -0.5))


def test_weights_sum_to_one_at_tiny_eps(backend, sizes):
    arguments = problem(*sizes, time="each", device=backend.device)
    arguments["x"] *= 3e4
    value, grads = gradients(arguments, 1e-8)
    assert_close(value, dense(**leaves(arguments, exact=True)))
    assert_close(grads["gamma"].sum(), torch.tensor(-len(value)))


def test_eps_that_cannot_be_checked_gives_nan(backend):
    arguments = problem(*REGIMES["narrow"], device=backend.device)
    eps = torch.tensor([0.3, 0.0, -1.0, math.nan], device=backend.device)
    value = torch.vmap(lambda eps: log_sum_exp(**arguments, eps=eps))(eps)
    assert value[0].isfinite().all() and value[1:].isnan().all()


def test_deterministic_mode_repeats_gradients_bitwise(backend, eps, regime, sizes, monkeypatch):
    points, neurons, dim = sizes
    if not backend.interpreted and regime in ("narrow", "wide"):
        points = 20_000
    arguments = problem(points, neurons, dim, heads=2, time="each", device=backend.device)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        (_, first), (_, second) = gradients(arguments, eps), gradients(arguments, eps)
    finally:
        torch.use_deterministic_algorithms(False)
    _, usual = gradients(arguments, eps)
    for name, grad in first.items():
        assert torch.equal(grad, second[name]), name
        assert_close(grad, usual[name], name=name)


def test_parameters_changed_in_place(backend, eps, sizes):
    arguments = problem(*sizes, time="single", device=backend.device)
    for name in "p", "gamma", "theta":
        fused(**arguments, eps=eps)
        arguments[name].data.mul_(-1.5)
        assert_close(fused(**arguments, eps=eps), dense(**leaves(arguments, exact=True), eps=eps))


def test_the_value_can_be_changed_in_place(backend, eps):
    ours = leaves(problem(*REGIMES["narrow"], device=backend.device))
    exact = leaves(ours, exact=True)
    fused(**ours, eps=eps).sub_(1).relu_().sum().backward()
    (dense(**exact, eps=eps) - 1).relu().sum().backward()
    assert_close(ours["p"].grad, exact["p"].grad)


def test_several_python_threads(backend, eps):
    if backend.interpreted:
        pytest.skip("Triton's interpreter keeps its state in globals")
    jobs = [problem(300 + 50 * k, 200, (3, 40)[k % 2], device=backend.device) for k in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda arguments: check(arguments, eps), jobs))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader_worker(backend, eps):
    if backend.name == "triton" or backend.device != "cpu":
        pytest.skip("CUDA cannot be used after a fork")
    arguments = problem(3000, 300, 8)
    expected = fused(**arguments, eps=eps)  # The parent's threads exist before the fork.
    loader = DataLoader(
        [0],
        num_workers=1,
        multiprocessing_context="fork",
        timeout=300,
        collate_fn=lambda _: fused(**arguments, eps=eps),
    )
    (value,) = loader
    assert_close(value, expected)
