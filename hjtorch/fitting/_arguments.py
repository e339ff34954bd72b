"""Checking the arrays given to `fit`, and bringing them to float64 on one device."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hjtorch.fitting import _tables
from hjtorch.fitting._tables import Layout, is_table

Array = Tensor | ArrayLike
Bound = Array | Mapping[Any, float | None] | None

_LARGEST = 1e100  # so that squares stay within float64


class Inputs(NamedTuple):
    """Samples of a function that is to be convex, in the user's units."""

    columns: Tensor  # [N, n + times]: x, then t
    values: Tensor  # [N]
    weights: Tensor  # [N]
    gradients: Tensor | None  # [N, n]
    slopes: Tensor | None  # [2, n]: the lower and the upper bounds on p, unless all are infinite
    dim: int
    rounding: Tensor  # [n + times + 1]: the relative precision in which each column, and the values, came
    dtype: torch.dtype  # for the layer
    shape: torch.Size  # the leading shape of x

    @property
    def times(self) -> int:
        return self.columns.shape[1] - self.dim

    def select(self, mask: Tensor) -> "Inputs":
        if mask.all():
            return self
        gradients = None if self.gradients is None else self.gradients[mask]
        columns, values, weights = self.columns[mask], self.values[mask], self.weights[mask]
        return self._replace(columns=columns, values=values, weights=weights, gradients=gradients)

    def negated(self) -> "Inputs":
        """The samples of minus the function."""
        gradients = None if self.gradients is None else -self.gradients
        slopes = None if self.slopes is None else -self.slopes.flip(0)
        return self._replace(values=-self.values, gradients=gradients, slopes=slopes)

    def with_rounding_margin(self) -> "Inputs":
        """The same samples with slightly tighter bounds on the slopes, for a smooth layer.

        Its momentum is a weighted mean of the slopes, which rounding could otherwise take past a bound.
        """
        if self.slopes is None:
            return self
        lower, upper = self.slopes
        margin = 16 * torch.finfo(self.dtype).eps * self.slopes.nan_to_num(posinf=0, neginf=0).abs()
        margin = margin.minimum((upper - lower) / 3)
        return self._replace(slopes=torch.stack([lower + margin[0], upper - margin[1]]))


def working_device(x: Array) -> torch.device:
    """The device of x, if it has float64. Apple's does not."""
    return x.device if isinstance(x, Tensor) and not x.is_mps else torch.device("cpu")


def as_tensor(name: str, array: Array) -> Tensor:
    """A tensor of real numbers. A tensor is returned as it is."""
    if not isinstance(array, Tensor):
        if np.ma.is_masked(array):
            raise ValueError(f"{name} must have no masked entries. Drop those samples.")
        numbers = np.asarray(array)
        if numbers.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, got {numbers.dtype}. Convert it to float.")
        array = torch.from_numpy(numbers.astype(numbers.dtype.newbyteorder("="), order="C"))
    if array.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}. Pass its real part.")
    return array


def _finite(name: str, array: Array, device: torch.device, layout: Layout | None = None) -> Tensor:
    if is_table(array):
        array = _tables.to_array(name, array, layout or _tables.layout_of(name, array))
    array = as_tensor(name, array).detach().to(device)
    array = array if array.is_floating_point() else array.double()
    if not array.sum().isfinite() and (bad := (~array.isfinite()).nonzero()).shape[0]:
        raise ValueError(
            f"{name} must be finite, got NaN or infinite entries: {len(bad)} in all, the first at index "
            f"{bad[0].tolist()}. Drop those samples."
        )
    return array


def _rows(name: str, array: Tensor, shape: torch.Size, width: int | None) -> Tensor:
    """`array` as [N, width]. A width of 1 needs no axis, and None allows any."""
    tail = array.shape[len(shape) :]
    columns = tail.numel()
    if array.shape[: len(shape)] != shape or len(tail) > 1 or columns != (width or columns):
        expected = [*shape, width] if width and width > 1 else list(shape)
        raise ValueError(
            f"{name} must have the length of x, one entry for each sample: expected shape {expected}, "
            f"got {list(array.shape)}. Give x as [samples, dimension]."
        )
    return array.reshape(shape.numel(), columns).double()


def _bound(bound: Any, dim: int, layout: Layout | None, unbounded: float) -> np.ndarray:
    bound = bound.tolist() if isinstance(bound, Tensor) else bound
    if layout is not None:
        bound = _tables.bound_by_input(bound, layout, unbounded)
    elif isinstance(bound, Mapping):
        raise TypeError("slopes can name columns only if x is a pandas frame. Pass a bound for each column.")
    entries = np.asarray(bound, dtype=object)
    if entries.shape not in ((), (dim,)):
        raise ValueError(
            f"slopes must have one bound for each of the {dim} columns of x, got {list(entries.shape)}. "
            "Use None for a column without one."
        )
    if not all(entry is None or isinstance(entry, Real | Tensor) for entry in entries.flat):
        raise TypeError(
            f"slopes must hold numbers or None, got {bound!r}. Pass (0, None) for an increasing fit."
        )
    entries = np.broadcast_to(entries, dim)
    return np.array([unbounded if entry is None else float(entry) for entry in entries])


def _slopes(slopes: Any, dim: int, layout: Layout | None) -> Tensor | None:
    if slopes is None:
        return None
    slopes = slopes.tolist() if isinstance(slopes, Tensor | np.ndarray) else slopes
    if not isinstance(slopes, tuple | list) or len(slopes) != 2:
        raise TypeError(
            f"slopes must be a pair (lower, upper), got {slopes!r}. Pass (0, None) for an increasing fit."
        )
    if dim == 2 and isinstance(slopes, list) and all(isinstance(each, tuple) for each in slopes):
        raise TypeError(
            f"slopes must be a pair (lower, upper), got {slopes!r}, which could also be a pair for each "
            "column. Pass a tuple of two lists: ([lower_0, lower_1], [upper_0, upper_1])."
        )
    lower, upper = _bound(slopes[0], dim, layout, -math.inf), _bound(slopes[1], dim, layout, math.inf)
    if len(wrong := np.flatnonzero(~(lower <= upper) | (lower == math.inf) | (upper == -math.inf))):
        raise ValueError(
            f"slopes must allow some finite slope, but column {wrong[0]} has the lower bound "
            f"{lower[wrong[0]]:g} and the upper bound {upper[wrong[0]]:g}. Use None for no bound."
        )
    bounds = np.stack([lower, upper])
    return torch.from_numpy(bounds) if np.isfinite(bounds).any() else None


def _check_scales(inputs: Inputs) -> None:
    sizes = torch.cat([inputs.columns.abs().amax(0), inputs.values.abs().amax(0, keepdim=True)])
    if len(extreme := sizes[(sizes > _LARGEST) | ((sizes < 1 / _LARGEST) & (sizes > 0))]):
        raise ValueError(
            f"the values and each column of x and t must have a scale of {1 / _LARGEST:g} to {_LARGEST:g}, "
            f"got {extreme[0]:g}. Change the units."
        )


def _gradients(gradients: Any, x: Tensor, layout: Layout | None) -> Tensor:
    """A frame with the column names of x is read by name, and any other by position."""
    if layout and any(layout.values()):
        raise ValueError("gradients need an x of numbers alone, but it has a categorical column. Encode it.")
    named = layout and is_table(gradients) and set(_tables.layout_of("gradients", gradients)) == set(layout)
    gradients = _finite("gradients", gradients, x.device, layout if named else None)
    return _rows("gradients", gradients, x.shape[:-1], x.shape[-1])


def read(
    x: Array,
    values: Array,
    t: Array | None = None,
    weights: Array | None = None,
    gradients: Array | None = None,
    slopes: tuple[Bound, Bound] | None = None,
    layout: Layout | None = None,
) -> Inputs:
    """Every sample, including those of weight 0. `layout` is that of x, if it is a table."""
    _tables.check_same_rows(x=x, values=values, t=t, weights=weights, gradients=gradients)
    x = _finite("x", x, working_device(x), layout)
    if x.ndim == 1:
        x = x[:, None]
    if x.ndim == 0 or x.numel() == 0:
        raise ValueError(f"too few samples: x must be [samples, dimension], got shape {list(x.shape)}.")
    shape, dim = x.shape[:-1], x.shape[-1]

    def per_sample(name: str, array: Array) -> Tensor:
        array = _finite(name, array, x.device)
        return array.reshape(()).expand(shape) if array.numel() == 1 else array

    values = _finite("values", values, x.device)
    columns = _rows("x", x, shape, dim)
    dtypes = [x.dtype] * dim
    if t is not None:
        t = per_sample("t", t)
        columns = torch.cat([columns, _rows("t", t, shape, None)], 1)
        dtypes += [t.dtype] * (columns.shape[1] - dim)
    # Rounding to 16 bits is coarse enough to count as noise.
    wide = [torch.promote_types(dtype, torch.float32) for dtype in [*dtypes, values.dtype]]
    rounding = columns.new_tensor([torch.finfo(dtype).eps / 2 for dtype in wide])
    values = _rows("values", values, shape, 1)[:, 0]
    gradients = None if gradients is None else _gradients(gradients, x, layout)
    bounds = _slopes(slopes, dim, layout)
    bounds = None if bounds is None else bounds.to(x.device)

    if weights is None:
        weights = torch.ones_like(values)
    else:
        weights = _rows("weights", per_sample("weights", weights), shape, 1)[:, 0]
        if weights.min() < 0 or weights.max() == 0:
            raise ValueError(
                f"weights must be non-negative and not all zero, got {weights.min():g} to {weights.max():g}. "
                "Use 1 / variance, or 0 to leave a sample out."
            )
        weights = weights / weights.max()
    inputs = Inputs(columns, values, weights, gradients, bounds, dim, rounding, wide[0], shape)
    _check_scales(inputs.select(weights > 0))
    return inputs
