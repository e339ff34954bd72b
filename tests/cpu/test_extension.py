"""The edge between Python and C++: the direct call, the ends of arrays, a fork, and a failing compiler."""

import ctypes
import math
import mmap
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hjtorch._ops import cpp
from tests.layers.oracle import assert_close, dense, fused, leaves, problem

needs_kernels = pytest.mark.skipif(not cpp.available(), reason="the C++ kernels are not built")


@pytest.mark.parametrize("heads", [None, 3])
@pytest.mark.parametrize("leading", [(), (1,), (4, 9)])
@pytest.mark.parametrize("time", ["none", "number", "each"])
def test_direct(heads, leading, time, eps, instruction_set):
    _, p, gamma, _, theta = problem(1, 21, 5, heads=heads, time="each").values()
    t, theta = {"none": (None, None), "number": (0.7, theta), "each": (torch.rand(leading), theta)}[time]
    arguments = torch.randn(*leading, 5), p, gamma, t, theta, eps
    assert_close(cpp.direct(*arguments), dense(*arguments))


@needs_kernels
@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.ones(4, 2)},
        {"x": torch.ones(0, 3)},
        {"x": torch.ones(())},
        {"x": torch.ones(3, 4).T},
        {"p": torch.ones(5, 3).double()},
        {"p": torch.ones(5, 3, device="meta")},
        {"p": [[1.0] * 3] * 5},
        {"p": torch.ones(3), "gamma": torch.ones(()), "theta": torch.ones(())},
        {"gamma": torch.ones(4)},
        {"gamma": torch.ones(1).expand(5)},
        {"theta": torch.ones(5, 2)},
        {"theta": None},
        {"t": None},
        {"t": torch.ones(1)},
        *({"eps": eps} for eps in (0.0, -1, 1e-60, math.inf, math.nan, "1", torch.ones(()))),
    ],
)
def test_direct_declines_what_it_cannot_read_as_it_is(change):
    valid = problem(4, 5, 3, time="each") | {"eps": 1.0}
    assert cpp.direct(**valid) is not None
    assert cpp.direct(**valid | change) is None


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


@needs_kernels
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_does_not_wait_for_the_threads_of_its_parent(set_threads):
    set_threads(2)
    arguments = problem(3000, 100, 16)
    expected = fused(**arguments).tolist()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(fused(**arguments).tolist() != expected), daemon=True
    )
    child.start()
    child.join(300)
    assert child.exitcode == 0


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
