"""Local descent for max-plus nets.

The cell of a neuron is the set of samples where it wins. While no sample changes its cell the problem is
linear and separable, so the Gauss-Newton step is one small least-squares problem for each cell.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch.fitting._bounds import bounded_solve, nearest_within
from hjtorch.fitting._samples import Net, Samples, identity, stable_order
from hjtorch.functional import max_plus


def cell_moments(rows: Tensor, weights: Tensor, cell: Tensor, cells: int) -> Tensor:
    """The sum of weight * outer(row, row) in each cell, [cells, k, k].

    The rows are sorted by cell and cut into blocks of equal length, for one batched product. The last block
    of a cell is padded with rows of weight 0. That takes N k^2 operations however unequal the cells are, and
    uses no atomic additions, so the result is repeatable on any device.
    """
    count, width = rows.shape
    if count * cells * width < 80_000:
        masked = weights.new_zeros(cells, count).scatter_(0, cell[None], weights[None])
        return (masked[:, None] * rows.T) @ rows
    length = max(8, count // (6 * cells))
    order = stable_order(cell.to(torch.int16 if cells < 2**15 else torch.int32))
    ordered = cell.index_select(0, order)
    sizes = torch.searchsorted(ordered, torch.arange(cells + 1, device=rows.device)).diff()
    blocks = (sizes + (length - 1)) // length
    padding = blocks * length - sizes
    slots = (padding.cumsum(0) - padding).index_select(0, ordered)
    slots += torch.arange(count, device=rows.device)
    # Allocate for the worst case, so that no count is read back from a GPU. The last cell gets the surplus.
    total = count // length + cells
    blocks[-1:] += total - blocks.sum()
    source = order.new_zeros(total * length).scatter_(0, slots, order)
    scale = weights.new_zeros(source.shape).scatter_(0, slots, weights.index_select(0, order))
    packed = rows.index_select(0, source).view(-1, length, width)
    products = (packed * scale.view(-1, length, 1)).mT @ packed
    return torch.segment_reduce(products, "sum", lengths=blocks, unsafe=True)


def error_parameters(neurons: Tensor) -> tuple[Tensor, Tensor]:
    """The p and gamma of a layer that maps `Samples.rows` to prediction - value. So z needs no copy."""
    return torch.nn.functional.pad(neurons, (0, 1), value=-1.0), neurons.new_zeros(len(neurons))


def winners(data: Samples, neurons: Tensor) -> tuple[Tensor, Tensor]:
    """The residual and the winner of each sample."""
    error, cell = max_plus(data.rows, *error_parameters(neurons), return_indices=True)
    return error.neg_(), cell


def tangent_errors(rows: Tensor, gradients: Tensor, neurons: Tensor, momenta: Tensor) -> Tensor:
    """[N, m]: the squared distance of each neuron's score and momentum from each value and gradient."""
    distances = torch.cdist(gradients, momenta, compute_mode="donot_use_mm_for_euclid_dist")
    return distances.square() + (rows[:, :-1] @ neurons.T - rows[:, -1:]).square()


def nearest_tangents(data: Samples, neurons: Tensor) -> tuple[Tensor, Tensor]:
    """The least of each sample's `tangent_errors`, and the neuron that has it."""
    assert data.gradients is not None
    momenta = neurons @ data.to_gradient

    def nearest(rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        return tangent_errors(rows, gradients, neurons, momenta).min(1)

    return map_chunks(nearest, data.rows, data.gradients, width=len(neurons))


class _State(NamedTuple):
    net: Net
    cell: Tensor  # [N], the winners
    errors: Tensor  # [N], the weighted squares of the residuals
    nearest: Tensor | None  # [N], with gradients: the neurons of `nearest_tangents`


def _evaluate(data: Samples, neurons: Tensor) -> _State:
    residual, cell = winners(data, neurons)
    errors = data.weights * residual.square()
    loss, nearest = errors.mean(), None
    if data.gradients is not None:
        # The winner's gradient jumps at a border, so a gradient is matched by the nearest neuron instead.
        distance, nearest = nearest_tangents(data, neurons)
        loss = loss + data.weights @ distance / len(data)
    return _State(Net(neurons, 0.0, float(loss), residual), cell, errors, nearest)


def _system(data: Samples, state: _State, moments: Tensor) -> tuple[Tensor, Tensor]:
    """`normal_equations`, from the `cell_moments` of the rows."""
    size, d = state.net.neurons.shape
    gram, target = moments[:, :d, :d], moments[:, :d, d:]
    if data.gradients is not None and state.nearest is not None:
        joint = cell_moments(torch.cat([data.rows, data.gradients], 1), data.weights, state.nearest, size)
        mass = joint[:, d - 1, d - 1, None, None]
        gram = gram + joint[:, :d, :d] + mass * (data.to_gradient @ data.to_gradient.T)
        target = target + joint[:, :d, d : d + 1] + data.to_gradient @ joint[:, d + 1 :, d - 1 : d]
    return gram, target - gram @ state.net.neurons[..., None]


def normal_equations(data: Samples, neurons: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix [m, d, d] and the right side [m, d, 1] for the step of each neuron."""
    state = _evaluate(data, neurons)
    return _system(data, state, cell_moments(data.rows, data.weights, state.cell, len(neurons)))


def _added_errors(state: _State, trial: _State, moved: Tensor) -> Tensor:
    """[m]: how much each neuron raised the errors of the samples that changed their cell.

    A prediction that is now too high is put down to the new winner, and one that is too low to the old.
    """
    cause = trial.cell.where(trial.net.residual < 0, state.cell).index_select(0, moved)
    change = (trial.errors - state.errors).index_select(0, moved)
    return change.new_zeros(state.net.size).index_put_((cause,), change, accumulate=True)


def _updated_moments(data: Samples, moments: Tensor, before: Tensor, after: Tensor, moved: Tensor) -> Tensor:
    """The moments of the cells `after`. If few samples moved, those of the cells `before` are updated."""
    if data.rows.numel() > 10_000 and 3 * len(moved) < len(data):
        weights, cells = data.weights[moved], torch.cat([after[moved], before[moved]])
        rows = data.rows.index_select(0, moved.repeat(2))
        return moments + cell_moments(rows, torch.cat([weights, -weights]), cells, len(moments))
    return cell_moments(data.rows, data.weights, after, len(moments))


def within_bounds(data: Samples, neurons: Tensor) -> Tensor:
    """Bring the neurons within the bounds, changing their scores on their own cells as little as possible."""
    if data.bounds is None or torch.equal(neurons, neurons.clamp(*data.bounds)):
        return neurons
    gram = cell_moments(data.z, data.weights, winners(data, neurons)[1], len(neurons))
    return nearest_within(gram + 1e-6 * identity(neurons.shape[1], gram), neurons, *data.bounds)


def _step(data: Samples, neurons: Tensor, matrix: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """The neurons after a step, and each one's gain in the sum of squares if no sample changes its cell."""
    if data.bounds is None:
        step = torch.linalg.solve_ex(matrix, right)[0]
        return neurons + step[..., 0], (step * right).sum((1, 2))
    step = bounded_solve(matrix, right[..., 0], *(data.bounds[:, None] - neurons))[..., None]
    return (neurons + step[..., 0]).clamp(*data.bounds), (step * (2 * right - matrix @ step)).sum((1, 2))


def descend(data: Samples, neurons: Tensor, steps: int, tolerance: float) -> Net:
    """Levenberg-Marquardt, until a step would gain less than the fraction `tolerance` of the loss.

    Each neuron has its own damping, since a step usually fails because one neuron with a small cell moves
    far and takes the samples of others.
    """
    size, d = neurons.shape
    state, exact = _evaluate(data, within_bounds(data, neurons)), 1e-4 * data.rounding_loss
    if state.net.loss < exact:
        return state.net
    moments = cell_moments(data.rows, data.weights, state.cell, size)
    damping, eye = neurons.new_zeros(size), identity(d, neurons)
    failures = taken = 0
    while taken < steps:
        net, taken = state.net, taken + 1
        gram, right = _system(data, state, moments)
        ridge = damping + (net.loss + 1e-13 * len(data))
        neurons, predicted = _step(data, net.neurons, gram + ridge[:, None, None] * eye, right)
        if predicted.sum() < tolerance * len(data) * net.loss:
            break
        trial = _evaluate(data, neurons)
        if trial.net.loss < exact:
            state = trial
            break
        moved = (trial.cell != state.cell).nonzero()[:, 0]
        if trial.net.loss < 0.7 * net.loss:
            damping = damping / 4
        else:
            curvature = predicted / (neurons - net.neurons).square().sum(1).clamp(min=1e-300)
            overshot = _added_errors(state, trial, moved) > predicted / 2
            if not trial.net.loss < net.loss:
                failures += 1
                if failures == 4:
                    break
                damping = torch.where(overshot | ~overshot.any(), 2 * damping + 2 * curvature, damping)
                continue
            damping = torch.where(overshot, damping + curvature, damping / 4)
        moments = _updated_moments(data, moments, state.cell, trial.cell, moved)
        state, failures = trial, 0
    return state.net._replace(steps=taken)
