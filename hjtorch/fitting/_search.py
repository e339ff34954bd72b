"""The global search: add neurons where the fit is bad, descend, remove the least useful, keep what is better.

With surplus neurons the descent escapes minima in which a net of the right size stays. On exact data, each
cell then ends up inside one true cell, after which the duplicates can be removed at no cost.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

import torch
from torch import Tensor

from hjtorch.fitting import _max_plus_descent, _smooth_descent
from hjtorch.fitting._add_neurons import add_low_neuron, add_tangent_planes, from_random_partition, split
from hjtorch.fitting._regroup import interpolating, regroup
from hjtorch.fitting._remove_neurons import shrink
from hjtorch.fitting._samples import Net, Samples

_LOSS = attrgetter("loss")


@dataclass
class Search:
    """A search on one set of samples. Every `Net` that it takes or returns is evaluated on those."""

    data: Samples
    random: torch.Generator
    report: Callable[[Net], None]  # called after each descent
    learn_eps: bool
    preliminary: bool = False  # whether a search on more samples follows

    def on(self, data: Samples, preliminary: bool = False) -> "Search":
        return replace(self, data=data, preliminary=preliminary or self.preliminary)

    def descend(self, neurons: Tensor, eps: float, steps: int, tolerance: float) -> Net:
        if eps:
            net = _smooth_descent.descend(self.data, neurons, eps, self.learn_eps, steps, 10 * tolerance)
        else:
            net = _max_plus_descent.descend(self.data, neurons, steps, tolerance)
        self.report(net)
        return net

    def exact(self, net: Net) -> bool:
        return net.loss <= self.data.rounding_loss

    def gain(self, old: Net, new: Net) -> float:
        """The fall in the logarithm of the loss."""
        return math.log(max(old.loss, self.data.rounding_loss) / max(new.loss, self.data.rounding_loss))

    @property
    def noise_gain(self) -> float:
        """The `gain` that one more neuron can make on pure noise, with a margin."""
        return (2 * self.data.rank + math.log(len(self.data))) / self.data.equations

    def expand(self, net: Net, count: int, steps: int = 15) -> Net:
        """Add up to `count` neurons, and descend."""
        add = add_tangent_planes if self.data.has_useful_gradients and not net.eps else split
        return self.descend(add(self.data, net, count, self.random), net.eps, steps, 1e-2)

    def contract(self, net: Net, size: int, rough: bool = False) -> Net:
        """Remove neurons until at most `size` are left, and descend. A `rough` descent is a short one."""
        negligible = max(self.data.rounding_loss, 0.1 * self.noise_gain * net.loss)
        neurons = shrink(self.data, net.neurons, net.eps, size, negligible)
        if rough:
            return net if len(neurons) == net.size else self.descend(neurons, net.eps, 5, 1e-2)
        return self.descend(neurons, net.eps, 30, 2e-3)

    def _regroup(self, net: Net, limit: int) -> Net | None:
        neurons = None if net.eps else regroup(self.data, net, limit, self.random)
        return None if neurons is None else self.descend(neurons, 0.0, 30, 1e-2)

    def _anneal(self, neurons: Tensor, eps: float) -> Net:
        """Descend on log-sum-exp versions of a max-plus net, with a falling eps.

        Under smoothing, a sample also moves the neurons that nearly win it. The decay is that of a Gaussian
        prior, and keeps a neuron with few samples from fitting them by chance.
        """
        for _ in range(4):
            decay = 0.7 * eps**2 / max(float(neurons[:, :-1].square().mean()), 0.1)
            smooth = _smooth_descent.descend(self.data, neurons, eps, False, 4, 1e-2, decay)
            self.report(smooth)
            neurons, eps = smooth.neurons, 0.6 * eps
        return self.descend(neurons, 0.0, 15, 5e-3)

    def begin(self, limit: int) -> Net:
        """A first max-plus net. With many samples, a random partition is quicker than growing one neuron."""
        data = self.data
        if limit == 1 or limit > 32 or len(data) < 8 * limit * data.rank:
            return self.descend(torch.zeros_like(data.z[:1]), 0.0, 1, 1e-2)
        neurons = from_random_partition(data, limit + limit // 4 + 1, self.random)
        return self.contract(self.descend(neurons, 0.0, 25, 1e-2), limit)

    def grow(self, net: Net, limit: int) -> Net:
        """Double the net until it has `limit` neurons or fits exactly."""
        for _ in range(limit.bit_length() + 1):
            if net.size >= limit or self.exact(net):
                break
            net = self.expand(net, limit - net.size, 15 if 2 * net.size >= limit else min(15, 2 + net.size))
        return net

    def _exchange(self, net: Net, count: int, limit: int) -> Net:
        """Add `count` neurons, repeatedly while the loss falls fast, and then go back to `limit`."""
        before, large = net, self.expand(net, count)
        while large.size < 2 * limit + 4 and not self.exact(large):
            # With few samples for each unknown, part of any gain is overfitting, so more is required.
            needed = 2 if large.size * self.data.rank > self.data.equations / 3 else 1.2
            if self.gain(before, large) < needed or (net.eps and self.gain(net, large) > 3):
                break
            before, large = large, min(large, self.expand(large, count), key=_LOSS)
        trial = self.contract(large, limit)
        regrouped = self._regroup(large, limit) if self.gain(trial, large) > 2 else None
        return min(trial, regrouped or trial, key=_LOSS)

    def improve(self, net: Net, limit: int, patience: int) -> Net:
        """Exchange neurons until `patience` attempts in a row gain nothing."""
        failures, largest_eps = 0, 0.8
        while failures < min(patience, 1 + limit // 2) and not self.exact(net):
            # In many dimensions, with few samples for each unknown, only annealing leaves the local minima.
            sparse = self.data.rank > 5 and net.size * self.data.rank > self.data.equations / 19
            if sparse and not net.eps and failures % 2 == 0 and net.loss > 1e-3:
                neurons = split(self.data, net, max(2, net.size // 4), self.random)
                eps = min(largest_eps, 5 * math.sqrt(net.loss))
                trial = self.contract(self._anneal(neurons, eps), limit)
                if trial.size < 0.9 * limit:  # So much smoothing made neurons merge.
                    largest_eps = 0.7 * eps
            elif net.eps and failures % 2 == 1:
                trial = self.descend(add_low_neuron(self.data, net, self.random), net.eps, 30, 2e-3)
                trial = self.contract(trial, limit) if trial.size > limit else trial
            else:
                trial = self._exchange(net, max(2, net.size >> (1 + failures)), limit)
            needed = max(0.03, self.noise_gain * max(1, net.size / 8, trial.size - net.size))
            failures = 0 if self.gain(net, trial) > needed else failures + 1
            net = min(net, trial, key=_LOSS)
        return net

    def trim(self, net: Net) -> Net:
        """Remove the neurons that gain no more than they could on noise."""
        if self.exact(net) and not net.eps:
            # If its own samples determine a neuron, then only an equal neuron can replace it.
            distinct = shrink(self.data, net.neurons, 0.0, net.size, self.data.rounding_loss)
            net = net if len(distinct) == net.size else self.descend(distinct, 0.0, 5, 1e-2)
            if self.preliminary or not interpolating(self.data, net.neurons).any():
                return net
            if (regrouped := self._regroup(net, net.size)) and self.exact(regrouped):
                net = regrouped
        count = 1
        while count and net.size > 1:
            trial = self.contract(net, max(1, net.size - count))
            if self.gain(trial, net) < self.noise_gain * (net.size - trial.size):
                net, count = trial, 2 * count
            else:
                count //= 2
        return net
