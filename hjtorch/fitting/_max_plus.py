"""Local descent for max-plus nets.

The cell of a neuron is the set of samples where it wins. While no sample changes its cell the problem is
linear and separable, so the Gauss-Newton step is one small least-squares problem for each cell.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.fitting._samples import Net, Samples, stable_order
from hjtorch.functional import max_plus


def cell_moments(rows: Tensor, weights: Tensor, cell: Tensor, cells: int) -> Tensor:
    """The sum of weight * outer(row, row) in each cell, [cells, k, k].

    Rows are sorted into equal blocks, each within one cell, for one batched product. That takes N k^2
    operations however unequal the cells are, and uses no atomic additions, so it is repeatable on any device.
    """
    count, width = rows.shape
    if count * cells * width < 80_000:
        shares = weights.new_zeros(cells, count).scatter_(0, cell[None], weights[None])
        return (shares[:, None] * rows.T) @ rows
    length = max(8, count // (4 * cells))
    sizes = cell.bincount(minlength=cells)
    blocks = (sizes + (length - 1)) // length
    order = stable_order(cell.to(torch.int16 if cells < 2**15 else torch.int32))
    padding = blocks * length - sizes
    slots = (padding.cumsum(0) - padding).index_select(0, cell.index_select(0, order))
    slots += torch.arange(count, device=rows.device)
    source = order.new_zeros(int(blocks.sum()) * length).scatter_(0, slots, order)
    scale = weights.new_zeros(source.shape).scatter_(0, slots, weights.index_select(0, order))
    packed = rows.index_select(0, source).view(-1, length, width)
    products = (packed * scale.view(-1, length, 1)).mT @ packed
    return torch.segment_reduce(products, "sum", lengths=blocks, unsafe=True)


def lift(planes: Tensor) -> tuple[Tensor, Tensor]:
    """The p and gamma whose scores are prediction minus value, so that `rows` goes to a kernel as it lies."""
    return torch.nn.functional.pad(planes, (0, 1), value=-1.0), planes.new_zeros(len(planes))


def winners(data: Samples, planes: Tensor) -> tuple[Tensor, Tensor]:
    """The residual and the cell of each sample."""
    excess, cell = max_plus(data.rows, *lift(planes), return_indices=True)
    return excess.neg_(), cell


def tangent_errors(data: Samples, planes: Tensor) -> Tensor:
    """[N, m]: the squared distance of each neuron from each sample's value and gradient."""
    assert data.gradients is not None
    slopes = torch.cdist(data.gradients, planes @ data.slopes, compute_mode="donot_use_mm_for_euclid_dist")
    return slopes.square() + (data.z @ planes.T - data.values[:, None]).square()


def nearest_tangents(data: Samples, planes: Tensor) -> tuple[Tensor, Tensor]:
    """The least of each sample's `tangent_errors`, and its neuron."""
    parts = [tangent_errors(data[part], planes).min(1) for part in data.chunks(len(planes))]
    errors, cell = map(torch.cat, zip(*parts, strict=True))
    return errors, cell


class _State(NamedTuple):
    net: Net
    cell: Tensor
    errors: Tensor  # [N], weighted squares of the residuals
    nearest: Tensor | None


def _evaluate(data: Samples, planes: Tensor) -> _State:
    residual, cell = winners(data, planes)
    errors = data.weights * residual.square()
    loss, nearest = errors.mean(), None
    if data.gradients is not None:
        # The winner's gradient jumps at a border, so a gradient is matched by the nearest neuron instead.
        distance, nearest = nearest_tangents(data, planes)
        loss = loss + data.weights @ distance / len(data)
    return _State(Net(planes, 0.0, float(loss), residual), cell, errors, nearest)


def _system(data: Samples, state: _State, moments: Tensor) -> tuple[Tensor, Tensor]:
    size, d = state.net.planes.shape
    gram, target = moments[:, :d, :d], moments[:, :d, d:]
    if data.gradients is not None and state.nearest is not None:
        joint = cell_moments(torch.cat([data.rows, data.gradients], 1), data.weights, state.nearest, size)
        gram = gram + joint[:, :d, :d] + joint[:, d - 1, d - 1, None, None] * (data.slopes @ data.slopes.T)
        target = target + joint[:, :d, d : d + 1] + data.slopes @ joint[:, d + 1 :, d - 1 : d]
    return gram, target - gram @ state.net.planes[..., None]


def _harm(state: _State, trial: _State) -> Tensor:
    """How much each neuron raised the errors of samples by taking them, or by leaving them."""
    moved = (trial.cell != state.cell).nonzero()[:, 0]
    culprit = trial.cell.where(trial.net.residual < 0, state.cell).index_select(0, moved)
    change = (trial.errors - state.errors).index_select(0, moved)
    return change.new_zeros(state.net.size).index_put_((culprit,), change, accumulate=True)


def _moved(data: Samples, moments: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """The moments of the cells `after`, from those of `before` where that is less work."""
    if data.rows.numel() > 10_000 and 3 * len(moved := (after != before).nonzero()[:, 0]) < len(data):
        weights, cells = data.weights[moved], torch.cat([after[moved], before[moved]])
        rows = data.rows.index_select(0, moved.repeat(2))
        return moments + cell_moments(rows, torch.cat([weights, -weights]), cells, len(moments))
    return cell_moments(data.rows, data.weights, after, len(moments))


def descend(data: Samples, planes: Tensor, steps: int, tolerance: float) -> Net:
    """Levenberg-Marquardt, until a step gains less than the fraction `tolerance` of the loss.

    Each neuron has its own damping, since the usual failure is that one small cell extrapolates wildly.
    """
    size, d = planes.shape
    state = _evaluate(data, planes)
    if state.net.loss < 1e-4 * data.floor:
        return state.net
    moments = cell_moments(data.rows, data.weights, state.cell, size)
    damping = planes.new_zeros(size)
    identity = torch.eye(d).to(planes)
    failures = taken = 0
    while taken < steps:
        net, taken = state.net, taken + 1
        gram, pull = _system(data, state, moments)
        ridge = damping + (net.loss + 1e-13 * len(data))
        step = torch.linalg.solve_ex(gram + ridge[:, None, None] * identity, pull)[0]
        promise = (step * pull).sum((1, 2))
        if promise.sum() < tolerance * len(data) * net.loss:
            break
        trial = _evaluate(data, net.planes + step[..., 0])
        if trial.net.loss < 0.7 * net.loss:
            damping = damping / 4
        else:
            stiffness = promise / step.square().sum((1, 2)).clamp(min=1e-300)
            guilty = _harm(state, trial) > promise / 2
            if not trial.net.loss < net.loss:
                failures += 1
                if failures == 4:
                    break
                damping = torch.where(guilty | ~guilty.any(), 2 * damping + 2 * stiffness, damping)
                continue
            damping = torch.where(guilty, damping + stiffness, damping / 4)
        before, state, failures = state.cell, trial, 0
        if state.net.loss < 1e-4 * data.floor:
            break
        moments = _moved(data, moments, before, state.cell)
    return state.net._replace(steps=taken)


def normal_equations(data: Samples, planes: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix [m, d, d] and the right side [m, d, 1] for the step of each neuron."""
    state = _evaluate(data, planes)
    return _system(data, state, cell_moments(data.rows, data.weights, state.cell, len(planes)))
