"""The only routing of a call: straight to the backend if nothing records it, and otherwise through autograd.

Arguments are as `hjtorch.functional` takes them, with eps None for max-plus.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing

from hjtorch._ops import formulas
from hjtorch._ops.autograd import Gradient, Higher, Reduce, value_and_state
from hjtorch._ops.backends import backend_of
from hjtorch._ops.chunked import lay_out
from hjtorch._ops.inputs import Inputs, Sizes, accumulator, check, fold_time, sizes_of
from hjtorch._ops.recording import NOTHING, recorded_by
from hjtorch._torch_private import exporting


def evaluate(quantity: str, x: Tensor, p: Tensor, gamma: Tensor, t: Any, theta: Any, eps: Any) -> Any:
    """The "value", "momentum", "time_derivative" or "laplacian"; or the "winners": value and index."""
    traced = is_compiling() or is_tracing()
    inputs, sizes = check(x, p, gamma, t, theta, eps, traced, quantity == "time_derivative")
    if traced and torch.compiler.is_dynamo_compiling():
        from hjtorch._ops import compiled

        return compiled.in_graph(quantity, *fold_time(inputs))
    if traced:
        return in_graph(quantity, *fold_time(inputs))
    if quantity == "value" and recorded_by(inputs) == NOTHING:
        return backend_of(x).forward(inputs, sizes, False, False)[0]
    return _through_operators(quantity, fold_time(inputs), sizes)


def in_graph(quantity: str, *tensors: Any) -> Any:
    """A graph for torch.compile calls the registered operators. An exported one must run without them."""
    inputs = Inputs(*tensors)
    compute = _exportable if exporting() or is_tracing() else _through_operators
    return compute(quantity, inputs, sizes_of(inputs))


def _through_operators(quantity: str, inputs: Inputs, sizes: Sizes) -> Any:
    if quantity in ("value", "winners"):
        value, index = Reduce.call(sizes, False, inputs)
        return value if quantity == "value" else (value, index)
    if quantity == "laplacian":
        return Higher.call(sizes, "laplacian", inputs)[0]
    return _derivative(inputs, sizes, in_space=quantity == "momentum")


def _derivative(inputs: Inputs, sizes: Sizes, in_space: bool) -> Tensor:
    """The derivative in x or in t, as the backward pass for a gradient of 1."""
    x, t, p, theta, gamma, eps = inputs
    has_heads = gamma.ndim == 2
    if has_heads:  # A backward pass would sum over the heads, so each becomes a batch.
        x, t, eps = (a.expand(sizes.heads, *a.shape) if isinstance(a, Tensor) else a for a in (x, t, eps))
        inputs = Inputs(x, t, p, theta, gamma, eps)
        sizes = sizes_of(inputs, batched=True)
    value, state = value_and_state(inputs, sizes)
    needs, ones = (in_space, not in_space, False, False, False, False), value.clamp(1, 1)  # NaN stays NaN.
    result = Gradient.call(sizes, needs, inputs, ones, state)[needs.index(True)]
    if has_heads:
        result = result.movedim(0, len(sizes.shape) - 1).contiguous()
    return result if result.dtype is x.dtype else result.to(x.dtype)


def _exportable(quantity: str, inputs: Inputs, sizes: Sizes) -> Any:
    """The quantity from torch's own operators. This stores the scores."""
    dtype, shape = inputs.x.dtype, sizes.shape
    wide = [a.to(accumulator(dtype)) if isinstance(a, Tensor) else a for a in inputs]
    full = Inputs(*lay_out(wide, Inputs._fields, sizes))
    if quantity == "winners":
        value, index = formulas.value(full)
        return value.to(dtype).reshape(shape), index.reshape(shape)
    if quantity == "momentum":
        result, shape = formulas.average(full, full.p), (*shape, sizes.dim)
    elif quantity == "time_derivative":
        times = inputs.theta.shape[inputs.gamma.ndim :]
        result, shape = formulas.average(full, -full.theta), (*shape, *times)
    else:
        result = (formulas.value if quantity == "value" else formulas.laplacian)(full)[0]
    return result.to(dtype).reshape(shape)
