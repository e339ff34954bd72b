"""Builds the CPU kernels. If that fails the package installs without them, unless HJTORCH_REQUIRE_CPP=1."""

import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-fno-fast-math",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
]

# Plainest first: of a library function that several builds instantiate, the linker keeps the first copy.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
X86 = sysconfig.get_platform().endswith("x86_64")
if X86:
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mno-avx512f", "-mtune=haswell"]
    INSTRUCTION_SETS["avx512"] = ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# One build serves every Python from 3.11, except that free-threaded Python has no such stable interface.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildKernels(build_ext):
    """Compiles kernels.cpp for each instruction set and precision, and links them all into the module."""

    def build_extension(self, ext: Extension) -> None:
        def compile_kernels(name: str, bits: int) -> str:
            entry = f"{name}_{bits}"
            return self.compiler.compile(
                ["csrc/kernels.cpp"],
                output_dir=os.path.join(self.build_temp, entry),
                macros=[("HJ_BITS", str(bits)), ("HJ_ENTRY", entry)],
                extra_postargs=FLAGS + INSTRUCTION_SETS[name],
            )[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [
                pool.submit(compile_kernels, name, bits) for name in INSTRUCTION_SETS for bits in (32, 64)
            ]
        ext.extra_objects = [job.result() for job in jobs]
        super().build_extension(ext)


setup(
    ext_modules=[
        Extension(
            "hjtorch._ops._cpu",
            ["csrc/module.cpp"],
            depends=sorted(path.as_posix() for path in Path("csrc").glob("[a-z]*")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")] * STABLE_ABI + [("HJ_X86_BUILDS", "1")] * X86,
            extra_compile_args=FLAGS,
            py_limited_api=STABLE_ABI,
            optional=os.environ.get("HJTORCH_REQUIRE_CPP") != "1",
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
