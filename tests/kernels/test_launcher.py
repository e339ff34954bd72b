"""A schedule calls Triton's launcher itself, so the parameters that reach the driver are checked here."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

# The functions whose results Triton reads. All the others only report success.
STUB = """
void (*record)(void* config, void** parameters);
int cuLaunchKernelEx(void* config, void* function, void** parameters, void** extra) {
  record(config, parameters);
  return 0;
}
int cuCtxGetCurrent(void** context) { *context = context; return 0; }
int cuModuleLoadData(void** module, void* image) { *module = image; return 0; }
int cuModuleGetFunction(void** function, void* module, char* name) { *function = module; return 0; }
int cuFuncGetAttribute(int* value, int attribute, void* function) { *value = 1024; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) { *value = 227 * 1024; return 0; }
"""


def test_each_kernel_receives_the_parameters_of_its_signature(tmp_path):
    driver = Path(triton.__file__).parent / "backends" / "nvidia"
    called = re.findall(r"\b(cu[A-Z]\w+)\(", "".join(file.read_text() for file in driver.glob("driver.*")))
    others = [
        f"int {name}{suffix}() {{ return 0; }}"
        for name in set(called)
        if f"{name}(" not in STUB
        for suffix in ("", "_v2")
    ]
    compiler = [
        "cc",
        "-xc",
        "-",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        tmp_path / "libcuda.so.1",
    ]
    subprocess.run(compiler, input="\n".join([STUB, *others]), text=True, check=True)

    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.stub_launch", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_LIBCUDA_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert {line.removeprefix("hjtorch.kernels.") for line in done.stdout.splitlines()} == {
        *("forward scan", "forward merge", "backward gradients", "winners rescore", "winners gradients"),
        *("halves measure_columns", "halves split", "scores products", "parts total"),
    }
