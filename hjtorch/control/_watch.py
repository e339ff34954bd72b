"""Noticing, in about a microsecond, that a module has changed since something was computed from it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hjtorch._inputs.functions import ConvertTensors


class Watch:
    """Sees a new attribute, parameter or submodule, and any change in a tensor, also through `.data`.

    Each of `functions` is called at `time`, which shows most changes in what it closes over.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: Iterable[str],
        others: list[Tensor],
        functions: list[Callable],
        time: Tensor,
    ) -> None:
        self.slots: list[tuple[dict, str, Any]] = []
        self.lengths = []
        for part in module.modules():
            own = vars(part)
            self.slots += [(own, name, own[name]) for name in (*settings, "ord", "function") if name in own]
            for held in part._parameters, part._buffers, part._modules:
                self.slots += [(held, name, value) for name, value in held.items()]
            if isinstance(part, nn.ModuleList):
                self.lengths.append((part._modules, len(part)))
        self.named = dict([*module.named_parameters(), *module.named_buffers()])
        self.tensors = list(dict.fromkeys([*self.named.values(), *others]))

        # NumPy reads a CPU tensor's memory far faster than torch compares it.
        plain = [a.is_cpu and a.dtype in (torch.float32, torch.float64) for a in self.tensors]
        arrays = [(a, a.detach().numpy()) for a, quick in zip(self.tensors, plain, strict=True) if quick]
        self.arrays = [(a.data_ptr, a.data_ptr(), array.tobytes, array.tobytes()) for a, array in arrays]
        self.copies = [
            (a, a.detach().clone()) for a, quick in zip(self.tensors, plain, strict=True) if not quick
        ]
        self.time = time
        self.samples = [(sample, sample()) for sample in map(self._sampler, functions)]

    def unchanged(self) -> bool:
        for held, name, value in self.slots:
            if held.get(name) is not value:
                return False
        for address, old_address, contents, old_contents in self.arrays:
            if address() != old_address or contents() != old_contents:
                return False
        for held, length in self.lengths:
            if len(held) != length:
                return False
        for tensor, copy in self.copies:
            if tensor.device != copy.device or tensor.dtype != copy.dtype or not torch.equal(tensor, copy):
                return False
        return not self.samples or all(sample() == before for sample, before in self.samples)

    def _sampler(self, function: Callable) -> Callable[[], Any]:
        def bare() -> Any:
            value = function(self.time.clone())
            return value.tolist() if hasattr(value, "tolist") else torch.tensor(value).tolist()

        def converted() -> Any:
            with ConvertTensors(self.time):
                return bare()

        try:
            bare()
        except RuntimeError:  # It closes over tensors of another dtype or device.
            return converted
        return bare
