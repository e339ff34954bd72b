"""What only a GPU can show: streams, devices, graphs, synchronisation and very large grids."""

import pytest
import torch

import hjtorch
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ
from tests.layers.oracle import REGIMES, assert_close, check, dense, fused, leaves, problem

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def need_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of GPU memory")


def value_and_gradients(arguments, eps):
    value = fused(**arguments, eps=eps)
    return value.detach(), *torch.autograd.grad(value.sum(), list(arguments.values()))


def test_cuda_tensors_go_to_triton():
    pytest.importorskip("triton")
    assert hjtorch.backend_for(torch.empty(1, device="cuda")) == "triton"


def test_triton_on_a_side_stream(eps, regime):
    arguments = leaves(problem(*REGIMES[regime], time="each", device="cuda"))
    expected, x = value_and_gradients(arguments, eps), arguments["x"].detach()
    arguments = leaves(arguments | {"x": torch.zeros_like(x)})
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # A kernel on any other stream would run before the copy.
        arguments["x"].detach().copy_(x)
        results = value_and_gradients(arguments, eps)
    torch.cuda.synchronize()
    for result, reference in zip(results, expected, strict=True):
        assert_close(result, reference)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_triton_on_the_second_gpu(eps, regime):
    check(problem(*REGIMES[regime], time="each", device="cuda:1"), eps)
    assert torch.cuda.current_device() == 0


def test_triton_in_a_cuda_graph(eps, regime):
    arguments = leaves(problem(*REGIMES[regime], time="each", device="cuda"))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        value_and_gradients(arguments, eps)
    with torch.cuda.graph(graph, stream=stream):
        results = value_and_gradients(arguments, eps)
    for _ in range(2):
        for a in arguments.values():
            a.detach().mul_(-0.9)
        graph.replay()
        for result, reference in zip(results, value_and_gradients(leaves(arguments), eps), strict=True):
            assert_close(result, reference)


def test_triton_never_waits_for_the_gpu(eps, regime):
    points, neurons, dim = REGIMES[regime]
    layer = (LogSumExpHJ(dim, neurons, eps=eps, learn_eps=True) if eps else MaxPlusHJ(dim, neurons)).cuda()
    x = torch.randn(points, dim, device="cuda", requires_grad=True)
    times = 0.5, torch.tensor(0.5), torch.tensor(0.5, device="cuda"), torch.rand(points, device="cuda")

    def everything():
        extra = layer.laplacian if eps else layer.active
        terms = [f(x, t).sum() for t in times for f in (layer, layer.momentum, layer.time_derivative, extra)]
        sum(terms).backward()

    everything()
    torch.cuda.set_sync_debug_mode("error")
    try:
        everything()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.p.grad.isfinite().all()


@pytest.mark.parametrize("dim", [3, 40])
def test_triton_compiles_nothing_for_a_new_batch_size(eps, dim):
    compiled = pytest.importorskip("hjtorch.kernels.schedule").COMPILED

    def run(sizes):
        for points in sizes:
            value_and_gradients(leaves(problem(points, 37, dim, device="cuda")), eps)

    run([1000, 1024, 5000])
    kernels = len(compiled)
    run([1001, 1008, 1111, 2048, 3001, 4999])
    assert len(compiled) == kernels


def check_huge_x(eps, points, dim, neurons=20):
    need_memory(40)
    arguments = problem(1, neurons, dim, device="cuda")
    x = torch.randn(points, dim, device="cuda", requires_grad=True)
    gamma = arguments["gamma"].clone().requires_grad_()
    value = fused(x, arguments["p"], gamma, eps=eps)
    value.sum().backward()
    assert gamma.grad.double().sum().item() == pytest.approx(-points, rel=2e-5)
    for part in slice(0, 50), slice(-50, None):
        exact = leaves(arguments | {"x": x[part]}, exact=True)
        expected = dense(**exact, eps=eps)
        expected.sum().backward()
        assert_close(value[part], expected)
        assert_close(x.grad[part], exact["x"].grad)


def check_huge_p(eps, neurons, dim):
    need_memory(40)
    x = torch.randn(2, dim, device="cuda") / dim**0.5
    p = torch.randn(neurons, dim, device="cuda", requires_grad=True)
    gamma = torch.full((neurons,), 1e3, device="cuda")
    gamma[-5:] = 0
    exact = leaves({"x": x, "p": p[-5:], "gamma": gamma[-5:]}, exact=True)
    value, expected = fused(x, p, gamma, eps=eps), dense(**exact, eps=eps)
    value.sum().backward()
    expected.sum().backward()
    assert_close(value, expected)
    assert_close(p.grad[-5:], exact["p"].grad)
    assert not p.grad[:100].any()


def test_triton_with_more_than_2_to_the_31_elements():
    """One test, so that parallel workers do not compete for the card's memory."""
    for eps in None, 0.3:
        for rows, dim in (2**27 + 9, 16), (2**25 + 9, 64):
            check_huge_x(eps, rows, dim)
            check_huge_p(eps, rows, dim)
        check_huge_x(eps, 2**31 // 4500 + 9, 4500)
        check_huge_x(eps, 2**25 + 9, 64, neurons=512)
        check_huge_p(eps, 2150, 10**6)
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dim", [3, 40])
def test_triton_with_more_than_65535_heads_or_batches(eps, dim):
    check(problem(2, 3, dim, heads=66_000, device="cuda"), eps)
    batches = problem(2 * 66_000, 3, dim, heads=66_000, device="cuda")
    batches["x"] = batches["x"].view(66_000, 2, dim)
    expected = torch.vmap(lambda a: dense(**a, eps=eps))(leaves(batches, exact=True))
    assert_close(torch.vmap(lambda a: fused(**a, eps=eps))(batches), expected)


@pytest.mark.parametrize("dim", [3, 40])
def test_triton_keeps_float32_accuracy_unless_told_otherwise(dim):
    arguments = problem(4000, 2000, dim, device="cuda")
    arguments["gamma"] = arguments["p"].square().sum(-1) / 2
    assert torch.get_float32_matmul_precision() == "highest"
    check(arguments, None)
