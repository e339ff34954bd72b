"""Detects that the net which a table came from has changed, so that the table is out of date."""

import ctypes
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from hjtorch._inputs.tracing import readable
from hjtorch._torch_private import exporting
from hjtorch.nn._riccati.problem import COEFFICIENTS

_ATTRIBUTES = ("horizon", "breakpoints", *COEFFICIENTS)
_sources: "WeakValueDictionary[int, Source]" = WeakValueDictionary()


class Source:
    """A net as it was when it was integrated. `used` are the tensors that its functions of t close over.

    The tensors' contents are compared, because their version counters miss changes made through `.data`.
    A copy has no net, and remembers only whether the table was already `stale`.
    """

    def __init__(
        self, net: nn.Module | None = None, used: Sequence[Tensor] = (), stale: bool = False
    ) -> None:
        self.net, self.stale, self.key = net, stale, id(self)
        _sources[self.key] = self
        if net is None:
            return
        self.used = [tensor for tensor in used if tensor.layout == torch.strided]
        self.first, self.values = next(net.parameters()), self._values()
        self.contents = [*map(_contents, self.values)]
        # The quick test: the same objects, at the same addresses, with the same bytes there.
        self.ids = [*map(id, self.values)]
        self.tensors = [value for value in self.values if isinstance(value, Tensor)]
        self.aliases = [tensor.detach() for tensor in self.tensors]  # They keep that memory allocated.
        self.addresses = [*map(Tensor.data_ptr, self.tensors)]
        self.memory = [*map(_memory, self.tensors)] if all(map(_is_plain, self.tensors)) else None
        self.bytes = b"".join(self.memory or ())

    def __reduce__(self) -> tuple:
        return Source, (None, (), self.changed())

    def changed(self) -> bool:
        if self.net is None:
            return self.stale
        values = self._values()
        if (
            self.memory
            and [*map(id, values)] == self.ids
            and [*map(Tensor.data_ptr, self.tensors)] == self.addresses
        ):
            return b"".join(self.memory) != self.bytes
        # While a graph is traced or captured, torch cannot copy a tensor for us to read.
        if not readable(self.first) and not all(_is_plain(a) for a in values if isinstance(a, Tensor)):
            return False
        return [*map(_contents, values)] != self.contents

    def checked(self, tensor: Any) -> Tensor:
        """`tensor`, or an error if the net has changed. A compiled graph repeats the check in each call."""
        if self.net is not None and torch.compiler.is_dynamo_compiling():
            return tensor if exporting() else _checked_in_graph(tensor, self.key)
        if self.changed():
            raise RuntimeError(
                "The RiccatiHJ that this table came from has changed since it was integrated. Call "
                "net.integrated() again. To keep a table while its net changes, use "
                "copy.deepcopy(net.integrated())."
            )
        return tensor

    def _values(self) -> list:
        net = vars(self.net)  # Looking up a module's tensors by name would double the time of a call.
        held = (*net["_parameters"].values(), *net["_buffers"].values(), *net["_modules"].values())
        return [*held, *self.used, *map(net.get, _ATTRIBUTES)]


@torch.library.custom_op("hjtorch::check_riccati_source", mutates_args=())
def _checked_in_graph(tensor: Tensor, key: int) -> Tensor:
    return _sources[key].checked(tensor).clone()


_checked_in_graph.register_fake(lambda tensor, key: torch.empty_like(tensor))


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.is_contiguous()


def _memory(tensor: Tensor) -> Any:
    """The bytes of a plain tensor, in place. They are valid while it keeps its address."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def _contents(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    plain = value if _is_plain(value) else value.detach().cpu().contiguous()
    return bytes(_memory(plain))
