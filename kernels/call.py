"""One call's operands, as the kernels take them, and the launches that both passes share."""

import math
from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from hjtorch.kernels import halves, parts, scores
from hjtorch.kernels.forward import Screen
from hjtorch.kernels.plan import Card, Plan, cut, divides_n, family, plan
from hjtorch.kernels.schedule import Buffer, Schedule
from hjtorch.kernels.scores import Side

NO_SCREEN = Screen(Buffer(torch.int32), Buffer(torch.int64), Buffer(torch.float32), Buffer(torch.int32))


class Operand(NamedTuple):
    """What a schedule depends on in a contiguous tensor. One with a single batch serves all the batches."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for a float.
    aligned: bool


def row_tile(n: int) -> tuple[int, int]:
    """Rows and coordinates a step, for the kernels that only read through rows."""
    depth = min(256, next_power_of_2(n))
    return min(256, 2048 // depth), depth


class Call(Schedule):
    """The operands are x, t, p, theta and gamma as in the backend contract, then any others.

    For a chunk of the points, `whole` is the number of all of them, which decides the arithmetic.
    """

    def __init__(
        self, device: torch.device, card: Card, batches: int, operands: tuple, whole: int = 0
    ) -> None:
        super().__init__(device, len(operands))
        self.operands: list[Any] = [a and Operand(*a) for a in operands]
        x, t, _, _, gamma = self.operands[:5]
        self.card, self.batches, self.dtype = card, batches, x.dtype
        self.real = torch.promote_types(x.dtype, torch.float32)
        (_, self.size, self.n), (_, self.heads, self.m) = x.shape, gamma.shape
        self.times = t.shape[2] if t else 0
        self.groups = batches * self.heads
        self.inputs = [
            Buffer(a.dtype, slot, 0, a.aligned) if a else Buffer(self.real)
            for slot, a in enumerate(self.operands, 1)
        ]
        self.points = self._side(0, 1, 1, self.size, self.size)
        self.neurons = self._side(2, 3, 4, self.m, self.heads * self.m)
        self.family = family(self.dtype, whole or self.size, self.m, self.n)
        self.divided = divides_n(whole or self.size, self.m, self.n)
        self.units, self.stored = Buffer(torch.int32), False

    def _side(self, data: int, time: int, bias: int, size: int, stride: int) -> Side:
        buffers = self.inputs[data], self.inputs[time], self.inputs[bias]
        strides = [stride if (a := self.operands[i]) and a.shape[0] > 1 else 0 for i in (data, time, bias)]
        return Side._make((buffers[0], Buffer(torch.float32), Buffer(self.real), *buffers, *strides, size))

    def plan(self, task: str, other_size: int = 256, tf32: bool = False) -> Plan:
        """Tiles shrink to the size of the other side."""
        most, grain = min(256, next_power_of_2(other_size)), 1 if self.m % 4 else 4
        return plan(
            self.card, self.family, task, self.dtype, self.n, self.times, most, grain, self.stored, tf32
        )

    def add_tiled(self, kernel: Any, programs: int, arguments: tuple, K: Plan, *constants: Any) -> None:
        self.add(kernel, programs, arguments, (K, *constants), K.warps, K.stages)

    def slots(self, K: Plan) -> int:
        """About how many programs the card runs at once."""
        return self.card.processors * (2 if K.own * K.other >= 8192 else 16 // K.warps)

    def total(self, source: Buffer, target: Buffer, sheets: int, count: int, size: int) -> None:
        """Sum source [sheets, count, size] into target [sheets, size]."""
        tile = (128, 16) if count > 32 and sheets * size < 2**16 else (8, 128)
        self.add(parts.total, sheets * cdiv(size, tile[1]), (source, target, count, size), tile)

    def _with_halves(self, side: Side, operand: int) -> tuple[Side, int]:
        count, width = math.prod(self.operands[operand].shape[:-1]), cdiv(self.n, 16) * 16
        scored, scale = self.scratch(torch.float16, count, 2, width), self.scratch(torch.float32, count)
        return side._replace(scored=scored, scale=scale), count

    def _split(self, other: Side, measured: Side, counts: tuple[int, int], screen: Screen) -> Buffer:
        """Fill in two sides' halves, balanced for the measured one, and return the units of its columns."""
        units, depth = self.scratch(torch.int32, self.n, zeroed=True), min(128, next_power_of_2(self.n))
        rows = 4096 // depth
        self.add(
            halves.measure_columns,
            cdiv(counts[1], rows),
            (measured.data, units, counts[1]),
            (self.n, rows, depth),
        )
        width = cdiv(self.n, 16) * 16
        rows, depth = row_tile(width)
        constants = (self.n, width, rows, depth, screen is not NO_SCREEN)
        programs = sum(cdiv(count, rows) for count in counts)
        self.add(halves.split, programs, (other, measured, units, screen, *counts), constants)
        return units

    def split_halves(self, screen: Screen = NO_SCREEN) -> None:
        """Give both sides their float16 halves, and `screen` the lengths that bound its error."""
        self.points, point_rows = self._with_halves(self.points, 0)
        self.neurons, neuron_rows = self._with_halves(self.neurons, 2)
        self.units = self._split(self.points, self.neurons, (point_rows, neuron_rows), screen)

    def summands(self, flipped: bool) -> tuple[Side, Buffer]:
        """The rows that a gradient sums, and the units of their columns.

        The halves that score the points lose any column in which p is tiny, so the gradient of p
        needs the points split again.
        """
        if not flipped or self.family != "halves":
            return self.points if flipped else self.neurons, self.units
        side, count = self._with_halves(self.points, 0)
        return side, self._split(side, side, (0, count), NO_SCREEN)

    def store_products(self) -> None:
        """Compute every <p, x> as log-sum-exp's forward pass does, for later kernels to read back."""
        K = self.plan("lse", min(self.m, 128))
        tiles, size = cdiv(self.size, K.own) * cdiv(self.m, K.other), self.groups * self.size * self.m
        span, count = cut(tiles, self.slots(K) if self.divided else 1, K.width, K.depth, 512)
        products = self.scratch(self.real, size)
        sheets = self.scratch(self.real, count, size) if count > 1 else products
        arguments = (self.points, self.neurons, sheets, self.groups, self.heads, span)
        self.add_tiled(scores.products, count * self.groups * tiles, arguments, K)
        if count > 1:
            self.total(sheets, products, 1, count, size)
        self.points, self.stored = self.points._replace(products=products), True

    def prepare(self, store: bool = False) -> None:
        if self.family == "halves":
            self.split_halves()
        if store or self.divided:
            self.store_products()
