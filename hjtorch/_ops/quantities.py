"""What can be asked of a layer, for arguments in the layout of `backend.py`. `eps` is None for max-plus.

"value" and "index" [C, B, H]    "momentum" [C, B, H, n]    "time_derivative" [C, B, H, N]
"laplacian" [C, B, H]

There is one cloud, and axes of length 1 may be missing.
"""

from typing import Any

import torch
from torch import Tensor

from hjtorch._ops import dense
from hjtorch._ops.chunked import Chunked
from hjtorch._ops.fused import Gradient, Reduce, reduce, state_of
from hjtorch._ops.layout import accumulator
from hjtorch._ops.rule import NOBODY, audience


def evaluate(quantity: str, *tensors: Any) -> tuple[Tensor, ...]:
    """The quantity, from x, t, p, theta, gamma and eps. "index" gives the value too, first."""
    if torch.compiler.is_exporting() or torch._C._is_tracing():
        return _portable(quantity, *tensors)
    if quantity == "value" and audience(tensors) == NOBODY:
        return reduce(*tensors, indexed=False)[:1]  # type: ignore[misc]
    if quantity in ("value", "index"):
        return Reduce.call(None, *tensors)[: 1 + (quantity == "index")]
    if quantity == "laplacian":
        return Chunked.call("laplacian", *tensors)
    return (_derivative(quantity == "momentum", *tensors),)


def _derivative(in_space: bool, x: Tensor, t: Any, p: Tensor, theta: Any, gamma: Tensor, eps: Any) -> Tensor:
    """The backward pass for a gradient of 1. Each head becomes a cloud, so that heads are not summed."""
    heads = p.shape[1]
    tensors = [x, t, p, theta, gamma, eps]
    if heads > 1:
        for k, a in enumerate(tensors):
            if isinstance(a, Tensor):
                tensors[k] = a.transpose(0, 1) if 2 <= k <= 4 else a.expand(heads, *a.shape[1:])
    value, state = state_of(tensors)
    ones = value.clamp(1, 1)  # NaN stays NaN.
    (result,) = Gradient.call((in_space, not in_space, False, False, False, False), *tensors, ones, state)
    return (result.transpose(0, 1) if heads > 1 else result).to(x.dtype)


def _portable(quantity: str, *tensors: Any) -> tuple[Tensor, ...]:
    """The same from torch's own operators, so that an exported model runs without this package."""
    dtype = tensors[0].dtype
    wide = [a.to(accumulator(dtype)) if isinstance(a, Tensor) else a for a in tensors]
    if quantity == "laplacian":
        return (dense.laplacian(*wide)[0].to(dtype),)
    return _from_scores(quantity, dtype, *wide)


def _from_scores(quantity: str, dtype: torch.dtype, *tensors: Any) -> tuple[Tensor, ...]:
    x, t, p, theta, gamma, eps = tensors
    s = dense.scores(x, t, p, theta, gamma)
    slopes = -theta if quantity == "time_derivative" else p
    if eps is None:
        value, index = s.max(-1)
        if quantity == "index":
            return value.to(dtype), index
        return ((value if quantity == "value" else dense.of_winners(slopes, index)).to(dtype),)
    if quantity == "value":
        return ((eps * (s / eps).logsumexp(-1)).to(dtype),)
    return (((s / eps).softmax(-1).transpose(1, 2) @ slopes).transpose(1, 2).to(dtype),)
