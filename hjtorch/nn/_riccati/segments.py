"""Splits the time axis into segments, on each of which one polynomial matches the coefficients."""

import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hjtorch.nn._riccati.polynomials import NODES, chebyshev_nodes, lagrange_weights
from hjtorch.nn._riccati.sampling import PROBES, TimeFunction

_MOST_SEGMENTS = 10_000
# An error below this share of an entry's largest value is taken for rounding.
_ROUNDING = 1e-12


class Segment(NamedTuple):
    start: float
    end: float
    constant: bool


class _Samples(NamedTuple):
    times: NDArray  # [U], increasing
    values: NDArray  # [U, entries of all the functions]
    outcomes: list  # [U]: what the functions' comparisons gave


def find_segments(
    functions: Sequence[TimeFunction], edges: Sequence[float], tolerance: float
) -> list[Segment]:
    """Segments from the first of the increasing `edges` to the last, the horizon. None crosses an edge."""
    if not functions:
        return [Segment(edges[0], edges[-1], True)]
    for function in functions:
        function.require_repeatable(edges[0] + 0.382 * (edges[-1] - edges[0]))
    search = _Search(functions, edges[-1], tolerance)
    segments: list[Segment] = []
    pending = list(pairwise(edges))[::-1]
    while pending:
        start, end = pending.pop()
        found = search.examine(start, end)
        if not isinstance(found, Segment):
            pending += [(found, end), (start, found)]
            continue
        segments.append(found)
        # Locating the jumps one by one is slow. So if the first segments are very short, count the rest.
        too_short = len(segments) == 64 and (edges[-1] - edges[0]) * 64 > (end - edges[0]) * _MOST_SEGMENTS
        if len(segments) + (search.count_switches(end, edges[-1]) if too_short else 0) > _MOST_SEGMENTS:
            raise ValueError(
                f"{' and '.join(function.name for function in functions)} may have at most {_MOST_SEGMENTS} "
                f"smooth segments, but more were found from t = {edges[0]:.6g} to the horizon. Remove any "
                "noise, use a coarser table of values, or shorten the horizon."
            )
    return segments


class _Search:
    def __init__(self, functions: Sequence[TimeFunction], horizon: float, tolerance: float) -> None:
        self.functions, self.tolerance = functions, tolerance
        self.for_gradient = torch.is_grad_enabled()
        self.resolution = 2 * sys.float_info.epsilon * horizon
        # The offset keeps the probes off round numbers, where a formula such as sin(t) / t may give NaN.
        self.probes = (np.arange(PROBES) + 0.382) * (horizon / PROBES)
        self.nodes = chebyshev_nodes(NODES)
        self.suspects: set[float] = set()  # times at which a function has been seen to bend sharply
        self.singular: list[float] = []  # ends of segments at which a function is like sqrt(t) at 0
        self.largest: NDArray | float = 0.0  # for each entry, over all samples
        # Which entries are R's. It is inverted, so its small values matter however large it is elsewhere.
        self.in_r: NDArray | bool = False

    def examine(self, start: float, end: float) -> Segment | float:
        """The segment if a polynomial matches the functions on it, or else the time at which to split it."""
        length, margin = end - start, 4 * self.resolution
        if length < 16 * margin:
            return Segment(start, end, True)
        fitted = self._sample(start + length * self.nodes.numpy())
        spread, size = np.ptp(fitted.values, axis=0), np.abs(fitted.values).max(0)
        noise = None
        for times in self._check_times(start + margin, end - margin, fitted.values.shape[1]):
            samples = self._sample(times)
            weights = lagrange_weights(self.nodes, torch.from_numpy((times - start) / length))
            # A product in NumPy would start a second pool of threads, which slows torch's.
            predicted = (weights @ torch.from_numpy(fitted.values)).numpy()
            error = np.abs(predicted - samples.values).max(0)
            allowed = self.tolerance * spread + _ROUNDING * np.where(self.in_r, size, self.largest)
            switches = any(outcome != fitted.outcomes[0] for outcome in samples.outcomes + fitted.outcomes)
            if not switches and (error > allowed).any():
                noise = self._noise(start, length) if noise is None else noise
                allowed += 16 * noise
            if switches or (error > allowed).any():
                samples, entries = _merge(samples, fitted), error > allowed
                if switches:
                    split: float | None = self._find_switch(samples)
                else:
                    split = self._find_edge(samples, entries, 2) or self._find_edge(samples, entries, 6)
                if split is not None and start + margin < split < end - 2 * margin:
                    return split
                self.singular += [] if split is None else [split]
                return start + length / 2
        return Segment(start, end, not spread.any())

    def count_switches(self, start: float, end: float) -> int:
        """A lower bound on how often the functions' comparisons change their outcomes."""
        chunks = np.array_split(np.linspace(start, end, 3 * _MOST_SEGMENTS), 30)
        outcomes = (outcome for times in chunks for outcome in self._sample(times).outcomes)
        return sum(before != after for before, after in pairwise(outcomes))

    def _sample(self, times: NDArray) -> _Samples:
        found = [f.probe(torch.from_numpy(times), for_gradient=self.for_gradient) for f in self.functions]
        values = np.concatenate([values.numpy() for values, _ in found], 1)
        self.in_r = np.repeat([f.name == "R" for f in self.functions], [part.shape[1] for part, _ in found])
        self.largest = np.maximum(self.largest, np.abs(values).max(0))
        return _Samples(times, values, list(zip(*(outcomes for _, outcomes in found), strict=True)))

    def _check_times(self, first: float, last: float, entries: int) -> Iterator[NDArray]:
        """Chunks of times. The first is small, and is the likeliest to show a mismatch."""
        marks = np.array([*self.suspects.union(*(function.marks for function in self.functions))])
        likely = np.concatenate([marks - self.resolution, marks + self.resolution])
        yield np.union1d(np.linspace(first, last, 10), likely[(first < likely) & (likely < last)])
        probes = self.probes[(first < self.probes) & (self.probes < last)]
        size = max(16, 2**17 // entries)
        yield from (probes[k : k + size] for k in range(0, len(probes), size))

    def _noise(self, start: float, length: float) -> NDArray:
        """The rounding in each entry, from fourth differences over steps too short to show anything else."""
        shares = np.linspace(0.07, 0.91, 6)[:, None] + 1e-5 * np.sqrt(2) * np.arange(5)
        values = self._sample(start + length * shares.flatten()).values.reshape(*shares.shape, -1)
        differences = np.sort(np.abs(np.diff(values, 4, axis=1))[:, 0], axis=0)
        # The largest difference may have met a jump.
        return np.minimum(differences[-2], 1e-6 * np.max(self.largest))

    def _find_switch(self, samples: _Samples) -> float:
        """The last time before a comparison changes its outcome."""
        changes = [k for k, (before, after) in enumerate(pairwise(samples.outcomes)) if before != after]
        k = changes[len(changes) // 2]
        low, high = samples.times[k : k + 2].tolist()
        while high - low > 3 * self.resolution:
            times = np.linspace(low, high, 65 if all(f.vectorized for f in self.functions) else 3)
            same = [outcome == samples.outcomes[k] for outcome in self._sample(times[1:-1]).outcomes]
            low, high = times[[*same, False].index(False) :][:2].tolist()
        return low

    def _find_edge(self, samples: _Samples, entries: NDArray, order: int) -> float | None:
        """A jump in these entries or in one of their low derivatives, or None if they seem smooth.

        Each round keeps the neighbouring samples with the largest difference of this order, and samples
        between them. That divides the difference by 2^order on a smooth function, and by only 2^k at a jump
        in the k-th derivative. Order 2 finds jumps and kinks, and order 6 finds the knots of splines.
        """
        size = np.abs(samples.values[:, entries]).max(0)
        times, values = samples.times, samples.values[:, entries] / size
        rounds, smooth = (6, 1000) if order == 2 else (3, 20_000)
        largest: list[float] = []
        while True:
            windows = sliding_window_view(times, order + 1)
            gaps = (windows[:, :, None] - windows[:, None]) / np.ptp(windows, axis=1)[:, None, None]
            weights = 1 / np.where(gaps == 0, 1, gaps).prod(2)
            differences = np.einsum("wek,wk->we", sliding_window_view(values, order + 1, 0), weights)
            differences = np.abs(differences).max(1) / np.abs(weights).sum(1)
            k = int(differences.argmax())
            times, values = times[k : k + order + 1], values[k : k + order + 1]
            largest.append(differences[k])
            if len(largest) > rounds and largest[-1] < largest[-1 - rounds] / smooth:
                self.suspects.add(float(times[order // 2]))
                return None
            if times[-1] - times[0] <= 1.5 * order * self.resolution or largest[-1] < _ROUNDING / 200:
                return float(times[0] if order == 2 else times[order // 2])
            if any(
                times[0] - 8 * self.resolution < t < times[-1] + 8 * self.resolution for t in self.singular
            ):
                return None
            middles, places = (times[:-1] + times[1:]) / 2, range(1, order + 1)
            times = np.insert(times, places, middles)
            values = np.insert(values, places, self._sample(middles).values[:, entries] / size, axis=0)


def _merge(first: _Samples, second: _Samples) -> _Samples:
    times, order = np.unique(np.concatenate([first.times, second.times]), return_index=True)
    outcomes = first.outcomes + second.outcomes
    return _Samples(times, np.concatenate([first.values, second.values])[order], [outcomes[k] for k in order])
