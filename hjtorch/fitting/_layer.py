"""From the net that the search found to the user's layer, and which of its neurons the samples determine."""

import math

import torch
from torch import Tensor

from hjtorch._inputs.chunks import chunks
from hjtorch.fitting._arguments import Inputs
from hjtorch.fitting._concave import ConvexLayer
from hjtorch.fitting._gauss_newton import softmax
from hjtorch.fitting._max_plus_descent import normal_equations, winners
from hjtorch.fitting._samples import Coordinates, Net, Samples
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ, ViscousHJ


def unidentified(data: Samples, net: Net) -> Tensor:
    """A mask of the neurons with no more equations than unknowns, or whose samples span too little."""
    per_sample = data.equations / len(data)
    if net.size == 1:
        return net.neurons.new_zeros(1, dtype=torch.bool)
    few = 20 * net.neurons.numel()
    if len(data) > 4 * few and not (mask := unidentified(data[:few], net)).any():
        return mask
    if net.eps:
        weights = (softmax(data.z[at] @ net.neurons.T, net.eps) for at in chunks(data.rows, net.size))
        sums, squares = torch.stack([torch.stack([w.sum(0), w.square().sum(0)]) for w in weights]).sum(0)
        return (per_sample * sums.square() <= data.rank * squares) | (squares < net.loss)
    samples = winners(data, net.neurons)[1].bincount(minlength=net.size)
    rank = torch.linalg.matrix_rank(normal_equations(data, net.neurons)[0], rtol=1e-13, hermitian=True)
    return (per_sample * samples <= data.rank) | (rank < data.rank)


def layer_dtype(inputs: Inputs, coordinates: Coordinates, data: Samples, net: Net) -> torch.dtype:
    """That of x, unless float32 cannot hold the fit beside a large offset, such as a time stamp's."""
    offset = coordinates.parameters(net.neurons)[2].abs().median() + inputs.values.abs().mean()
    harmless = coordinates.unit * (1e-4 + 0.1 * math.sqrt(net.loss) + 4 * math.sqrt(data.rounding_loss))
    return torch.float64 if offset * torch.finfo(inputs.dtype).eps / 2 > harmless else inputs.dtype


def _within(p: Tensor, slopes: Tensor) -> Tensor:
    """Restore the bounds after rounding. Each is rounded inwards, if p's dtype has a number between them."""
    nearest = slopes.to(p.dtype)
    outside = torch.stack([nearest[0] < slopes[0], nearest[1] > slopes[1]])
    inner = nearest.nextafter(nearest.flip(0)).where(outside, nearest)
    return p.clamp(*inner)


def build(
    inputs: Inputs, coordinates: Coordinates, neurons: Tensor, eps: float, viscous: bool
) -> ConvexLayer:
    """The layer with these neurons. `eps` is in the user's units."""
    p, theta, gamma = (part.to(inputs.dtype) for part in coordinates.parameters(neurons))
    p = p if inputs.slopes is None else _within(p, inputs.slopes)
    if viscous:
        return ViscousHJ.from_parameters(p=p, gamma=gamma, eps=eps)
    theta = theta if inputs.times > 1 else theta.sum(1)
    if eps:
        return LogSumExpHJ.from_parameters(p=p, gamma=gamma, theta=theta, eps=eps)
    return MaxPlusHJ.from_parameters(p=p, gamma=gamma, theta=theta)


def errors(inputs: Inputs, layer: ConvexLayer) -> Tensor:
    """The layer's prediction minus the value, for each sample."""
    x, t = inputs.columns.to(layer.p.dtype).split([inputs.dim, inputs.times], 1)
    return layer(x, t.squeeze(1) if inputs.times else 0.0) - inputs.values
