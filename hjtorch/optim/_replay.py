"""Make the many evaluations of one step look like a single forward pass."""

import random
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hjtorch._torch_private import copy_all, members

Source = tuple[Callable[[], Any], Callable[[Any], object]]  # reads and writes a random state


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return torch.equal(a, b)
    if isinstance(a[1], np.ndarray):
        return a[2:] == b[2:] and a[1].tobytes() == b[1].tobytes()
    return a == b


def _can_change(buffer: Tensor) -> bool:
    """False for buffers that cannot be written in place: lazy, sparse and expanded ones."""
    if nn.parameter.is_lazy(buffer):
        return False
    return buffer.layout == torch.strided and 0 not in buffer.stride()


def _copy(buffer: Tensor) -> tuple[Tensor, Tensor]:
    return buffer, buffer.detach().clone()


def _prepare(module: nn.Module) -> None:
    """Deal with the modules that would lose curvature."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise TypeError(
            "closure calls a DistributedDataParallel module, whose averaging does not reach "
            "curvature products. Call the plain model and pass process_group= to HessianFree."
        )
    if isinstance(module, nn.RNNBase):  # cuDNN's have no second derivatives; the step's end undoes this
        torch.backends.cudnn.enabled = False


class Replay:
    """The random states and module buffers of one step.

    Every evaluation starts from their values before the step. Before a second one, `keep` notes where the
    first left them. `finish` puts them there, and `rewind` undoes the step.
    """

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.before: list[Any] = []
        self.after: list[Any] = []
        self.unused: set[int] = set()  # the sources that the first evaluations did not draw from
        self.generators: set[torch.Generator] = set()
        self.modules: set[nn.Module] = set()
        self.slots: list[tuple[nn.Module, str]] = []
        self.buffers_before: list[tuple[Tensor, Tensor]] = []  # the buffer, and a copy of its value
        self.buffers_after: list[tuple[Tensor, Tensor]] = []

    def add_global_generators(self, devices: Iterable[torch.device]) -> None:
        self._add_source(torch.get_rng_state, torch.set_rng_state)
        self._add_source(random.getstate, random.setstate)
        self._add_source(np.random.get_state, np.random.set_state)
        for device in devices:
            if device.type != "cpu":
                api = torch.get_device_module(device)
                self._add_source(
                    partial(api.get_rng_state, device), partial(api.set_rng_state, device=device)
                )

    def _add_source(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.sources.append((read, write))
        self.before.append(read())

    def add_generator(self, generator: torch.Generator) -> None:
        if generator not in self.generators and generator is not torch.default_generator:
            self.generators.add(generator)
            self._add_source(generator.get_state, generator.set_state)

    def _add_module(self, module: nn.Module) -> None:
        _prepare(module)
        self.modules.add(module)
        children, buffers = members(module)
        for name, buffer in buffers.items():
            if buffer is not None and _can_change(buffer):
                self.slots.append((module, name))
                self.buffers_before.append(_copy(buffer))
        for child in children.values():
            if child is not None and child not in self.modules:
                self._add_module(child)

    @contextmanager
    def finding_modules(self) -> Iterator[None]:
        """Note the buffers of each module that this thread calls, before it runs."""
        thread = threading.get_ident()

        def hook(module: nn.Module, inputs: object) -> None:
            if module not in self.modules and threading.get_ident() == thread:
                self._add_module(module)

        with nn.modules.module.register_module_forward_pre_hook(hook):
            yield

    def keep(self) -> None:
        """After the closure's first evaluation."""
        self.after = [read() for read, _ in self.sources]
        self.unused = {i for i, pair in enumerate(zip(self.before, self.after, strict=True)) if _same(*pair)}
        self.buffers_after = [_copy(getattr(module, name)) for module, name in self.slots]
        for i, ((old, _), (new, _)) in enumerate(zip(self.buffers_before, self.buffers_after, strict=True)):
            # A cache that grew, as of rotary embeddings, stays: its module may remember the new length.
            module, name = self.slots[i]
            if new.shape != old.shape and name not in module.state_dict():
                self.buffers_before[i] = self.buffers_after[i]

    def statistics(self) -> list[int]:
        """The slots of the running statistics that the closure's first evaluation updated."""
        modules = (module for module, _ in self.slots[: len(self.buffers_after) if self.after else None])
        return [i for i, m in enumerate(modules) if m.training and "running_var" in members(m)[1]]

    def keep_statistics(self) -> None:
        """Take them from the latest evaluation instead."""
        for i in self.statistics():
            self.buffers_after[i] = _copy(getattr(*self.slots[i]))

    def undo_statistics(self) -> None:
        """Put them back as they were before the step."""
        if slots := self.statistics():
            buffers = [members(module)[1][name].data for module, name in (self.slots[i] for i in slots)]
            copy_all(buffers, [self.buffers_before[i][1] for i in slots])
        for i in slots if self.after else ():
            self.buffers_after[i] = self.buffers_before[i]

    def keep_new_draws(self) -> None:
        """After the curvature closure's: a source that it alone draws from must advance too."""
        self.after += self.before[len(self.after) :]
        for i, (read, _) in enumerate(self.sources):
            if _same(self.before[i], self.after[i]):
                self.after[i] = read()
        self.unused = {i for i in self.unused if _same(self.before[i], self.after[i])}

    def rewind(self) -> None:
        self._restore(self.before, self.buffers_before, self.unused)

    def skip(self) -> None:
        """Restore the buffers but not the random states, which would draw the same bad batch for ever."""
        if not self.after:
            self.keep()
        self._restore(self.after, self.buffers_before)

    def finish(self) -> None:
        buffers = self.buffers_after + self.buffers_before[len(self.buffers_after) :]
        self._restore(self.after, buffers, self.unused)

    def _restore(
        self, states: list[Any], buffers: list[tuple[Tensor, Tensor]], skipped: Container[int] = ()
    ) -> None:
        for i, ((_, write), state) in enumerate(zip(self.sources, states, strict=False)):
            if i not in skipped:
                write(state)
        for (module, name), (buffer, value) in zip(self.slots, buffers, strict=True):
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if buffer.shape != value.shape:  # observers resize theirs
                buffer.resize_(value.shape)
        if buffers:
            # Through .data, since batch norm saves its statistics for a backward pass that is still to come.
            copy_all([buffer.data for buffer, _ in buffers], [value for _, value in buffers])
