"""The assumptions (A1)-(A3) of Darbon, Langlois and Meng, and the removal of neurons that never win."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hjtorch.nn import MaxPlusHJ
from hjtorch.pde._neurons import Neurons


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
            ("A3", self.a3, "a mixture of other neurons reproduces them; pde.prune removes them"),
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
    inner, every = neurons.inner(), np.ones(len(neurons), dtype=bool)
    group = _groups(neurons.raw_p)
    failures = (
        np.flatnonzero(np.bincount(group)[group] > 1),
        neurons.above_envelope(inner),
        np.array(list(neurons.reproduced(inner, every, "Checking (A3)", lower_gamma=False)), dtype=int),
    )
    return Assumptions(*(tuple(neurons.index[at].tolist()) for at in failures))


def prune(layer: MaxPlusHJ) -> tuple[MaxPlusHJ, Tensor]:
    """The same function for all x and t >= 0 on the fewest neurons, and the indices of those kept.

    A neuron is removed if a mixture of those that stay has its p, and no larger gamma or theta. Of identical
    neurons the first stays.

    >>> p, gamma = torch.tensor([[-1.0], [0.0], [1.0]]), torch.tensor([0.0, 1.0, 0.0])
    >>> smaller, kept = prune(MaxPlusHJ.from_parameters(p=p, gamma=gamma))
    >>> kept
    tensor([0, 2])
    """
    neurons = Neurons(layer)
    keep = np.zeros(len(neurons), dtype=bool)
    keep[_groups(np.column_stack([neurons.raw_p, neurons.gamma, neurons.theta]))] = True
    _drop_redundant(neurons, keep)
    kept = torch.as_tensor(neurons.index[keep], device=layer.p.device)
    return MaxPlusHJ.from_parameters(p=layer.p[kept], gamma=layer.gamma[kept], theta=layer.theta[kept]), kept


def _drop_redundant(neurons: Neurons, keep: np.ndarray) -> None:
    """Clear the mask `keep` at neurons that a mixture of those that stay reproduces."""

    def mixtures(candidates: np.ndarray, among: np.ndarray) -> dict[int, np.ndarray]:
        return neurons.reproduced(candidates, among, "Pruning", lower_gamma=True)

    inner = neurons.inner()
    redundant = mixtures(inner[keep[inner]], keep)
    # Neurons that nearly coincide reproduce each other, and cannot all go. First drop those for which the
    # neurons that certainly stay are enough.
    certain = keep.copy()
    certain[list(redundant)] = False
    uncertain = np.array([j for j, mixture in redundant.items() if not certain[mixture].all()], dtype=int)
    keep[list(redundant.keys() - {*uncertain})] = False
    keep[list(mixtures(uncertain, certain))] = False

    # Then drop neurons in rounds. Within a round, none goes that is in the mixture of another that goes.
    while redundant := {j: mixture for j, mixture in redundant.items() if keep[j]}:
        used = np.zeros_like(keep)
        for j, mixture in reversed(redundant.items()):
            if not used[j] and keep[mixture].all():
                keep[j], used[mixture] = False, True
        stale = np.array(
            [j for j, mixture in redundant.items() if keep[j] and not keep[mixture].all()], dtype=int
        )
        for j in stale:
            del redundant[j]
        redundant = dict(sorted((redundant | mixtures(stale, keep)).items()))


def _groups(rows: np.ndarray) -> np.ndarray:
    """For each row, the index of the first one equal to it."""
    first: dict[bytes, int] = {}
    return np.array([first.setdefault(row.tobytes(), i) for i, row in enumerate(rows + 0.0)])  # -0 is +0
