"""One call's operands, as the kernels take them, and the launches that prepare them."""

import math
from typing import Any

import torch
from torch import Tensor

from hjtorch.kernels import planes, scores
from hjtorch.kernels.forward import Doubts
from hjtorch.kernels.launch import launch
from hjtorch.kernels.plan import Plan, card, divides_n, family, plan, shares
from hjtorch.kernels.scores import Side

NO_DOUBTS = Doubts(torch.int32, torch.int64, torch.float32, torch.int32)


def _rows(tensor: Tensor, per_cloud: int) -> tuple[Tensor, int]:
    """The tensor with packed rows, and the rows between its clouds. Expanded clouds stay shared."""
    if tensor.is_contiguous():
        return tensor, per_cloud
    return (tensor[:1].contiguous(), 0) if tensor.stride(0) == 0 else (tensor.contiguous(), per_cloud)


def _side(data: Tensor, time: Tensor | None, bias: Tensor | None, size: int, per_cloud: int) -> Side:
    data, data_rows = _rows(data, per_cloud)
    times, time_rows = (data.dtype, 0) if time is None else _rows(time, per_cloud)
    biases, bias_rows = (data.dtype, 0) if bias is None else _rows(bias, per_cloud)
    return Side(data, data, torch.float32, times, biases, data_rows, time_rows, bias_rows, size)


def row_tile(n: int) -> tuple[int, int]:
    """Rows and coordinates a step, for the kernels that only stream rows."""
    depth = min(256, 1 << (n - 1).bit_length())
    return min(256, 2048 // depth), depth


class Problem:
    """Sizes are named as in the backend contract. `family` is that of the whole call, also for a slice of it."""

    def __init__(
        self, x: Tensor, t: Tensor | None, p: Tensor, theta: Tensor | None, gamma: Tensor, total: int = 0
    ):
        self.clouds, self.size, self.n = x.shape
        _, self.heads, self.m = gamma.shape
        self.groups = self.clouds * self.heads
        self.times = 0 if t is None else t.shape[2]
        self.dtype, self.device = x.dtype, x.device
        self.real = torch.float64 if x.dtype == torch.float64 else torch.float32
        self.card = card(self.device)
        self.points = _side(x, t, None, self.size, self.size)
        self.neurons = _side(p, theta, gamma, self.m, self.heads * self.m)
        self.total = total or self.size
        self.family = family(self.dtype, self.total, self.m, self.n)
        self.divided = divides_n(self.total, self.m, self.n)

    def new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def plan(self, task: str, rough: bool = False, walked: int = 0) -> Plan:
        """`walked` is the size of the other side, where a tile should shrink to it."""
        cap = min(256, 1 << (walked - 1).bit_length()) if walked else 256
        return plan(
            self.card, self.family, task, self.dtype, self.n, self.times, cap, 1 if self.m % 4 else 4, rough
        )

    def launch(self, kernel: Any, programs: int, arguments: tuple, K: Plan, *constants: Any) -> None:
        launch(kernel, programs, self.device, arguments, (K, *constants), K.warps, K.stages)

    def wanted(self, K: Plan) -> int:
        """About how many programs fill the card."""
        return self.card.processors * (2 if K.own * K.other >= 8192 else 32 // K.warps)

    def split_planes(self, doubts: Doubts = NO_DOUBTS) -> None:
        """Give both sides their float16 planes, and `doubts` the lengths that bound a screen's error."""
        width = -(-self.n // 16) * 16
        counts = [side.data.numel() // self.n for side in (self.points, self.neurons)]
        self.points, self.neurons = (
            side._replace(
                scored=self.new(torch.float16, count, 2, width), scale=self.new(torch.float32, count)
            )
            for side, count in zip((self.points, self.neurons), counts, strict=True)
        )
        reach = torch.linalg.vector_norm(self.neurons.data, math.inf, (0, 1, 2))
        rows, depth = row_tile(width)
        arguments = (self.points, self.neurons, reach, doubts, *counts)
        constants = (self.n, width, rows, depth, doubts is not NO_DOUBTS)
        launch(planes.split, sum(-(-count // rows) for count in counts), self.device, arguments, constants)

    def store_products(self) -> None:
        """Compute every <p, x> as log-sum-exp's forward pass does, for later kernels to read back."""
        K = self.plan("lse", walked=self.m)
        tiles = -(-self.size // K.own) * -(-self.m // K.other)
        span, count = shares(tiles, self.wanted(K) if self.divided else 1, K.width, K.depth, 512)
        parts = self.new(self.real, count, self.groups, self.size, self.m)
        arguments = (self.points, self.neurons, parts, self.groups, self.heads, span)
        self.launch(scores.products, count * self.groups * tiles, arguments, K)
        self.points = self.points._replace(scored=parts.sum(0) if count > 1 else parts)
        self.family = "stored"

    def prepare(self, store: bool = False) -> None:
        if self.family == "planes":
            self.split_planes()
        if store or self.divided:
            self.store_products()
