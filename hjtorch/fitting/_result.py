"""What `fit` returns."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hjtorch.fitting import _tables
from hjtorch.fitting._arguments import Array, as_tensor
from hjtorch.fitting._concave import Concave, ConvexLayer
from hjtorch.fitting._tables import Layout, is_table


@dataclass(frozen=True)
class Fit:
    """The result of `fit`.

    Attributes:
        layer: the fitted function, as a trainable module.
        rms_error: its weighted root mean square error on the values, without the outliers.
        iterations: the Gauss-Newton steps of the whole search.
        unidentified: the indices of the neurons that the samples do not determine.
        held_out_errors: with neurons="auto", the held-out RMS error for each number of neurons tried. The
            entry for a layer that averages several nets is that of a single one.
        max_error: the largest absolute error on a value of positive weight, without the outliers.
        outliers: a boolean tensor with an entry for each sample, True where `robust` left it out.

    >>> from hjtorch import fit
    >>> result = fit([0, 1, 2, 3, 4, 5], [2, 1, 0, 1, 2, 3], neurons=2)
    >>> result.predict([-1, 2.5]).round(6).tolist()
    [3.0, 0.5]
    """

    layer: ConvexLayer | Concave
    rms_error: float
    iterations: int
    unidentified: tuple[int, ...]
    held_out_errors: dict[int, float]
    # A result that hjtorch 0.1 saved has these defaults.
    max_error: float = math.nan
    outliers: Tensor | None = field(default=None, repr=False, compare=False)
    _x_layout: Layout | None = field(default=None, repr=False)
    _t_layout: Layout | None = field(default=None, repr=False)

    @property
    def columns(self) -> tuple[str, ...] | None:
        """If x was a frame, the name of each input of the layer, such as "area" or "region=north"."""
        return None if self._x_layout is None else _tables.input_names(self._x_layout)

    def _tensor(self, name: str, array: Array, layout: Layout | None) -> Tensor:
        if is_table(array):
            array = _tables.to_array(
                name, array, layout or _tables.layout_of(name, array), allow_missing=True
            )
        return as_tensor(name, array).to(self.layer.p)

    def points(self, x: Array) -> Tensor:
        """x as the layer takes it: a tensor [..., dim] of its dtype, on its device.

        A frame's columns are picked by name, and its categories are encoded as they were in the fit.
        """
        points = self._tensor("x", _tables.row_as_frame(x, self._x_layout), self._x_layout)
        return points[..., None] if self.layer.dim == 1 and points.ndim < 2 else points

    def predict(self, x: Array, t: Array = 0.0) -> Any:
        """The layer's values at x and t, which may take any form that `fit` accepts.

        The result is a series for a frame or series, a tensor for a tensor, and otherwise a NumPy array. A
        row with a missing value gives NaN.
        """
        x = _tables.row_as_frame(x, self._x_layout)
        _tables.check_same_rows(x=x, t=t)
        points, times = self.points(x), self._tensor("t", t, self._t_layout)
        if self.layer.times is None and times.ndim == points.ndim and times.shape[-1] == 1:
            times = times[..., 0]
        with torch.no_grad():
            values = self.layer(points, times)
        if isinstance(x, Tensor):
            return values
        if is_table(x):
            import pandas

            return pandas.Series(values.cpu().numpy(), index=x.index)  # type: ignore[union-attr]
        return values.cpu().numpy()
