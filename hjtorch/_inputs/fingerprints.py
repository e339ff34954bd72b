"""What a state dict records of a user's function, so that loading can tell it from another.

The function is evaluated with fixed stand-ins for its weights. So its fingerprint does not change in
training, and state dicts from several epochs can be averaged. Stored state dicts depend on the stand-ins.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

Function = Callable[[Tensor], Tensor]
# For each set of points that a function accepts: its values, and the error that rounding may cause in each.
Samples = dict[str, list[list[float]]]


class Fingerprint(NamedTuple):
    """A function's name, its samples, and the weights that it captures, which no module of its own saves."""

    name: str
    samples: Samples
    captured: Sequence[Tensor] = ()

    def record(self) -> list[Any]:
        """What the settings hold."""
        return [self.name, self.samples, [list(weight.shape) for weight in self.captured]]

    def matches(self, name: str, samples: Samples, shapes: list[list[int]]) -> bool:
        """Whether a `record` is of this function. NaN matches any value."""
        if not (self.samples and samples):
            return self.name == name
        shared = self.samples.keys() & samples.keys()
        return (
            bool(shared)
            and shapes == self.record()[2]
            and all(
                len(self.samples[key][0]) == len(samples[key][0])
                and not any(
                    abs(a - b) > max(a_error, b_error)
                    for a, a_error, b, b_error in zip(*self.samples[key], *samples[key], strict=True)
                )
                for key in shared
            )
        )


def fingerprint(function: Function, sample: Callable[[Function], Samples]) -> Fingerprint:
    """Identify `function` by what `sample` finds, so that `nn.Tanh()` equals `torch.tanh`.

    If that raises an error or finds nothing, the function is identified by its name.
    """
    name, own = getattr(function, "__name__", type(function).__name__), {}
    if isinstance(function, nn.Module):
        name = " ".join(type(part).__name__ for part in function.modules())
        if any(map(_restores_settings, function.modules())):
            return Fingerprint(name, {})
        state = function.state_dict(keep_vars=True)
        own = {key: state[key] for key in sorted(state) if not key.endswith("_extra_state")}
    # A user's function may raise an error because it needs another shape, dtype or device.
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        suppress(Exception),
    ):
        function = _in_eval_mode(function) if isinstance(function, nn.Module) else function
        stand_ins = {id(weight): _stand_in(weight, k) for k, weight in enumerate(own.values())}
        with _buffers_of_called_modules() as buffers, _Weights(stand_ins, buffers) as weights:
            torch.default_generator.manual_seed(0)
            samples = sample(function)
        captured = sorted(weights.captured.values(), key=lambda weight: weight.shape)
        if captured:
            stand_ins |= {id(a): _stand_in(a, k) for k, a in enumerate(captured, len(own))}
            with _Weights(stand_ins, set()):
                torch.default_generator.manual_seed(0)
                samples = sample(function)
        return Fingerprint(name, samples, captured)
    return Fingerprint(name, {})


def as_samples(values: Tensor) -> Samples:
    """The values of a function that may compute in float32."""
    flat = values.detach().flatten()
    return {"values": listed(flat, 1e-4 * flat.abs())}


def listed(values: Tensor, errors: Tensor) -> list[list[float]]:
    """Values and errors [k] in few digits. An infinite value has no error."""
    errors = errors.where(values.isfinite(), 0)
    return [[float(f"{a:.8e}") for a in values.tolist()], [float(f"{a:.1e}") for a in errors.tolist()]]


def _restores_settings(module: nn.Module) -> bool:
    """Whether loading changes more than the module's weights, so that its values now say nothing."""
    has_extra_state = type(module).set_extra_state is not nn.Module.set_extra_state
    return bool(getattr(module, "_restored_settings", has_extra_state))


def _in_eval_mode(module: nn.Module) -> nn.Module:
    """A copy that shares the module's tensors."""
    twin = object.__new__(type(module))
    vars(twin).update({k: copy.copy(a) if isinstance(a, dict) else a for k, a in vars(module).items()})
    twin.training = False
    for name, child in module.named_children():
        setattr(twin, name, _in_eval_mode(child))
    return twin


def _stand_in(weight: Tensor, position: int) -> Tensor:
    """Positive numbers, and for a square matrix a positive definite one, since most functions accept them."""
    if not weight.is_floating_point():
        return torch.zeros(weight.shape, dtype=weight.dtype, device="cpu")
    counts = torch.arange(weight.numel(), dtype=torch.float64, device="cpu").view(weight.shape)
    values = 0.75 + (2.4 * counts + position + 1).sin() / 2
    if weight.ndim == 2 and weight.shape[0] == weight.shape[1]:
        values = (values + values.T).fill_diagonal_(3 * len(values))
    return values / weight.shape[-1] if weight.ndim > 1 else values


@contextmanager
def _buffers_of_called_modules() -> Iterator[set[int]]:
    """Their ids. Training may change them, as it does a batch norm's statistics."""
    found: set[int] = set()
    with register_module_forward_pre_hook(lambda module, _: found.update(map(id, module.buffers(False)))):
        yield found


class ReplaceTensors(TorchFunctionMode):
    """Passes each tensor that a function takes from outside, or makes from numbers, through `replace`."""

    def __init__(self) -> None:
        super().__init__()
        self.known: dict[int, tuple[Tensor, Tensor]] = {}  # It holds each tensor, so no id is used again.

    def replace(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_tensors = False
        result = func(*self._replaced(args), **{k: self._replaced(a) for k, a in (kwargs or {}).items()})
        for a in (result if isinstance(result, tuple | list) else [result]) if self.has_tensors else ():
            if isinstance(a, Tensor):
                self.known.setdefault(id(a), (a, a))
        return result

    def _replaced(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._replaced, value))
        if not isinstance(value, Tensor):
            return value
        self.has_tensors = True
        if id(value) not in self.known:
            self.known[id(value)] = value, self.replace(value)
        return self.known[id(value)][1]


class _Weights(ReplaceTensors):
    """Puts in the stand-ins for weights, by their id, and collects the weights that have none."""

    def __init__(self, stand_ins: dict[int, Tensor], buffers: set[int]) -> None:
        super().__init__()
        self.stand_ins, self.buffers = stand_ins, buffers
        self.captured: dict[int, Tensor] = {}

    def replace(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.stand_ins:
            return self.stand_ins[id(tensor)]
        is_trained = isinstance(tensor, nn.Parameter) or tensor.requires_grad or id(tensor) in self.buffers
        if is_trained and tensor.is_leaf and tensor.is_floating_point():
            self.captured[id(tensor)] = tensor
        return tensor
