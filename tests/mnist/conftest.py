import json

import pytest

from hjtorch.cli import main
from tests.mnist.samples import write_data_set


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_data_set(tmp_path_factory.mktemp("data"))


@pytest.fixture
def command(folder, tmp_path):
    """Runs `hjtorch mnist` on the small data set, and returns its report."""

    def run(*options):
        report = tmp_path / "report.json"
        assert main(["mnist", "--data", str(folder), "--report", str(report), *map(str, options)]) == 0
        return json.loads(report.read_text())

    return run


@pytest.fixture
def refusal(folder, capsys):
    """Runs a `hjtorch mnist` that must fail, and returns its message."""

    def run(*options):
        capsys.readouterr()
        assert main(["mnist", "--quiet", "--data", str(folder), *map(str, options)]) == 1
        return capsys.readouterr().err

    return run
