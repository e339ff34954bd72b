"""Values without a disturbance, against other solvers, closed forms and their own definitions."""

import itertools
import math

import numpy as np
import pytest
import scipy.integrate
import torch

from hjtorch import convex
from hjtorch._minimax import cpp
from hjtorch.control import reach
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ
from tests.control.cases import (
    DOUBLE_INTEGRATOR,
    INF,
    PENDULUM,
    SETS,
    TARGETS,
    clarabel_values,
    randn,
    random_system,
    simulate,
    tensor,
)

UNIT = convex.Box(-1, 1)
SIZES = [(2, 1, 9), (5, 3, 6), (3, 2, 1), (7, 5, 3), (12, 4, 10)]
PAIRS = [(*pair, SIZES[i % len(SIZES)]) for i, pair in enumerate(itertools.product(SETS, TARGETS))]
PAIRS += [("box", "ball", (50, 10, 8)), ("polytope", "box", (50, 10, 5))]


def close(a, b, tolerance=1e-7):
    torch.testing.assert_close(a.detach().cpu(), b.detach().cpu(), rtol=tolerance, atol=tolerance)


def states(n, count=12):
    return randn(count, n) * torch.logspace(-1.5, 1, count)[:, None]


@pytest.mark.parametrize(("controls", "target", "sizes"), PAIRS)
def test_every_backend_matches_clarabel_and_its_plan_attains_the_value(
    controls, target, sizes, device, monkeypatch
):
    n, k, steps = sizes
    (A, B), controls, target, x = random_system(n, k), SETS[controls](k), TARGETS[target](n), states(n, 3)
    expected = clarabel_values(A, B, controls, target, 1.5, steps, x)
    for lanes in {0, min(cpp.lanes, 2), cpp.lanes}:
        monkeypatch.setattr(cpp, "lanes", lanes)
        V = reach(A, B, controls=controls, target=target, horizon=1.5, steps=steps)
        (lower, upper), path = V.bounds(x.to(device)), V.trajectory(x.to(device))
        close(upper, expected)
        close(lower, expected)
        close(path.states[:, -1], simulate(A, B, 1.5 / steps, x, path.controls.cpu()), 1e-11)
        close(target(path.states[:, -1]), upper, 1e-11)
        assert (controls(path.controls) <= 1e-13).all() and (lower <= upper).all()


@pytest.mark.parametrize(("steps", "t"), [(1, 0.0), (7, 0.3), (60, 0.5)])
@pytest.mark.parametrize("target", ["ellipsoid", "cylinder", "quadratic"])
def test_far_states_get_the_reference_values_and_gradients(target, steps, t, monkeypatch):
    """The C++ solver takes these by coordinate descent, one at a time or one in each lane."""
    (A, B), x, results = random_system(3, 3), 30 * randn(21, 3), []
    B[:, 1] = 0
    problem = {"controls": SETS["box"](3), "target": TARGETS[target](3), "horizon": 1.0, "steps": steps}
    for lanes in sorted({0, min(cpp.lanes, 2), cpp.lanes}):
        monkeypatch.setattr(cpp, "lanes", lanes)
        V = reach(A, B, **problem, tolerance=1e-8)
        gradients = torch.autograd.grad(V(x, t).sum(), [*V.parameters()])
        results.append([V(x, t), V(x[0], t), V.bounds(x, t).lower, V.momentum(x, t), *gradients])
        close(V.target(V.trajectory(x, t).states[:, -1]), V(x, t), 1e-10)
        for i, (found, reference) in enumerate(zip(results[-1], results[0], strict=True)):
            # The error of a derivative is the square root of the value's.
            assert (found - reference).norm() <= (1e-8 if i < 3 else 1e-4) * reference.norm()


@pytest.mark.parametrize("name", ["ball", "box", "polytope", "1-norm", "quadratic", "half-space"])
def test_a_plain_function_gives_the_value_of_its_class(name, device):
    (A, B), target, x = random_system(5, 2), TARGETS[name](5), states(5, 4).to(device)
    problem = {"controls": SETS["polytope" if name == "ball" else "box"](2), "horizon": 2.0, "steps": 8}
    V, expected = reach(A, B, target=lambda y: target(y), **problem), reach(A, B, target=target, **problem)(x)
    lower, upper = V.bounds(x)
    close(upper, expected, 2e-7)
    assert (lower <= expected + 1e-10).all() and (upper - lower <= 2e-7 * (1 + upper.abs())).all()
    close(target(V.trajectory(x).states[:, -1]), upper, 1e-11)


def test_layers_and_unions_are_targets():
    (A, B), x = random_system(3, 2), states(3, 5)
    p, gamma = torch.cat([randn(9, 3), -torch.eye(3), torch.eye(3)]), randn(15).abs()

    def value(target):
        return reach(A, B, controls=UNIT, target=target, horizon=1.0, steps=6)(x)

    sharp = value(MaxPlusHJ.from_parameters(p=p, gamma=gamma))
    close(sharp, value(convex.Polytope(p, gamma)))
    smooth = value(LogSumExpHJ.from_parameters(p=p, gamma=gamma, eps=0.01))
    assert ((sharp <= smooth + 1e-7) & (smooth <= sharp + 0.01 * math.log(15))).all()
    parts = [convex.Ball(3 * randn(3), 0.5) for _ in range(6)] + [TARGETS["box"](3), convex.SquaredNorm()]
    for union in parts, [*parts[:2], lambda y: (y - 2).square().sum(-1) - 1]:
        close(value(convex.Union(*union)), torch.stack([value(part) for part in union]).amin(0))


@pytest.mark.parametrize("t", [0.0, 0.75, 0.83, 1.99, 2.0])
def test_coefficients_that_vary_and_jump_at_any_present_time(t):
    base, x = randn(3, 3, 3), states(3, 4)

    def A(t):
        return base[0] * math.sin(3 * t) + base[1].float() * (t > 1.13)

    def B(t):
        return base[2][:, :2] * (1 + t * t)

    target = convex.Ball(0.5, 0.1)
    V = reach(A, B, controls=UNIT, target=target, horizon=2.0, steps=8)
    times, path, controls = V.trajectory(x, t)
    assert times[0] == t and times[-1] == 2 and len(times) == 1 + math.ceil((2 - t) * 4)
    end = x[1].numpy()
    for start, stop, u in zip(times[:-1].tolist(), times[1:].tolist(), controls[1], strict=True):

        def rate(s, y, u=u):
            return (A(s) @ torch.from_numpy(y) + B(s) @ u).numpy()

        end = scipy.integrate.solve_ivp(rate, (start, stop), end, "DOP853", rtol=1e-10, atol=1e-11).y[:, -1]
    close(target(torch.from_numpy(end)), V(x, t)[1])
    close(path[1, -1], torch.from_numpy(end))


def test_a_coefficient_whose_period_divides_the_step_is_not_taken_for_a_constant():
    def mains(t):
        return [[math.sin(100 * math.pi * t) ** 2]]

    V = reach([[0]], mains, controls=UNIT, target=convex.Norm(), horizon=0.04, steps=1)
    close(V(tensor([1])), tensor(0.98))


@pytest.mark.parametrize("rate", [1e2, 1e4, 1e7])
def test_a_stiff_system_may_vary_in_time(rate):
    def A(t):
        return np.array([[0, 1, 0], [-1, 0, 1 + float(t)], [0, 0, -rate * (1 + float(t))]])

    B, x = np.array([[0], [0], [rate]]), tensor([3, 1, 2])
    V = reach(A, B, controls=UNIT, target=convex.Ball(0, 0.1), horizon=0.2, steps=1)
    _, path, controls = V.trajectory(x)
    solution = scipy.integrate.solve_ivp(
        lambda t, y: A(t) @ y + B @ controls[0].numpy(), (0, 0.2), x, "LSODA", rtol=1e-10, atol=1e-11
    )
    close(path[-1], torch.from_numpy(solution.y[:, -1]))


@pytest.mark.parametrize("controls", SETS)
def test_a_time_between_two_steps_gives_the_value_of_new_programs(controls, monkeypatch):
    """The C++ solver replaces the first step of its programs for a few contiguous states, and only then."""
    (A, B), x = random_system(5, 3), states(5, 3)
    target = convex.Union(*(TARGETS[name](5) for name in ("cylinder", "polytope", "quadratic")))
    if controls in ("box", "polytope"):
        monkeypatch.setattr(cpp, "lanes", min(cpp.lanes, 2))
    V = reach(A, B, controls=SETS[controls](3), target=target, horizon=0.7, steps=7)
    for t in 0.001, 0.23, 0.699:
        close(V(x, t), V(x.mT.contiguous().mT, t))
        close(V.momentum(x, t), V.momentum(x.mT.contiguous().mT, t), 1e-3)
        close(target(V.trajectory(x, t).states[:, -1]), V(x, t), 1e-10)


def test_each_state_may_have_its_own_time(device):
    V = reach(*DOUBLE_INTEGRATOR, controls=UNIT, target=convex.Ball(0, 0.1), horizon=1.0, steps=10)
    x, t = randn(2, 3, 2).to(device), tensor([0.3, 0.05, 1.0]).to(device)
    for method in V, V.tube, V.time_to_reach, V.momentum, V.control:
        close(method(x, t), torch.stack([method(x[:, i], float(t[i])) for i in range(3)], 1), 1e-4)
    close(V(x, 1.0), V.target(x), 1e-12)
    for same in torch.tensor(0.3), t[0], t.cpu().numpy()[0], t[:1]:
        close(V(x, same), V(x, 0.3))
    assert V.control(x[:0]).shape == (0, 3, 1) and V(x[:0], t).shape == (0, 3)
    for dtype in torch.float32, torch.bfloat16:
        assert V(x.to(dtype)).dtype == V.time_to_reach(x.to(dtype)).dtype == dtype
    close(V(x.float()).double(), V(x.mT.contiguous().mT), 1e-6)


def test_the_least_time_of_the_double_integrator_converges():
    x = randn(200, 2) / 2
    position, speed = (x * torch.where(x[:, :1] > -x[:, 1:] * x[:, 1:].abs() / 2, 1, -1)).T
    exact, errors = speed + 2 * (position + speed**2 / 2).sqrt(), []
    for steps in 25, 100, 400:
        V = reach(*DOUBLE_INTEGRATOR, controls=UNIT, target=convex.Norm(), horizon=5.0, steps=steps)
        excess = V.time_to_reach(x) - exact
        assert (excess > -1e-3).all()
        errors.append(excess.mean())
    assert errors[2] < 0.01 and errors[2] < errors[1] / 3 < errors[0] / 9


@pytest.mark.parametrize("kind", ["constant", "varying", "polytope", "function"])
def test_tubes_and_times_follow_a_value_that_is_not_monotone(kind, backend):
    if kind in ("function", "polytope") and not cpp.lanes:
        pytest.skip("The same code as with C++, and slow.")
    spin, x, steps = tensor([[0, 4], [-4, 0.1]]), randn(3 if kind == "function" else 30, 2), 8
    A = (lambda t: spin * (1 + t / 3)) if kind == "varying" else spin
    balls = convex.Union(convex.Ball([1, 0], 0.3), convex.Box([-0.2, 1.5], [0.2, 2]))
    target = (lambda y: balls.parts[0](y)) if kind == "function" else balls
    problem = {"controls": SETS["polytope" if kind == "polytope" else "box"](2, 0.1), "target": target}
    B = torch.eye(2)
    V = reach(A, B, horizon=2.0, steps=steps, **problem)
    for t in (0.25, 0.3) if kind == "constant" else (0.25,):
        ends = range(2, steps + 1)
        values = torch.stack(
            [target(x)] + [reach(A, B, horizon=j / 4, steps=j, **problem)(x, t) for j in ends]
        )
        assert (values.diff(dim=0) > 0.1).any() and (values.diff(dim=0) < -0.1).any()
        close(V.tube(x, t), values.amin(0))
        durations = tensor([0] + [j / 4 - t for j in ends])[:, None].where(values <= 0, INF)
        close(V.time_to_reach(x, t), durations.amin(0))


@pytest.mark.parametrize("order", [1, 2, INF])
def test_the_tube_of_a_norm_is_zero_at_the_origin(order, backend):
    V = reach(*DOUBLE_INTEGRATOR, controls=UNIT, target=convex.Norm(order), horizon=1.0, steps=4)
    assert 0 <= V.tube(torch.zeros(2)) < 1e-13 and V.time_to_reach(torch.zeros(2)) == 0


@pytest.mark.parametrize("seed", range(8))
def test_units_of_states_controls_and_time_do_not_matter(seed):
    torch.manual_seed(seed)
    (A, B), E, x = random_system(4, 2), randn(4, 2), states(4)
    kind, target = list(SETS)[seed % 4], TARGETS[["ellipsoid", "polytope"][seed % 2]](4)
    controls, disturbances = SETS[kind](2), SETS[kind](2, 0.05)
    state, control, time = (10 ** (16 * torch.rand(size, dtype=torch.float64) - 8) for size in (4, 2, ()))

    def in_units(function, units):
        if isinstance(function, convex.Box):
            return convex.Box(function.lower.detach() * units, function.upper.detach() * units)
        if isinstance(function, convex.Polytope):
            return convex.Polytope(function.A.detach() / units, function.b)
        matrix = function.matrix if isinstance(function, convex.Ellipsoid) else 1 / function.radius
        return convex.Ellipsoid(function.center.detach() * units, matrix.detach() / units)

    def problem(state, control, time):
        game = {"E": state[:, None] * E / control / time, "disturbances": in_units(disturbances, control)}
        return reach(
            state[:, None] * A / state / time, state[:, None] * B / control / time, steps=12,
            controls=in_units(controls, control), target=in_units(target, state), horizon=1.5 * float(time),
            **(game if seed >= 4 else {}),
        )  # fmt: skip

    plain, scaled = problem(state**0, control**0, 1.0), problem(state, control, time)
    close(scaled(x * state, 0.3 * float(time)), plain(x, 0.3))
    close(scaled.time_to_reach(x * state) / time, plain.time_to_reach(x))
    close(scaled.control(x * state)[-3:] / control, plain.control(x)[-3:], 1e-4)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_the_unit_of_the_value_does_not_matter(unit, backend):
    (A, B), x = random_system(3, 1), states(3)
    for make in (
        lambda s: convex.Ball(0, s / 4),
        lambda s: convex.Box(-s / 4, s / 3),
        lambda s: convex.Norm(1),
    ):
        plain, scaled = (
            reach(A, B * s, controls=UNIT, target=make(s), horizon=2.0, steps=9) for s in (1, unit)
        )
        close(scaled(x * unit) / unit, plain(x))


def test_a_box_keeps_its_reachable_set_when_its_sides_differ_by_many_orders():
    (A, B), x, units = random_system(4, 2), states(4, 300), tensor([1e-4, 1, 1e4, 10])
    plain = reach(A, B, controls=UNIT, target=convex.Box(-0.2, 0.2), horizon=2.0)
    box = convex.Box(-0.2 * units, 0.2 * units)
    scaled = reach(units[:, None] * A / units, units[:, None] * B, controls=UNIT, target=box, horizon=2.0)
    assert torch.equal(scaled(x * units) < 0, plain(x) < 0) and 0.2 < (plain(x) < 0).double().mean() < 0.9


def test_unstable_systems_are_solved_until_float64_cannot(backend):
    x = tensor([[0.02, 0, 0.1, 0], [0.5, 0, 0, 0]])
    V = reach(*PENDULUM, controls=UNIT, target=convex.Ball(0, 0.1), horizon=3.0, steps=30)
    end = simulate(*PENDULUM, 0.1, x, V.trajectory(x).controls)
    close(V(x), V.target(end), 1e-6)
    assert V(x)[0] < -0.0999999 and V(x)[1] > 1e5
    V.horizon = 8.0
    with pytest.raises(ArithmeticError, match="Shorten the horizon"):
        V(x)


def test_uncontrollable_and_stiff_systems(backend):
    A, x = tensor([[-1, 0, 0], [0, 0, 0], [0, 0, -1e6]]), states(3)
    V = reach(A, tensor([[0], [1], [0]]), controls=UNIT, target=convex.Ball(0, 0.1), horizon=1.0, steps=5)
    close(V(x), torch.hypot(x[:, 0] / math.e, (x[:, 1].abs() - 1).relu()) - 0.1)
    V.B.zero_()
    close(V(x), torch.hypot(x[:, 0] / math.e, x[:, 1]) - 0.1)


@pytest.mark.parametrize(
    "controls",
    [
        convex.Box([-1, 0.3, 0], [1, 0.3, 0]),
        convex.Ball([0.1, 0.2, 0.3], 0),
        convex.Polytope([[-1, 0, 0], [0, -1, 0], [0, 0, -1], [1, 1, 1], [-2, -2, -2]], [0, 0, 0, 1, -2]),
        convex.Polytope(torch.cat([torch.eye(3), -torch.eye(3)]), [1, 2, 3, -1, -2, -3]),
        convex.Polytope(
            [[1, -1, 0], [-1, 1, 0], [0, 0, 1], [0, 0, -1], [1, 0, 0], [-1, 0, 0]], [0, 0, 0, 0, 1, 2]
        ),
        convex.Box([-INF, -0.1, 0], [INF, 0.1, 0.1]),
        convex.Box([0, -0.1, -INF], [INF, 0.1, -0.5]),
        convex.Ellipsoid(0.1, [[3, 3, 0], [0, 2, 1]]),
        convex.Polytope([[1, 1, 0], [-1, 1, 0], [0, 0, 1], [0, 0, -1]], [0, 0.5, 0.1, 0.1]),
        convex.Polytope([[1, 1, 0], [-1, -1, 0], [0, 1, 1], [0, -1, -1]], [0, 0.5, 0.1, 0.1]),
    ],
)
def test_flat_and_unbounded_sets_of_controls(controls, device):
    (A, B), x, target = random_system(5, 3), states(5, 4), convex.Ball(0.3, 0.1)
    V = reach(A, B, controls=controls, target=target, horizon=1.0, steps=2)
    close(V(x.to(device)), clarabel_values(A, B, controls, target, 1.0, 2, x), 1e-6)
    assert (controls(V.control(x.to(device))) < 1e-12).all()


@pytest.mark.parametrize(("order", "horizon"), [(4, 1.0), (6, 0.1), (4, 0.002), (2, 1e-9)])
def test_unbounded_controls_reach_a_state_that_they_move_only_weakly(order, horizon):
    identity = torch.eye(order, dtype=torch.float64)
    problem = {"controls": convex.Box(-INF, INF), "horizon": horizon, "steps": 20}
    V = reach(identity.roll(1, 1).triu(), identity[:, -1:], target=convex.Ball(0, 0.1), **problem)
    lower, upper = V.bounds(identity[0])
    # The controls are up to 1e12 times the distance, so rounding leaves a gap.
    assert lower <= -0.1 <= upper < -0.09 and V.target(V.trajectory(identity[0]).states[-1]) < 0


def test_rounding_gives_unbounded_controls_no_hold_on_an_uncontrollable_state():
    turn, x = torch.linalg.qr(randn(3, 3)).Q, randn(20, 3)
    A, B = turn @ tensor([[0, 1, 1], [-1, 0, 0], [0, 0, 0]]) @ turn.T, turn[:, 1:2]
    V = reach(A, B, controls=convex.Box(-INF, INF), target=convex.Ball(0, 0.1), horizon=1.0)
    for bound in V.bounds(x):
        close(bound, (x @ turn[:, 2]).abs() - 0.1, 1e-6)


def test_unbounded_controls_can_make_the_value_unbounded():
    thrust, x = convex.Box(0, INF), randn(4, 2)
    ahead, behind = (
        reach(
            *DOUBLE_INTEGRATOR,
            controls=thrust,
            target=convex.Polytope([[side, 0]], [-5]),
            horizon=1.0,
            steps=4,
        )
        for side in (-1, 1)
    )
    assert (ahead(x) == -INF).all() and (ahead.trajectory(x).states[:, -1, 0] >= 5).all()
    assert (ahead.time_to_reach(x) == 0.25).all()
    close(behind(x), x.sum(1) + 5, 1e-6)


def test_momenta_and_layers_are_tangent_to_the_value(backend):
    (A, B), x, others = random_system(4, 2), states(4, 30), states(4, 200)
    for target in (
        TARGETS["box"](4),
        TARGETS["quadratic"](4),
        convex.Union(*(TARGETS["ball"](4) for _ in "ab")),
    ):
        V = reach(A, B, controls=UNIT, target=target, horizon=1.0, steps=10)
        direction = 1e-3 * randn(4)
        close((V(x + direction, 0.2) - V(x - direction, 0.2)) / 2, V.momentum(x, 0.2) @ direction, 1e-4)
        layer, few = V.as_layer(x, 0.2), V.as_layer(others, 0.2, neurons=20)
        value, rough = (each(others).view(200, -1).amin(1) for each in (layer, few))
        close(layer(x).view(30, -1).amin(1), V(x, 0.2))
        assert (value <= V(others, 0.2) + 1e-12).all() and layer.gap < 1e-5 and few.neurons == 20
        assert few.gap == pytest.approx((V(others, 0.2) - rough).max().item())
