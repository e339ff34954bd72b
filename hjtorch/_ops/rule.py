"""What the autograd Functions share: when torch's dispatcher can be skipped, and the rule for `vmap`."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _has_storage,
    _len_torch_dispatch_stack,
    _will_engine_execute_node,
)
from torch._C._functorch import _add_batch_dim, _unwrap_batched, is_legacy_batchedtensor
from torch._functorch.autograd_function import custom_function_call
from torch._functorch.pyfunctorch import VmapInterpreter, retrieve_current_functorch_interpreter
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad

from hjtorch._ops.layout import PER_POINT

LIBRARY = torch.library.Library("hjtorch", "DEF")
_ORDINARY = (Tensor, torch.nn.Parameter)
WORTH_ASKING = 2**21  # Multiplications in the scores; see `wanted`.

# Who has to see a call: nobody, reverse-mode autograd alone, or the dispatcher and whatever is behind it.
NOBODY, AUTOGRAD, DISPATCHER = range(3)


def audience(arguments: Sequence[Any]) -> int:
    """Who has to see a call on these arguments. Unless it is the dispatcher, a kernel can read them."""
    if _are_functorch_transforms_active() or _len_torch_dispatch_stack() or forward_ad._current_level >= 0:
        return DISPATCHER
    recording, found = torch.is_grad_enabled(), NOBODY
    for a in arguments:
        if type(a) in _ORDINARY:
            if a.is_neg() or not _has_storage(a):
                return DISPATCHER
            if recording and a.requires_grad:
                found = AUTOGRAD
        elif a is not None and type(a) is not float and isinstance(a, Tensor):
            return DISPATCHER
    return found


class Rule(torch.autograd.Function):
    """An operator with its derivatives. Its arguments are a `spec` that is no tensor, then the tensors."""

    @staticmethod
    def kinds(spec: Any) -> tuple[str, str]:
        """The kinds of the tensors and of the results, as in `layout.py`."""
        raise NotImplementedError

    @staticmethod
    def compute(spec: Any, *tensors: Any) -> tuple[Tensor, ...]:
        """The results, from ordinary tensors."""
        raise NotImplementedError

    @staticmethod
    def dispatch(spec: Any, *tensors: Any) -> Sequence[Tensor]:
        """The results, through the registered operator."""
        raise NotImplementedError

    @classmethod
    def call(cls, spec: Any, *tensors: Any) -> tuple[Tensor, ...]:
        """The results, by the shortest way that serves whoever has to see the call."""
        seen_by = audience(tensors)
        if seen_by == NOBODY:
            return cls.compute(spec, *tensors)
        if seen_by == DISPATCHER and any(torch.is_tensor(a) and is_legacy_batchedtensor(a) for a in tensors):
            return cls._batched_gradients(spec, tensors)
        return cls.apply(spec, *tensors)

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        """As Function.apply, without its generic treatment of arguments, which outlasts a small kernel."""
        arguments = unwrap_dead_wrappers(arguments)  # Those of transforms that have returned.
        if not _are_functorch_transforms_active():
            return super(torch.autograd.Function, cls).apply(*arguments)  # type: ignore[misc]
        transform = retrieve_current_functorch_interpreter()
        if not isinstance(transform, VmapInterpreter):
            return custom_function_call(cls, *arguments)
        level = transform.level()
        pairs = [_unwrap_batched(a, level) if isinstance(a, Tensor) else (a, None) for a in arguments]
        (spec, *tensors), (_, *dims) = zip(*pairs, strict=True)
        with transform.lower():
            if all(dim is None for dim in dims):
                return cls.call(spec, *tensors)
            results = cls._batch(transform.batch_size(), dims, spec, tensors)
        return tuple([_add_batch_dim(result, 0, level) for result in results])

    @classmethod
    def forward(cls, spec: Any, *tensors: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        if audience(tensors) == DISPATCHER:
            with torch._C._AutoDispatchBelowAutograd():
                return tuple(cls.dispatch(spec, *tensors))
        # Autograd would not let the caller change a view in place.
        return tuple([a.detach() if a._is_view() else a for a in cls.compute(spec, *tensors)])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        save(ctx, inputs[0], inputs[1:])

    @classmethod
    def vmap(cls, info: Any, dims: Sequence[Any], spec: Any, *tensors: Any) -> tuple[tuple[Tensor, ...], int]:  # type: ignore[override]
        return cls._batch(info.batch_size, dims[1:], spec, tensors), 0

    @classmethod
    def _batch(cls, size: int, dims: Sequence[Any], spec: Any, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
        """One call for a whole batch: as more points if they all meet the same neurons, or as more clouds."""
        inputs, outputs = cls.kinds(spec)
        varying = outputs + "".join(kind for kind, dim in zip(inputs, dims, strict=True) if dim is not None)
        axis = int(all(kind in PER_POINT for kind in varying))
        merged, length = [], 0
        for kind, dim, a in zip(inputs, dims, tensors, strict=True):
            if isinstance(a, Tensor) and (axis == 0 or kind in PER_POINT):
                a = (a.expand(size, *a.shape) if dim is None else a.movedim(dim, 0)).movedim(0, axis)
                length = a.shape[axis + 1]
                a = a.flatten(axis, axis + 1)
            merged.append(a)
        results = cls.call_merged(spec, merged, dims, axis)
        return tuple(r.unflatten(axis, (size, length)).movedim(axis, 0).contiguous() for r in results)

    @classmethod
    def call_merged(cls, spec: Any, tensors: list[Any], dims: Sequence[Any], axis: int) -> tuple[Tensor, ...]:
        """`call`, once a batch along `dims` has joined the clouds (axis 0) or the points (axis 1)."""
        return cls.call(spec, *tensors)

    @classmethod
    def _batched_gradients(cls, spec: Any, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
        """`is_grads_batched` and `vectorize=True` use an older vmap, which never calls a Function's rule."""
        dims = [0 if isinstance(a, Tensor) and is_legacy_batchedtensor(a) else None for a in tensors]
        sample = tensors[dims.index(0)]
        level = next(
            k for k in range(64) if not is_legacy_batchedtensor(torch._remove_batch_dim(sample, k, 1, 0))
        )
        size = len(torch._remove_batch_dim(sample, level, 1, 0))
        tensors = [
            a if dim is None else torch._remove_batch_dim(a, level, size, 0)
            for a, dim in zip(tensors, dims, strict=True)
        ]
        return tuple(torch._add_batch_dim(r, 0, level) for r in cls._batch(size, dims, spec, tensors))


def define(
    schema: str, kernel: Callable, shapes: Callable, differentiable: Callable | None = None
) -> Callable:
    """Register `hjtorch::<schema>`."""
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    # register_fake would search the call stack for its source line, which is slow at import.
    LIBRARY.impl(name, shapes, "Meta")
    if differentiable:
        LIBRARY.impl(name, differentiable, "Autograd")
    return getattr(torch.ops.hjtorch, name).default


def save(ctx: Any, spec: Any, arguments: Sequence[Any]) -> None:
    """Keep the spec, and for `saved` the arguments: tensors or None, though eps may be a float."""
    ctx.set_materialize_grads(False)
    ctx.spec, ctx.eps = spec, None
    if type(arguments[5]) is float:
        ctx.eps, arguments = arguments[5], (*arguments[:5], None, *arguments[6:])
    # Under inference mode nothing can be saved, but torch.func.jvp still has a backward pass prepared.
    if forward_ad._current_level < 0 or not any(a is not None and a.is_inference() for a in arguments):
        ctx.save_for_backward(*arguments)
    ctx.save_for_forward(*arguments)


def saved(ctx: Any) -> list[Any]:
    arguments = list(ctx.saved_tensors)
    if ctx.eps is not None:
        arguments[5] = ctx.eps
    return arguments


def wanted(ctx: Any, required: Sequence[bool], arguments: Sequence[Any]) -> tuple[bool, ...]:
    """Of the arguments that require a gradient, those whose gradient this backward pass will use.

    `autograd.grad(f, x)` drops those of the parameters. A small problem computes them faster than it can ask.
    """
    if arguments[0].numel() * arguments[4].numel() < WORTH_ASKING:
        return tuple(required)
    needs, edges = list(required), iter(ctx.next_functions)
    for k, a in enumerate(arguments):
        if isinstance(a, Tensor):
            node = next(edges)[0]
            try:
                needs[k] = needs[k] and _will_engine_execute_node(node)
            except RuntimeError:  # The engine does not answer for a leaf that autograd.grad asks for.
                continue
    return tuple(needs)


def forward_rule(rule: Callable) -> Callable:
    """Turn `rule(spec, arguments, tangents)` into a `jvp` that forward mode can differentiate again.

    torch runs a `jvp` with forward mode off, which would silently drop the tangents of outer levels.
    """

    @wraps(rule)
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(a, level=0)[0] if torch.is_tensor(a) else a for a in saved(ctx)]
            return rule(ctx.spec, primals, tangents)

    return jvp
