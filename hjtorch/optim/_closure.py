"""Calling the user's closures, in any of their styles."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from hjtorch.optim._replay import Replay
from hjtorch.optim._space import Space

Closure = Callable[[], Any]

EXAMPLE = """
    def closure():
        outputs = model(x)
        return loss_function(outputs, y), outputs  # or the loss alone, for the exact Hessian"""


class Evaluation(NamedTuple):
    loss: Tensor  # []
    outputs: tuple[Tensor, ...]  # empty if the closure asks for the Hessian


@dataclass
class Habits:
    """What earlier steps found out about the closures and the model. It saves time and is not state."""

    plain: set[object] = field(default_factory=set)  # the code of closures that need no _Watch
    modes: dict[object, bool] = field(default_factory=dict)  # does this mode suit this closure?


class _Watch(TorchFunctionMode):
    """Notes the loss in place of `loss.backward()`, so its graph lives on, and finds private generators."""

    def __init__(self, replay: Replay) -> None:
        super().__init__()
        self.replay = replay
        self.losses: list[Tensor] = []
        self.drew = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.backward or func is torch.autograd.backward:
            if kwargs.get("gradient") is not None or kwargs.get("grad_tensors") is not None:
                raise ValueError(f"closure must not pass a gradient to backward(). Return the loss:{EXAMPLE}")
            self.losses += [args[0]] if isinstance(args[0], Tensor) else args[0]
            return None
        if kwargs.get("generator") is not None:
            self.replay.add_generator(kwargs["generator"])
            self.drew = True
        return func(*args, **kwargs)


def _parse(result: Any, backward_losses: list[Tensor]) -> Evaluation:
    loss, outputs = result if isinstance(result, tuple | list) and len(result) == 2 else (result, ())
    if backward_losses:
        loss = sum(backward_losses[1:], backward_losses[0])
    outputs = tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)
    if not isinstance(loss, Tensor) or not all(isinstance(output, Tensor) for output in outputs):
        got = [type(x).__name__ for x in (loss, *outputs)]
        raise TypeError(f"closure must return a loss tensor or (loss, outputs); got {got}. Write:{EXAMPLE}")
    if loss.numel() != 1:
        raise ValueError(f"closure must return a scalar loss; got shape {tuple(loss.shape)}. Take its mean.")
    return Evaluation(loss.reshape(()) if loss.dim() else loss, tuple(dict.fromkeys(outputs)))


def kind(closure: Closure) -> object:
    """The same for the closures that a training loop makes anew for each batch."""
    return getattr(closure, "__code__", type(closure))


class Evaluator:
    """Evaluates closures during one step: always on the same random draw and from the same buffers."""

    def __init__(self, space: Space, habits: Habits) -> None:
        self.habits = habits
        self.replay = Replay({p.device for p in space.params})
        self.called: list[Closure] = []
        self.calls_backward = False
        self.count = 0
        self.device_type = space.device.type
        enabled = torch.is_autocast_enabled(self.device_type)
        self.autocast = torch.get_autocast_dtype(self.device_type) if enabled else None

    @contextmanager
    def during_step(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Fused attention kernels and compiled graphs have no second derivatives.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            if self.autocast:  # the caller's autocast is for the closure, not for the linear algebra
                stack.enter_context(torch.autocast(self.device_type, enabled=False))
            stack.callback(torch.clear_autocast_cache)
            yield

    def __call__(self, closure: Closure) -> Evaluation:
        first = closure not in self.called
        if self.count:
            self.replay.rewind()
        self.count += 1
        watch = _Watch(self.replay)
        torch.clear_autocast_cache()  # it would hold casts of the previous weights
        # Gradients are on even for a mere value: the closure may differentiate, as a PINN's does.
        with torch.enable_grad(), ExitStack() as stack:
            if self.autocast:
                stack.enter_context(torch.autocast(self.device_type, self.autocast))
            if first:
                stack.enter_context(self.replay.finding_modules())
            if self.calls_backward or (first and kind(closure) not in self.habits.plain):
                stack.enter_context(watch)
            evaluation = _parse(closure(), watch.losses)
        if first:
            self.calls_backward |= bool(watch.losses)
            if hasattr(closure, "__code__") and not (watch.losses or watch.drew):
                self.habits.plain.add(kind(closure))
            if self.called:
                self.replay.keep_new_draws()
            else:
                self.replay.keep()
            self.called.append(closure)
        return evaluation

    def finish(self) -> None:
        """Leave buffers and random states as one call of the closure would."""
        if self.count > 1:
            self.replay.finish()
