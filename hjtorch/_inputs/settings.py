"""State dicts that carry the settings which, with the weights, define a module's function.

The settings are one more tensor, under torch's key `_extra_state`. It spells a JSON text and its checksum in
hexadecimal digits, one floating-point number from 0 to 15 for each digit. Such numbers are exact in every
floating-point dtype, and rounding recovers them from an average. So code that casts, averages or stores
every tensor of a state dict needs no exception for this one.
"""

import copy
import json
import math
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

# The text is padded to a multiple of this many bytes, so that the tensor's shape rarely depends on it.
_BLOCK = 256


class ModuleWithSettings(nn.Module):
    """A module whose `load_state_dict` gives the function that was saved, or raises an error.

    A subclass names in `_restored_settings` the attributes that loading overwrites, such as a time step. It
    returns from `_required_settings` those that must already be equal, such as the scheme. Each value is a
    number, a string, None or a list of them; a required one may also be the `fingerprint` of a function.

    A state dict without settings, or without one of them, leaves the module's own in place.
    """

    _restored_settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        super().__init__()
        self._add_settings_hook()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_has_settings_hook" not in state:  # The module was saved whole by hjtorch 0.1.
            self._add_settings_hook()

    def _add_settings_hook(self) -> None:
        self.register_load_state_dict_pre_hook(_check_settings)
        self._has_settings_hook = True

    def _required_settings(self) -> dict[str, Any]:
        return {}

    def get_extra_state(self) -> Tensor:
        """The settings as a tensor, on the device of the module's other tensors."""
        settings = {name: getattr(self, name) for name in self._restored_settings}
        tensors = *self.parameters(), *self.buffers()
        device = next((tensor.device for tensor in tensors if not tensor.is_meta), "cpu")
        return _encode(settings | self._required_settings()).to(device)

    def set_extra_state(self, state: Tensor | None) -> None:
        """Restore the settings in `state`, which `get_extra_state` returned."""
        for name, value in ({} if state is None else _decode(state)).items():
            if name in self._restored_settings:
                setattr(self, name, value)


class Fingerprint(NamedTuple):
    """What a state dict records of a user's function: its name and, if they are fixed, a few values."""

    name: str
    values: list[float] | None

    def matches(self, other: "Fingerprint") -> bool:
        if self.values is None or other.values is None:
            return self.name == other.name
        own, others = (torch.tensor(each.values, dtype=torch.float64, device="cpu") for each in (self, other))
        return own.shape == others.shape and torch.allclose(own, others, 1e-4, 0, equal_nan=True)


def fingerprint(function: Callable[[Tensor], Tensor], points: Tensor) -> Fingerprint:
    """Identify `function` by its values at a few fixed `points`, so that `nn.Tanh()` equals `torch.tanh`.

    A function that has weights of its own, or that does not accept the points, is identified by name alone.
    """
    if isinstance(function, nn.Module):
        name = " ".join(type(part).__name__ for part in function.modules())
        if [*function.parameters(), *function.buffers()]:
            return Fingerprint(name, None)
    else:
        name = getattr(function, "__name__", type(function).__name__)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        try:
            if isinstance(function, nn.Module):
                function = copy.deepcopy(function).eval().forward
            values = function(points.clone())
            rounded = [float(f"{value:.5e}") for value in values.flatten().tolist()]
        except Exception:  # A user's function may need another shape, dtype or device.
            return Fingerprint(name, None)
    return Fingerprint(name, None if values.requires_grad else rounded)


def _check_settings(module: ModuleWithSettings, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Run before the module's weights are overwritten. Modules saved whole refer to this function by name."""
    key = f"{prefix}_extra_state"
    if state_dict.get(key) is None or state_dict[key].is_meta:
        state_dict[key] = None  # torch passes its own copy of the dict. With the key, strict loading passes.
        return
    remedy = f'To load the weights alone, first run `del state_dict["{key}"]`.'
    try:
        saved = _decode(state_dict[key])
    except ValueError:
        raise RuntimeError(
            f'The settings in state_dict["{key}"] cannot be read. They were altered, or averaged over '
            f"modules with different settings. {remedy}"
        ) from None
    # A required setting may depend on a restored one, so ask a shallow copy that has the saved values.
    restored = object.__new__(type(module))
    vars(restored).update(vars(module), **{k: v for k, v in saved.items() if k in module._restored_settings})
    differences = [
        difference
        for name, own in restored._required_settings().items()
        if name in saved and (difference := _difference(name, saved[name], own))
    ]
    if differences:
        raise RuntimeError(
            f"state_dict was saved from a different function than this {type(module).__name__}: "
            f"{'; '.join(differences)}. Build the module as it was saved. {remedy}"
        )


def _difference(name: str, saved: Any, own: Any) -> str | None:
    if isinstance(own, Fingerprint) and isinstance(saved, list):
        if own.matches(Fingerprint(*saved)):
            return None
        here = "one that" if own.name == saved[0] else f"{own.name}, which"
        return f"its {name} was {saved[0]}, and here it is {here} gives other values"
    return None if saved == own else f"its {name} was {saved!r}, and here it is {own!r}"


def _encode(settings: dict[str, Any]) -> Tensor:
    # `float` converts a NumPy scalar or a 0-d tensor that the user assigned to an attribute.
    text = json.dumps(settings, separators=(",", ":"), default=float).encode()
    text = text.ljust(_BLOCK * math.ceil(len(text) / _BLOCK))
    digits = f"{zlib.crc32(text):08x}{text.hex()}"
    return torch.tensor([int(digit, 16) for digit in digits], dtype=torch.float32, device="cpu")


def _decode(state: Tensor) -> dict[str, Any]:
    digits = "".join(f"{digit:x}" for digit in state.flatten().float().round().long().tolist())
    text = bytes.fromhex(digits[8:])
    if int(digits[:8], 16) != zlib.crc32(text):
        raise ValueError("the checksum of the settings is wrong")
    return json.loads(text)
