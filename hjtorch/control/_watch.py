"""Noticing, in about a microsecond, that a module has changed since something was computed from it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hjtorch._inputs.functions import ConvertTensors
from hjtorch.control._variables import Variables


class Watch:
    """Sees a new attribute, parameter or submodule, and any change in a tensor, also through `.data`.

    It also sees a change in the variables that the `functions` of t read. For state that Python cannot look
    into, such as a compiled object's, it calls each of them at `time`.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: Iterable[str],
        other_tensors: list[Tensor],
        functions: list[Callable],
        time: Tensor,
    ) -> None:
        self.entries: list[tuple[dict, str, Any]] = []  # A dict, a key and the value that it had.
        self.lengths = []
        for part in module.modules():
            own = vars(part)
            self.entries += [(own, key, own[key]) for key in (*settings, "ord", "function") if key in own]
            for held in part._parameters, part._buffers, part._modules:
                self.entries += [(held, key, value) for key, value in held.items()]
            if isinstance(part, nn.ModuleList):
                self.lengths.append((part._modules, len(part)))

        self.time, self.variables = time, Variables(functions)
        before = [(read, read()) for read in self.variables.readers]
        samples = [(sample, sample()) for sample in map(self._sampler, functions)]
        # What a function changes whenever it is called, such as a count of its calls, is left out.
        self.readings = [(read, reading) for read, reading in before if read() == reading] + samples

        self.named = dict([*module.named_parameters(), *module.named_buffers()])
        self.tensors = list(dict.fromkeys([*self.named.values(), *other_tensors, *self.variables.tensors]))
        self.arrays, self.copies = [], []
        for tensor in self.tensors:
            if tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64) and not tensor.is_sparse:
                # NumPy reads a CPU tensor's memory far faster than torch compares it.
                array = tensor.detach().numpy()
                self.arrays.append((tensor.data_ptr, tensor.data_ptr(), array.tobytes, array.tobytes()))
            else:
                self.copies.append((tensor, tensor.detach().to_dense().clone()))

    def unchanged(self) -> bool:
        for held, key, value in self.entries:
            if held.get(key) is not value:
                return False
        for address, old_address, contents, old_contents in self.arrays:
            if address() != old_address or contents() != old_contents:
                return False
        for held, length in self.lengths:
            if len(held) != length:
                return False
        for tensor, copy in self.copies:
            if (
                tensor.device != copy.device
                or tensor.dtype != copy.dtype
                or not copy.equal(tensor.to_dense())
            ):
                return False
        return not self.readings or all(read() == before for read, before in self.readings)

    def _sampler(self, function: Callable) -> Callable[[], Any]:
        def bare() -> Any:
            value = function(self.time.clone())
            value = value.to_dense() if isinstance(value, Tensor) else value
            return (value if hasattr(value, "tolist") else torch.tensor(value, dtype=torch.float64)).tolist()

        def converted() -> Any:
            with ConvertTensors(self.time):
                return bare()

        try:
            bare()
        except RuntimeError:  # It closes over tensors of another dtype or device.
            return converted
        return bare
