"""Each route through the Triton kernels, reached at small sizes by lowering the thresholds that choose it."""

import pytest
import torch

from hjtorch._ops import backends
from hjtorch.functional import log_sum_exp, max_plus
from tests.layers.oracle import assert_close, check, dense, leaves, problem, scores

pytest.importorskip("triton")
from hjtorch._ops.backends import triton as cuda  # noqa: E402
from hjtorch.kernels import forward, plan  # noqa: E402
from hjtorch.kernels.schedule import Schedule  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
both = pytest.mark.parametrize("eps", [None, 0.3])


@pytest.fixture(autouse=True)
def triton():
    with backends.using("triton"):
        yield


@pytest.fixture
def halves(monkeypatch):
    monkeypatch.setattr(plan, "HALVES_WORK", 0)
    monkeypatch.setattr(plan, "SCREEN_WORK", 0)
    monkeypatch.setattr(cuda, "schedule", cuda.schedule.__wrapped__)


@pytest.fixture
def unproved(monkeypatch):
    """How many points each screening pass left unproved."""
    counts, run, zeros, made = [], Schedule.__call__, torch.zeros, []

    def run_and_count(call, *inputs):
        results = run(call, *inputs)
        for launch in call.launches:
            if launch.kernel is forward.scan and launch.constants[0].task == "screen":
                start = launch.arguments[3].count.offset // 4
                counts.append(made[-1].view(torch.int32)[start : start + call.groups].sum().item())
        return results

    monkeypatch.setattr(
        torch, "zeros", lambda *args, **kwargs: made.append(zeros(*args, **kwargs)) or made[-1]
    )
    monkeypatch.setattr(Schedule, "__call__", run_and_count)
    return counts


@both
@pytest.mark.parametrize("shape", [(130, 135, 12), (129, 130, 50), (130, 140, 100), (130, 131, 150)])
def test_halves(halves, shape, eps):
    assert plan.family(torch.float32, *shape) == "halves"
    check(problem(*shape, time="each", device=DEVICE), eps)


@both
def test_halves_with_heads_and_a_long_sum(halves, eps):
    check(problem(128, 128, 1040, heads=2, device=DEVICE), eps, gradients=DEVICE == "cuda")


@both
@pytest.mark.parametrize("m", [130, 520])
def test_halves_with_badly_scaled_rows_and_columns(halves, m, eps):
    arguments = problem(128, m, 40, device=DEVICE)
    units = 10 ** torch.linspace(-15, 15, 40, device=DEVICE)
    arguments["x"] *= units
    arguments["p"] /= units
    arguments["x"][3] = 0
    arguments["p"][7] *= 1e8
    arguments["gamma"][7] = torch.inf
    check(arguments, eps, gradients=False)


@both
def test_halves_with_one_outlying_entry(halves, eps):
    arguments = problem(128, 128, 16, device=DEVICE)
    arguments["p"][7, 3] = 1e12
    arguments["gamma"] = arguments["p"].square().sum(-1) / 2
    check(arguments, eps)


def test_no_neuron_falls_between_two_parts():
    arguments = problem(2, 516, 5, device=DEVICE, dtype=torch.float64)
    check(arguments, 3.0)


def test_halves_give_a_gradient_to_columns_where_one_side_is_zero(halves):
    arguments = problem(128, 130, 40, device=DEVICE)
    arguments["p"][:, 3] = 0
    arguments["x"][:, 5] = 0
    check(arguments, 0.3)


@both
@pytest.mark.parametrize("shape, dtype", [((5, 3000, 24), torch.float32), ((3, 1700, 40), torch.float16)])
def test_few_points(shape, dtype, eps):
    assert plan.family(dtype, *shape) == "few"
    check(problem(*shape, time="each", device=DEVICE, dtype=dtype), eps)


def test_a_wide_backward_pass_takes_the_points_in_slices(monkeypatch):
    monkeypatch.setattr(cuda, "WORKSPACE", 1)
    check(problem(150, 20, 70, heads=2, time="each", device=DEVICE), torch.tensor(0.3, device=DEVICE))


@pytest.mark.parametrize("shape", [(600, 20, 2), (600, 20, 20), (130, 130, 50), (130, 130, 150)])
def test_the_backward_pass_sees_the_scores_of_the_forward_pass(halves, shape):
    """At this eps one differing bit would make a weight 0 or infinite, where each point's must sum to 1."""
    arguments = leaves(problem(*shape, time="each", device=DEVICE))
    log_sum_exp(**arguments, eps=1e-20).sum().backward()
    assert arguments["gamma"].grad.sum() == -shape[0]
    assert_close(arguments["x"].grad, arguments["p"][max_plus(**arguments, return_indices=True)[1]])


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("shape", [(200, 128, 64), (200, 128, 256), (5, 2048, 64)])
def test_16_bit_weights_sum_to_one_at_a_tiny_eps(shape):
    arguments = leaves(problem(*shape, device=DEVICE, dtype=torch.bfloat16))
    log_sum_exp(**arguments, eps=1e-20).sum().backward()
    assert arguments["gamma"].grad.float().sum() == -shape[0]


def test_a_screen_leaves_few_points_unproved(halves, unproved):
    check(problem(200, 600, 70, heads=2, time="each", device=DEVICE), None, gradients=False)
    assert 0 < unproved[0] < 0.1 * 400


def test_a_screen_separates_neurons_that_float16_cannot(halves, unproved):
    arguments = problem(130, 520, 48, device=DEVICE)
    arguments["p"] = arguments["p"][0] + 1e-4 * arguments["p"]
    arguments["gamma"].zero_()
    check(arguments, None, gradients=False)
    assert unproved[0] == 130


def test_a_screen_holds_when_every_rounding_error_favours_the_loser(halves):
    """Neuron 0 rounds up in every coordinate and the winner, 300, down; x is parallel to both errors."""
    ulp, n = 2.0**-10, 64
    p = torch.zeros(512, n)
    p[0], p[300] = 1 + 0.51 * ulp, 1 + 0.49 * ulp
    gamma = torch.zeros(512)
    gamma[0] = 0.03 * ulp * n
    arguments = {"x": torch.ones(128, n), "p": p, "gamma": gamma}
    assert scores(**arguments | {"p": p.half().float()}).argmax(-1).eq(0).all()
    _, index = max_plus(**{name: a.to(DEVICE) for name, a in arguments.items()}, return_indices=True)
    assert index.eq(300).all()


def test_a_screen_keeps_the_rules_for_ties_and_nan(halves):
    arguments = problem(130, 300, 48, device=DEVICE)
    arguments["gamma"][:70] = torch.inf
    arguments["x"][5, 9] = torch.nan
    twice = {name: a if name == "x" else torch.cat([a, a]) for name, a in arguments.items()}
    value, index = max_plus(**twice, return_indices=True)
    assert_close(value, dense(**leaves(arguments, exact=True)))
    assert index.lt(300).all() and index.ge(0).all()
    twice["p"][400, 0] = torch.nan
    assert max_plus(**twice).isnan().all()


def test_tf32_mode_skips_the_verification(halves, unproved, request):
    arguments = problem(130, 520, 48, device=DEVICE)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert_close(max_plus(**arguments), dense(**leaves(arguments, exact=True)), torch.float16)
    assert not unproved


@both
@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_many_points_on_few_neurons(eps):
    check(problem(9000, 5, 40, heads=32, time="each", device=DEVICE), eps)


@both
@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize(
    "shape", [(3001, 4099, 256), (2100, 2050, 1024), (900, 1100, 4096), (300, 100, 9000)]
)
def test_tensor_cores_round_like_float32(shape, positive, eps):
    """Positive terms are the worst case for an accumulator that truncates."""
    arguments = problem(*shape, device=DEVICE)
    if positive:
        arguments["x"].abs_(), arguments["p"].abs_()
    check(arguments, eps and 10 * eps)
