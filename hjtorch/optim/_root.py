"""A root of the curvature: a matrix A with AᵀA = G, or near it.

For a sum of squares it is the weighted Jacobian, or a sketch of that. For a few parameters and any loss it
comes from the eigenvectors of G.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hjtorch.optim._centring import Centring
from hjtorch.optim._curvature import Slopes
from hjtorch.optim._factor import Factor
from hjtorch.optim._jacobian import Rows
from hjtorch.optim._objective import Objective
from hjtorch.optim._ranks import Ranks
from hjtorch.optim._space import Vectors, wide


class Part(NamedTuple):
    """One closure's share of the rows. Its residual i is the slope of output i times factors[i]."""

    rows: Rows
    outputs: Vectors
    curvature: Tensor
    factors: Tensor

    def add_residuals(self, slopes: Slopes, total: Tensor) -> None:
        if not slopes.fit(self.outputs):
            total.fill_(torch.nan)
            return
        values = self.outputs.join(slopes.outputs).mul_(self.factors)
        if slopes.curvature is not None:
            values *= (self.curvature / slopes.curvature).nan_to_num(0, 0, 0)
        self.rows.add(wide(values), total)


@dataclass
class Root:
    """G = AᵀA + diag(penalty), and the gradient is Aᵀ residuals + remainder. None stands for zeros.

    With a `centring`, these are by the centred coordinates.
    """

    kind: Literal["jacobian", "sketch", "dense"]
    factor: Factor
    penalty: Tensor | None = None
    complete: bool = True  # False if the penalty is not really diagonal
    residuals: Tensor | None = None
    remainder: Tensor | None = None
    parts: dict[int, Part] = field(default_factory=dict)  # by the closure's place in the list
    centring: Centring | None = None

    def residuals_at(self, slopes: list[Slopes], ranks: Ranks) -> Tensor:
        """The residuals at other weights. They are NaN if the outputs there have other shapes."""
        total = self.factor.matrix.new_zeros(len(self.factor.matrix))
        for i, part in self.parts.items():
            part.add_residuals(slopes[i], total)
        return ranks.sum(total)


def dense_root(objective: Objective) -> Root | None:
    """Negative eigenvalues change sign, so that a step goes downhill along them. None if G is not finite."""
    matrix = wide(objective.matrix())
    if not matrix.isfinite().all():
        return None
    scale = matrix.diagonal().abs().sqrt()
    scale = scale.where(scale > 0, 1)
    values, vectors = torch.linalg.eigh(matrix / scale / scale[:, None])
    return Root(
        "dense", Factor((vectors * values.abs().sqrt()).T * scale), remainder=wide(objective.gradient)
    )
