"""The integrand of the Cole-Hopf integral, in widths of the heat kernel from each point."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch._inputs.functions import Function, call
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.points import describe

# A sample costs about as much as this many coordinates, however few it has.
LEAST_WIDTH = 16
# Chunks are sized as if `initial` held at least this many numbers for each sample in its temporaries.
_DATA_WIDTH = 512


@dataclass
class Cost:
    """J(x + width u) / eps + |u|^2 / 2 at offsets u [B, ..., n]. The integrand is exp(-cost)."""

    initial: Function
    eps: float
    x: Tensor  # [B, n], in float64
    width: Tensor  # [B], sqrt(eps t)
    stand_ins: Mapping[int, Tensor] | None = None  # for tensors that the data use, by their id

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, x=self.x[rows], width=self.width[rows])

    def repeated(self, count: int) -> Self:
        """With each point `count` times in a row."""
        return self[torch.arange(len(self) * count, device=self.x.device) // count]

    def __call__(self, offsets: Tensor) -> Tensor:
        """The cost [B, ...], which may be +inf."""
        data = self.data(offsets)
        if not (defined := data > -torch.inf).all():
            where = describe(self._places(offsets)[~defined.flatten()][0])
            raise ValueError(f"initial must be defined on all of space, but is NaN or -inf at {where}.")
        return data + half_square(offsets)

    def anywhere(self, offsets: Tensor) -> Tensor:
        """The cost, with +inf wherever it is not finite: far from the point that is usually an overflow."""
        return _finite_or_inf(self.data(offsets) + half_square(offsets))

    def data(self, offsets: Tensor) -> Tensor:
        """J / eps, [B, ...]."""
        return self._map(self._initial, offsets).view(offsets.shape[:-1]) / self.eps

    def with_gradient(self, offsets: Tensor, kernel: bool = True) -> tuple[Tensor, Tensor]:
        """`anywhere`, and its gradient in the offsets. Without `kernel`, the term |u|^2 / 2 is left out."""
        values, slopes = self._map(lambda places: value_and_gradient(self._initial, places), offsets)
        values = values.view(offsets.shape[:-1]) / self.eps
        slopes = slopes.reshape(len(self), -1) * (self.width / self.eps)[:, None]
        slopes = slopes.nan_to_num_(0, 0, 0).view(offsets.shape)
        if kernel:
            values, slopes = values + half_square(offsets), slopes.add_(offsets)
        return _finite_or_inf(values), slopes

    def refusal(self, reason: str) -> ValueError:
        """An error about the first of the points."""
        return ValueError(
            f"At x = {describe(self.x[0])} and t = {self.width[0] ** 2 / self.eps:.6g}, {reason}"
        )

    def _initial(self, places: Tensor) -> Tensor:
        return call(self.initial, places, "initial", self.stand_ins)

    def _places(self, offsets: Tensor) -> Tensor:
        offsets = offsets.reshape(len(self), -1, self.x.shape[1])
        return torch.addcmul(self.x[:, None], self.width[:, None, None], offsets).flatten(0, 1)

    def _map(self, function: Any, offsets: Tensor) -> Any:
        width = max(self.x.shape[1], _DATA_WIDTH)
        return map_chunks(function, self._places(offsets), width=width, iterative=True)


def half_square(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1).square_().div_(2)


def _finite_or_inf(values: Tensor) -> Tensor:
    return values.nan_to_num_(torch.inf, torch.inf, torch.inf)


def select(tensors: Any, rows: Any) -> Any:
    """The same rows of each tensor in a named tuple."""
    return type(tensors)(*(tensor[rows] for tensor in tensors))
