"""A max-plus layer below the value function, from the lower bounds at some states."""

from numbers import Integral

import torch
from torch import Tensor

from hjtorch._minimax.program import COSTATE, LOWER, UPPER, Request
from hjtorch._minimax.search import Alternatives
from hjtorch.control._opponent import strongest
from hjtorch.control._problem import Moment
from hjtorch.nn import MaxPlusHJ


def layer_below(moment: Moment, points: Tensor, tolerance: float, neurons: int | None) -> MaxPlusHJ:
    """See `Reach.as_layer`. The points are [B, n]."""
    if not len(points):
        raise ValueError("x must hold at least one state, but is empty.")
    if neurons is not None and not (isinstance(neurons, Integral) and neurons >= 1):
        raise ValueError(f"neurons must be None or a whole number of at least 1, got {neurons!r}.")
    x, dim = points.double(), points.shape[1]
    values = moment.alternatives.least(x, Request(tolerance))[:, UPPER]
    bounds = []
    for part, problem in enumerate(moment.schedule.nominal):
        if moment.schedule.game:
            bounds.append(strongest(moment, x, tolerance, part)[:2])
        else:
            table = Alternatives([(problem, moment.left)]).least(x, Request(tolerance, COSTATE + 2 * dim))
            bounds.append((table[:, LOWER], table[:, -dim:]))
    lower, p = map(torch.stack, zip(*bounds, strict=True))
    gamma = (p * x).sum(2) - lower

    if neurons is not None and neurons < len(x):
        # Add the neuron of the state at which the layer lies furthest below its bound.
        chosen, heights = [int(values.argmin())], torch.full_like(lower, -torch.inf)
        while len(chosen) < neurons:
            heights = heights.maximum(p[:, chosen[-1]] @ x.T - gamma[:, chosen[-1], None])
            chosen.append(int((lower.amin(0) - heights.amin(0)).argmax()))
        p, gamma = p[:, chosen], gamma[:, chosen]
    layer = MaxPlusHJ.from_parameters(
        p=p.squeeze(0).to(points.dtype), gamma=gamma.squeeze(0).to(points.dtype)
    )
    shortfall = values - layer(points).view(len(x), -1).amin(1)
    layer.gap = float(shortfall.nan_to_num(0).max().relu())  # type: ignore[assignment]
    return layer
