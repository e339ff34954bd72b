"""Time, memory and error of the Riccati net: beside scipy on stiff problems, and beside its own table."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.integrate import solve_ivp
from torch import Tensor

from bench.measure import Table, peak_megabytes, time_call
from hjtorch.nn import RiccatiHJ


def motor() -> dict[str, Any]:
    """A DC motor whose electrical time constant is under a microsecond."""
    A = torch.tensor([[0, 1, 0], [0, -1.087, 8487], [0, -9964, -1.4545e6]])
    return {"A": A, "B": torch.tensor([[0], [0], [3.636e5]]), "C": torch.tensor([1.0, 0, 0]).diag()}


def heat(n: int) -> dict[str, Any]:
    """The heat equation on n nodes, controlled by the temperature at one end."""
    ones, eye = torch.ones(n - 1), torch.eye(n)
    A = (ones.diag(1) + ones.diag(-1) - 2 * eye) * (n + 1) ** 2
    return {"A": A, "B": eye[:, :1] * (n + 1) ** 2, "C": eye}


def rendezvous() -> dict[str, Any]:
    """The Clohessy-Wiltshire equations, with time in radians of the orbit."""
    A = torch.ones(3).diag(3)
    A[3, 0], A[3, 4], A[4, 3], A[5, 2] = 3, 2, -2, -1
    return {"A": A, "B": torch.eye(6)[:, 3:], "C": torch.eye(6)}


def scipy_solution(A: Tensor, B: Tensor, C: Tensor, factor: Callable[[float], float]) -> Tensor:
    """P(0) from P(1) = 0 by scipy's LSODA, which is given the Jacobian."""
    n, drift, steering, cost = len(A), A.numpy(), (B @ B.T).numpy(), C.numpy()

    def rate(to_go: float, flat: np.ndarray) -> np.ndarray:
        P, A = flat.reshape(n, n), drift * factor(1 - to_go)
        return (A.T @ P + P @ A - P @ steering @ P + cost).ravel()

    def jacobian(to_go: float, flat: np.ndarray) -> np.ndarray:
        closed = (drift * factor(1 - to_go) - steering @ flat.reshape(n, n)).T
        return np.kron(closed, np.eye(n)) + np.kron(np.eye(n), closed)

    found = solve_ivp(rate, (0, 1), np.zeros(n * n), "LSODA", [1], jac=jacobian, rtol=1e-9, atol=1e-15)
    return torch.from_numpy(found.y).view(n, n)


def stiff(table: Table, device: str, quick: bool) -> None:
    """One state at t = 0. A is multiplied by 1 + sin(w t) / 2."""
    for name, problem in ("motor", motor()), ("heat", heat(10 if quick else 50)):
        for w in 0, 3, 9:
            A, n = torch.nn.Parameter(problem["A"].to(device)), len(problem["A"])
            drift = (lambda t, A=A, w=w: A * (1 + torch.sin(w * t) / 2)) if w else A
            terminal = {"G": torch.zeros(1, n, n), "a": torch.zeros(1, n), "b": torch.zeros(1)}
            net = RiccatiHJ.from_parameters(**terminal, **problem | {"A": drift}, horizon=1.0).to(device)
            x = torch.ones(n, device=device)
            value, gradient = torch.no_grad()(partial(net, x)), lambda net=net, x=x: net(x).backward()
            row = {
                "seconds": time_call(value, device).median,
                "with_gradient": time_call(gradient, device).median,
                "megabytes": peak_megabytes(gradient, device),
            }
            start = time.perf_counter()
            P = scipy_solution(**problem, factor=lambda t, w=w: 1 + np.sin(w * t) / 2)
            row |= {
                "scipy": time.perf_counter() - start,
                "difference": abs(2 * value().item() / P.sum().item() - 1),
            }
            table.add(case=name, n=n, w=w, **row)


@torch.no_grad()
def calls(table: Table, device: str, quick: bool) -> None:
    """The net, which integrates in each call, beside its table."""
    eye = torch.eye(16)
    nets = {
        "rendezvous": RiccatiHJ(6, 3, horizon=5.0, **rendezvous()),
        "varying": RiccatiHJ(16, 4, M=lambda t: t.exp() * eye / 4, A=eye / 4, C=eye / 4, horizon=1.0),
    }
    for name, net in nets.items():
        net.to(device)
        integrated, x = net.integrated(), torch.randn(100 if quick else 10_000, net.dim, device=device)
        table.add(case=name, call="integrated()", seconds=time_call(net.integrated, device).median)
        for call, method, inputs in [
            ("one state", "forward", (x[0], 0.1)),
            ("its control", "control", (x[0], 0.1)),
            ("one t", "forward", (x, 0.1)),
            ("a t for each", "forward", (x, net.horizon * torch.rand(len(x), device=device))),
        ]:
            slow, fast = (
                partial(m if method == "forward" else m.control, *inputs) for m in (net, integrated)
            )
            table.add(
                case=name,
                call=call,
                seconds=time_call(slow, device).median,
                integrated=time_call(fast, device).median,
                difference=((slow() - fast()).abs().max() / slow().abs().max()).item(),
            )
        table.add(
            case=name, call="100 paths", seconds=time_call(partial(net.trajectory, x[:100]), device).median
        )


CASES = {case.__name__: case for case in (calls, stiff)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run at small sizes")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="the cases to run")
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    table = Table("riccati", options.device)
    for name in options.only:
        torch.manual_seed(0)
        CASES[name](table, options.device, options.quick)


if __name__ == "__main__":
    main()
