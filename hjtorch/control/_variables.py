"""The variables that a Python function can read, so that a change in it is seen without calling it."""

import dis
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

_LIBRARIES = sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep
# Attributes that Python and torch read without the user's code naming them.
_IMPLICIT = "__call__", "__getitem__", "forward", "training", "_parameters", "_buffers", "_modules"


class Variables:
    """Follows closures, defaults, containers, and the globals and attributes that the user's code names.

    Installed code is not read, so all attributes of its objects are followed. Each of `readers` returns
    something else once a variable has changed, except for the contents of `tensors`.
    """

    def __init__(self, functions: Iterable[Callable]) -> None:
        self.readers: list[Callable[[], Any]] = []
        self.tensors: list[Tensor] = []
        self._seen: dict[int, Any] = {}  # Holding the values keeps their ids from being used again.
        self._pending: list[Any] = list(functions)
        self._attributes = set(_IMPLICIT)
        self._owners: list[tuple[Any, set[str]]] = []  # Objects, with their attributes not yet followed.
        while self._pending:
            while self._pending:
                if id(value := self._pending.pop()) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            for owner, rest in self._owners:
                for name in rest & self._attributes:
                    rest.remove(name)
                    self._follow_attribute(owner, name)

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            self.readers.append(value.tobytes)
        elif isinstance(value, tuple):
            self._pending += value
        elif isinstance(value, list | deque | dict):
            self._follow(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, CellType):
            self._follow_one(partial(_contents, value))
        elif isinstance(value, MethodType):
            self._pending += value.__self__, value.__func__
        elif isinstance(value, staticmethod | classmethod | property):
            self._pending.append(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, partial):
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType | type):
            if not _installed(value):
                self._owners.append((value, set(vars(value))))
        elif _installed(type(value)) and not isinstance(value, nn.Module):
            self._pending.append(getattr(value, "__dict__", None))
        else:
            self._pending += type(value).__mro__
            self._owners.append((value, set(object.__dir__(value))))

    def _visit_function(self, function: FunctionType) -> None:
        self._pending += function.__closure__, function.__defaults__, function.__kwdefaults__
        if _in_library(function.__code__.co_filename):
            return
        for operation, name in set(_names_read(function.__code__)):
            if operation == "LOAD_GLOBAL":
                self._follow_one(partial(function.__globals__.get, name))
            else:
                self._attributes.add(name)

    def _follow_attribute(self, owner: Any, name: str) -> None:
        if isinstance(getattr(type(owner), name, None), MemberDescriptorType):  # One of `__slots__`.
            self._follow_one(partial(getattr, owner, name, None))
        elif hasattr(owner, "__dict__"):
            self._follow_one(partial(vars(owner).get, name))

    def _follow(self, values: Iterable) -> None:
        self._pending += values
        self.readers.append(lambda: list(map(id, values)))

    def _follow_one(self, get: Callable[[], Any]) -> None:
        self._pending.append(get())
        self.readers.append(lambda: id(get()))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _installed(value: ModuleType | type) -> bool:
    """Whether a module or a class comes with Python or with an installed package."""
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name in sys.builtin_module_names or _in_library(file)


def _in_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file


def _names_read(code: CodeType) -> Iterator[tuple[str, str]]:
    """The globals and attributes that the code and any function inside it read, each with its operation."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            yield instruction.opname, instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _names_read(instruction.argval)
