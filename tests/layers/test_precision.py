"""Products keep float32's precision whatever the program allows, and its settings come back as they were."""

import threading

import pytest
import torch
from torch.backends import cuda, cudnn, mkldnn

from hjtorch._precision import full_precision, matmul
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
