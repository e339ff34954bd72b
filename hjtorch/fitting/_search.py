"""The global search: add neurons where the fit is bad, descend, remove the least useful, keep what is better.

Surplus neurons open paths that a net of the right size lacks. On exact data they let every cell become pure,
after which the duplicates cost nothing to remove.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

import torch
from torch import Tensor

from hjtorch.fitting import _log_sum_exp, _max_plus
from hjtorch.fitting._moves import add_faint, add_tangents, scatter, shrink, split
from hjtorch.fitting._rare import regroup, thin
from hjtorch.fitting._samples import Net, Samples

_LOSS = attrgetter("loss")


@dataclass
class Search:
    """A search on one set of samples. Every `Net` that it takes or returns is evaluated on those."""

    data: Samples
    random: torch.Generator
    report: Callable[[Net], None]  # called after each descent
    learn_eps: bool
    rough: bool = False  # whether more samples follow, so that rare neurons can wait

    def on(self, data: Samples, rough: bool = False) -> "Search":
        return replace(self, data=data, rough=rough or self.rough)

    def descend(self, planes: Tensor, eps: float, steps: int, tolerance: float) -> Net:
        if eps:
            net = _log_sum_exp.descend(self.data, planes, eps, self.learn_eps, steps, 10 * tolerance)
        else:
            net = _max_plus.descend(self.data, planes, steps, tolerance)
        self.report(net)
        return net

    def exact(self, net: Net) -> bool:
        return net.loss <= self.data.floor

    @property
    def price(self) -> float:
        """The fraction of the loss that one more neuron can remove from pure noise, with a margin."""
        return (2 * self.data.rank + math.log(len(self.data))) / self.data.equations

    def gain(self, old: Net, new: Net) -> float:
        return math.log(max(old.loss, self.data.floor) / max(new.loss, self.data.floor))

    def _added(self, net: Net, count: int) -> Tensor:
        tangents = self.data.trusts_gradients and not net.eps
        return (add_tangents if tangents else split)(self.data, net, count, self.random)

    def expand(self, net: Net, count: int, steps: int = 15) -> Net:
        return self.descend(self._added(net, count), net.eps, steps, 1e-2)

    def contract(self, net: Net, size: int) -> Net:
        negligible = max(self.data.floor, 0.1 * self.price * net.loss)
        return self.descend(shrink(self.data, net.planes, net.eps, size, negligible), net.eps, 30, 2e-3)

    def regroup(self, net: Net, limit: int) -> list[Net]:
        planes = regroup(self.data, net, limit, self.random)
        return [] if planes is None else [self.descend(planes, net.eps, 30, 1e-2)]

    def anneal(self, planes: Tensor, eps: float) -> Net:
        """Descend on ever less smoothed versions of a max-plus net.

        Smoothing lets a sample pull on neurons that nearly win it. The decay is that of a Gaussian prior,
        and keeps cells with few samples from fitting them by chance.
        """
        for _ in range(4):
            decay = 0.7 * eps**2 / max(float(planes[:, :-1].square().mean()), 0.1)
            smooth = _log_sum_exp.descend(self.data, planes, eps, False, 4, 1e-2, decay)
            self.report(smooth)
            planes, eps = smooth.planes, 0.6 * eps
        return self.descend(planes, 0.0, 15, 5e-3)

    def relax(self, net: Net) -> Net:
        """Rein in the slopes of a smooth net's rarely active neurons, and release them."""
        planes = net.planes
        for decay in 0.2, 0.02, 0.002:
            smooth = _log_sum_exp.descend(self.data, planes, net.eps, False, 5, 2e-2, decay)
            self.report(smooth)
            planes = smooth.planes
        return self.descend(planes, net.eps, 60, 2e-3)

    def begin(self, limit: int) -> Net:
        """A first max-plus net. With samples to spare, a random partition is quicker than growing one."""
        data = self.data
        if limit == 1 or limit > 32 or len(data) < 8 * limit * data.rank:
            return self.descend(data.rows.new_zeros(1, len(data.slopes)), 0.0, 1, 1e-2)
        planes = scatter(data, limit + limit // 4 + 1, self.random)
        return self.contract(self.descend(planes, 0.0, 25, 1e-2), limit)

    def grow(self, net: Net, limit: int) -> Net:
        """Double the net until it has `limit` neurons or fits exactly."""
        for _ in range(limit.bit_length() + 1):
            if net.size >= limit or self.exact(net):
                break
            net = self.expand(net, limit - net.size, 15 if 2 * net.size >= limit else min(15, 2 + net.size))
        return net

    def _exchange(self, net: Net, count: int, limit: int) -> Net:
        before, large = net, self.expand(net, count)
        # Go on while that pays: a net with many unknowns for its samples gains something by overfitting.
        while large.size < 2 * limit + 4 and not self.exact(large):
            crowded = large.size * self.data.rank > self.data.equations / 3
            if self.gain(before, large) < (2 if crowded else 1.2) or (net.eps and self.gain(net, large) > 3):
                break
            before, large = large, min(large, self.expand(large, count), key=_LOSS)
        return self._reduce(large, limit)

    def _reduce(self, large: Net, limit: int) -> Net:
        """Drop the surplus or, if that loses much, try fitting afresh what it patched."""
        trial = self.contract(large, limit)
        patched = self.gain(trial, large) > 2
        return min([trial, *(self.regroup(large, limit) if patched else [])], key=_LOSS)

    def improve(self, net: Net, limit: int, patience: int) -> Net:
        """Exchange neurons until `patience` attempts in a row bring nothing."""
        failures, hottest = 0, 0.8
        while failures < min(patience, 1 + limit // 2) and not self.exact(net):
            count = max(2, net.size >> (1 + failures))
            # In many dimensions, cells with few samples for each unknown stick unless they are smoothed.
            crowded = self.data.rank > 5 and net.size * self.data.rank > self.data.equations / 19
            if crowded and not net.eps and failures % 2 == 0 and net.loss > 1e-3:
                planes = split(self.data, net, max(2, net.size // 4), self.random)
                eps = min(hottest, 5 * math.sqrt(net.loss))
                trial = self.contract(self.anneal(planes, eps), limit)
                if trial.size < 0.9 * limit:  # So much smoothing made neurons merge.
                    hottest = 0.7 * eps
            elif net.eps and failures % 2 == 1:
                trial = self.descend(add_faint(self.data, net, self.random), net.eps, 30, 2e-3)
                trial = self._reduce(trial, limit) if trial.size > limit else trial
            elif crowded and net.eps and failures == 2:
                trial = self.relax(net)
            else:
                trial = self._exchange(net, count, limit)
            needed = max(0.03, self.price * max(1, net.size / 8, trial.size - net.size))
            failures = 0 if self.gain(net, trial) > needed else failures + 1
            net = min(net, trial, key=_LOSS)
        return net

    def trim(self, net: Net) -> Net:
        """Remove the neurons that do no more than they could on noise."""
        if self.exact(net) and not net.eps:
            # No neuron can replace one whose own samples determine it, unless the two are equal.
            spare = shrink(self.data, net.planes, 0.0, net.size, self.data.floor)
            net = net if len(spare) == net.size else self.descend(spare, 0.0, 5, 1e-2)
            if self.rough or not thin(self.data, net.planes).any():
                return net
        for trial in self.regroup(net, net.size) if self.exact(net) else []:
            net = trial if self.exact(trial) else net
        count = 1
        while count and net.size > 1:
            trial = self.contract(net, max(1, net.size - count))
            if self.gain(trial, net) < self.price * (net.size - trial.size):
                net, count = trial, 2 * count
            else:
                count //= 2
        return net
