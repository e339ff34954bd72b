"""The public names are fixed, docs/api.md gives each as it is, and imports point one way."""

import ast
import inspect
import re
import subprocess
import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import hjtorch

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
PUBLIC = {
    "hjtorch": "backend_for control convex fit functional nn optim pde plot",
    "hjtorch.functional": "lax_oleinik log_sum_exp max_plus",
    "hjtorch.nn": """MaxPlusHJ LogSumExpHJ ViscousHJ LaxOleinikHJ ConcaveLaxOleinikHJ RiccatiHJ
        IntegratedRiccatiHJ StableNet EulerNet AntisymmetricNet VerletNet LeapfrogNet HamiltonianNet
        StableClassifier""",
    "hjtorch.pde": """conjugate hamiltonian check prune solves solve tangent_planes commute chain riemann
        entropy_solution cole_hopf inviscid_limit Solution Chain ColeHopfSolution EntropySolution Assumptions
        Verdict""",
    "hjtorch.convex": "Norm SquaredNorm Ball Ellipsoid Box Polytope Union ConvexFunction",
    "hjtorch.control": "reach Reach Bounds Trajectory",
    "hjtorch.fitting": "fit Fit Concave",
    "hjtorch.optim": "HessianFree StepReport",
    "hjtorch.mnist": "load train load_model Settings Data Split Processes Result",
}
# Each part may import those after it.
ORDER = [
    "cli",
    "mnist",
    "fitting",
    "control",
    "pde",
    "_minimax",
    "nn",
    "convex",
    "functional",
    "_ops",
    "kernels",
]


def rows(module):
    """The name and the arguments, if any, that start each row of the module's section."""
    section = PAGE.partition(f"\n## `{module}`\n")[2].partition("\n## ")[0]
    return re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", section, re.M)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name != "self"]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these_and_each_is_documented(name):
    module = import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    names = {public for public in module.__all__ if not inspect.ismodule(getattr(module, public))}
    assert {row.partition(".")[0] for row, _ in rows(name)} == names
    assert all(getattr(module, public).__doc__ for public in module.__all__)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_documented_signatures_are_the_real_ones(name):
    for row, arguments in rows(name):
        actual = attrgetter(row)(import_module(name))
        if arguments:
            arguments = arguments[1:-1].replace("...", "device=None, dtype=None")
            assert parameters(eval(f"lambda {arguments}: 0", {"torch": torch})) == parameters(actual), row


def test_one_import_reaches_the_public_modules_and_nothing_slow():
    script = """import sys, hjtorch
hjtorch.functional.max_plus, hjtorch.nn.VerletNet, hjtorch.optim.HessianFree, hjtorch.pde.solve
print(*{"scipy", "matplotlib", "torchvision", "triton", "torch._dynamo"} & set(sys.modules))"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(hjtorch.__file__).parents[1], capture_output=True
    )
    assert (done.returncode, done.stdout.split()) == (0, [])


@pytest.mark.parametrize("part", [*ORDER, "optim"])
def test_imports_point_one_way(part):
    package = Path(hjtorch.__file__).parent
    allowed = {part} if part == "optim" else {*ORDER[ORDER.index(part) :], "optim"}
    files = [*package.glob(f"{part}/**/*.py"), *package.glob(f"{part}.py")]
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                paths = [f"{prefix}{alias.name}.".split(".") for alias in node.names]
                assert {path[1] for path in paths if path[0] == "hjtorch"} & {*ORDER} <= allowed, file


def dotted_names():
    """Each source file, with every name in it that is imported or reached from an imported one, in full."""
    package = Path(hjtorch.__file__).parent
    for file in {*package.rglob("*.py"), *package.glob("kernels/*.py")}:
        nodes, bound = list(ast.walk(ast.parse(file.read_text()))), {}
        for node in nodes:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                bound[alias.asname or alias.name] = name
                yield file.relative_to(package), name.split(".")
        for node in nodes:
            if isinstance(node, ast.Attribute):
                first, *rest = ast.unparse(node).split(".")
                if first in bound and all(part.isidentifier() for part in rest):
                    yield file.relative_to(package), [*bound[first].split("."), *rest]


def is_private(part):
    return part.startswith("_") and not part.endswith("__")


def test_private_names_of_torch_stay_in_one_file():
    users = {str(file) for file, name in dotted_names() if name[0] == "torch" and any(map(is_private, name))}
    assert users == {"_torch_private.py"}


def test_no_package_imports_the_private_modules_of_another():
    """Those directly under hjtorch, such as _ops and _inputs, are shared."""
    assert [
        (str(file), ".".join(name))
        for file, name in dotted_names()
        if name[0] == "hjtorch" and name[2:] and is_private(name[2]) and name[1] != file.parts[0]
    ] == []
