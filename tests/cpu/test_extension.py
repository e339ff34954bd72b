"""The edge between Python and C++: the ends of arrays, forks, Ctrl-C, and a failing compiler."""

import ctypes
import mmap
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

from hjtorch._ops.backends import cpp
from hjtorch._ops.inputs import Inputs, sizes_of
from tests.layers.oracle import assert_close, dense, fused, leaves, problem

needs_kernels = pytest.mark.skipif(not cpp.instruction_sets(), reason="the C++ kernels are not built")


@pytest.mark.parametrize("heads", [None, 3])
@pytest.mark.parametrize("leading", [(), (1,), (4, 9)])
@pytest.mark.parametrize("time", ["none", "number", "each"])
def test_each_form_of_time_without_autograd(heads, leading, time, eps, instruction_set):
    _, p, gamma, _, theta = problem(1, 21, 5, heads=heads, time="each").values()
    t, theta = {"none": (None, None), "number": (0.7, theta), "each": (torch.rand(leading), theta)}[time]
    arguments = torch.randn(*leading, 5), p, gamma, t, theta, eps
    assert_close(fused(*arguments), dense(*arguments))


def before_a_guard_page(tensor):
    """A copy whose last byte is the last that may be read."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes)
    guard = ctypes.c_void_p(copy.data_ptr() + copy.nbytes)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return copy.view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 7, 5), (37, 13, 35), (3001, 701, 1), (301, 1001, 69), (3, 3, 9001)]
)
def test_nothing_is_read_past_an_array(shape, eps, instruction_set):
    arguments = problem(*shape, time="each")
    guarded = leaves({name: before_a_guard_page(a) for name, a in arguments.items()})
    eps = eps and eps / 100
    value = fused(**guarded, eps=eps)
    value.backward(before_a_guard_page(torch.ones_like(value)))
    assert_close(value, dense(**arguments, eps=eps))


FORK = """import os, signal, torch, hjtorch
torch.set_num_threads(2), torch.manual_seed(0)
x, p, gamma = torch.randn(3000, 16), torch.randn(100, 16), torch.randn(100)
expected = (x @ p.T - gamma).argmax(-1).tolist()  # This starts torch's threads. No layer has been called.
if os.fork() == 0:
    signal.alarm(60)
    os._exit(hjtorch.functional.max_plus(x, p, gamma, return_indices=True)[1].tolist() != expected)
print(os.wait()[1])
"""


@needs_kernels
def test_forked_child_does_not_wait_for_the_threads_of_its_parent():
    assert subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True).stdout == "0\n"


@needs_kernels
@pytest.mark.parametrize(
    ("method", "dim", "eps", "threads"),
    [
        ("tiles", 2, None, 1),
        ("tiles", 20, 1.0, 2),
        ("rows", 20, None, 2),
        ("prune", 2, 1e-3, 2),
        ("screen", 64, None, 2),
        ("backward", 20, 1.0, 2),
    ],
)
def test_ctrl_c_ends_a_long_call(method, dim, eps, threads, set_threads):
    """Each call would take minutes. Had one finished, it would have reported the method that it used."""
    set_threads(threads)
    x, p, gamma = torch.randn(2**19, dim), torch.randn(2**19, dim), torch.zeros(2**19)
    call = partial(fused, x, p, gamma, eps=eps)
    if method == "prune":  # Half the neurons can be dropped, and the others all stay.
        p[: 2**18] *= 1e-6
        gamma[2**18 :] = 100
    if method == "backward":
        inputs, method = Inputs(x, None, p, None, gamma, eps), "tiles"
        needs = [True] + [False] * 5
        call = partial(cpp.backward, inputs, sizes_of(inputs), torch.ones(2**19), torch.ones(2**19, 2), needs)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt), cpp.using(methods=[method]) as settings:
        call()
    signal.signal(signal.SIGINT, before)
    assert not settings.used
    assert_close(fused(x[:300], p[:300], gamma[:300], eps=eps), dense(x[:300], p[:300], gamma[:300], eps=eps))


@pytest.mark.parametrize("required", ["0", "1"])
def test_a_failing_compiler_stops_the_build_only_where_kernels_are_required(required, tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    build = subprocess.run(
        [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CC": "false", "CXX": "false", "HJTORCH_REQUIRE_CPP": required},
        capture_output=True,
    )
    assert build.returncode == int(required), build.stderr
    assert not list(tmp_path.rglob("*.so"))
