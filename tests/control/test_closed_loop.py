"""What is guaranteed, checked by simulating it."""

import itertools

import numpy as np
import pytest
import torch

from hjtorch import convex
from hjtorch.control import reach
from tests.control.cases import (
    DOUBLE_INTEGRATOR,
    PENDULUM,
    SETS,
    TARGETS,
    one_step,
    randn,
    random_system,
    tensor,
)

UNIT = convex.Box(-1, 1)


def run(V, x, choose=None):
    """The values along the closed loop, [steps + 1, B]. choose(step, after) picks each disturbance."""
    inputs = V.B if choose is None else torch.cat([V.B, V.E], 1)
    own, held = (a.to(x) for a in one_step(V.A, inputs, V.horizon / V.steps))
    values = [V(x)]
    for step in range(V.steps):
        t = V.horizon * step / V.steps

        def after(d, x=x, t=t):
            """The next state under disturbances [..., B, l]."""
            u = V.control(x.expand(*d.shape[:-1], -1), t, disturbance=d) if V.measured else V.control(x, t)
            assert (V.controls(u) <= 1e-12).all()
            return x @ own.T + torch.cat([u.expand(*d.shape[:-1], -1), d], -1) @ held.T

        x = after(x[..., :0] if choose is None else choose(step, after))
        values.append(V(x, t + V.horizon / V.steps))
    assert (V.target(x) <= values[-1] + 1e-12).all()
    return torch.stack(values).detach()


def boundary_points(unit, dim, count=12):
    """Points of the set that are furthest along many directions, by bisection from a point inside."""
    inside = randn(4000, dim) * torch.logspace(-3, 0, 4000)[:, None]
    if isinstance(unit, convex.Box):
        signs = tensor(list(itertools.product([0, 1], repeat=dim)))
        return (unit.lower + signs * (unit.upper - unit.lower)).detach()
    inside, directions = inside[unit(inside).argmin()], randn(count, dim)
    length = torch.zeros(count, 1, dtype=torch.float64)
    for step in 0.5 ** np.arange(-3, 50):
        length += step * (unit(inside + (length + step) * directions) <= 0)[:, None]
    return inside + length * directions


def test_every_state_below_zero_arrives_on_singular_arcs_too(backend):
    # The second mass has time to spare, so its control is not fixed by the sign of the costate.
    A, B = (torch.block_diag(a, a) for a in DOUBLE_INTEGRATOR)
    V = reach(A, B, controls=UNIT, target=convex.Box(-1e-3, 1e-3), horizon=2.5, steps=12)
    values = run(V, randn(100, 4) * tensor([1, 0.5, 0.1, 0.1]))
    assert 30 < (values[0] < 0).sum() < 100 and (values[-1, values[0] < 0] < 0).all()
    assert (values - values[0]).abs().max() < 1e-7


def test_states_just_below_zero_arrive_one_at_a_time():
    V = reach(*PENDULUM, controls=UNIT, target=convex.Ball(0, 0.05), horizon=2.0, steps=25)
    for direction in randn(5, 4):
        scale = 0.0
        for step in 0.5 ** np.arange(30):
            scale += step * (V((scale + step) * direction) < -1e-7).item()
        values = run(V, scale * direction)
        assert -1e-5 < values[0] < 0 and values[-1] < 0


def test_a_warm_start_changes_no_answer():
    (A, B), x = random_system(4, 2), randn(4) + randn(60, 4).cumsum(0) * torch.logspace(-12, 0, 60)[:, None]
    V = reach(A, B, controls=UNIT, target=convex.Union(TARGETS["ball"](4), TARGETS["box"](4)), horizon=1.0)
    times = (torch.rand(60) * 3).floor().double() / 50
    singly = torch.stack([V(state, t) for state, t in zip(x, times.tolist(), strict=True)])
    torch.testing.assert_close(singly, V(x, times), rtol=1e-7, atol=1e-8)


GAMES = [
    ("box", "box", "box"),
    ("box", "ball", "ball"),
    ("ball", "polytope", "ellipsoid"),
    ("polytope", "ellipsoid", "polytope"),
    ("ellipsoid", "box", "1-norm"),
    ("polytope", "polytope", "quadratic"),
    ("box", "box", "union"),
]


@pytest.mark.parametrize(
    ("controls", "disturbances", "target", "measured"),
    [(*game, measured) for game in GAMES for measured in (False, True)] + [("box", "box", "function", True)],
)
def test_no_disturbance_raises_the_value_and_the_worst_forces_the_lower_bound(
    controls, disturbances, target, measured, device
):
    (A, B), few = random_system(3, 2), target == "function" or device.type != "cpu"
    E, x = torch.stack([B[:, 0], randn(3) / 2], 1), (randn(2 if few else 12, 3) / 2).to(device)
    others = {
        "union": lambda n: convex.Union(TARGETS["ball"](n), TARGETS["box"](n)),
        "function": lambda n: lambda y: y.square().sum(-1) - 0.1,
    }
    V = reach(
        A, B, E=E, controls=SETS[controls](2), disturbances=SETS[disturbances](2, 0.15), measured=measured,
        target=(TARGETS | others)[target](3), horizon=1.5, steps=2 if few else 10,
    ).requires_grad_(False)  # fmt: skip
    candidates = boundary_points(V.disturbances, 2).to(device)

    def greedy(step, after):
        values = V(after(candidates[:, None].expand(-1, len(x), -1)), V.horizon * (step + 1) / V.steps)
        return candidates[values.argmax(0)]

    (lower, upper), worst = V.bounds(x), V.worst_disturbances(x)
    assert (V.disturbances(worst) <= 1e-12).all()
    for choose in greedy, lambda step, _: worst[:, step]:
        values = run(V, x, choose)
        assert (values.diff(dim=0) <= 1e-7 * (1 + values[1:].abs())).all()
    assert (lower <= values[-1] + 1e-9).all() and (values[-1] <= upper + 1e-7).all()


@pytest.mark.parametrize("states", [3, 4, 6])
def test_a_last_step_with_fewer_controls_than_states(states, backend):
    """The Newton system is then singular, and rounding can make it indefinite."""
    (A, B), x = random_system(states, 2), randn(1000, states)
    V = reach(A, B, controls=SETS["ellipsoid"](2), target=TARGETS["1-norm"](states), horizon=0.75, steps=1)
    own, held = one_step(A, B, 0.75)
    assert torch.allclose(V(x), V.target(x @ own.T + V.control(x) @ held.T), atol=1e-6)


def test_the_guarantee_holds_from_between_two_steps():
    A, B = DOUBLE_INTEGRATOR
    V = reach(
        A,
        B,
        E=torch.eye(2),
        controls=UNIT,
        disturbances=convex.Box(-0.1, 0.1),
        target=convex.Ball(0, 0.2),
        horizon=2.0,
        steps=20,
    )
    x, corners = randn(50, 2) / 2, boundary_points(V.disturbances, 2)
    own, held = one_step(A, torch.cat([B, torch.eye(2)], 1), 0.07)
    after = x @ own.T + V.control(x, 0.13) @ held[:, :1].T + (corners @ held[:, 1:].T)[:, None]
    assert (V(after, 0.2) <= V(x, 0.13) + 1e-7).all() and (V(x, 0.13) < 0).any()


@pytest.mark.parametrize("name", SETS)
def test_the_bounds_agree_in_a_convex_game(name, device):
    (A, B), controls, x = random_system(4, 2), SETS[name](2), randn(10, 4).to(device)
    problem = {
        "controls": controls,
        "target": TARGETS["box" if name == "ball" else "ball"](4),
        "horizon": 1.0,
        "steps": 6,
    }
    # The disturbance is a control of the opposite sign, at 40% of the strength.
    V = reach(A, B, E=-0.4 * B, disturbances=controls, measured=True, **problem)
    expected = reach(A, 0.6 * B, **problem)(x).detach()
    for bound in V.bounds(x):
        torch.testing.assert_close(bound, expected, rtol=1e-7, atol=1e-7)
    assert V.as_layer(x).gap < 1e-6


@pytest.mark.parametrize("seed", range(4))
def test_a_disturbance_may_overpower_a_polytope_of_controls(seed):
    torch.manual_seed(seed)
    game = {"E": randn(3, 2), "disturbances": SETS["ellipsoid"](2, 3.0), "measured": seed % 2 == 0}
    problem = {"controls": SETS["polytope"](3), "target": TARGETS["ball"](3), "horizon": 0.01, "steps": 5}
    lower, upper = reach(*random_system(3, 3), **problem, **game).bounds(3 * randn(40, 3))
    assert ((upper - lower) < 0.1).all()


def test_without_measuring_the_bounds_close_as_the_steps_shorten():
    A, B = DOUBLE_INTEGRATOR
    x, problem = (
        randn(100, 2),
        {"controls": UNIT, "disturbances": convex.Box(-0.4, 0.4), "target": convex.Ball(0, 0.2)},
    )
    gaps = [
        torch.sub(*reach(A, B, E=B, horizon=2.0, steps=steps, **problem).bounds(x)).abs().max()
        for steps in (20, 80)
    ]
    assert gaps[1] < gaps[0] / 3 and gaps[1] < 0.03


def test_feedback_holds_an_unstable_system_that_no_fixed_plan_can():
    A, B = PENDULUM
    gusts = {"E": tensor([[0], [1], [0], [0]]), "disturbances": convex.Box(-0.5, 0.5)}
    V = reach(A, B, controls=UNIT, target=convex.Ball(0, 0.3), horizon=2.0, **gusts)
    assert V(torch.zeros(4)) < 0


def test_the_bounds_bracket_a_grid_solvers_game():
    hj = pytest.importorskip("hj_reachability")
    jnp = pytest.importorskip("jax.numpy")

    class Game(hj.ControlAndDisturbanceAffineDynamics):
        def open_loop_dynamics(self, state, time):
            return jnp.array([state[1], 0.0])

        def control_jacobian(self, state, time):
            return jnp.array([[0.0], [1.0]])

        def disturbance_jacobian(self, state, time):
            return jnp.array([[1.0], [0.0]])

    def box(size, dim=1):
        return hj.sets.Box(-size * jnp.ones(dim), size * jnp.ones(dim))

    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(box(3, 2), (241, 241))
    settings, initial = hj.SolverSettings.with_accuracy("medium"), jnp.linalg.norm(grid.states, axis=-1) - 0.5
    values = hj.step(
        settings, Game("min", "max", box(1), box(0.2)), grid, 0.0, initial, -1.0, progress_bar=False
    )
    x, expected = (torch.tensor(np.array(a[72:169:8, 72:169:8])) for a in (grid.states, values))
    game = {"E": tensor([[1], [0]]), "disturbances": convex.Box(-0.2, 0.2), "measured": True}
    lower, upper = reach(
        *DOUBLE_INTEGRATOR, controls=UNIT, target=convex.Ball(0, 0.5), horizon=1.0, **game
    ).bounds(x)
    # The grid's own error is 0.003, and falls as it is refined.
    assert (lower <= expected + 0.004).all() and (expected <= upper + 0.004).all()
    assert (upper - lower)[expected > 0].max() < 0.1
