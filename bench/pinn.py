"""HessianFree on its defaults, given only the loss, beside other optimisers on physics-informed networks.

Every method has the same time and the same start. The figure is the relative L2 error of the solution.
"""

import argparse
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from bench.measure import Table, peak_megabytes
from bench.pinn_problems import LARGE, PROBLEMS, UNSOLVED, Condition, Pinn, func_field
from hjtorch.optim import HessianFree

Method = Callable[[Pinn, float], Iterator[object]]  # yields after each iteration


def hessian_free(pinn: Pinn, seconds: float) -> Iterator[object]:
    optimizer = HessianFree(pinn.parameters())
    while True:
        yield optimizer.step(pinn.loss)


def backward(pinn: Pinn) -> Tensor:
    params, loss = pinn.parameters(), pinn.loss()
    for p, gradient in zip(params, torch.autograd.grad(loss, params, materialize_grads=True), strict=True):
        p.grad = gradient.contiguous()
    return loss.detach()


def adam(pinn: Pinn, seconds: float) -> Iterator[object]:
    optimizer, end = torch.optim.Adam(pinn.parameters(), 3e-3, fused=True), time.perf_counter() + seconds
    while time.perf_counter() < end:
        yield optimizer.step(partial(backward, pinn))


def adam_then_lbfgs(pinn: Pinn, seconds: float) -> Iterator[object]:
    yield from adam(pinn, seconds / 5)
    optimizer = torch.optim.LBFGS(pinn.parameters(), 1, 20, 100, 0, 0, 50, "strong_wolfe")
    scale = 1e8  # L-BFGS drops every update whose yᵀs is under 1e-10

    def closure() -> Tensor:
        loss = backward(pinn)
        torch._foreach_mul_([p.grad for p in pinn.parameters()], scale)
        return scale * loss

    while True:
        yield optimizer.step(closure)


@torch.no_grad()
def write(pinn: Pinn, w: Tensor) -> None:
    params = pinn.parameters()
    for p, part in zip(params, w.split([p.numel() for p in params]), strict=True):
        p.copy_(part.view_as(p))


def ss_broyden(pinn: Pinn, seconds: float) -> Iterator[object]:
    """The self-scaled Broyden method (Urbán, Stefanou and Pons, 2025), with a strong Wolfe search."""
    from torch.optim.lbfgs import _strong_wolfe

    def evaluate(w: Tensor, size: float, direction: Tensor) -> tuple[float, Tensor]:
        write(pinn, w + size * direction)
        return backward(pinn).item(), parameters_to_vector(p.grad for p in pinn.parameters())

    yield from adam(pinn, seconds / 20)
    w = parameters_to_vector(pinn.parameters()).detach()
    (loss, g), inverse = evaluate(w, 0, w), torch.eye(len(w))
    while True:
        d = -inverse @ g
        loss, new_g, size, _ = _strong_wolfe(evaluate, w, 1.0, d, loss, g, g @ d, tolerance_change=1e-15)
        s, y = size * d, new_g - g
        hy = inverse @ y
        ys, yhy, sbs = (y @ s).item(), (y @ hy).item(), -float(size) * (s @ g).item()
        w, g = w + s, new_g
        if min(ys, yhy, sbs) > 0:
            b, h = sbs / ys, yhy / ys
            a = max(b * h - 1, 1e-12)
            least = min(1, h * (1 - math.sqrt(a / (1 + a))))
            theta = max((least - 1) / a, min(1 / least, (1 - b) / b))
            sigma, rho = 1 + theta * a, min(1, 1 / b)
            root = abs(sigma) ** (1 / (1 - len(w)))
            tau = min(rho * root, sigma) if theta <= 0 else rho * min(root, 1 / theta)
            vectors = torch.stack([hy, s / ys - hy / yhy, s], 1)
            weights = torch.tensor([-1 / yhy / tau, (1 - theta) / sigma * yhy / tau, 1 / ys])
            inverse.addmm_(vectors * weights, vectors.T, beta=1 / tau)
        else:
            inverse = torch.eye(len(w))
        yield write(pinn, w)


def levenberg_marquardt(pinn: Pinn, seconds: float) -> Iterator[object]:
    """Dense, with each point's rows of the Jacobian from vmap over jacrev."""
    names = [name for name, _ in pinn.net.named_parameters()]

    def at_point(condition: Condition, params: list[Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        net = partial(torch.func.functional_call, pinn.net, dict(zip(names, params, strict=False)))
        r = torch.stack(condition.residuals(partial(func_field, net), x, params[-1][: len(pinn.constants)]))
        return (r * math.sqrt(condition.weight / len(condition.x)),) * 2

    loss, damping = pinn.loss().item(), 1e-2
    while True:
        params, rows, residuals = [p.detach() for p in pinn.parameters()], [], []
        for condition in pinn.conditions:
            jacobian = torch.func.jacrev(partial(at_point, condition), has_aux=True)
            parts, r = torch.vmap(jacobian, (None, 0))(params, condition.x)
            rows.append(torch.cat([part.reshape(r.numel(), -1) for part in parts], 1))
            residuals.append(r.flatten())
        w, j = parameters_to_vector(params), torch.cat(rows)
        gram, gradient = j.T @ j, torch.cat(residuals) @ j
        for _ in range(30):
            factor, failed = torch.linalg.cholesky_ex(gram + damping * torch.eye(len(w)))
            if not failed:
                write(pinn, w - torch.cholesky_solve(gradient[:, None], factor)[:, 0])
                if (value := pinn.loss().item()) < loss:
                    loss, damping = value, damping / 3
                    break
            damping = min(2 * damping, 1e10)
        else:
            write(pinn, w)
        yield


METHODS: dict[str, Method] = {
    "HessianFree": hessian_free,
    "Adam+L-BFGS": adam_then_lbfgs,
    "LM": levenberg_marquardt,
    "SSBroyden": ss_broyden,
}


def run(make: Callable[[], Pinn], method: Method, seed: int, seconds: float) -> dict[str, float]:
    """The result after the last iteration that ended in time."""
    torch.manual_seed(seed)
    pinn, iterations = make(), 0
    best = parameters_to_vector(pinn.parameters()).detach()

    def train() -> None:
        nonlocal best, iterations
        end = time.perf_counter() + seconds
        for _ in method(pinn, seconds):
            if time.perf_counter() > end:
                break
            best, iterations = parameters_to_vector(pinn.parameters()).detach(), iterations + 1

    megabytes = peak_megabytes(train, best.device)
    write(pinn, best)
    return {"error": pinn.error(), "loss": pinn.loss().item(), "iterations": iterations, "MB": megabytes}


def main() -> None:
    parser, problems = argparse.ArgumentParser(description=__doc__), PROBLEMS | UNSOLVED | LARGE
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float64", choices=["float32", "float64"])
    parser.add_argument("--seconds", type=float, default=15, help="for each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--problems", nargs="+", choices=problems, default=[*PROBLEMS])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    args = parser.parse_args()
    if args.quick:
        args.seconds, args.seeds, args.problems = 0.5, args.seeds[:1], args.problems[:1]
    warnings.simplefilter("ignore")
    torch.set_default_dtype(getattr(torch, args.dtype))
    if args.device != "cpu":
        torch.set_default_device(args.device)
    table, ratios = Table("pinn", args.device), []
    for name in args.problems:
        medians = {}
        for label in args.methods:
            if name in LARGE and label in ("LM", "SSBroyden"):
                continue  # their matrices take 3.4 GB
            run(PROBLEMS["reaction"], METHODS[label], 0, 0.1)  # imports and first calls
            results = [run(problems[name], METHODS[label], s, args.seconds) for s in args.seeds]
            for seed, result in zip(args.seeds, results, strict=True):
                table.add(problem=name, method=label, seed=seed, **result)
            medians[label] = statistics.median(result["error"] for result in results)
        if (ours := medians.pop("HessianFree", None)) and medians:
            ratios.append(min(medians.values()) / ours)
            print(f"{name}: the best peer's median error is {ratios[-1]:.3g} times ours")
    if ratios:
        print(f"geometric mean: {statistics.geometric_mean(ratios):.3g}")


if __name__ == "__main__":
    main()
