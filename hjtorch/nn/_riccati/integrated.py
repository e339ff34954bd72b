"""`IntegratedRiccatiHJ`, which holds the solution of a `RiccatiHJ` as a table."""

from typing import Any, get_args

from torch import Tensor

from hjtorch._inputs.tracing import readable
from hjtorch.nn._riccati.one_state import OneState
from hjtorch.nn._riccati.queries import Quantity, RiccatiQueries, answer, homogeneous
from hjtorch.nn._riccati.source import Source
from hjtorch.nn._riccati.table import Table


class IntegratedRiccatiHJ(RiccatiQueries):
    """The solution of a `RiccatiHJ` as piecewise polynomials in t. `RiccatiHJ.integrated` builds it.

    x [..., n] gives [...], in the dtype of x. It is differentiable in x and t, and works with torch.func,
    torch.compile, torch.export and ONNX. It has no parameters, and raises an error once the net that it came
    from has changed. A saved, copied or exported one is independent of that net.

    >>> import torch
    >>> from hjtorch.nn import RiccatiHJ
    >>> one, zero = torch.ones(1, 1), torch.zeros(1, 1)
    >>> net = RiccatiHJ.from_parameters(G=one[None], a=zero, b=zero[0], B=one, horizon=1.0)
    >>> controller = net.integrated("control")
    >>> controller(torch.tensor([3.0]), 0.5).tolist()  # -x / (2 - t)
    [-2.0]
    """

    _restored_settings = ("horizon",)
    starts: Tensor
    lengths: Tensor
    coefficients: Tensor
    centre: Tensor

    def __init__(
        self, table: Table, centre: Tensor, horizon: float, output: Quantity, source: Source
    ) -> None:
        super().__init__()
        if output not in get_args(Quantity):
            raise ValueError(f"output must be one of {get_args(Quantity)}, got {output!r}.")
        self.dim, self.neurons = len(centre), table.coefficients.shape[2]
        self.horizon, self.output = horizon, output
        for name, tensor in (table._asdict() | {"centre": centre}).items():
            self.register_buffer(name, tensor.contiguous())
        self._source, self._one_state = source, OneState()

    def forward(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The quantity that `output` names: V, unless `integrated` was given another."""
        return self._evaluate(self.output, x, t)

    def extra_repr(self) -> str:
        sizes = f"dim={self.dim}, neurons={self.neurons}, pieces={len(self.starts)}"
        return f"{sizes}, horizon={self.horizon}, output={self.output!r}"

    def set_extra_state(self, state: Tensor | None) -> None:
        """Restore the settings. A loaded table no longer depends on the net that this one came from."""
        super().set_extra_state(state)
        self._source = Source()

    def _required_settings(self) -> dict[str, Any]:
        return {"output": self.output}

    def _evaluate(self, quantity: Quantity, x: Tensor, t: float | Tensor) -> Tensor:
        centre = self._source.checked(self._buffers["centre"])
        if readable(centre):
            result = self._one_state.evaluate(quantity, x, t, self.horizon, self._buffers.values())
            if result is not None:
                return result
        points, to_go, shape = self._points(x, t, centre.device, centre)
        table = Table(self.starts, self.lengths, self.coefficients)
        weights = table.weights(to_go, slopes=quantity == "time_derivative")
        result = answer(quantity, homogeneous(points, centre), self.coefficients, *weights)
        return (result if quantity == "active" else result.to(x.dtype)).reshape(shape + result.shape[1:])
