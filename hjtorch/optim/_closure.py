"""Calling the user's closures, in any of their styles."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from hjtorch.optim._graph import edge_of, leaf_of, walk
from hjtorch.optim._replay import Replay
from hjtorch.optim._space import Space

Closure = Callable[[], Any]
T = TypeVar("T")

EXAMPLE = """
    def closure():
        outputs = model(x)
        return loss_function(outputs, y), outputs  # or the loss alone"""
_NOTHING = nullcontext()
_OF_A_DIFFERENCE = {F.mse_loss, F.huber_loss, F.smooth_l1_loss}
_CONVOLUTIONS = {getattr(F, f"conv{name}{n}d") for name in ("", "_transpose") for n in (1, 2, 3)}


class Evaluation(NamedTuple):
    loss: Tensor  # []
    outputs: tuple[Tensor, ...]  # empty if the closure returned only the loss


@dataclass
class Traits:
    """What earlier steps found out about a closure. It only saves time, so it is not part of the state."""

    inspected: bool = False  # whether it has passed the checks that are made once
    needs_interception: bool = True
    convolves: bool = False
    modes: dict[str, bool] = field(default_factory=dict)  # whether "forward" and "reverse" products work
    plans: list[Any] = field(default_factory=list)  # where the terms of its latest losses were


def _code(closure: Closure) -> object:
    return getattr(closure.func if isinstance(closure, partial) else closure, "__code__", None)


class Cache:
    """The `Traits` of an optimiser's closures, the layouts of their Jacobians, and its `Space`."""

    def __init__(self) -> None:
        self._traits: dict[object, Traits] = {}
        self.space: Space | None = None  # of the last step
        self.layouts: dict[int, Any] = {}  # by the closure's place in the list

    def traits(self, closure: Closure) -> Traits:
        """They are shared by the closures that a training loop makes anew for each batch."""
        key = _code(closure) or type(closure)
        return self._traits.get(key) or self._traits.setdefault(key, Traits())


Habits = Cache  # An optimiser that version 0.1 saved whole holds an empty one under this name.


class _Interceptor(TorchFunctionMode):
    """Notes the loss in place of `loss.backward()`, so that its graph lives on, and finds random generators.

    It also turns mse_loss(a, b) into mse_loss(a − b, 0) where both are computed, so that the residual is a
    tensor in the graph.
    """

    def __init__(self, replay: Replay, traits: Traits, params: list[Tensor]) -> None:
        super().__init__()
        self.replay, self.traits, self.params = replay, traits, params
        self.losses: list[Tensor] = []
        self.differentiated: list[Tensor] = []  # by the inputs; they are the loss only if nothing else is
        self.changed_a_call = self.found_a_generator = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.backward or func is torch.autograd.backward:
            self.changed_a_call = True
            return self._backward([args[0]] if isinstance(args[0], Tensor) else list(args[0]), kwargs)
        if func in _OF_A_DIFFERENCE and args[0].requires_grad and args[1].requires_grad:
            if args[0].shape == args[1].shape:  # Otherwise torch must warn.
                args = (difference := args[0] - args[1]), torch.zeros_like(difference), *args[2:]
            self.changed_a_call = True
        self.traits.convolves |= func in _CONVOLUTIONS
        if kwargs.get("generator") is not None:
            self.replay.add_generator(kwargs["generator"])
            self.found_a_generator = True
        return func(*args, **kwargs)

    def _backward(self, roots: list[Tensor], options: dict[str, Any]) -> None:
        """With `create_graph`, the closure may go on to use its inputs' `.grad`, so those are written."""
        seeds, inputs = options.get("gradient", options.get("grad_tensors")), []
        if options.get("create_graph"):
            leaves = (leaf_of(node) for node, _ in walk([edge_of(root) for root in roots]))
            inputs = [x for x in leaves if x is not None and not isinstance(x, nn.Parameter)]
            inputs = [x for x in inputs if not any(x is p for p in self.params)]
        if inputs:
            torch.autograd.backward(roots, seeds, create_graph=True, inputs=inputs)
            self.differentiated += roots * (seeds is None)
        elif seeds is not None:
            raise ValueError(f"closure must not pass a gradient to backward(). Return the loss:{EXAMPLE}")
        else:
            self.losses += roots


def _parse(result: Any, interceptor: _Interceptor) -> Evaluation:
    loss, outputs = result if isinstance(result, tuple | list) and len(result) == 2 else (result, ())
    returned = isinstance(loss, Tensor) and loss.requires_grad
    if backward_losses := interceptor.losses or ([] if returned else interceptor.differentiated):
        loss = sum(backward_losses[1:], backward_losses[0])
    outputs = tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)
    if not isinstance(loss, Tensor) or not all(isinstance(output, Tensor) for output in outputs):
        got = [type(x).__name__ for x in (loss, *outputs)]
        raise TypeError(f"closure must return a loss tensor or (loss, outputs); got {got}. Write:{EXAMPLE}")
    if loss.numel() != 1:
        raise ValueError(f"closure must return a scalar loss; got shape {tuple(loss.shape)}. Take its mean.")
    return Evaluation(loss.reshape(()) if loss.dim() else loss, tuple(dict.fromkeys(outputs)))


class Evaluator:
    """Evaluates closures during one step: always on the same random draw and from the same buffers."""

    def __init__(self, space: Space, cache: Cache) -> None:
        self.cache, self.params = cache, space.params
        self.replay = Replay()
        self.repeats = True  # False if the step is known to call each closure once
        self.called: list[Sequence[Closure]] = []
        self.intercepted: set[int] = set()  # the ids of the closures whose calls must be changed
        self.special: set[int] = set()  # the ids of the traits whose closures later steps must intercept too
        self.count = self.passes = 0
        self.device_type = space.device.type
        enabled = torch.is_autocast_enabled(self.device_type)
        self.autocast = torch.get_autocast_dtype(self.device_type) if enabled else None

    def during_step(self) -> ExitStack:
        stack = ExitStack()
        # Fused attention kernels and compiled graphs have no second derivatives.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        if self.autocast:  # the caller's autocast is for the closure, not for the linear algebra
            stack.enter_context(torch.autocast(self.device_type, enabled=False))
        stack.callback(torch.clear_autocast_cache)
        return stack

    def map(self, closures: Sequence[Closure], use: Callable[[int, Evaluation], T]) -> list[T]:
        """use(i, closure()) for each closure. A graph that `use` does not keep is freed before the next."""
        first = not any(closures is earlier for earlier in self.called)
        if self.passes == 0 and self.repeats:
            self.replay.add_global_generators({p.device for p in self.params})
        if self.passes == 1:
            self.replay.keep()
        if self.passes:
            self.replay.rewind()
        self.passes += 1
        torch.clear_autocast_cache()  # it would hold casts of the previous weights
        results = [use(i, self._call(closure, first)) for i, closure in enumerate(closures)]
        if first:
            if self.called:
                self.replay.keep_new_draws()
            self.called.append(closures)
            for closure in closures:
                traits = self.cache.traits(closure)
                traits.needs_interception = id(traits) in self.special or _code(closure) is None
        return results

    def _call(self, closure: Closure, first: bool) -> Evaluation:
        self.count += 1
        traits = self.cache.traits(closure)
        interceptor = _Interceptor(self.replay, traits, self.params)
        intercept = traits.needs_interception if first else id(closure) in self.intercepted
        # Gradients are on even for a mere value: the closure may differentiate, as a PINN's does.
        with (
            torch.set_grad_enabled(True),
            torch.autocast(self.device_type, self.autocast) if self.autocast else _NOTHING,
            self.replay.finding_modules() if first else _NOTHING,
            interceptor if intercept else _NOTHING,
        ):
            evaluation = _parse(closure(), interceptor)
        if interceptor.changed_a_call:
            self.intercepted.add(id(closure))
        if interceptor.changed_a_call or interceptor.found_a_generator:
            self.special.add(id(traits))
        return evaluation

    def finish(self) -> None:
        """Leave buffers and random states as one call of each closure would."""
        if self.passes > 1:
            self.replay.finish()
