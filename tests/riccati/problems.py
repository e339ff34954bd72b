"""Control problems, and an independent solution by scipy's Radau."""

import numpy as np
import torch
from scipy.integrate import solve_ivp

from hjtorch.nn import RiccatiHJ


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def eye(n):
    return torch.eye(n, dtype=torch.float64)


ONE, TURN = eye(1), tensor([[0, 1], [-1, 0]])
MOTOR = {
    "A": tensor([[0, 1, 0], [0, -1.087, 8487], [0, -9964, -1.4545e6]]),
    "B": tensor([[0], [0], [3.636e5]]),
    "C": tensor([1, 0, 0]).diag(),
}


def regulator(G, **problem):
    """A net with the one terminal cost x^T G x / 2."""
    return RiccatiHJ.from_parameters(G=G[None], a=0 * G[:1], b=0 * G[0, :1], **problem)


def tracker(**changes):
    """A net with three branches that uses every coefficient."""
    problem = {
        "A": lambda t: TURN * (1 + t) + 0.2 * eye(2),
        "B": lambda t: torch.stack([t / 4, 1 + 0 * t])[:, None],
        "R": lambda t: ONE * (0.5 + t * t),
        "C": tensor([[1, 0.3], [0.3, 0.5]]),
        "reference": lambda t: torch.stack([t.sin(), t.cos()]),
        "horizon": 2.0,
    }
    return RiccatiHJ(2, 3, **problem | changes)


def at(coefficient, t):
    return coefficient(tensor(t)) if callable(coefficient) else coefficient


def radau(G, times, *, horizon, A, B, C):
    """P [len(times), n, n] at decreasing times."""
    n = len(G)

    def matrices(to_go, flat):
        return flat.reshape(n, n), *(at(each, horizon - to_go).numpy() for each in (A, B, C))

    def rate(*state):
        P, A, B, C = matrices(*state)
        return (A.T @ P + P @ A - P @ B @ B.T @ P + C).ravel()

    def jacobian(*state):
        P, A, B, _ = matrices(*state)
        closed = (A - B @ B.T @ P).T
        return np.kron(closed, np.eye(n)) + np.kron(np.eye(n), closed)

    to_go = [horizon - t for t in times]
    found = solve_ivp(
        rate, (0, horizon), G.numpy().ravel(), "Radau", to_go, jac=jacobian, rtol=1e-8, atol=1e-20
    )
    return torch.from_numpy(found.y.T).view(-1, n, n)


def assert_hessians(net, times, expected, tolerance=1e-8):
    """P at each time, by each route: one time a call, all in one call, and from the table."""
    x, table = eye(net.dim), net.integrated()
    root = expected.diagonal(dim1=1, dim2=2).sqrt() + 1e-100
    for found in (
        torch.stack([net.momentum(x, t) for t in times]),
        net.momentum(x[None], tensor(times)[:, None]),
        table.momentum(x[None], tensor(times)[:, None]),
    ):
        assert ((found - expected) / root[:, None] / root[:, :, None]).abs().max() < tolerance
