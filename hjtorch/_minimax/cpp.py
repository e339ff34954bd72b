"""The CPU backend: lays programs out for csrc/control, and calls it."""

import ctypes
import os
from array import array
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import pad

from hjtorch._minimax.program import Program, Request
from hjtorch._minimax.sets import Kind
from hjtorch._torch_private import EXTENSION_FILE

# The numbers in a vector of the build in use. 0 sends CPU tensors to plain torch.
lanes = 0
# OpenMP's threads do not survive a fork, and a child that waits for them hangs.
_forks: list[None] = []
# One call does about this many operations, so that Ctrl-C is heard within a second or so.
_WORK = 2**29
# Up to this much work for a point, a batch is faster with a point in each lane.
_SMALL = 8000
# Where the transitions, offsets, scalars and gains are among the tensors of a packed program.
STEP_TENSORS = 0, 2, 3, 5

if find_spec("hjtorch._minimax._solver"):
    from hjtorch._minimax import _solver

    lanes = _solver.most_lanes()
    _parallel_for = ctypes.cast(ctypes.CDLL(EXTENSION_FILE).torch_parallel_for, ctypes.c_void_p).value or 0
    os.register_at_fork(after_in_child=lambda: _forks.append(None))


def serves(x: Tensor) -> bool:
    return lanes > 0 and x.is_cpu


class Packed:
    """Programs with the same states and controls, each with the number of steps that it has left."""

    def __init__(self, alternatives: Sequence[tuple[Program, int]]) -> None:
        self.lanes, self.count, self.alternatives = lanes, len(alternatives), alternatives
        self.lists: dict[bool, array] = {}
        self.memory: list[tuple] = []  # What the lists point to, where the programs do not hold it.
        self.address = self._address(False)
        last, left = alternatives[-1]
        rank, _, size = last.gains.shape[-3:]
        work = (100 + rank * rank) * (left * size + last.matrix.shape[0])
        self.small = self.count == 1 and work <= _SMALL
        self.most_points = (
            1 + int(_WORK / work / self.count**0.5) if last.basis.ndim == 2 else len(last.basis)
        )

    def run(
        self, x: Tensor, results: Tensor, points: int, first: int, width: int, tolerance: float,
        earliest: bool = False, extra: Tensor | None = None,
    ) -> int:  # fmt: skip
        """Fill `results` with columns of the table. Returns how many points have too wide a gap.

        x and the results are contiguous, and both float32 or both float64.
        """
        item_size, at, out = x.itemsize, x.data_ptr(), results.data_ptr()
        more, stride = (0, 0) if extra is None else (extra.data_ptr(), extra.shape[1])
        threads = 1 if points == 1 or _forks else torch.get_num_threads()
        across = points >= 16 and self.small and not earliest and extra is None
        address, failed, most = self._address(True) if across else self.address, 0, self.most_points
        while True:
            failed += _solver.search(
                self.lanes, across, address, self.count, earliest, tolerance, min(points, most), item_size,
                at, more, stride, out, first, width, _parallel_for, threads,
            )  # fmt: skip
            if (points := points - most) <= 0:
                return failed
            at, out = at + most * item_size * x.shape[-1], out + most * item_size * width
            more += most * 8 * stride

    def _address(self, across: bool) -> int:
        """Of the list of `Alternative`s, laid out for a point in each lane or not."""
        if across not in self.lists:
            layout = (1, self.lanes) if across else (self.lanes, 1)
            pairs = [(_program_address(program, *layout), left) for program, left in self.alternatives]
            self.lists.setdefault(across, array("q", chain(*pairs)))
        return self.lists[across].buffer_info()[0]


def solve(program: Program, x: Tensor, left: int, request: Request, offsets: Tensor | None) -> Tensor:
    """The program's table."""
    extra = x.new_full((len(x), 1), torch.inf) if request.cutoff is None else request.cutoff[:, None]
    extra = extra.contiguous() if offsets is None else torch.cat([extra, _padded(offsets, lanes)], 1)
    table = x.new_empty(len(x), request.width)
    Packed([(program, left)]).run(
        x.contiguous(), table, len(x), 0, request.width, request.tolerance, False, extra
    )
    return table


def _padded(a: Tensor, width: int, value: float = 0.0) -> Tensor:
    """With rows that are whole vectors of `width` entries."""
    return pad(a, (0, -a.shape[-1] % width), value=value)


@torch.no_grad()
def _program_address(program: Program, width: int, copies: int) -> int:
    """Of a `Program` of csrc/control/program.h, whose vectors hold `width` entries or `copies` of one."""
    if (width, copies) in program.packed:
        return program.packed[width, copies][0].buffer_info()[0]
    motion, controls = program.motion, program.motion.controls
    (rows, dim), (rank, steps, size) = program.matrix.shape, program.gains.shape[-3:]
    single = steps == 1 and controls.kind != Kind.POLYTOPE

    def in_blocks(a: Tensor, value: float, group: int = 1) -> Tensor:
        """[..., N, entries] -> [..., blocks * entries * width]. A single step's `group` shares a lane."""
        a = a[..., 0, :].unflatten(-1, (-1, group)) if single else a
        return _padded(a.mT, width, value).unflatten(-1, (-1, width)).transpose(-3, -2).flatten(-3)

    limits = in_blocks(motion.limits, 1.0, 2 if controls.kind == Kind.BOX else 1)
    if single and controls.kind == Kind.BALL:
        limits = limits[:, :1].expand(-1, width)
    transition, matrix, offset, basis = (
        _padded(a, width)
        for a in (
            motion.transition.mT,
            program.matrix.T,
            program.offset + motion.drift @ program.matrix.T,
            program.basis.mT,
        )
    )
    repeated = transition, matrix, offset, program.scalars, basis, in_blocks(program.gains, 0.0), limits
    normals, vertices = (limits[:0] if a is None else a for a in (controls.normals, controls.vertices))
    tensors = [
        *(a[..., None].expand(*a.shape, copies) for a in repeated),
        normals,
        vertices,
        controls.center,
        controls.axes,
    ]
    tensors = [a.clone(memory_format=torch.contiguous_format) for a in tensors]  # New tensors are aligned.
    record = [dim, rows, program.weighted, rank, steps, single, size, controls.faces, len(vertices)]
    record += [len(controls.center), controls.kind, program.kind, program.squared, basis.ndim == 3]
    record += [limits.shape[1] if len(limits) > 1 else 0, *(a.data_ptr() for a in tensors)]
    return program.packed.setdefault((width, copies), (array("q", record), tensors))[0].buffer_info()[0]
