"""Local descent for log-sum-exp nets, by Levenberg-Marquardt. The loss and its gradient use the fused op."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from hjtorch._inputs.chunks import map_chunks
from hjtorch.fitting._gauss_newton import MAX_CG, GaussNewton, softmax
from hjtorch.fitting._max_plus_descent import error_parameters, winners, within_bounds
from hjtorch.fitting._samples import Net, Samples
from hjtorch.functional import log_sum_exp, max_plus


def residuals(data: Samples, neurons: Tensor, eps: float) -> Tensor:
    """Value minus prediction. An eps of 0 means max-plus."""
    return -log_sum_exp(data.rows, *error_parameters(neurons), eps=eps) if eps else winners(data, neurons)[0]


def tangent_planes(z: Tensor, net: Net) -> Tensor:
    """[N, d]: the net's tangent plane at each z, in the form of a neuron."""
    gamma = net.neurons.new_zeros(net.size)
    if not net.eps:
        return net.neurons[max_plus(z, net.neurons, gamma, return_indices=True)[1]]
    planes = map_chunks(lambda z: softmax(z @ net.neurons.T, net.eps) @ net.neurons, z, width=net.size)
    planes[:, -1] += log_sum_exp(z, net.neurons, gamma, eps=net.eps) - (planes * z).sum(1)
    return planes


def _evaluate(
    data: Samples, neurons: Tensor, eps: float, learn_eps: bool
) -> tuple[Net, Callable[[], Tensor]]:
    """The net, and a function that gives the gradient of half its sum of squares, shaped like a step."""
    with torch.enable_grad():
        step = neurons.new_zeros(neurons.numel() + 1, requires_grad=True)
        neurons = neurons + step[:-1].view_as(neurons)
        if data.viscous:
            neurons = data.viscous.project(neurons)
        rows = data.rows.detach().requires_grad_(data.gradients is not None)
        error = log_sum_exp(rows, *error_parameters(neurons), eps=eps * step[-1].exp() if learn_eps else eps)
        squares = error.square()
        if data.gradients is not None:
            (by_rows,) = torch.autograd.grad(error.sum(), rows, create_graph=True)
            squares = squares + (by_rows[:, :-1] @ data.to_gradient - data.gradients).square().sum(1)
        total = data.weights @ squares
    net = Net(neurons.detach(), eps, total.item() / len(data), -error.detach())
    return net, lambda: torch.autograd.grad(total, step)[0] / 2


def _step(
    data: Samples, neurons: Tensor, matrix: GaussNewton, right: Tensor, ridge: float
) -> tuple[Tensor, float, int]:
    """As `GaussNewton.solve`, but within the bounds. This is a projected Newton step.

    A coefficient stays at a bound that the gradient pushes it against. One that the step takes past a bound
    is fixed there, and the step of the others is solved for again.
    """
    if data.bounds is None:
        return matrix.solve(right, ridge)
    lower, upper = (data.bounds[:, None] - neurons).flatten(1)
    lower, upper = pad(lower, (0, 1), value=-math.inf), pad(upper, (0, 1), value=math.inf)
    free = ((lower < -1e-12) | (right > 0)) & ((upper > 1e-12) | (right < 0))
    step, rest = torch.zeros_like(right), right
    for _ in range(4):
        change, _, iterations = matrix.solve(rest, ridge, free)
        unbounded = step + change
        step = unbounded.clamp(lower, upper)
        rest = right - matrix.product(step) - ridge * step
        if torch.equal(step, unbounded):
            break
        free &= step == unbounded
    return step, float(step @ (right + rest)), iterations


def descend(
    data: Samples,
    neurons: Tensor,
    eps: float,
    learn_eps: bool,
    steps: int,
    tolerance: float,
    decay: float = 0.0,
) -> Net:
    """Descend until three steps together gain less than the fraction `tolerance` of the loss.

    The squares of the slopes are added to the sum of squares. Their factor is `decay`, plus that of a
    Gaussian prior as wide as a typical neuron's slope. Without the prior, a rarely active neuron fits noise
    with slopes that give huge errors away from the samples. It is weighted by the loss, so it vanishes on
    exact data.
    """
    net, gradient = _evaluate(data, within_bounds(data, neurons), eps, learn_eps)
    unknowns = neurons.numel()
    dense = unknowns <= 100
    damping, gains = 1.0, [math.inf] * 3
    while net.steps < steps and net.loss > 1e-2 * data.rounding_loss and sum(gains[-3:]) > tolerance:
        slopes = pad(net.neurons[:, :-1], (0, 1))
        typical = float(slopes.square().sum(1).median()) / max(1, data.rank - 1)
        penalty, total = decay + net.loss / max(typical, 0.25), net.loss * len(data)
        matrix = GaussNewton(data, net, learn_eps, dense)
        right = -gradient() - penalty * matrix.pull_back(pad(slopes.flatten(), (0, 1)))
        for _ in range(8):
            ridge = damping * net.loss + penalty + 1e-15 * len(data)
            step, predicted, iterations = _step(data, net.neurons, matrix, right, ridge)
            moved = net.neurons + step[:-1].view_as(neurons)
            moved = moved if data.bounds is None else moved.clamp(*data.bounds)
            squared_length, log_eps = torch.stack([step @ step, step[-1].clamp(-1.5, 1.5)]).tolist()
            predicted += ridge * squared_length
            if 0 <= predicted <= tolerance / 10 * total and damping <= 1:
                return net
            trial, trial_gradient = _evaluate(data, moved, net.eps * math.exp(log_eps), learn_eps)
            growth = float((trial.neurons[:, :-1].square() - slopes[:, :-1].square()).sum())
            gain = total - trial.loss * len(data) - penalty * growth
            if gain > 0 and predicted > 0:
                damping *= max(0.2, 1 - (2 * min(gain / predicted, 1) - 1) ** 3)
                net, gradient = trial._replace(steps=net.steps + 1), trial_gradient
                gains.append(gain / total)
                break
            damping = max(4 * damping, 0.3 * predicted / max(squared_length, 1e-300) / net.loss)
        else:
            break
        # If CG did not converge, factor the whole matrix, unless that costs more than a few runs of CG.
        dense |= iterations == MAX_CG and unknowns**2 <= 20 * max(len(data), 5000) and not decay
    return net
