"""Bad arguments are refused by name, with and without autograd."""

import math
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from hjtorch import backend_for
from hjtorch._ops import backends
from hjtorch.functional import log_sum_exp
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ, ViscousHJ
from tests.layers.oracle import fused, problem

FAULTS = [
    ("x", {"x": torch.ones(5, 3, dtype=torch.int64)}),
    ("x", {"x": [[0.0, 0.0, 0.0]]}),
    ("x", {"x": torch.ones(5, 2)}),
    ("x", {"x": torch.ones(())}),
    ("p", {"p": torch.ones(0, 3), "gamma": torch.ones(0), "theta": torch.ones(0)}),
    ("p", {"p": torch.ones(3)}),
    ("p", {"p": None}),
    ("p", {"p": torch.ones(4, 3, dtype=torch.float64)}),
    ("p", {"p": torch.ones(4, 3, device="meta")}),
    ("gamma", {"gamma": torch.ones(5)}),
    ("gamma", {"gamma": 0.0}),
    ("gamma", {"gamma": torch.ones(4, dtype=torch.float64)}),
    ("theta", {"theta": torch.ones(1, 4)}),
    ("theta", {"theta": torch.ones(4, dtype=torch.float16)}),
    ("theta", {"t": None}),
    ("t", {"theta": None}),
    ("t", {"t": "now"}),
    ("t", {"t": torch.ones(4)}),
    ("t", {"t": torch.ones(5, 1)}),
    ("t", {"t": torch.ones(5, 1, 2), "theta": torch.ones(4, 2)}),
    ("t", {"t": torch.ones(5, dtype=torch.float64)}),
    ("t", {"t": torch.ones(5, device="meta")}),
    ("t", {"t": torch.ones(5, 3), "theta": torch.ones(4, 2)}),
]


@pytest.mark.parametrize("recorded", [False, True])
def test_an_error_names_the_argument(eps, recorded):
    arguments = problem(5, 4, 3, time="single") | {"t": 0.5}
    for a in arguments["p"], arguments["gamma"]:
        a.requires_grad_(recorded)
    for name, fault in FAULTS:
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            fused(**arguments | fault, eps=eps)


@pytest.mark.parametrize(
    "eps", [0, -0.1, math.inf, math.nan, None, "0.1", torch.tensor(0.0), torch.ones(2)], ids=str
)
def test_eps_must_be_one_positive_number(eps):
    with pytest.raises((TypeError, ValueError), match="^eps "):
        log_sum_exp(**problem(5, 4, 3), eps=eps)
    with pytest.raises((TypeError, ValueError), match="^eps "):
        ViscousHJ(3, 4, eps=eps)


@pytest.mark.parametrize("name", ["x", "p", "gamma", "t", "theta"])
def test_a_numpy_array_is_named_as_such(name):
    arguments = problem(5, 4, 3, time="each")
    with pytest.raises(TypeError, match=rf"^{name} .* a numpy.ndarray. Use torch.as_tensor\({name}\)"):
        fused(**arguments | {name: arguments[name].numpy()})


def test_both_remedies_for_a_column_of_times_work():
    layer, x, t = MaxPlusHJ(3, 4), torch.randn(5, 3), torch.rand(5, 1)
    with pytest.raises(ValueError, match=r"pass t.squeeze\(-1\).* pass x\[None\]"):
        layer.momentum(x, t)
    torch.testing.assert_close(layer(x[None], t).diagonal(), layer(x, t.squeeze(-1)))
    assert layer(x, t[:4]).shape == (4, 5) and layer(x[:1], t[:1]).shape == (1, 1)


def test_eps_is_never_silently_frozen_or_added():
    given = {"p": torch.ones(4, 3), "gamma": torch.ones(4), "eps": torch.nn.Parameter(torch.tensor(0.5))}
    with pytest.raises(TypeError, match="^eps .*learn_eps=True"):
        LogSumExpHJ.from_parameters(**given)
    assert ViscousHJ.from_parameters(**given, learn_eps=True).eps.item() == pytest.approx(0.5)
    with pytest.raises(AttributeError, match="eps"):
        MaxPlusHJ(3, 4).eps = 0.1


def test_backend_for_takes_a_tensor():
    with pytest.raises(TypeError, match="^x "):
        backend_for("cpu")


@pytest.mark.parametrize("name", ["dim", "neurons", "heads", "times"])
@pytest.mark.parametrize("size", [0, 2.0])
def test_sizes_must_be_positive_integers(name, size):
    with pytest.raises(ValueError, match=f"^{name} "):
        MaxPlusHJ(**{"dim": 2, "neurons": 3, name: size})


def test_from_parameters_refuses_tensors_that_disagree():
    for gamma in torch.ones(5), torch.ones(4, dtype=torch.float64):
        with pytest.raises(ValueError, match="^gamma "):
            LogSumExpHJ.from_parameters(p=torch.ones(4, 3), gamma=gamma, eps=0.1)


def test_without_the_extension_it_runs_on_torch_says_so_once_and_imports_little():
    script = """if True:
        import sys, torch, hjtorch
        from hjtorch._ops.backends import cpp
        cpp.instruction_sets = tuple
        layer = hjtorch.nn.ViscousHJ.from_parameters(p=torch.ones(1, 2), gamma=torch.ones(1), eps=0.1)
        x = torch.ones(3, 2)
        (layer(x) + layer.momentum(x).sum()).sum().backward()
        print(hjtorch.backend_for(x), layer(x).tolist(), {"triton", "torch._dynamo"} & set(sys.modules))
    """
    done = subprocess.run(
        [sys.executable, "-Walways", "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout == "torch [1.0, 1.0, 1.0] set()\n"
    assert done.stderr.count("runs on plain torch") == 1


def test_on_windows_the_warning_does_not_advise_a_compiler(monkeypatch):
    monkeypatch.setattr(backends.cpp, "instruction_sets", tuple)
    monkeypatch.setattr(backends.sys, "platform", "win32")
    with pytest.warns(UserWarning, match="install hjtorch under WSL"):
        assert backends._on_cpu.__wrapped__().NAME == "torch"


@pytest.mark.parametrize("lacks", [None, "Python.h", "a compiler"])
def test_a_gpu_on_which_triton_cannot_start_runs_on_torch_and_says_so_once(lacks, monkeypatch, request):
    triton = pytest.importorskip("triton")

    class Driver:
        @property
        def active(self):  # Triton compiles its driver here.
            if lacks == "Python.h":
                raise subprocess.CalledProcessError(1, "gcc")
            return SimpleNamespace(get_current_target=lambda: None)

    monkeypatch.setattr(triton.runtime, "driver", Driver())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setenv("CC", "" if lacks == "a compiler" else "gcc")
    monkeypatch.setenv("PATH", "")
    backends._triton_if_it_starts.cache_clear()
    request.addfinalizer(backends._triton_if_it_starts.cache_clear)
    with warnings.catch_warnings(record=True, action="always") as caught:
        names = {backends._on_cuda.__wrapped__(device).NAME for device in (0, 1)}
    assert names == {"torch" if lacks else "triton"}
    assert sum("needs a C compiler and Python.h" in str(warning.message) for warning in caught) == bool(lacks)
