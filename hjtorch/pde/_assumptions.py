"""The assumptions (A1)-(A3) of Darbon, Langlois and Meng, and the removal of neurons that never win."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hjtorch.nn import MaxPlusHJ
from hjtorch.pde._neurons import Neurons
from hjtorch.pde._programs import blocks, nearest


@dataclass(frozen=True)
class Assumptions:
    """The neurons at which each assumption fails. True, like `ok`, when there are none."""

    a1: tuple[int, ...]
    a2: tuple[int, ...]
    a3: tuple[int, ...]

    @property
    def ok(self) -> bool:
        return not (self.a1 or self.a2 or self.a3)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        findings = [
            ("A1", self.a1, "they share their p with another neuron"),
            ("A2", self.a2, "their gamma lies above J*(p), so they never win at t = 0"),
            ("A3", self.a3, "a mixture of other neurons does their work; pde.prune removes them"),
        ]
        lines = [
            f"({name}) fails at neurons {', '.join(map(str, at[:10]))}{', ...' * (len(at) > 10)}: {meaning}."
            for name, at, meaning in findings
            if at
        ]
        return "\n".join(lines) or "(A1)-(A3) hold."


def check(layer: MaxPlusHJ) -> Assumptions:
    """Test the assumptions under which the layer solves f_t + H(grad f) = 0 for H = `hamiltonian`.

    (A1) The p_i are distinct. (A2) gamma_i = J*(p_i). (A3) Every mixture of other neurons with the same
    p and gamma as neuron j has a larger theta. Neurons with gamma = +inf are ignored.

    >>> p, gamma = torch.tensor([[-1.0], [0.0], [1.0]]), torch.tensor([0.0, 1.0, 0.0])
    >>> check(MaxPlusHJ.from_parameters(p=p, gamma=gamma))
    Assumptions(a1=(), a2=(1,), a3=())
    """
    neurons = Neurons(layer)
    inner = neurons.inner()
    group = _groups(neurons.raw_p)
    failures = (
        np.flatnonzero(np.bincount(group)[group] > 1),
        neurons.above_envelope(inner),
        np.array(list(neurons.reproduced(inner, "Checking (A3)", lower_gamma=False)), dtype=int),
    )
    return Assumptions(*(tuple(neurons.index[at].tolist()) for at in failures))


def prune(layer: MaxPlusHJ) -> tuple[MaxPlusHJ, Tensor]:
    """The same function for all x and t >= 0 on the fewest neurons, and the indices of those kept.

    A neuron goes when a mixture of those that stay has its p, and no larger gamma or theta. Of identical
    neurons the first stays.

    >>> p, gamma = torch.tensor([[-1.0], [0.0], [1.0]]), torch.tensor([0.0, 1.0, 0.0])
    >>> smaller, kept = prune(MaxPlusHJ.from_parameters(p=p, gamma=gamma))
    >>> kept
    tensor([0, 2])
    """
    neurons = Neurons(layer)
    distinct = np.unique(_groups(np.column_stack([neurons.raw_p, neurons.gamma, neurons.theta])))
    keep, final = (distinct, False) if len(distinct) < len(neurons) else _essential(neurons)
    kept = torch.as_tensor(neurons.index[keep], device=layer.p.device)
    smaller = MaxPlusHJ.from_parameters(p=layer.p[kept], gamma=layer.gamma[kept], theta=layer.theta[kept])
    if final:
        return smaller, kept
    smallest, again = prune(smaller)
    return smallest, kept[again]


def _essential(neurons: Neurons) -> tuple[np.ndarray, bool]:
    """A mask of neurons that do the work of all, and whether a second pass could drop no more."""
    points = neurons.lifted()
    mixtures = neurons.reproduced(neurons.inner(), "Pruning", lower_gamma=True)
    keep = np.ones(len(neurons), dtype=bool)
    keep[list(mixtures)] = False
    # Neurons that nearly coincide vouch for each other, so only those that stay may vouch. The outermost
    # of the doubtful ones go first: they are the likeliest to stay.
    doubtful = np.array([j for j, mixture in mixtures.items() if not keep[mixture].all()], dtype=int)
    doubtful = doubtful[np.argsort(-np.square(points[doubtful] - points.mean(0)).sum(1), kind="stable")]

    def needed(block: np.ndarray) -> np.ndarray:
        allowed = np.tile(keep, (len(block), 1))
        distance, _ = nearest(points, points[block], allowed, rays=1 + neurons.theta.shape[1])
        return block[distance > neurons.resolution]

    for block in blocks(doubtful, len(neurons), "Pruning near-duplicates"):
        for neuron in needed(block):
            keep[needed(neuron[None])] = True
    return keep, bool(keep.all() or not keep[doubtful].any())


def _groups(rows: np.ndarray) -> np.ndarray:
    """For each row, the index of the first one equal to it."""
    first: dict[bytes, int] = {}
    return np.array([first.setdefault(row.tobytes(), i) for i, row in enumerate(rows + 0.0)])  # -0 is +0
