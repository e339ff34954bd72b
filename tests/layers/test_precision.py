"""Products keep float32's precision whatever the program allows, and its settings come back as they were."""

import copy
import threading

import pytest
import torch
from torch.backends import cuda, cudnn, mkldnn

from hjtorch._ops.backends import using
from hjtorch._precision import full_precision, matmul
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ
from tests.layers.oracle import assert_close
from tests.layers.tf32 import tf32

PRODUCTS, CONVOLUTIONS = (cuda.matmul, mkldnn.matmul), (cudnn.conv, cudnn.rnn, mkldnn.conv, mkldnn.rnn)
PROGRAMS = {
    "default": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(cuda.matmul, "allow_tf32", True),
    "no cudnn": lambda: setattr(cudnn, "allow_tf32", False),
    "cuda.matmul": lambda: setattr(cuda.matmul, "fp32_precision", "tf32"),
    "mkldnn.matmul": lambda: setattr(mkldnn.matmul, "fp32_precision", "bf16"),
    "cudnn.conv": lambda: setattr(cudnn.conv, "fp32_precision", "ieee"),
    "everything": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.fixture(autouse=True)
def default_settings():
    yield
    torch.set_float32_matmul_precision("highest")
    for setting in torch.backends, *PRODUCTS, *CONVOLUTIONS:
        setting.fp32_precision = "none"
    cudnn.allow_tf32 = True


def settings():
    found = [setting.fp32_precision for setting in PRODUCTS + CONVOLUTIONS]
    for read in torch.get_float32_matmul_precision, lambda: cuda.matmul.allow_tf32, lambda: cudnn.allow_tf32:
        try:
            found.append(read())
        except RuntimeError:
            found.append("the two interfaces disagree")
    return found


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_block_overrides_either_interface_and_restores_it_after_an_error(program):
    PROGRAMS[program]()
    before = settings()
    with pytest.raises(KeyError), full_precision():
        assert not {"tf32", "bf16"} & {*settings()[:2]} and settings()[2:6] == before[2:6]
        with full_precision(convolutions=True):
            assert not {"tf32", "bf16"} & {*settings()} and settings()[6:] == ["highest", False, False]
            raise KeyError
    assert settings() == before


def test_an_inherited_setting_is_still_inherited_afterwards():
    PROGRAMS["everything"]()
    with full_precision():
        pass
    torch.backends.fp32_precision = "ieee"
    assert settings()[:2] == ["ieee", "ieee"]


def test_a_block_outlasts_one_that_another_thread_opened_first():
    PROGRAMS["high"]()
    opened, may_close = threading.Event(), threading.Event()

    @full_precision()
    def other():
        opened.set()
        may_close.wait()

    (thread := threading.Thread(target=other)).start()
    opened.wait()
    with full_precision():
        may_close.set()
        thread.join()
        assert cuda.matmul.fp32_precision == "ieee"
    assert cuda.matmul.fp32_precision == "tf32"


def test_matmul_is_exact_in_a_backward_pass_that_runs_after_the_block():
    def error(product):
        a, b, grad = torch.randn(3, 20, 20).unbind()
        with full_precision():
            result = product(a.requires_grad_(), b)
        return (torch.autograd.grad(result, a, grad)[0] - grad.double() @ b.double().T).abs().max()

    with tf32():
        assert error(matmul) < 1e-5 < 1e-3 < error(torch.matmul)


def test_both_can_be_compiled():
    @full_precision()
    def square(a):
        with full_precision():
            return matmul(a, a)

    a = torch.randn(4, 4)
    torch.testing.assert_close(torch.compile(square, fullgraph=True, backend="eager")(a), a @ a)


def derivatives(layer, method, x, t):
    """A quantity, its forward derivative, and its reverse derivatives of two orders."""
    function, inputs = getattr(layer, method), [x.requires_grad_(), t.requires_grad_(), *layer.parameters()]
    results = [function(x, t)]
    found = [*results, torch.func.jvp(function, (x, t), (x.cos(), t.cos()))[1]]
    for _ in range(2):
        loss = sum(result.square().sum() for result in results)
        results = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
        found += results
    return found


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("method", ["forward", "momentum", "time_derivative", "laplacian"])
@pytest.mark.parametrize("neurons", [5, 20])
def test_no_derivative_of_a_layer_uses_tf32(eps, method, neurons):
    if eps is None and method == "laplacian":
        pytest.skip("max-plus has no Laplacian")
    layer = LogSumExpHJ(12, neurons, eps=eps, heads=2) if eps else MaxPlusHJ(12, neurons, heads=2)
    x, t = torch.randn(30, 12), torch.rand(30)
    expected = derivatives(copy.deepcopy(layer).double(), method, x.double(), t.double())
    with using("torch"), tf32("medium"):
        found = derivatives(layer, method, x, t)
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b)


def test_the_emulation_reaches_the_products_inside_a_layer(monkeypatch):
    monkeypatch.setattr("hjtorch._ops.chunked.full_precision", torch.no_grad)
    layer, x = LogSumExpHJ(12, 5, eps=0.01), torch.randn(300, 12)
    expected = layer.momentum(x)
    with using("torch"), tf32():
        assert (layer.momentum(x) - expected).abs().max() > 1e-3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_keeps_full_precision_on_many_points_and_few_neurons():
    layer, x = LogSumExpHJ(12, 5, eps=0.01, device="cuda"), torch.randn(2**18, 12, device="cuda")
    expected = layer.momentum(x), layer.laplacian(x)
    PROGRAMS["high"]()
    assert torch.equal(layer.momentum(x), expected[0]) and torch.equal(layer.laplacian(x), expected[1])
