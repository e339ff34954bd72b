"""control.reach beside convex solvers and a grid solver. Run `python -m bench.control --help`.

solvers   one state a call and a batch, beside PIQP, Clarabel, DAQP, OSQP and HiGHS
horizons  `tube` and `time_to_reach`, beside solving every horizon
grid      every node of a four-state grid, beside hj-reachability
others    the other sets, targets and methods, through Python
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from bench.control_peers import condense, peers
from bench.measure import Table, time_call
from hjtorch import convex
from hjtorch.control import Reach, reach

STEPS, HORIZON, SIZE = 50, 2.0, 0.1
# A peer's answer counts if its plan's true value is this close to the proved one.
ACCURACY = 1e-6


def systems(seed: int) -> Iterator[tuple[str, np.ndarray, np.ndarray, float]]:
    """Each with a spread of states of which some can reach the target and some cannot."""
    yield "double integrator", np.array([[0.0, 1], [0, 0]]), np.array([[0.0], [1]]), 0.8
    A = np.eye(6, k=3)
    A[3, 0], A[3, 4], A[4, 3], A[5, 2] = 3, 2, -2, -1
    yield "Clohessy-Wiltshire", A, np.eye(6)[:, 3:], 0.4
    A = np.eye(12, k=6)
    A[6, 4], A[7, 3] = 9.81, -9.81
    yield "quadrotor", A, 3 * np.eye(12)[:, 8:], 0.5
    random = np.random.default_rng(seed)
    yield "random", random.normal(size=(50, 50)) / 7 - np.eye(50) / 2, random.normal(size=(50, 10)) / 3, 0.2


def each_call(call: Callable, inputs: list, budget: float) -> tuple[np.ndarray, list]:
    """The seconds and the result of each call, on a new input every time, until the budget is spent."""
    seconds, results, end = [], [], time.perf_counter() + budget
    gc.disable()  # As timeit does, since the lists here would set off a collection.
    call(inputs[-1])
    for value in inputs:
        start = time.perf_counter()
        results.append(call(value))
        seconds.append(time.perf_counter() - start)
        if start > end and len(seconds) >= 5:
            break
    gc.enable()
    return np.array(seconds), results


def problems(seed: int) -> Iterator[tuple[dict, Reach, torch.Tensor]]:
    for name, A, B, spread in systems(seed):
        for target in convex.Box(-SIZE, SIZE), convex.Ball(0.0, SIZE):
            V = reach(A, B, controls=convex.Box(-1, 1), target=target, horizon=HORIZON, steps=STEPS)
            x = spread * torch.randn(2000 if len(A) < 50 else 300, len(A), dtype=torch.float64)
            yield {"system": name, "target": type(target).__name__}, V.requires_grad_(False), x


def solvers(options: argparse.Namespace) -> None:
    table, ratios = Table("control-solvers"), []
    for case, V, x in problems(options.seed):
        transition, G = condense(V.A.numpy(), V.B.numpy(), HORIZON / STEPS, STEPS)
        values, ends, timings = V(x).numpy(), x.numpy() @ transition.T, {}
        for name, solver in peers(G, case["target"] == "Ball"):
            seconds, plans = each_call(lambda z, solver=solver: solver(z).copy(), list(ends), options.budget)
            reached = V.target(torch.from_numpy(ends[: len(plans)] + np.clip(plans, -1, 1) @ G.T)).numpy()
            errors = np.abs(reached - values[: len(plans)]) / np.maximum(np.abs(reached), 1)
            timings[name] = seconds.mean(), np.quantile(errors, 0.9)
        print(
            *(f"{name}: {1e6 * mean:.0f} µs, error {error:.0e};" for name, (mean, error) in timings.items())
        )
        best, peer = min((mean, name) for name, (mean, error) in timings.items() if error <= ACCURACY)
        seconds = each_call(V.control, list(x), 10.0)[0]
        batch = time_call(partial(V.control, x), budget=options.budget).median / len(x)
        ratios.append((best / seconds.mean(), best / batch, min(timings.values())[0] / best))
        table.add(
            **case, reachable=float((values < 0).mean()), peer=peer, peer_us=1e6 * best,
            one_us=1e6 * seconds.mean(), p99_us=1e6 * np.quantile(seconds, 0.99), batch_us=1e6 * batch,
            one=ratios[-1][0], batch=ratios[-1][1],
        )  # fmt: skip
    one, batch, loose = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"geometric mean: {one:.1f}x for one state (target 3x), {batch:.1f}x in a batch (target 15x)")
    print(f"against the fastest peer, however wrong: {one * loose:.1f}x and {batch * loose:.1f}x")


def horizons(options: argparse.Namespace) -> None:
    table = Table("control-horizons")
    for case, V, x in problems(options.seed):
        x, times = x[: len(x) // 20], [HORIZON * step / STEPS for step in range(STEPS + 1)]
        every = time_call(lambda: [V(x, t) for t in times], budget=options.budget).median  # noqa: B023
        shares = {
            method.__name__: time_call(partial(method, x), budget=options.budget).median / every
            for method in (V.tube, V.time_to_reach)
        }
        table.add(**case, every_horizon_us=1e6 * every / len(x), **shares)
    print("target: shares of at most 0.2")


def grid(options: argparse.Namespace) -> None:
    """A point mass in the plane with a bounded force. Errors are against 800 steps, at 4,000 of the nodes."""
    import hj_reachability as hj
    import jax.numpy as jnp

    A, B, horizon, radius = np.eye(4, k=2), np.eye(4)[:, 2:], 1.0, 0.5

    class PointMass(hj.ControlAndDisturbanceAffineDynamics):
        def open_loop_dynamics(self, state: jnp.ndarray, time: float) -> jnp.ndarray:
            return jnp.asarray(A) @ state

        def control_jacobian(self, state: jnp.ndarray, time: float) -> jnp.ndarray:
            return jnp.asarray(B)

        def disturbance_jacobian(self, state: jnp.ndarray, time: float) -> jnp.ndarray:
            return jnp.zeros((4, 1))

    dynamics = PointMass(
        "min", "max", hj.sets.Box(-jnp.ones(2), jnp.ones(2)), hj.sets.Box(jnp.zeros(1), jnp.zeros(1))
    )
    nodes = hj.Grid.from_lattice_parameters_and_boundary_conditions(
        hj.sets.Box(-2 * np.ones(4), 2 * np.ones(4)), (options.nodes,) * 4
    )
    x = torch.tensor(np.array(nodes.states)).view(-1, 4)
    problem = {"controls": convex.Box(-1, 1), "target": convex.Ball(0.0, radius), "horizon": horizon}
    # The grid solver is wrong where paths leave its grid, so errors are measured in the middle of it.
    some = (x.abs().amax(1) <= 1).nonzero()[:, 0]
    some = some[torch.randperm(len(some))[:4000]]
    exact, table = reach(A, B, **problem, steps=800)(x[some].double()).detach(), Table("control-grid")

    def report(method: str, solve: Callable, *arguments: object) -> None:
        start = time.perf_counter()
        values = solve(*arguments)
        seconds, errors = time.perf_counter() - start, (values[some] - exact).abs()
        errors = {"mean_error": errors.mean().item(), "largest_error": errors.max().item()}
        table.add(method=method, nodes=len(x), seconds=seconds, **errors)

    def by_reach(steps: int) -> torch.Tensor:
        return reach(A, B, **problem, steps=steps).requires_grad_(False)(x)

    def by_layer(neurons: int) -> torch.Tensor:
        sample = x[torch.randint(len(x), (4 * neurons,))]
        return reach(A, B, **problem).as_layer(sample, neurons=neurons).requires_grad_(False)(x)

    def by_grid(accuracy: str, duration: float) -> torch.Tensor:
        settings = hj.SolverSettings.with_accuracy(accuracy)
        values = hj.step(settings, dynamics, nodes, 0.0, initial, -duration, progress_bar=False)
        return torch.tensor(np.array(values)).flatten()

    for steps in 2, 4, 10, 50:
        report(f"reach, {steps} steps", by_reach, steps)
    report("as_layer, 500 neurons", by_layer, 500)
    initial = jnp.linalg.norm(nodes.states, axis=-1) - radius
    for accuracy in options.accuracies:
        by_grid(accuracy, 1e-3)  # Compiles it.
        report(f"hj-reachability, {accuracy}", by_grid, accuracy, horizon)
    print("target: 20x faster, with no larger error")


def others(options: argparse.Namespace) -> None:
    _, A, B, spread = list(systems(options.seed))[1]
    A, B, table = torch.from_numpy(A), torch.from_numpy(B), Table("control-others")
    x, normals = spread * torch.randn(1000, 6, dtype=torch.float64), torch.randn(40, 6)
    base = {
        "A": A,
        "B": B,
        "controls": convex.Box(-1, 1),
        "target": convex.Ball(0.0, SIZE),
        "horizon": HORIZON,
    }
    variants = {
        "box of controls": {},
        "ball of controls": {"controls": convex.Ball(0.0, 1.0)},
        "polytope of controls": {
            "controls": convex.Polytope(torch.cat([normals[:5, :3], -normals[:5, :3]]), [1.0] * 10)
        },
        "unbounded controls": {"controls": convex.Box(0, torch.inf)},
        "polytope of 40 faces": {"target": convex.Polytope(normals, [SIZE] * 40)},
        "union of 8 balls": {"target": convex.Union(*(convex.Ball(center, SIZE) for center in normals[:8]))},
        "smooth function": {"target": lambda y: torch.cat([y, -y], -1).logsumexp(-1)},
        "function with kinks": {"target": lambda y: y.abs().sum(-1)},
        "A varies in time": {"A": lambda t: A * (1 + t / 4)},
        "disturbance": {"E": B, "disturbances": convex.Ball(0.0, 0.1)},
    }
    for name, variant in variants.items():
        setup = time_call(partial(reach, **base | variant), budget=options.budget).median
        V = reach(**base | variant)
        few = x[:100] if "function" in name else x
        path = V.trajectory(x[0])
        steps = list(zip(path.states[:-1], path.times.tolist(), strict=False))
        on_path = each_call(lambda step: V.control(*step), steps, options.budget)[0].mean()  # noqa: B023
        calls = {
            "control": V.control,
            "between_steps": lambda x: V.control(x, abs(float(x[0])) % 1),  # noqa: B023
            "backward": lambda x: V(x).backward(),  # noqa: B023
            "bounds": V.bounds,
        }
        times = {
            f"{key}_us": 1e6 * each_call(call, list(x), options.budget)[0].mean()
            for key, call in calls.items()
        }
        batch = time_call(partial(V.control, few), budget=options.budget).median / len(few)
        table.add(case=name, setup_ms=1e3 * setup, on_path_us=1e6 * on_path, **times, batch_us=1e6 * batch)


def main() -> None:
    parts = {part.__name__: part for part in (solvers, horizons, grid, others)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", type=float, default=0.3, help="seconds for each timing")
    parser.add_argument("--nodes", type=int, default=31, help="along each axis of the grid")
    parser.add_argument(
        "--accuracies", nargs="+", default=["low", "medium", "very_high"], help="of hj-reachability"
    )
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
