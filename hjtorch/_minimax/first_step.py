"""Packed programs with another first step, for a time between two steps.

Building new programs in torch costs fifty solves of a small problem. This rewrites the few numbers that the
first step decides, in NumPy, whose calls are far cheaper.
"""

import copy
from array import array

import numpy as np
import torch
from torch.nn.functional import pad

from hjtorch._minimax import cpp
from hjtorch._minimax.program import Program


class FirstStep:
    """For programs of several steps that share one motion, and whose targets no disturbance has raised."""

    def __init__(self, packed: cpp.Packed) -> None:
        program, left = packed.alternatives[0]
        self.packed, self.left, motion = packed, left, program.motion
        self.later = motion.transition[left - 1].numpy()
        self.drift = motion.drift[left - 1].numpy()
        self.center, self.axes = (
            motion.controls.center.detach().numpy(),
            motion.controls.axes.detach().numpy(),
        )
        self.parts = [_Part(program, left, packed.lanes) for program, _ in packed.alternatives]

    def replaced_by(self, step: np.ndarray) -> cpp.Packed:
        """`step` [n, n + k] maps the state and the control at the start of the step to the state after it."""
        whole, dim = self.later @ step, len(step)
        transition, effects = whole[:, :dim], whole[:, dim:]
        drift, effects = self.drift + effects @ self.center, effects @ self.axes
        packed = copy.copy(self.packed)
        packed.memory = [part.record(transition, drift, effects) for part in self.parts]
        pairs = [number for record, _ in packed.memory for number in (record.buffer_info()[0], self.left)]
        packed.lists, packed.small = {False: array("q", pairs)}, False
        packed.address = packed.lists[False].buffer_info()[0]
        return packed


class _Part:
    """One program. The solver reads only row `left` of its transitions, offsets and scalars."""

    def __init__(self, program: Program, left: int, lanes: int) -> None:
        self.original, tensors = program.packed[lanes, 1]
        transition, offset, scalars, gains = (tensors[index] for index in cpp.STEP_TENSORS)
        rows = transition[left], offset[left], scalars[left]
        pieces = [pad(a.flatten(), (0, -a.numel() % lanes)) for a in (*rows, gains)]
        self.template = torch.cat(pieces)
        starts = np.cumsum([0, *map(len, pieces[:-1])]).tolist()
        # Each address is moved back, so that its row `left` is the one in the template.
        skipped = [left * row.numel() for row in rows] + [0]
        self.addresses = [
            (index - len(tensors), 8 * (start - skip))
            for index, start, skip in zip(cpp.STEP_TENSORS, starts, skipped, strict=True)
        ]

        self.matrix, self.offset, basis = (
            a.detach().numpy() for a in (program.matrix, program.offset[left], program.basis)
        )
        self.to_gains = basis.T @ self.matrix
        self.largest_in_matrix, self.largest_in_basis = abs(self.matrix).max(0), abs(basis).max(0)
        self.later_reach = float(scalars[left - 1, 3])
        dim, (rank, _, size) = self.matrix.shape[1], program.gains.shape
        block, lane = divmod(left - 1, lanes)
        places = np.arange(len(self.template))
        self.transition_at = places[: starts[1]].reshape(dim, -1)[:, :dim].T
        self.offset_at = slice(starts[1], starts[1] + len(self.matrix))
        self.reach_at, self.magnitudes_at = starts[2] + 3, slice(starts[2] + 4, starts[2] + 4 + dim)
        self.gains_at = places[starts[3] :].reshape(rank, -1, size, lanes)[:, block, :, lane].copy()

    def record(self, transition: np.ndarray, drift: np.ndarray, effects: np.ndarray) -> tuple:
        """A `Program` of csrc/control/program.h, and the memory that it points to."""
        memory, gains = self.template.clone(), self.to_gains @ effects
        numbers = memory.numpy()
        numbers[self.transition_at], numbers[self.gains_at] = transition, gains
        numbers[self.offset_at] = self.offset + self.matrix @ drift
        numbers[self.reach_at] = self.later_reach + (self.largest_in_basis @ abs(gains)).sum()
        numbers[self.magnitudes_at] = self.largest_in_matrix @ abs(transition)
        record, address = self.original[:], memory.data_ptr()
        for index, shift in self.addresses:
            record[index] = address + shift
        return record, memory
