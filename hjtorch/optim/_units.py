"""A unit for each parameter, so that the damping λ ‖δ / units‖² does not depend on the user's units.

The evidence is each parameter's size, and its *length* 1 / √G_jj: how far it must move to change the loss.
"""

import torch
from torch import Tensor

from hjtorch.optim._space import Operator, Space

SPREAD = 30  # A network's weights differ by up to this factor for reasons other than their units.
ROUNDS = 6  # of equilibration; each takes the square root of the imbalance


def _known(lengths: Tensor) -> Tensor:
    """Which are finite and positive. None is negative."""
    return lengths.nan_to_num(0, 0).bool()


def network_units(lengths: Tensor, weights: Tensor, spread: float = SPREAD) -> Tensor:
    """1, except for parameters whose length and size agree that they are in other units than the rest.

    A network trains far better with one unit for all its weights than with their lengths as units.
    """
    sizes = weights.abs()
    by_length = lengths / lengths.where(lengths.isfinite(), torch.nan).nanmedian()
    by_size = (sizes / sizes.where(sizes > 0, torch.nan).nanmedian()).where(sizes > 0, by_length)
    units = by_size.clamp(by_length.clamp_max(1), by_length.clamp_min(1))
    return units.where(_known(units) & ((units > spread) | (units < 1 / spread)), 1)


def first_units(lengths: Tensor, weights: Tensor, gradient: Tensor) -> Tensor:
    """For a few parameters: the lengths, limited by the first guesses.

    Without the limit, a parameter that hardly matters yet would be thrown far away by the first steps.
    """
    units = own_units(lengths, weights)
    reach = (gradient * units).abs().max()  # the longest step, in its units, of one parameter alone
    return units.minimum(weights.abs() / (3 * reach)).where(weights != 0, units)


def later_units(lengths: Tensor, earlier: Tensor, growth: Tensor) -> Tensor:
    """The shortest lengths so far (Moré, 1978). Each may grow as its parameter reaches a new size."""
    return (earlier * growth.nan_to_num(1, 1)).minimum(lengths).where(_known(lengths), earlier)


def own_units(lengths: Tensor, weights: Tensor) -> Tensor:
    """The lengths. A parameter with no curvature has none, and gets its size or 1."""
    return lengths.where(_known(lengths), size_units(weights))


def size_units(weights: Tensor) -> Tensor:
    return weights.abs().where(weights != 0, 1)


def measure_lengths(product: Operator, space: Space) -> Tensor:
    """Lengths under which every row of G has a norm near 1, from products with random signs."""
    lengths = torch.ones(space.size, dtype=space.dtype, device=space.device)
    for seed in range(ROUNDS):
        a, b = (lengths * product(lengths * space.random(2 * seed + i).sign()) for i in range(2))
        norms = a.hypot(b)
        lengths = lengths / norms.where(norms > 0, 1).sqrt()
    return lengths.where(norms > 0, torch.inf)
