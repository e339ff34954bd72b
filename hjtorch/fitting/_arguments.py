"""Checking the arrays given to `fit`, and bringing them to float64 on one device."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Array = Tensor | ArrayLike

_LARGEST = 1e100  # so that squares stay within float64


class Inputs(NamedTuple):
    """The samples of positive weight."""

    columns: Tensor  # [N, n + times]: x, then t
    values: Tensor  # [N]
    weights: Tensor  # [N]
    gradients: Tensor | None  # [N, n]
    dim: int
    rounding: Tensor  # [n + times + 1]: the relative precision in which each column, and the values, came
    dtype: torch.dtype  # for the layer
    device: torch.device  # for the layer

    @property
    def times(self) -> int:
        return self.columns.shape[1] - self.dim


def working_device(x: Array) -> torch.device:
    """The device of x, if it has float64. Apple's does not."""
    return x.device if isinstance(x, Tensor) and not x.is_mps else torch.device("cpu")


def _tensor(name: str, array: Array, device: torch.device) -> Tensor:
    if not isinstance(array, Tensor):
        if np.ma.is_masked(array):
            raise ValueError(f"{name} must have no masked entries. Drop those samples.")
        numbers = np.asarray(array)
        if numbers.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, got {numbers.dtype}. Convert it to float.")
        array = torch.from_numpy(numbers.astype(numbers.dtype.newbyteorder("="), order="C"))
    if array.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}. Pass its real part.")
    array = array.detach().to(device)
    array = array if array.is_floating_point() else array.double()
    if not array.sum().isfinite() and (bad := (~array.isfinite()).nonzero()).shape[0]:
        raise ValueError(
            f"{name} must be finite, got NaN or infinite entries: {len(bad)} in all, the first at index "
            f"{bad[0].tolist()}. Drop those samples."
        )
    return array


def _rows(name: str, array: Tensor, batch: torch.Size, width: int | None) -> Tensor:
    """`array` as [N, width]. A width of 1 needs no axis, and None allows any."""
    tail = array.shape[len(batch) :]
    columns = tail.numel()
    if array.shape[: len(batch)] != batch or len(tail) > 1 or columns != (width or columns):
        expected = [*batch, width] if width and width > 1 else list(batch)
        raise ValueError(
            f"{name} must have the length of x, one entry for each sample: expected shape {expected}, "
            f"got {list(array.shape)}. Give x as [samples, dimension]."
        )
    return array.reshape(batch.numel(), columns).double()


def read(x: Array, values: Array, t: Array | None, weights: Array | None, gradients: Array | None) -> Inputs:
    device = x.device if isinstance(x, Tensor) else torch.device("cpu")
    x = _tensor("x", x, working_device(x))
    if x.ndim == 1:
        x = x[:, None]
    if x.ndim == 0 or x.numel() == 0:
        raise ValueError(f"too few samples: x must be [samples, dimension], got shape {list(x.shape)}.")
    batch, dim = x.shape[:-1], x.shape[-1]

    def per_sample(name: str, array: Array) -> Tensor:
        array = _tensor(name, array, x.device)
        return array.reshape(()).expand(batch) if array.numel() == 1 else array

    values = _tensor("values", values, x.device)
    columns = _rows("x", x, batch, dim)
    dtypes = [x.dtype] * dim
    if t is not None:
        t = per_sample("t", t)
        columns = torch.cat([columns, _rows("t", t, batch, None)], 1)
        dtypes += [t.dtype] * (columns.shape[1] - dim)
    # Rounding to 16 bits is coarse enough to count as noise.
    wide = [torch.promote_types(dtype, torch.float32) for dtype in [*dtypes, values.dtype]]
    rounding = columns.new_tensor([torch.finfo(dtype).eps / 2 for dtype in wide])
    values = _rows("values", values, batch, 1)[:, 0]
    if gradients is not None:
        gradients = _rows("gradients", _tensor("gradients", gradients, x.device), batch, dim)

    if weights is None:
        weights = torch.ones_like(values)
    else:
        weights = _rows("weights", per_sample("weights", weights), batch, 1)[:, 0]
        if weights.min() < 0 or weights.max() == 0:
            raise ValueError(
                f"weights must be non-negative and not all zero, got {weights.min():g} to {weights.max():g}. "
                "Use 1 / variance, or 0 to leave a sample out."
            )
        kept = weights > 0
        columns, values, weights = columns[kept], values[kept], weights[kept] / weights.max()
        gradients = None if gradients is None else gradients[kept]
    sizes = torch.cat([columns.abs().amax(0), values.abs().amax(0, keepdim=True)])
    if len(wild := sizes[(sizes > _LARGEST) | ((sizes < 1 / _LARGEST) & (sizes > 0))]):
        raise ValueError(
            f"the values and each column of x and t must have a scale of {1 / _LARGEST:g} to {_LARGEST:g}, "
            f"got {wild[0]:g}. Change the units."
        )
    return Inputs(columns, values, weights, gradients, dim, rounding, wide[0], device)
