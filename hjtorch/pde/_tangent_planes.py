"""From a convex function to a layer that touches it from below."""

from functools import partial

import torch
from torch import Tensor

from hjtorch._inputs.convexity import require_convexity
from hjtorch._inputs.functions import Function, call, require_finite
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.points import check_floating, describe, in_float64
from hjtorch._inputs.regions import Hull
from hjtorch._inputs.subgradients import off_kinks
from hjtorch.functional import max_plus
from hjtorch.nn import MaxPlusHJ


def tangent_planes(function: Function, points: Tensor) -> MaxPlusHJ:
    """The layer max_i {J(x_i) + <grad J(x_i), x - x_i>} of a convex function J's tangent planes.

    `function` maps [..., n] to [...], and `points` is [m, n]. The layer lies below J, and touches it at the
    points. A solution from it is in error by no more than the layer is at the feet of the characteristics.
    A small error needs exponentially many points as n grows, so give `solve` the function itself if you can.

    >>> layer = tangent_planes(lambda x: x.square().sum(-1), torch.tensor([[-1.0], [0.0], [2.0]]))
    >>> layer.p.flatten().tolist(), layer.gamma.tolist()
    ([-2.0, 0.0, 4.0], [1.0, 0.0, 4.0])
    """
    check_floating(points, "points")
    if points.ndim != 2 or points.numel() == 0:
        raise ValueError(f"points must have shape [m, n] with m, n >= 1, got {list(points.shape)}.")
    x = in_float64(points.detach())
    remedy = "For other initial data and a convex Hamiltonian, use hjtorch.nn.LaxOleinikHJ."
    if not require_convexity(function, "convex", Hull(x), "function", remedy):
        function = partial(off_kinks, function)
    with torch.no_grad():
        values, p = value_and_gradient(lambda x: call(function, x, "function"), x)
    require_finite(values, x, "function")
    require_finite(p, x, "The gradient of function")
    gamma = (p * x).sum(1) - values
    # The search looks between the points. This tests the function at every one of them.
    highest, winner = max_plus(x, p, gamma, return_indices=True)
    sizes = values.abs() + (p * x).abs().sum(1)
    excess = highest - values - 1e-6 * (sizes + sizes[winner] + sizes.median())
    if excess.max() > 0:
        where = describe(x[int(excess.argmax())])
        raise ValueError(
            f"function must be convex, but at {where} lies below one of its tangent planes. {remedy}"
        )
    return MaxPlusHJ.from_parameters(p=p.to(points.dtype), gamma=gamma.to(points.dtype)).to(points.device)
