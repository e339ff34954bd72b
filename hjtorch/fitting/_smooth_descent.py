"""Local descent for log-sum-exp nets, by Levenberg-Marquardt. The loss and its gradient use the fused op."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hjtorch.fitting._gauss_newton import MAX_CG, GaussNewton
from hjtorch.fitting._max_plus_descent import error_parameters, winners
from hjtorch.fitting._samples import Net, Samples
from hjtorch.functional import log_sum_exp


def residuals(data: Samples, neurons: Tensor, eps: float) -> Tensor:
    """Value minus prediction. An eps of 0 means max-plus."""
    return -log_sum_exp(data.rows, *error_parameters(neurons), eps=eps) if eps else winners(data, neurons)[0]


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
    net, gradient = _evaluate(data, neurons, eps, learn_eps)
    unknowns = neurons.numel()
    dense = unknowns <= 100
    damping, gains = 1.0, [math.inf] * 3
    while net.steps < steps and net.loss > 1e-2 * data.rounding_loss and sum(gains[-3:]) > tolerance:
        slopes = torch.nn.functional.pad(net.neurons[:, :-1], (0, 1))
        typical = float(slopes.square().sum(1).median()) / max(1, data.rank - 1)
        penalty, total = decay + net.loss / max(typical, 0.25), net.loss * len(data)
        matrix = GaussNewton(data, net, learn_eps, dense)
        right = -gradient() - penalty * matrix.pull_back(torch.nn.functional.pad(slopes.flatten(), (0, 1)))
        for _ in range(8):
            ridge = damping * net.loss + penalty + 1e-15 * len(data)
            step, predicted, iterations = matrix.solve(right, ridge)
            moved = net.neurons + step[:-1].view_as(neurons)
            squared_length, log_eps = torch.stack([step @ step, step[-1].clamp(-1.5, 1.5)]).tolist()
            predicted += ridge * squared_length
            if predicted <= tolerance / 10 * total and damping <= 1:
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
