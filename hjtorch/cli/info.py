"""Print the backends, the instruction set and the versions in use."""

import argparse
import platform
from importlib import import_module

import torch

from hjtorch import __version__, backend_for
from hjtorch._ops.backends import cpp


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no options."""


def _version(module: str) -> str:
    """Read from the module, since its distribution may have another name, such as triton-rocm."""
    try:
        return import_module(module).__version__
    except ImportError as error:
        return "not installed" if error.name == module else f"cannot be imported: {error}"


def run(args: argparse.Namespace) -> int:
    rows = {"hjtorch": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    rows |= {name: _version(name) for name in ("triton", "numpy", "scipy")}
    rows["platform"] = platform.platform()
    rows["cpu backend"] = f"{backend_for(torch.empty(0))}, {torch.get_num_threads()} threads"
    rows["instruction set"] = next(iter(cpp.instruction_sets()), "none: the C++ kernels are not built")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        backend = backend_for(torch.empty(0, device=f"cuda:{index}"))
        major, minor = torch.cuda.get_device_capability(index)
        rows[f"cuda:{index} backend"] = f"{backend}, {torch.cuda.get_device_name(index)}, sm_{major}{minor}"
    for name, value in rows.items():
        print(f"{name:<17}{value}")
    return 0
