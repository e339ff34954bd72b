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


class Kernels(Extension):
    """A folder's module.cpp, with files that are compiled for each instruction set and precision.

    `files` maps each to the start of the names of its entry points.
    """

    def __init__(
        self, name: str, folder: str, files: dict[str, str], sets: list[str], bits: list[int]
    ) -> None:
        super().__init__(
            name,
            [f"{folder}/module.cpp"],
            depends=sorted(
                path.as_posix() for each in {"csrc", folder} for path in Path(each).glob("[a-z]*.*")
            ),
            define_macros=[("Py_LIMITED_API", "0x030B0000")] * STABLE_ABI + [("HJ_X86_BUILDS", "1")] * X86,
            extra_compile_args=FLAGS,
            py_limited_api=STABLE_ABI,
            optional=os.environ.get("HJTORCH_REQUIRE_CPP") != "1",
        )
        self.builds = [
            (f"{folder}/{file}", f"{prefix}{name}_{precision}", precision, flags)
            for name, flags in INSTRUCTION_SETS.items()
            if name in sets
            for file, prefix in files.items()
            for precision in bits
        ]


class BuildKernels(build_ext):
    """Compiles each build of the kernels, and links them all into their module."""

    def build_extension(self, ext: Kernels) -> None:
        def compile_kernels(file: str, entry: str, bits: int, flags: list[str]) -> str:
            return self.compiler.compile(
                [file],
                output_dir=os.path.join(self.build_temp, entry),
                macros=[("HJ_BITS", str(bits)), ("HJ_ENTRY", entry)],
                extra_postargs=FLAGS + flags,
            )[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [pool.submit(compile_kernels, *build) for build in ext.builds]
        ext.extra_objects = [job.result() for job in jobs]
        super().build_extension(ext)


SOLVER_FILES = {"search.cpp": "search_", "across.cpp": "across_"}
setup(
    ext_modules=[
        Kernels("hjtorch._ops._cpu", "csrc", {"kernels.cpp": ""}, ["baseline", "avx2", "avx512"], [32, 64]),
        Kernels("hjtorch._minimax._solver", "csrc/control", SOLVER_FILES, ["baseline", "avx2"], [64]),
        Kernels("hjtorch.pde._norms._cpu", "csrc/hopf", {"solve.cpp": ""}, ["baseline", "avx2"], [64]),
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
