"""How a mini-batch run changes as it goes on. Nothing depends on a clock, so a run is repeatable."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from hjtorch.optim import _soap

SINGLE_STEPS = 100  # the steps at the start of a run, each of which is an update
COSTLY = 3  # Where an update takes as long as so many gradients, only COSTLY_STEPS are.
COSTLY_STEPS = 40
NOISE_GROWTH = 15  # steps in which the batches that are worth averaging grow by one
MAX_NOISE = 32  # the most batches that are taken to be worth averaging
FALLING_NOISE = 2  # the same while the loss falls quickly
FALLING = 1.15  # the mean loss of the last quarter of the run over that of the last sixteenth, if it does
ANNEALING = 100  # the updates after which the trust has halved
HIGH_RANK = 256  # vectors, beyond which a new basis costs several updates
OVERHEAD = 2e6  # the time that Python spends on one parameter's gradient, in multiply-adds
MIN_ROWS = 32  # the batch that is assumed if the closure calls no modules


class FixedSchedule:
    """For a given `curvature_every`: every step is an update, by a rule that stays the same.

    Attributes:
        fresh: the weight of the latest gradient, beside its running average, in the search direction.
        partial_bases: whether the preconditioner gives long sides their leading eigenvectors.
    """

    fresh = 0.0
    partial_bases = False

    def __init__(self, every: int) -> None:
        self.every = every

    def batches(self, step: int, cost: float) -> int:
        """How many batches an update collects, if it takes `cost` times as long as a gradient."""
        return 1

    def measures_curvature(self, update: int) -> bool:
        return self.every > 0 and (update <= 2 * self.every or update % self.every == 0)

    def changes_basis(self, update: int, rank: int) -> bool:
        """Whether this update renews the preconditioner's basis of `rank` vectors."""
        return update < 5 or update % 5 == 0

    def momentum(self, update: int, limit: float) -> float:
        return limit

    def reach(self, momentum: float) -> float:
        """The longest update, as a multiple of the one that minimises the quadratic model."""
        return 1.0

    def annealing(self, update: int) -> float:
        """The factor on the trust where the iterates are averaged."""
        return 1.0

    def window(self, step: int, cost: float) -> float:
        """The averaged iterate looks back over about this fraction of the steps so far."""
        return 0.1

    def statistics(self, step: int) -> tuple[int, float]:
        """The steps between evaluations of batch norm's statistics, and the most to raise its momentum to."""
        return 1, 0.0


class GrowingSchedule:
    """The default. As a run goes on, it averages for longer and does costly work less often.

    While the loss falls quickly, noise is not what holds it up, so there is little to gain by averaging.
    """

    fresh = 0.2
    partial_bases = True

    def __init__(self, losses: Sequence[float]) -> None:
        self.falling = losses[0] > FALLING * losses[1] > 0

    def batches(self, step: int, cost: float) -> int:
        # If noise dominates the mean of up to b gradients, updates on k take a time ∝ (1 + cost/k)(1 + k/b).
        most = FALLING_NOISE if self.falling else MAX_NOISE
        noise = min(max(step - _single_steps(cost), 0) / NOISE_GROWTH, most)
        return 1 + int(math.sqrt(cost * noise))

    def measures_curvature(self, update: int) -> bool:
        return update <= 8 or update % _gap(update / 2, 64) == 0

    def changes_basis(self, update: int, rank: int) -> bool:
        rarer = 2 if rank > HIGH_RANK else 1
        return update % _gap(rarer * update / 4, rarer * 64) == 0

    def momentum(self, update: int, limit: float) -> float:
        return min(limit, max(0.8, 1 - 30 / update))

    def reach(self, momentum: float) -> float:
        # On a quadratic, twice this is the limit of stability.
        return 1 / (self.fresh + (1 - self.fresh) * (1 - momentum) / (1 + momentum))

    def annealing(self, update: int) -> float:
        return 1 / (1 + update / ANNEALING)

    def window(self, step: int, cost: float) -> float:
        return 0.1 if self.falling or step <= _single_steps(cost) else 0.25

    def statistics(self, step: int) -> tuple[int, float]:
        # They remember about the last hundredth of the run, and at least two batches.
        gap = _gap(math.sqrt(step) / 2.5, 16)
        return gap, min(100 * gap / step, 0.5)


def mean_losses(earlier: Sequence[float], loss: float, step: int) -> list[float]:
    """Running averages over about the last quarter and the last sixteenth of the steps."""
    pulls = min(1, 4 / step), min(1, 16 / step)
    return [mean + pull * (loss - mean) for mean, pull in zip(earlier, pulls, strict=True)]


def _single_steps(cost: float) -> int:
    return SINGLE_STEPS if cost < COSTLY else COSTLY_STEPS


def _gap(length: float, most: int) -> int:
    """A power of two near `length`, so that its multiples stay evenly spaced as it grows."""
    return min(2 ** int(math.log2(1 + length)), most)


@contextmanager
def counting_work() -> Iterator[list[float]]:
    """Roughly the multiply-adds of each weight matrix or kernel in the modules that this thread calls."""
    work: list[float] = []
    thread = threading.get_ident()

    def hook(module: nn.Module, inputs: tuple[Any, ...], _: object) -> None:
        if inputs and isinstance(inputs[0], Tensor) and threading.get_ident() == thread:
            weights = (p for p in module.parameters(recurse=False) if p.dim() > 1 and p.numel())
            work.extend(inputs[0].numel() * p.numel() / p.shape[1] for p in weights)

    with nn.modules.module.register_module_forward_hook(hook):
        yield work


def relative_cost(shapes: Sequence[tuple[int, ...]], work: float, soap: bool) -> float:
    """The time of an update over that of a gradient, given the multiply-adds of a forward pass."""
    overhead, size = OVERHEAD * len(shapes), sum(map(math.prod, shapes))
    update = 2 * overhead + soap * sum(map(_soap.work, shapes))
    return update / (overhead + 3 * max(work, MIN_ROWS * size))
