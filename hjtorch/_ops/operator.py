"""What the autograd Functions share: calling one, saving its arguments, vmap, and registering it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hjtorch import _torch_private as private
from hjtorch._ops.inputs import PER_POINT, Inputs, Sizes, accumulator, sizes_of
from hjtorch._ops.recording import AUTOGRAD, NOTHING, OTHER, recorded_by

_LIBRARY = torch.library.Library("hjtorch", "DEF")
Results = Sequence[Any]  # Tensors, with None for each that was not asked for.


@dataclass(slots=True)
class Constants:
    """A Function's first argument. It is not a tuple, which torch.func would slowly take apart."""

    sizes: Sizes
    option: Any


class Operator(torch.autograd.Function):
    """A differentiable function of the six inputs, perhaps more tensors, and an `option` that is no tensor.

    A subclass defines `kinds`, `compute`, `backward` and `tangents`, and is used through `call`.
    """

    returns_state: ClassVar[bool] = False  # Whether the second result is a constant, to be saved.
    general: ClassVar[type["Operator"]]
    new_state: ClassVar[Callable[[Inputs, Sizes], Tensor]]  # Needed if `kinds` has a "state".

    @staticmethod
    def kinds(option: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        """The kinds, as `Sizes.layout` takes them, of all tensors and of the results (None if absent)."""
        raise NotImplementedError

    @staticmethod
    def compute(sizes: Sizes, option: Any, inputs: Inputs, *more: Any) -> Results:
        """The results, from tensors that a kernel can read. They are new and contiguous, and not views."""
        raise NotImplementedError

    @staticmethod
    def tangents(sizes: Sizes, option: Any, inputs: Inputs, more: Sequence[Any], given: Results) -> Results:
        """The forward derivative: the results' tangents, from those `given` for all tensors."""
        raise NotImplementedError

    @classmethod
    def empty_results(cls, sizes: Sizes, option: Any, inputs: Inputs) -> Results:
        """Tensors with the shapes and dtypes of the results."""
        like = inputs._asdict() | {"value": inputs.x.new_empty(sizes.shape)}
        return [kind and like[kind].new_empty(like[kind].shape) for kind in cls.kinds(option)[1]]

    @classmethod
    def call(cls, sizes: Sizes, option: Any, inputs: Inputs, *more: Any) -> Results:
        """The results, with no autograd node unless something records the call."""
        tensors = inputs + more
        recorder = recorded_by(tensors)
        if recorder == NOTHING:
            return cls.compute(sizes, option, inputs, *more)
        if recorder == AUTOGRAD:
            return cls.apply(Constants(sizes, option), *tensors)
        # The vmap behind `is_grads_batched` batches only gradients and tangents, which are among `more`.
        if more and any(isinstance(a, Tensor) and private.is_legacy_batched(a) for a in tensors):
            return cls._legacy_vmap(Constants(sizes, option), tensors)
        return cls.general.apply(Constants(sizes, option), *tensors)

    @classmethod
    def forward(cls, ctx: Any, constants: Constants, *tensors: Any) -> tuple:  # type: ignore[override]
        results = cls.compute(constants.sizes, constants.option, Inputs._make(tensors[:6]), *tensors[6:])
        ctx.save_for_backward(*cls.keep(ctx, constants, tensors, results))
        return tuple(results)

    @classmethod
    def keep(cls, ctx: Any, constants: Constants, tensors: tuple, results: Results) -> tuple:
        """Put what is no tensor on the context, and return the tensors that `saved` will give back."""
        ctx.set_materialize_grads(False)
        ctx.constants, ctx.eps = constants, None
        if type(tensors[5]) is float:
            ctx.eps, tensors = tensors[5], (*tensors[:5], None, *tensors[6:])
        if cls.returns_state:
            ctx.mark_non_differentiable(results[1])
            return *tensors, results[1]
        return tensors

    @staticmethod
    def saved(ctx: Any) -> tuple[Inputs, list[Any]]:
        """The inputs, and the other tensors."""
        x, t, p, theta, gamma, eps, *more = ctx.saved_tensors
        return Inputs(x, t, p, theta, gamma, ctx.eps or eps), more

    @classmethod
    def jvp(cls, ctx: Any, _: None, *given: Any) -> tuple:  # type: ignore[override]
        # torch runs a jvp with forward mode off, which would silently drop the tangents of outer levels.
        with private.forward_mode_enabled(True):
            inputs, more = (
                [forward_ad.unpack_dual(a, level=0)[0] if isinstance(a, Tensor) else a for a in tensors]
                for tensors in cls.saved(ctx)
            )
            sizes, option = ctx.constants.sizes, ctx.constants.option
            return tuple(cls.tangents(sizes, option, Inputs(*inputs), more, given))

    @classmethod
    def vmap(cls, info: Any, dims: Sequence[Any], constants: Constants, *tensors: Any) -> tuple[tuple, int]:  # type: ignore[override]
        return cls._merged_call(info.batch_size, dims[1:], constants, tensors), 0

    @classmethod
    def _merged_call(cls, count: int, dims: Sequence[Any], constants: Constants, tensors: Results) -> Any:
        """One call in place of `count`, which lie along `dims`. In the results they lie along axis 0.

        The calls become more points if they all have the same neurons, and more batches otherwise.
        """
        kinds, result_kinds = cls.kinds(constants.option)
        varying = {*result_kinds, *[kind for kind, dim in zip(kinds, dims, strict=True) if dim is not None]}
        as_points, sizes = varying <= {None, *PER_POINT}, constants.sizes
        axis, flatten = int(as_points and sizes.batched), sizes.batched and not as_points
        merged = []
        for kind, dim, a in zip(kinds, dims, tensors, strict=True):
            if a is not None and type(a) is not float and (kind in PER_POINT or not as_points):
                a, dim = (a.expand(count, *a.shape), 0) if dim is None else (a, dim)
                a = a if dim == axis else a.movedim(dim, axis)
                a = a.flatten(0, 1) if flatten else a
            merged.append(a)
        inputs = Inputs._make(merged[:6])
        new_sizes = sizes_of(inputs, sizes.batched or not as_points)
        # How a kernel rounds depends on the number of points. So log-sum-exp's state is valid only if the
        # forward pass was merged in the same way as this one.
        if inputs.eps is not None and "state" in kinds:
            k, same_neurons = kinds.index("state"), all(dim is None for dim in Inputs(*dims[:6])[2:])
            if (dims[k] is not None and same_neurons) != as_points:
                merged[k] = cls.new_state(inputs, new_sizes)
        results = cls.call(new_sizes, constants.option, inputs, *merged[6:])
        if flatten:
            results = [a if a is None else a.unflatten(0, (count, sizes.batches)) for a in results]
        elif axis:
            results = [a if a is None else a.movedim(axis, 0).contiguous() for a in results]
        return tuple(results)

    @classmethod
    def _legacy_vmap(cls, constants: Constants, tensors: Sequence[Any]) -> Results:
        """Do for `is_grads_batched` and `vectorize=True` what torch.vmap does around the `vmap` rule."""
        dims = [0 if isinstance(a, Tensor) and private.is_legacy_batched(a) else None for a in tensors]
        unwrap, sample = private.remove_legacy_batch, tensors[dims.index(0)]
        level = next(k for k in range(64) if not private.is_legacy_batched(unwrap(sample, k, 1, 0)))
        count = len(unwrap(sample, level, 1, 0))
        whole = [a if d is None else unwrap(a, level, count, 0) for a, d in zip(tensors, dims, strict=True)]
        results = cls._merged_call(count, dims, constants, whole)
        return [a if a is None else private.add_legacy_batch(a, 0, level) for a in results]


def register(operator: type[Operator], name: str, option_type: str) -> None:
    """Finish a subclass: define `hjtorch::<name>`, which graphs and dispatch modes see, and `general`.

    `general` serves torch.func, which accepts only a Function with a separate `setup_context`. That makes
    `apply` 30 microseconds slower, so ordinary autograd does without. The two classes share every rule.
    """

    def forward(constants: Constants, *tensors: Any) -> tuple:
        sizes, option, inputs = constants.sizes, constants.option, Inputs(*tensors[:6])
        if recorded_by(tensors, forward_mode=False) == NOTHING:
            return tuple(operator.compute(sizes, option, inputs, *tensors[6:]))
        if type(inputs.eps) is float:
            eps = inputs.x.new_full((sizes.batches,), inputs.eps, dtype=accumulator(inputs.x.dtype))
            inputs = inputs._replace(eps=eps)
        with private.below_autograd():
            found = iter(registered(sizes.batched, option, [*inputs, *tensors[6:]]))
        return tuple([kind and next(found) for kind in operator.kinds(option)[1]])

    def setup_context(ctx: Any, arguments: tuple, results: Results) -> None:
        tensors = operator.keep(ctx, arguments[0], arguments[1:], results)
        ctx.save_for_forward(*tensors)
        # torch.func.jvp prepares a backward pass even in inference mode, where nothing can be saved.
        if not any(a is not None and a.is_inference() for a in tensors):
            ctx.save_for_backward(*tensors)

    def kernel(key: str, batched: bool, option: Any, tensors: list[Any]) -> list[Tensor]:
        inputs, option = Inputs(*tensors[:6]), tuple(option) if isinstance(option, list) else option
        sizes = sizes_of(inputs, batched)
        if key == "Autograd":
            results = operator.general.apply(Constants(sizes, option), *tensors)
        elif key == "Meta" or inputs.x.numel() == 0:
            results = [a if a is None else a.zero_() for a in operator.empty_results(sizes, option, inputs)]
        else:
            if recorded_by(tensors, forward_mode=False) == OTHER:  # Lazy zeros, or a lazy minus sign.
                tensors = [a if a is None else a.clone() for a in tensors]
            results = operator.compute(sizes, option, Inputs(*tensors[:6]), *tensors[6:])
        return [a for a in results if a is not None]

    forward.__signature__ = signature(forward)  # type: ignore[attr-defined]  # Or each `apply` works it out.
    methods = {"forward": staticmethod(forward), "setup_context": staticmethod(setup_context)}
    operator.general = type(operator.__name__, (operator,), methods)
    _LIBRARY.define(f"{name}(bool batched, {option_type} option, Tensor?[] tensors) -> Tensor[]")
    for key in "CompositeExplicitAutograd", "Meta", "Autograd":
        _LIBRARY.impl(name, partial(kernel, key), key)
    registered = getattr(torch.ops.hjtorch, name).default
