"""MNIST: least squares against L-BFGS, the default run, time to 99%, the peers, robustness and depth.

Targets: least squares in at most 25 CG iterations and 5x faster than L-BFGS; 99.4% on average, each run under
3 minutes on two cores; 99% in half of tuned Adam's time; at most 0.2 points lost at other epochs and batch
sizes. A Verlet net of 64 layers reaches 99.4%, and multilevel training gets there in half the time.
"""

import argparse
import statistics
import time
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec

import torch

from bench.measure import Table
from hjtorch.cli.mnist import keep_freed_memory
from hjtorch.mnist import Data, Processes, Settings, load, train
from hjtorch.mnist._batches import Batches
from hjtorch.mnist._least_squares import LeastSquares
from hjtorch.mnist._network import Learner, build_network
from hjtorch.mnist._scoring import accuracy

# Each has the batch size and step that did best on held-out images. The race starts from too few epochs.
RACERS = {
    "hessian-free": Settings(batch_size=96, epochs=0.2),
    "curvature-every-step": Settings(batch_size=96, epochs=0.2, curvature_every=1),
    "no-curvature": Settings(batch_size=96, epochs=0.2, curvature_every=0),
    "adam": Settings(batch_size=64, epochs=0.5, optimizer="adam"),
}
# The default width passes 99.4% on held-out images in two epochs. Widths 16 and 24 barely reach it.
DEEP = Settings(depth=64, epochs=2, curvature_every=1)
DEEP_RUNS = {
    "verlet-multilevel": replace(DEEP, levels=6),
    "verlet": DEEP,
    "resnet": replace(DEEP, model="euler"),
    "verlet-2-layers": replace(DEEP, depth=2),
}


class Converged(Exception):
    pass


def run(data, processes, settings):
    return train(data, settings, processes=processes, progress=False).report


def lbfgs_least_squares(data, processes, tolerance):
    """Seconds and evaluations, on the objective that Newton-CG gets."""
    problem = LeastSquares(
        data.train.to(processes.device), data.classes, Settings("least-squares"), processes
    )
    weight = problem.a.new_zeros(data.classes, problem.a.shape[1]).requires_grad_()
    optimizer, norms = torch.optim.LBFGS([weight], max_iter=2000, line_search_fn="strong_wolfe"), []

    def closure():
        optimizer.zero_grad()
        loss = problem.loss(weight)
        loss.backward()
        norms.append(weight.grad.norm().item())
        if norms[-1] <= tolerance * norms[0]:
            raise Converged
        return loss

    start = time.perf_counter()
    with suppress(Converged):
        optimizer.step(closure)
    return {"seconds": time.perf_counter() - start, "evaluations": len(norms), "last_gradient": norms[-1]}


def least_squares(table, data, processes, args):
    settings = Settings("least-squares")
    run(data, processes, settings)  # warms up
    for method, plain_cg in (("newton-cg", False), ("newton, plain cg", True)):
        report = run(data, processes, replace(settings, plain_cg=plain_cg))
        norms, iterations = report["gradient_norms"], report["cg_iterations"]
        row = {"seconds": report["train_seconds"], "steps": len(iterations), "cg": sum(iterations)}
        row |= {"first_gradient": norms[0], "last_gradient": norms[-1], "accuracy": report["test_accuracy"]}
        table.add(method=method, **row)
    table.add(method="l-bfgs", **lbfgs_least_squares(data, processes, settings.tolerance))


def over_seeds(table, data, processes, args, method, settings):
    if args.quick:
        settings = replace(settings, epochs=1)
    reports = [run(data, processes, replace(settings, seed=seed)) for seed in args.seeds]
    scores = [report["test_accuracy"] for report in reports]
    row = {"epochs": settings.epochs, "batch": settings.batch_size, "accuracy": statistics.mean(scores)}
    row |= {"each": scores, "seconds": statistics.median(report["train_seconds"] for report in reports)}
    table.add(method=method, **row)
    return row["accuracy"]


def defaults(table, data, processes, args):
    over_seeds(table, data, processes, args, "hessian-free", Settings())
    over_seeds(table, data, processes, args, "adam", Settings(optimizer="adam"))


def robustness(table, data, processes, args):
    epochs, batch = Settings.epochs, Settings.batch_size
    for change in ({"batch_size": batch // 4}, {"batch_size": 4 * batch}, {"epochs": 4 * epochs}):
        over_seeds(table, data, processes, args, "hessian-free", Settings(curvature_every=1, **change))


def deep(table, data, processes, args):
    """64 layers, from the start or by doubling from 2, in the Verlet scheme and in the plain ResNet."""
    run(data, processes, replace(DEEP, epochs=0.01))  # warms up
    for method in args.deep_runs:
        over_seeds(table, data, processes, args, method, replace(DEEP_RUNS[method], epochs=args.deep_epochs))


def race(table, data, processes, args):
    """Runs that grow by a quarter, each with a whole schedule, until their mean accuracy is 99%."""
    for method in args.racers:
        run(data, processes, replace(RACERS[method], epochs=0.01))  # warms up
        for rung in range(1 if args.quick else 10):
            settings = replace(RACERS[method], epochs=RACERS[method].epochs * 1.25**rung)
            if over_seeds(table, data, processes, args, method, settings) >= 0.99:
                break


def peer_optimizers():
    """For each: how to build it, its batch size, and whether it takes a decaying learning rate."""
    found = {
        "sgd": (lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True), 64, True),
        "l-bfgs": (lambda p: torch.optim.LBFGS(p, max_iter=4, line_search_fn="strong_wolfe"), 1024, False),
    }
    if find_spec("torchmin"):
        from torchmin import Minimizer

        options = {"method": "newton-cg", "max_iter": 1, "options": {"cg_max_iter": 5}}
        found["pytorch-minimize newton-cg"] = (lambda p: Minimizer(p, **options), 512, False)
    if find_spec("torchzero"):
        from torchzero import Optimizer, m

        found["torchzero newton-cg"] = (lambda p: Optimizer(p, m.NewtonCGSteihaug(maxiter=5)), 512, False)
        found["torchzero soap"] = (lambda p: Optimizer(p, m.SOAP(), m.LR(0.01)), 128, True)
    return found


def train_peer(name, data, processes, seconds):
    build, batch, decays = peer_optimizers()[name]
    torch.manual_seed(0)
    settings = Settings(batch_size=batch, distortion=0, epochs=100)
    model = build_network(settings, data.train.images.shape[1:], data.classes).to(processes.device)
    optimizer, loss_of = build(model.parameters()), Learner(model, settings, processes).loss
    backward = not name.startswith("pytorch-minimize")
    peak, start = optimizer.param_groups[0].get("lr"), time.perf_counter()
    for images, labels in Batches(data.train, settings, processes).starting_at(0):
        if (used := (time.perf_counter() - start) / seconds) >= 1:
            break
        if decays:
            optimizer.param_groups[0]["lr"] = peak * min(10 * used, (1 - used) / 0.9)

        def closure(backward=backward, images=images, labels=labels):
            loss, _ = loss_of(images, labels)
            if backward:
                optimizer.zero_grad()
                loss.backward()
            return loss

        optimizer.step(closure)
    return accuracy(model, data.test, processes)


def peers(table, data, processes, args):
    """Other optimisers on the same network, for as long as a short Hessian-free run takes."""
    report = run(data, processes, Settings(epochs=0.5, curvature_every=1))
    seconds, data = report["train_seconds"], data.to(processes.device)
    table.add(method="hessian-free", seconds=seconds, accuracy=report["test_accuracy"])
    for name in peer_optimizers():
        try:
            table.add(method=name, seconds=seconds, accuracy=train_peer(name, data, processes, seconds))
        except RuntimeError as error:
            table.add(method=name, error=str(error)[:100])


def main():
    functions = least_squares, defaults, race, peers, robustness, deep
    parts = {function.__name__.replace("_", "-"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--racers", nargs="+", choices=RACERS, default=list(RACERS))
    parser.add_argument("--deep-runs", nargs="+", choices=DEEP_RUNS, default=list(DEEP_RUNS))
    parser.add_argument("--deep-epochs", type=float, default=DEEP.epochs)
    parser.add_argument("--data", help="the four IDX files (default: download them)")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--quick", action="store_true", help="one seed and one epoch of 1,024 images")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    keep_freed_memory()
    data = load(args.data)
    if args.quick:
        data, args.seeds = Data(data.train.rows(slice(1024)), data.test.rows(slice(500))), args.seeds[:1]
    for name in args.parts:
        print(f"# {name}")
        parts[name](Table(f"mnist-{name}", args.device), data, Processes(args.device), args)


if __name__ == "__main__":
    main()
