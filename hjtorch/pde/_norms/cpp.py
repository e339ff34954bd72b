"""The CPU backend: factors the gains of a pair, lays it out for csrc/hopf, and calls that."""

import ctypes
import math
import os
import struct
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import pad

from hjtorch._inputs.norm_forms import NormForm
from hjtorch._torch_private import EXTENSION_FILE
from hjtorch.pde._norms.forms import floor, gains_of

# The build in use: "best", "baseline", or None for plain torch. Tests and benchmarks set it.
build: str | None = None
# One call does about this many operations, so that Ctrl-C is heard within a second or so.
_WORK = 2**31
_ORDERS = {1: 0, 2: 1, math.inf: 2}
# OpenMP's threads do not survive a fork, and a child that waits for them hangs.
_forks: list[None] = []

if find_spec("hjtorch.pde._norms._cpu"):
    from hjtorch.pde._norms import _cpu

    build = "best"
    _PARALLEL_FOR = ctypes.cast(ctypes.CDLL(EXTENSION_FILE).torch_parallel_for, ctypes.c_void_p).value or 0
    os.register_at_fork(after_in_child=lambda: _forks.append(None))


def available() -> bool:
    return build is not None


def _qr_in_place(tall: Tensor) -> tuple[Tensor, Tensor]:
    """Q, in the memory of the matrix, and R. Blocks of rows that fit in the cache are factored first."""
    blocks, triangles = tall.tensor_split(max(1, len(tall) // max(2**13, 64 * tall.shape[1]))), []
    for block in blocks:
        q, r = torch.linalg.qr(block)
        block.copy_(q)
        triangles.append(r)
    if len(blocks) > 1:
        q, r = torch.linalg.qr(torch.cat(triangles))
        for block, rotation in zip(blocks, q.chunk(len(blocks)), strict=True):
            block.copy_(block @ rotation)
    return tall, r


def _factor(
    gains: Tensor, round_initial: bool, round_control: bool
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """(left, core, right) with gains = left^T core right. A 2-norm allows a rotation on its side.

    The gains may be overwritten.
    """
    if gains.ndim == 2 and round_initial and round_control:
        left, values, right = torch.linalg.svd(gains, full_matrices=False)
        return left.T, pad(values, (0, 1)), right
    if gains.ndim == 2 and round_initial and len(gains) > gains.shape[1] + 1:
        left, core = _qr_in_place(gains)
        return left.T, pad(core, (0, 0, 0, 1)), None
    if gains.ndim == 2 and round_control and gains.shape[1] > len(gains):
        right, core = _qr_in_place(gains.T)
        return None, core.T, right.T
    return None, gains, None


class Packed:
    """Two written-out forms on the CPU, as the `Pair` of csrc/hopf/pair.h."""

    def __init__(self, initial: NormForm, hamiltonian: NormForm) -> None:
        gains = gains_of(initial, hamiltonian)
        left, core, right = _factor(gains, initial.order == 2, hamiltonian.order == 2)
        self._arrays: list[Tensor] = []
        record = []
        for form in initial, hamiltonian:
            record += [_ORDERS[form.order], form.squared, *self._matrix(form.matrix)]
        record += [*self._matrix(left), *self._matrix(core), *self._matrix(right)]
        record += map(self._address, (initial.center, initial.lower, initial.upper, hamiltonian.slope))
        numbers = float(floor(initial)), float(initial.radius), -float(hamiltonian.radius)
        self._record = struct.pack(f"{len(record)}q3d", *record, *numbers)
        work = 200 * core.numel() if core.ndim == 1 else 8 * core.numel() * (4 + min(core.shape))
        self._most_points = 2 + _WORK // (
            work + 8 * (initial.matrix.numel() + hamiltonian.matrix.numel()) + 4000
        )

    def _address(self, array: Tensor) -> int:
        self._arrays.append(array.contiguous())
        return self._arrays[-1].data_ptr()

    def _matrix(self, matrix: Tensor | None) -> tuple[int, ...]:
        return (
            (0, 0, 0, 0)
            if matrix is None
            else (self._address(matrix), len(matrix), matrix.shape[-1], matrix.ndim == 1)
        )

    def solve(
        self, x: Tensor, t: Tensor | float, first: int, width: int, tolerance: float | None, flat: bool
    ) -> Tensor:
        """Columns of the table of results, for CPU points [..., n] in float32 or float64.

        t is a number, or contiguous in float64 with one time for each point.
        """
        points, shape, size = x.contiguous(), x.shape, x.itemsize
        dim, count = shape[-1], x.numel() // shape[-1]
        results = points.new_empty(size=shape[:-1] if flat else (*shape[:-1], width))
        times, time = (t.data_ptr(), 0.0) if isinstance(t, Tensor) else (0, t)
        threads = 1 if _forks else torch.get_num_threads()
        for start in range(0, count, self._most_points):
            if _cpu.solve(
                self._record, min(count - start, self._most_points), size,
                points.data_ptr() + start * dim * size, times and times + 8 * start, time, tolerance or 0.0,
                results.data_ptr() + start * width * size, first, width,
                _PARALLEL_FOR, threads, build == "baseline",
            ):  # fmt: skip
                raise ArithmeticError("Pivoting did not close the gap of every point.")
        return results
