"""The Cole-Hopf solution and its derivatives from weighted samples, with an estimate of their error."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.chunks import budget, chunks
from hjtorch._inputs.functions import Function, trainable_tensors
from hjtorch.pde._sampling.cost import Cost, half_square
from hjtorch.pde._sampling.gaussians import times, transposed
from hjtorch.pde._sampling.mixture import Mixture
from hjtorch.pde._sampling.normals import REPLICATES, Normals, random
from hjtorch.pde._sampling.plans import MOST_WORK, Plan, plans, sample_work
from hjtorch.pde._sampling.samples import Samples

# The error is this many standard errors. With 16 replicates, Student's distribution exceeds it once in 900.
_STANDARD_ERRORS = 4
# The fewest samples for a point, without annealing and with it.
_FEWEST, _FEWEST_ANNEALED = 2**13, 2**10
# Beyond these, no more samples are drawn for an accuracy that is only aimed at.
_FEW_SAMPLES, _LITTLE_WORK = 2**16, MOST_WORK // 128
# Whatever the tolerance, the integral itself must be known to this share, or its error is not to be trusted.
_LOOSEST = 0.25


class _Errors(NamedTuple):
    absolute: Tensor  # of each entry of the quantity
    rounding: Tensor  # [B], a bound on its rounding error
    relative: Tensor  # [B], the largest absolute error, as a share of the quantity's size
    integral: Tensor  # [B], the relative error of the integral


def sampled(
    initial: Function,
    eps: float,
    quantity: str,
    x: Tensor,
    t: Tensor,
    tolerances: tuple[float, float],
    seed: int,
    wells: Tensor,
) -> tuple[Tensor, ...]:
    """The quantity, its error and a bound [B] on its rounding error, for x [B, n] and t [B] > 0 in float64.

    The error is within the second tolerance, and within the first if that takes little work. `wells` [K, n]
    are those of the data that are already known.
    """
    cost, normals = Cost(initial, eps, x.detach(), (eps * t.detach()).sqrt()), Normals(seed, x)
    graph = torch.is_grad_enabled()
    parameters = trainable_tensors([initial], x[:2], "initial") if graph else []
    parts = []
    with torch.no_grad():
        for plan in plans(cost, normals, wells):
            if len(rows := plan.rows):
                estimator = _Estimator(cost[rows], plan, normals, quantity)
                errors = estimator.draw_enough(*tolerances)
                with torch.set_grad_enabled(graph):
                    result = estimator.result(x[rows], t[rows], parameters)
                parts.append((rows, result, errors.absolute, errors.rounding))
    rows, *columns = map(torch.cat, zip(*parts, strict=True))
    return tuple(column[rows.argsort()] for column in columns)


class _Estimator:
    """One quantity, at the points of one plan."""

    def __init__(self, cost: Cost, plan: Plan, normals: Normals, quantity: str) -> None:
        self.cost, self.plan, self.quantity, self.samples = cost, plan, quantity, Samples(cost, plan, normals)
        self.centre, self.t, self.dim = plan.proposal.centre, cost.width.square() / cost.eps, cost.x.shape[1]
        # Whether the data are nearly linear over the heat kernel, and by how much, up to 1, the log weights
        # vary far out in the tails. The latter is 0 if the proposal is exact, as it is for a quadratic.
        self.linear, self.inexact = torch.zeros_like(self.t), torch.ones_like(self.t)
        if isinstance(mixture := plan.proposal, Mixture) and mixture.components == 1 and not mixture.stages:
            count = max(2, min(256, budget(cost.x, iterative=True) // self.dim))
            z = random((count, self.dim), normals.generator("tails"))
            for at in chunks(cost.x, z.numel()):
                offsets = times(z, transposed(mixture.scale[at, 0]))
                self.linear[at] = (half_square(offsets - z).mean(1) < 0.02 * self.dim).double()
                far = cost[at].anywhere(mixture.mean[at] + 3 * offsets) - half_square(3 * z)
                self.inexact[at] = (far.amax(1) - far.amin(1)).nan_to_num(1).clamp_max(1)

    def draw_enough(self, aim: float, tolerance: float) -> _Errors:
        """Double each point's samples until its error is small enough."""
        stages, size = self.plan.proposal.stages, 2 * REPLICATES * self.plan.proposal.components
        work = size * sample_work(self.dim, self.plan.proposal.components, stages)
        start, stop = 0, 2 ** math.ceil(math.log2(max(8, (_FEWEST_ANNEALED if stages else _FEWEST) / size)))
        rows, most = torch.arange(len(self.t), device=self.t.device), MOST_WORK / work
        while True:
            self.samples.draw(rows, start, stop)
            errors = self._errors()
            excess = torch.maximum(errors.relative / tolerance, errors.integral / _LOOSEST).nan_to_num(
                torch.inf
            )
            cheap = stop * size < _FEW_SAMPLES and stop * work < _LITTLE_WORK
            unfinished = (excess > 1) | ((errors.relative > aim) & cheap)
            if len(rows := unfinished.nonzero()[:, 0]) == 0:
                return errors
            # The error falls at best as 1 / samples, and after annealing as the square root of that.
            if 2 * stop > most or excess.max() > 2 * (most / stop) ** (0.5 if stages else 1):
                raise self.cost[excess.argmax()[None]].refusal(
                    f"the sampled {self.quantity} must reach a tolerance of {tolerance:.3g}, but reaches "
                    f"only {excess.max() * tolerance:.2g} with {size * stop:,} samples, and would need over "
                    f"{size * max(stop, most):,.0f}. Pass a larger tolerance or eps."
                )
            start, stop = stop, 2 * stop

    def result(self, x: Tensor, t: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """The quantity, with a graph. x and t have the values for which the samples were drawn."""
        ratio, foot = t.detach() / t, self.centre - (x - x.detach()) / self.cost.width[:, None]
        totals = self.samples.totals(ratio, ratio[:, None] * foot - self.centre, parameters)
        return self._from_sums(self.quantity, totals[:, None], ratio[:, None], foot[:, None])[:, 0]

    def _from_sums(self, quantity: str, sums: Tensor, ratio: Tensor, foot: Tensor) -> Tensor:
        """A quantity [B, K] or [B, K, n] from K alternative sums [B, K, 2, n + 2].

        `ratio` [B, 1] is the samples' time over t. `foot` [B, 1, n] is the proposal's centre, seen from x.
        """
        eps, centre, t = self.cost.eps, self.centre[:, None], self.t[:, None] / ratio
        logs, means = (sums[..., 0] / sums[..., 1:, 0].detach()).log(), sums[..., 2:] / sums[..., :1]
        variances = sums[..., 1] / sums[..., 0] - means.square().sum(-1)
        # For nearly linear data, as at early times, both sets of sums have nearly the same error. That of the
        # second is known, and is subtracted. Otherwise a second derivative's error would grow as 1 / t.
        pull, linear = ratio[..., None] * foot - centre, self.linear[:, None]
        exact_log = pull.square().sum(-1) / (2 * ratio) - self.dim / 2 * ratio.log()
        log_total = logs[..., 0] - linear * (logs[..., 1] - exact_log)
        mean = means[:, :, 0] - linear[..., None] * (means[:, :, 1] + pull / ratio[..., None])
        variance = variances[..., 0] - linear * (variances[..., 1] - self.dim / ratio)
        if quantity == "value":
            action = (ratio * foot.square().sum(-1) - centre.square().sum(-1)) / 2
            return eps * (action - self.dim / 2 * ratio.log() - log_total - self.plan.level[:, None])
        momentum = -(foot + mean) * (self.cost.width[:, None] / t)[..., None]
        laplacian = (self.dim - ratio * variance) / t
        if quantity == "time_derivative":
            return (eps * laplacian - momentum.square().sum(-1)) / 2
        return momentum if quantity == "momentum" else laplacian

    def _jackknife(self, quantity: str) -> tuple[Tensor, Tensor]:
        """A quantity, and its error as the replicates show it."""
        total = self.samples.sums.sum(1, keepdim=True)
        sums, ratio = torch.cat([total, total - self.samples.sums], 1), torch.ones_like(self.t[:, None])
        results = self._from_sums(quantity, sums, ratio, self.centre[:, None])
        return results[:, 0], _STANDARD_ERRORS * math.sqrt(REPLICATES - 1) * results[:, 1:].std(
            1, correction=0
        )

    def _errors(self) -> _Errors:
        eps, rate, root = self.cost.eps, self.cost.eps / self.t, math.sqrt(self.dim)
        at_centre, distance = self.cost.anywhere(self.centre).nan_to_num(posinf=0), self.centre.norm(dim=1)
        # The part of the integral that no sample has reached is about as heavy as the heaviest sample.
        # The more that sample exceeds the mean, the longer the weights' tail, and the larger the allowance.
        heaviest = self.samples.heaviest / self.samples.sums[:, :, 0, 0].sum(1)
        allowance = 2 + (heaviest * self.samples.sums[:, :, 1, 0].sum(1)).clamp_min(1).log()
        unseen = allowance * self.inexact * heaviest + self.plan.missing
        value, value_error = self._jackknife("value")
        value_error += eps * unseen
        if self.quantity == "value":
            # The size of S would depend on a constant in J, so take S less J at the foot.
            unit, error = torch.full_like(rate, eps), value_error
            size = (value - eps * at_centre).abs() + eps * distance**2 / 2
        else:
            # That part lies about 4 standard deviations out, in one direction, which moves each moment.
            reach = 4 * (1 - self.t * self._jackknife("laplacian")[0] / self.dim).abs().sqrt()
            second = reach**2 * (1 + root / 3)
            unit, effect = {
                "momentum": (rate.sqrt(), reach),
                "laplacian": (root / self.t, second / root),
                "time_derivative": (root * rate, (second / 2 + reach * distance) / root),
            }[self.quantity]
            result, error = self._jackknife(self.quantity)
            error += (unseen * effect * unit).view(-1, *[1] * (error.ndim - 1))
            size = result.abs().view(len(result), -1).amax(1)
        terms = at_centre.abs() + distance * (distance + self.cost.x.norm(dim=1) / self.cost.width) + self.dim
        rounding = 1e-14 * terms * unit
        relative = (error.view(len(error), -1).amax(1) - rounding) / (unit + size)
        return _Errors(error, rounding, relative, value_error / eps)
