import pytest
import torch

from hjtorch.cli import check, main
from hjtorch.functional import log_sum_exp


def test_every_route_of_this_machine_passes(capsys):
    assert main(["check"]) == 0
    routes = check.GPU_ROUTES if torch.cuda.is_available() else check.CPU_ROUTES
    assert capsys.readouterr().out.count(" ok") == len(routes)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda value: value + 1e-3,
        lambda value: value + (value - value.detach()) * 1e-3,
        lambda value: value * torch.nan,
        lambda value: value.no_such_method(),
    ],
    ids=["value", "gradient", "nan", "exception"],
)
def test_a_wrong_result_fails(spoil, monkeypatch, capsys):
    monkeypatch.setattr(check, "CPU_ROUTES", check.CPU_ROUTES[:2])
    monkeypatch.setattr(check, "log_sum_exp", lambda *args, **kwargs: spoil(log_sum_exp(*args, **kwargs)))
    assert main(["check", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 2


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_a_device_that_is_not_there_is_named(device, capsys):
    assert main(["check", "--device", device]) == 1
    assert f"--device {device}" in capsys.readouterr().err


@pytest.mark.parametrize("section", ["hopper", "portable"])
def test_the_gpu_problems_reach_the_routes_that_they_name(section):
    plan = pytest.importorskip("hjtorch.kernels.plan")
    for name, dtype, points, neurons, dim, _ in check.GPU_ROUTES:
        family = plan.family(dtype, points, neurons, dim)
        assert family == name.split(",")[0]
        assert plan.screens(points, neurons, dim) == ("screened" in name)
        assert plan.divides_n(points, neurons, dim) == ("shared" in name)
        assert "wide" not in name or plan.stores_products(plan.Card(section, 1), family, dim)
    families = {key.split()[0] for key in plan.tiles()[section]} - {"stored"}
    assert {route.name for route in check.GPU_ROUTES} >= families
