"""State dicts that carry the settings which, with the weights, define a module's function.

The settings are one more tensor, under torch's key `_extra_state`. It spells a checksum, a length and a JSON
text in hex digits, one floating-point number from 0 to 15 for each digit. Such numbers are exact in every
floating-point dtype, and rounding recovers them from an average. So code that casts, averages or stores
every tensor of a state dict needs no exception for this one. The weights that functions capture follow the
digits, as the numbers that they are.
"""

import json
import math
import zlib
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hjtorch._inputs.fingerprints import Fingerprint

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
        required = self._required_settings()
        records = {name: a.record() if isinstance(a, Fingerprint) else a for name, a in required.items()}
        weights = [a.detach().flatten().cpu() for a in _captured(required) if not a.is_meta]
        return torch.cat([_encode(settings | records), *weights]).to(device)

    def set_extra_state(self, state: Tensor | None) -> None:
        """Restore the settings in `state`, which `get_extra_state` returned."""
        for name, value in ({} if state is None else _decode(state)[0]).items():
            if name in self._restored_settings:
                setattr(self, name, value)


def _check_settings(module: ModuleWithSettings, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Run before the module's weights are overwritten. Modules saved whole refer to this function by name."""
    key = f"{prefix}_extra_state"
    if state_dict.get(key) is None or state_dict[key].is_meta:
        state_dict[key] = None  # torch passes its own copy of the dict. With the key, strict loading passes.
        return
    remedy = f'To load the weights alone, first run `del state_dict["{key}"]`.'
    try:
        saved, weights = _decode(state_dict[key])
    except ValueError:
        raise RuntimeError(
            f'The settings in state_dict["{key}"] cannot be read. They were altered, or averaged over '
            f"modules with different settings. {remedy}"
        ) from None
    # A required setting may depend on a restored one, so ask a shallow copy that has the saved values.
    restored = object.__new__(type(module))
    vars(restored).update(vars(module), **{k: v for k, v in saved.items() if k in module._restored_settings})
    required = {name: own for name, own in restored._required_settings().items() if name in saved}
    differences = [found for name, own in required.items() if (found := _difference(name, saved[name], own))]
    if differences:
        raise RuntimeError(
            f"state_dict was saved from a different function than this {type(module).__name__}: "
            f"{'; '.join(differences)}. Build the module as it was saved. {remedy}"
        )
    captured = _captured(required)
    sizes = [weight.numel() for weight in captured]
    if sum(sizes) == len(weights):  # Those on the meta device were not saved.
        with torch.no_grad():
            for weight, values in zip(captured, weights.split(sizes), strict=True):
                weight.copy_(values.view(weight.shape))


def _captured(settings: dict[str, Any]) -> list[Tensor]:
    return [weight for a in settings.values() if isinstance(a, Fingerprint) for weight in a.captured]


def _difference(name: str, saved: Any, own: Any) -> str | None:
    if isinstance(own, Fingerprint) and isinstance(saved, list):
        if own.matches(*saved):
            return None
        here = "one that" if own.name == saved[0] else f"{own.name}, which"
        return f"its {name} was {saved[0]}, and here it is {here} gives other values"
    saved, own = (saved[0] if own is None and isinstance(saved, list) else saved), getattr(own, "name", own)
    return None if saved == own else f"its {name} was {saved!r}, and here it is {own!r}"


def _encode(settings: dict[str, Any]) -> Tensor:
    # `float` converts a NumPy scalar or a 0-d tensor that the user assigned to an attribute.
    text = json.dumps(settings, separators=(",", ":"), default=float).encode()
    text = text.ljust(_BLOCK * math.ceil(len(text) / _BLOCK))
    digits = f"{zlib.crc32(text):08x}{len(text):08x}{text.hex()}"
    return torch.tensor([int(digit, 16) for digit in digits], dtype=torch.float32, device="cpu")


def _decode(state: Tensor) -> tuple[dict[str, Any], Tensor]:
    """The settings, and the captured weights in one vector."""
    state = state.flatten()

    def digits(start: int, end: int) -> str:
        return "".join(f"{digit:x}" for digit in state[start:end].float().round().long().tolist())

    end = 16 + 2 * int(digits(8, 16), 16)
    text = bytes.fromhex(digits(16, end))
    if int(digits(0, 8), 16) != zlib.crc32(text):
        raise ValueError("the checksum of the settings is wrong")
    return json.loads(text), state[end:]
