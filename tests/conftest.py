import os
from importlib.util import find_spec

import pytest
import torch

# Triton reads this when a kernel is defined, so it is set before any is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def failed_factors_are_nan(monkeypatch):
    """As on CUDA. The CPU leaves finite numbers there, which can hide that a failure was not handled."""
    cholesky_ex = torch.linalg.cholesky_ex

    def factor(*args, **kwargs):
        root, failed = result = cholesky_ex(*args, **kwargs)
        if failed.any():
            root.detach()[failed > 0] = torch.nan
        return result

    monkeypatch.setattr(torch.linalg, "cholesky_ex", factor)


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """Triton's interpreter patches the whole language anew for every helper that a kernel calls.

    Once for each helper is enough, and makes the kernel tests several times faster.
    """
    if torch.cuda.is_available() or not find_spec("triton"):
        return
    from triton.runtime.interpreter import InterpretedFunction as Helper

    first_call = Helper.__call__

    def call(self, *args, **kwargs):
        body = self.rewritten_fn.get(self.fn)
        return body(*args, **kwargs) if body else first_call(self, *args, **kwargs)

    Helper.__call__ = call


class FailuresAsTheyHappen:
    """Prints each failure with its traceback at once, so that a run that is cut short still names it."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self.config.get_terminal_writer()
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # pytest-xdist passes its workers' reports to the main process.
        config.pluginmanager.register(FailuresAsTheyHappen(config))
