"""Steps as if the inputs of a network had a mean of zero.

A first layer computes W x + b = W (x − m) + c, where m is the mean input and c = b + W m. Damping the change
of c, not that of b, lets a neuron steepen about the middle of the data. Otherwise it steepens about the
origin, which may lie in a corner or far outside. The *centred* coordinates have c in place of b.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.optim._factor import CHUNK_ELEMENTS
from hjtorch.optim._graph import Edge
from hjtorch.optim._space import wide
from hjtorch.optim._uses import Use, product_rows

LEAST_VARIANCE = 100  # times epsilon · m². Centring a constant input would leave only rounding errors.


class FirstLayer(NamedTuple):
    """A matrix product of a weight with data, and the bias that is added to it."""

    use: Use
    weights: Tensor  # [results, inputs]: the Jacobian's columns
    biases: Tensor  # [results, 1]


def first_layers(uses: list[Use], gradients: list[Tensor], size: int) -> list[FirstLayer]:
    """From each use's rows of one gradient. A bias has the same rows as the product that it is added to."""
    own = [(use, rows) for use, rows in zip(uses, gradients, strict=True) if use.columns.max() < size]
    return [
        FirstLayer(use, use.columns.T if use.transposed else use.columns, bias.columns)
        for use, rows in own
        if use.on_data and use.batch_axes is None and rows.any()
        for bias, others in own
        if bias.batch_axes is not None and torch.equal(rows, others)
    ]


class Centring(NamedTuple):
    """Each of these has one entry for every weight whose input is centred."""

    weights: Tensor  # its column
    biases: Tensor  # the column of its bias
    means: Tensor  # of its input

    def gradient(self, gradient: Tensor) -> Tensor:
        """Turn gradients [..., parameters] into gradients by the centred coordinates, in place."""
        for rows in torch.atleast_2d(gradient).split(max(1, CHUNK_ELEMENTS // len(self.means))):
            rows.index_add_(1, self.weights, rows.index_select(1, self.biases).mul_(self.means), alpha=-1)
        return gradient

    def step(self, step: Tensor) -> Tensor:
        """The change of the parameters, for this change of the centred coordinates."""
        return step.index_add(0, self.biases, step[self.weights] * self.means, alpha=-1)


def add_moments(moments: Tensor, layers: list[FirstLayer], edges: list[Edge]) -> None:
    """Add Σ 1, Σ x, Σ x² and Σ (the bias's column) over the inputs x, to each weight's column of [4, n]."""
    for use, weights, biases in layers:
        assert use.slot is not None
        x = wide(product_rows(edges[use.result][0], use.slot))
        parts = x.new_tensor(len(x)), x.sum(0), x.square().sum(0), len(x) * biases.to(x)
        sums = torch.stack([part.expand(weights.shape) for part in parts]).flatten(1)
        moments.index_add_(1, weights.flatten().to(moments.device), sums.to(moments.device))


def centring(moments: Tensor, allowed: Tensor, epsilon: float) -> Centring | None:
    """It changes only `allowed` coordinates. Any such pairs give the same model, so a wrong one is safe."""
    (weights,) = (moments[0].bool() & allowed).nonzero().T
    means, squares, columns = moments[1:, weights] / moments[0, weights]
    biases = columns.long()
    varies = squares - means**2 > LEAST_VARIANCE * epsilon * means**2
    kept = varies & (columns == biases) & allowed[biases] & (moments[0, biases] == 0)
    return Centring(weights[kept], biases[kept], means[kept]) if kept.any() else None
