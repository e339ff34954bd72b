"""The GPU backend: finds the schedule of kernels/passes.py for the tensors' sizes, and runs it."""

import os
import shutil
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
import triton
from torch import Tensor

from hjtorch._ops.backends import torch as plain_torch
from hjtorch._ops.chunked import lay_out
from hjtorch._ops.formulas import FEW_NEURONS
from hjtorch._ops.inputs import PER_POINT, Inputs, Sizes, fold_time
from hjtorch.kernels import passes, plan
from hjtorch.kernels.call import Call

NAME = "triton"

# Products that the backward pass of a wide log-sum-exp holds at once.
WORKSPACE = 2**25
_FLOAT: Any = None, True, False  # The traits of a float, as `schedule` takes them.


def start() -> None:
    """Raise if Triton cannot launch kernels on this machine. It compiles C code of its own to do so."""
    triton.runtime.driver.active.get_current_target()
    # That code may have come from a cache, which need not hold all that later launches compile.
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise RuntimeError("Found neither gcc nor clang, and CC is not set.")


def forward(inputs: Inputs, sizes: Sizes, keep_state: bool, exact: bool) -> Sequence[Any]:
    if type(inputs.t) is float:
        inputs = fold_time(inputs)
    if inputs.eps is not None:
        return _run(passes.log_sum_exp, sizes, inputs, (sizes.shape, keep_state))
    tf32 = not exact and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _run(passes.max_plus, sizes, inputs, (sizes.shape, keep_state, tf32))


def backward(inputs: Inputs, sizes: Sizes, grad: Tensor, state: Any, needs: Sequence[bool]) -> Sequence[Any]:
    # With many points on few neurons, atomics would collide and tiles stay empty. Matrix products over chunks
    # of points, with all the heads side by side, are then faster.
    use_products = sizes.neurons <= FEW_NEURONS and sizes.dim > 8 and grad.numel() >= 2**18
    if inputs.eps is None:  # The kernel adds to the neurons' gradients with atomics, in no fixed order.
        use_products = (use_products or torch.are_deterministic_algorithms_enabled()) and any(needs[2:])
    if use_products:
        return plain_torch.backward(inputs, sizes, grad, state, needs)
    if inputs.eps is None:
        found = _run(passes.max_plus_backward, sizes, (*inputs[:5], grad, state), (tuple(needs[:5]),))
        found.append(None)
    else:
        found = _log_sum_exp_backward(inputs, sizes, grad / state[..., 1], state, tuple(needs))
    return [
        g if g is None else (g if g.dtype is a.dtype else g.to(a.dtype)).resize_(a.shape)
        for g, a in zip(found, inputs, strict=True)
    ]


def _log_sum_exp_backward(inputs: Inputs, sizes: Sizes, gain: Any, state: Any, needs: tuple) -> list[Any]:
    """`gain` is the value's gradient over the sum of the terms."""
    x, shape = inputs.x, (sizes.points, sizes.neurons, sizes.dim)
    store = plan.stores_products(plan.card(x.device), plan.family(x.dtype, *shape), sizes.dim)
    step = sizes.points
    if store and not plan.divides_n(*shape):
        step = max(64, WORKSPACE // inputs.gamma.numel() // 64 * 64)
    run = partial(_run, passes.log_sum_exp_backward, options=(needs, store), whole=sizes.points)
    if step >= sizes.points:
        results = run(sizes, (*inputs, state, gain))
    else:
        # The kernels give each point's share of the gradient of eps, so that is per point too.
        per_point, results = [name in (*PER_POINT, "eps") for name in Inputs._fields], []
        of_points = lay_out((x, inputs.t, gain), ("x", "t", "value"), sizes)
        of_points.append(state.reshape(*sizes.layout("value"), 2))
        for start in range(0, sizes.points, step):
            x, t, gain, state = [a if a is None else a[:, start : start + step] for a in of_points]
            part_sizes = sizes._replace(points=min(step, sizes.points - start))
            parts = run(part_sizes, (*inputs._replace(x=x, t=t), state, gain))
            results = results or [
                a.new_empty(len(a), sizes.points, *a.shape[2:]) if own and a is not None else a
                for a, own in zip(parts, per_point, strict=True)
            ]
            for whole, part, own in zip(results, parts, per_point, strict=True):
                if part is not None and own:
                    whole[:, start : start + step] = part
                elif part is not whole:
                    whole += part
    *gradients, of_eps = results
    return [*gradients, of_eps if of_eps is None else of_eps.sum(1)]


def _run(fill: Callable, sizes: Sizes, tensors: Sequence[Any], options: tuple, whole: int = 0) -> list[Any]:
    """Run the pass that `fill` describes. `tensors` are x, t, p, theta and gamma, and then any others."""
    operands: list[Any] = []
    traits = []
    for a in tensors:
        if a is None or type(a) is float:
            traits.append(a and _FLOAT)
        else:
            shared = False
            if not a.is_contiguous():
                shared = sizes.batched and len(operands) < 5 and a.stride(0) == 0
                a = (a[:1] if shared else a).contiguous()
            traits.append((a.dtype, a.data_ptr() % 16 == 0, shared))
        operands.append(a)
    return schedule(fill, tensors[0].device, sizes, tuple(traits), options, whole)(*operands)


@lru_cache(maxsize=1024)
def schedule(
    fill: Callable, device: torch.device, sizes: Sizes, traits: tuple, options: tuple, whole: int
) -> Call:
    """Each operand's traits are its dtype, whether it is aligned, and whether all batches share it."""
    operands = []
    for k, trait in enumerate(traits):
        dtype, aligned, shared = trait or _FLOAT
        shape = sizes.layout(Inputs._fields[k]) if k < 5 else ()  # The passes read no other shape.
        operands.append(trait and ((1, *shape[1:]) if shared else shape, dtype, aligned))
    call = Call(device, plan.card(device), sizes.batches, tuple(operands), whole)
    fill(call, *options)
    return call
