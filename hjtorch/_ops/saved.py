"""What the autograd node of a log-sum-exp shows of its call, from which `HessianFree` estimates G."""

from typing import Any

from torch import Tensor

from hjtorch._ops import formulas
from hjtorch._ops.backends import backend_of
from hjtorch._ops.chunked import lay_out
from hjtorch._ops.inputs import Inputs, accumulator, sizes_of
from hjtorch._ops.operator import Operator


class SavedLayer:
    """`edge` is where gamma is in the graph. The methods serve a call with one batch and one head."""

    def __init__(self, ctx: Any) -> None:
        inputs, self.sizes = Operator.saved(ctx)[0], ctx.constants.sizes
        self.gamma, self.edge = inputs.gamma, ctx.next_functions[sum(a is not None for a in inputs[:4])]
        *self._tensors, self.eps = lay_out(inputs, Inputs._fields, self.sizes)
        self.dtype = accumulator(inputs.x.dtype)

    def _at(self, rows: Tensor) -> Inputs:
        x, t, *parameters = self._tensors
        tensors = x[:, rows], t if t is None else t[:, rows], *parameters, None
        return Inputs._make(a if a is None else a.to(self.dtype).contiguous() for a in tensors)

    def scores(self, rows: Tensor) -> Tensor:
        return formulas.scores(self._at(rows))[0, :, 0]

    def winners(self, rows: Tensor) -> Tensor:
        some = self._at(rows)
        return backend_of(some.x).forward(some, sizes_of(some, batched=True), True, False)[1].flatten()
