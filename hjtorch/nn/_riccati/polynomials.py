"""Chebyshev nodes on [0, 1], and polynomial interpolation between nodes."""

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

# How many nodes represent a coefficient, or a flow, that varies over an interval.
NODES = 16


def chebyshev_nodes(count: int, *, ends: bool = False) -> Tensor:
    """`count` increasing nodes. They include 0 and 1 only with `ends`."""
    return torch.from_numpy((1 + (chebyshev.chebpts2 if ends else chebyshev.chebpts1)(count)) / 2)


def even_nodes(count: int) -> Tensor:
    """0, 1 / count, ..., 1 - 1 / count."""
    return torch.from_numpy(np.arange(count) / count)


def lagrange_weights(nodes: Tensor, at: Tensor) -> Tensor:
    """The matrix [U, K] that takes a polynomial's values at `nodes` [K] to its values `at` [U]."""
    gaps = nodes[:, None] - nodes
    same = gaps == 0
    return ((at[:, None, None] - nodes) / (gaps + same)).masked_fill(same, 1).prod(2)


def interpolate(weights: Tensor, values: Tensor) -> Tensor:
    """Values [K, ...] at the nodes, as values [U, ...]. A constant has one row, and keeps it."""
    return values if len(values) == 1 else (weights @ values.flatten(1)).unflatten(1, values.shape[1:])


def last_coefficients(values: Tensor) -> Tensor:
    """The size of the two highest Chebyshev coefficients, from values [K, ...] at nodes with `ends`."""
    degree = len(values) - 1
    transform = np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts2(degree + 1), degree))[-2:]
    return torch.tensordot(torch.from_numpy(transform), values, 1).abs().sum(0)
