"""One state at one time, as a feedback loop asks for it. This uses NumPy, whose calls are cheaper."""

from bisect import bisect_left
from collections.abc import Iterable
from operator import sub
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hjtorch._torch_private import dispatch_modes, forward_mode_active
from hjtorch.nn._riccati.queries import Quantity
from hjtorch.nn._riccati.table import DEGREE

_NUMPY_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}


class OneState:
    """`Table.weights` and `answer` for a single point, on views of the table's memory."""

    def __init__(self) -> None:
        self.addresses: list[int] = []

    def __reduce__(self) -> tuple:
        return OneState, ()  # A copy of the table needs views of its own.

    def evaluate(
        self, quantity: Quantity, x: Tensor, t: Any, horizon: float, buffers: Iterable
    ) -> Tensor | None:
        """The answer, or None unless this is a valid call for one point on the CPU that nothing records."""
        if type(x) is not Tensor or x.requires_grad or not x.is_cpu or quantity == "time_derivative":
            return None
        if dispatch_modes() or forward_mode_active() or torch.jit.is_tracing():
            return None
        if type(t) is Tensor and t.ndim == 0 and not t.requires_grad and t < horizon:
            t = t.item()
        dtype, shape = _NUMPY_DTYPES.get(x.dtype), x.shape
        if not (dtype and isinstance(t, float | int) and 0 <= t <= horizon and self._view(buffers)):
            return None
        n = len(self.centre)
        if shape != (n,) and shape != (1, n):
            return None

        to_go = horizon - t
        piece = bisect_left(self.starts, to_go, 1) - 1
        weight = min((to_go - self.starts[piece]) / self.lengths[piece], 1.0)
        weights, u = [1.0, weight], 2 * weight - 1
        weights += [weight := weight * u for _ in range(DEGREE - 1)]
        z = np.array([*map(sub, x.tolist() if len(shape) == 1 else x.tolist()[0], self.centre), 1.0])
        forms = np.array(weights).dot(self.coefficients[piece])
        products = forms.reshape(-1, n + 1).dot(z).reshape(-1, self.rows)
        values = products[:, : n + 1].dot(z)
        index = values.argmin()
        if quantity == "value":
            result = np.array(values.item(index) / 2, dtype)
        elif quantity == "active":
            result = np.array(index)
        else:
            rows = products[index, n + 1 :] if quantity == "control" else products[index, :n]
            result = rows.astype(dtype)
        return torch.from_numpy(result if len(shape) == 1 else result[None])

    def _view(self, buffers: Iterable) -> bool:
        """Whether NumPy can read the table. The views are made again if its tensors have been replaced."""
        addresses = [*map(Tensor.data_ptr, buffers)]
        if addresses != self.addresses:
            if not all(a.is_cpu and a.dtype in _NUMPY_DTYPES and not a.requires_grad for a in buffers):
                return False
            starts, lengths, coefficients, centre = (a.numpy() for a in buffers)
            self.starts, self.lengths, self.centre = starts.data, lengths.data, centre.data
            self.coefficients = coefficients.reshape(len(starts), DEGREE + 1, -1)
            self.rows, self.addresses = coefficients.shape[3], addresses
        return True
