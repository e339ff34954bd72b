"""neurons="auto": choosing the size of the net by its error on held-out samples."""

import math

import torch
from torch import Tensor

from hjtorch.fitting._averaging import average, has_sharp_kinks
from hjtorch.fitting._samples import Net, Samples
from hjtorch.fitting._search import Search
from hjtorch.fitting._smooth_descent import residuals
from hjtorch.fitting._stages import converge, growing_sizes, solve

FOLDS = 5
_ENOUGH_HELD_OUT = 1000  # The size is chosen on as few folds as together hold out this many samples.
_MAX_NEURONS = 256


class _Fold:
    """Nets of growing size, fitted to all but one of the `FOLDS` equal parts of the samples."""

    def __init__(self, search: Search, index: int, eps: float | None) -> None:
        data = search.data
        start, stop = (len(data) * i // FOLDS for i in (index, index + 1))
        rows = torch.arange(stop, len(data) + start, device=data.rows.device) % len(data)
        self.held_out, self.search, self.eps = data[start:stop], search.on(data[rows]), eps
        self.nets: dict[int, Net] = {}

    def net(self, size: int) -> Net:
        """The net with at most `size` neurons. It is grown from the smaller ones."""
        for limit in growing_sizes(size):
            if limit not in self.nets:
                # A smooth net starts from max-plus neurons, since one neuron gives no value for eps.
                start = self.nets[max(self.nets)] if limit > 2 else None
                eps = self.eps if limit > 1 else None
                self.search, self.nets[limit] = solve(self.search, limit, eps, start, patience=0)
        return self.nets[size]

    def errors(self, net: Net) -> Tensor:
        """The weighted squared errors on the held-out samples."""
        return self.held_out.weights * residuals(self.held_out, net.neurons, net.eps).square()


def _held_out_errors(folds: list[_Fold]) -> dict[int, Tensor]:
    """The errors for growing sizes, until two in a row are no better than an earlier one.

    Small nets are cheap and their errors vary most, so below 9 neurons it takes three in a row.
    """
    data = folds[0].search.data
    errors, least, failures = {}, math.inf, 0
    for size in growing_sizes(max(1, min(_MAX_NEURONS, 3 * data.equations // (4 * data.rank)))):
        errors[size] = torch.cat([fold.errors(fold.net(size)) for fold in folds])
        loss = float(errors[size].mean())
        least, failures = (loss, 0) if loss < least else (least, failures + 1)
        if failures >= (3 if size < 9 else 2) or all(fold.search.exact(fold.net(size)) for fold in folds):
            break
    return errors


def _evidence_of_curvature(data: Samples) -> float:
    """The t statistic of |z|^2 in a regression on it and z. It finds gentle curvature that no kink shows."""
    rows = torch.column_stack([data.rows, data.z.square().sum(1)]) * data.weights.sqrt()[:, None]
    z, rest = rows[:, :-2], rows[:, -2:]
    values, bowl = (rest - z @ (torch.linalg.pinv(z.T @ z, rtol=1e-12, hermitian=True) @ (z.T @ rest))).T
    correlation = float(values @ bowl / ((values.norm() + 1e-6) * (bowl.norm() + 1e-6)))
    return correlation * math.sqrt(max(0, len(data) - data.rank - 1) / max(1e-12, 1 - correlation**2))


def solve_auto(search: Search, eps: float | None, may_average: bool) -> tuple[Search, Net, dict[int, float]]:
    """As `solve`, but for the size that predicts best. Also gives the held-out loss for each size."""
    data = search.data
    count = min(FOLDS, math.ceil(FOLDS * _ENOUGH_HELD_OUT / len(data)))
    folds = [_Fold(search, index, eps) for index in range(count)]
    errors = _held_out_errors(folds)
    losses = {size: float(each.mean()) for size, each in errors.items()}
    size = min(list(losses)[1:] or [1], key=losses.__getitem__)
    nets = [fold.net(size) for fold in folds]
    start = min(nets, key=lambda net: float(data.weights @ residuals(data, net.neurons, net.eps).square()))
    search = search.on(data.with_gradient_scale(folds[0].search.data.gradient_scale))
    search, net = solve(search, size, eps, start if start.size > 1 else None, patience=4)
    net = converge(search, net)

    # Held-out errors alone are too noisy to tell whether the function is affine. So the net is replaced by an
    # affine function unless a test for kinks or a test for curvature passes on all samples. On an affine
    # function, each test passes by chance in about 1 fit of 100, or fewer.
    likelihood_ratio = search.data.equations * search.gain(converge(search, search.begin(1)), net)
    has_kinks = likelihood_ratio > (4.5 if losses[size] < losses[1] else 8) * data.rank
    if not (search.exact(net) or has_kinks or _evidence_of_curvature(data) > 2.6):
        net = solve(search, 1, eps, None, patience=0)[1]
    elif may_average and size <= _MAX_NEURONS // 2 and not has_sharp_kinks(search, net):
        # Averaging lowers the variance, so the mean gains from nets that are too large on their own.
        sizes = [each for each in losses if each >= size][:2]
        every = folds + [_Fold(search, index, eps) for index in range(count, FOLDS)]
        net = average(search, [fold.net(each) for fold in every for each in sizes])
        errors.setdefault(net.size, errors[size])
    if net.size not in errors:
        smaller = [fold.search.contract(fold.net(size), net.size) for fold in folds]
        errors[net.size] = torch.cat([fold.errors(each) for fold, each in zip(folds, smaller, strict=True)])
    weight = sum(fold.held_out.weights.sum() for fold in folds)
    return search, net, {size: float(errors[size].sum() / weight) for size in sorted(errors)}
