"""From a layer to its equation: the conjugate of its initial data, and its Hamiltonian."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hjtorch._inputs.points import check_floating, in_float64
from hjtorch.nn import MaxPlusHJ
from hjtorch.pde._neurons import Neurons, to_numpy
from hjtorch.pde._programs import blocks, minimise, nearest


class Mixtures(NamedTuple):
    """For each of B momenta, the k neurons whose mixture gives J* or H there."""

    inside: np.ndarray  # [B], whether it is in the hull of the p_i
    neurons: np.ndarray  # [B, k], indices into the layer
    weights: np.ndarray  # [B, k]
    slopes: np.ndarray  # [B, n], a gradient of J* or H


def mixtures(neurons: Neurons, p: np.ndarray, time: int | None = None) -> Mixtures:
    """Minimise the mixture's gamma and then, if `time` is given, its theta for that time variable."""
    width = min(len(neurons), neurons.p.shape[1] + 1)
    index, weights = np.zeros((len(p), width), dtype=int), np.zeros((len(p), width))
    inside, slopes = np.zeros(len(p), dtype=bool), np.zeros(p.shape)
    for block in blocks(np.flatnonzero(np.isfinite(p).all(1)), len(neurons), "Evaluating"):
        targets, off_span = neurons.scale(p[block])
        allowed = np.ones((len(block), len(neurons)), dtype=bool)
        distance, start = nearest(neurons.p, targets, allowed)
        reached = np.maximum(distance, off_span) <= neurons.resolution
        block, start, allowed = block[reached], start[reached], allowed[reached]
        # Aiming at the point that was reached keeps a momentum on the boundary feasible.
        best = minimise(neurons.p, neurons.gamma, start @ neurons.p, allowed, start > 0)
        if time is not None:
            blur = 1 + np.abs(neurons.gamma) + np.abs(best.slopes) @ (1 + np.abs(neurons.p)).T
            used = best.weights > 0
            face = used | (best.reduced_costs <= neurons.resolution * blur)
            best = minimise(neurons.p, neurons.theta[:, time], best.weights @ neurons.p, face, used)
        support = np.argpartition(-best.weights, width - 1, axis=1)[:, :width]
        inside[block], index[block] = True, support
        weights[block] = np.take_along_axis(best.weights, support, axis=1)
        slopes[block] = neurons.unscale_slopes(best.slopes, time)
    return Mixtures(inside, neurons.index[index], weights, slopes)


def conjugate(layer: MaxPlusHJ, p: Tensor) -> Tensor:
    """The Legendre transform J* of the layer's initial data J = layer(., 0).

    J*(p) = min {sum_i a_i gamma_i : a in the simplex, sum_i a_i p_i = p}, and +inf outside the hull of the
    p_i. Shapes: p [..., n] -> [...]. Differentiable in p and in the layer's parameters.

    >>> layer = MaxPlusHJ.from_parameters(p=torch.tensor([[-1.0], [1.0]]), gamma=torch.tensor([0.0, 2.0]))
    >>> conjugate(layer, torch.tensor([[0.5], [3.0]])).tolist()
    [1.5, inf]
    """
    return _interpolate(layer, Neurons(layer), p, None)


def hamiltonian(layer: MaxPlusHJ, p: Tensor) -> Tensor:
    """The smallest Hamiltonian H whose equation f_t + H(grad f) = 0 the layer solves, given (A1)-(A3).

    H(p) = min sum_i a_i theta_i over the weights a that attain J*(p), and +inf outside the hull of the p_i.
    Shapes: p [..., n] -> [...], or [..., N] for a layer with N times. Differentiable like `conjugate`.

    >>> p, theta = torch.tensor([[-1.0], [1.0]]), torch.tensor([1.0, 3.0])
    >>> layer = MaxPlusHJ.from_parameters(p=p, gamma=torch.zeros(2), theta=theta)
    >>> hamiltonian(layer, torch.zeros(1)).item()
    2.0
    """
    neurons = Neurons(layer)
    values = [_interpolate(layer, neurons, p, time) for time in range(neurons.theta.shape[1])]
    return values[0] if layer.theta.ndim == 1 else torch.stack(values, -1)


def _interpolate(layer: MaxPlusHJ, neurons: Neurons, p: Tensor, time: int | None) -> Tensor:
    dim = layer.p.shape[1]
    check_floating(p, "p")
    if p.shape[-1:] != (dim,):
        raise ValueError(f"p must have shape [..., {dim}] to match the layer, got {tuple(p.shape)}.")
    corners = in_float64(layer.p)
    flat = in_float64(p.reshape(-1, dim)).to(corners)
    found = mixtures(neurons, to_numpy(flat), time)
    inside, index, weights, slopes = (torch.as_tensor(part, device=corners.device) for part in found)
    heights = layer.gamma if time is None else layer.theta.reshape(len(layer.p), -1)[:, time]
    # The program's Lagrangian has the derivatives of its optimal value.
    mixed = torch.nn.functional.embedding_bag(index, corners, per_sample_weights=weights, mode="sum")
    tilt = (slopes * (flat.where(inside[:, None], 0) - mixed)).sum(1)
    values = (weights * in_float64(heights)[index]).sum(1) + (tilt - tilt.detach())
    values = values.where(inside, torch.inf).where(~flat.isnan().any(1), torch.nan)
    return values.to(torch.promote_types(p.dtype, layer.p.dtype)).to(layer.p.device).reshape(p.shape[:-1])
