"""The flow of a concave Hamiltonian that is the least of a few affine functions, from any convex data."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch._inputs.functions import Function, call
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch.pde._bundle.oracle import precision
from hjtorch.pde._hopf.flow import Quantity


@dataclass
class VertexFlow:
    """For H(p) = min_k (<v_k, p> + c_k), S(x, t) = max_k J(x - t v_k) - t c_k."""

    initial: Function
    velocities: Tensor  # [C, n]
    constants: Tensor  # [C]

    def evaluate(self, quantity: Quantity, x: Tensor, t: Tensor) -> Tensor:
        function, x, t = partial(call, self.initial, name="initial"), x.double(), t.double().expand(len(x), 1)

        def winners(x: Tensor, t: Tensor) -> Tensor:
            feet = x[:, None] - t[:, None] * self.velocities
            return (function(feet.flatten(0, 1)).view(feet.shape[:2]) - t * self.constants).argmax(1)

        with torch.no_grad():
            index = map_chunks(winners, x, t, width=self.velocities.numel(), iterative=True)
        velocity, constant = self.velocities[index], self.constants[index, None]
        foot = x - t * velocity
        if quantity in ("value", "foot"):
            return foot if quantity == "foot" else function(foot) - (t * constant)[:, 0]
        reached, p = value_and_gradient(function, foot)
        if quantity in ("momentum", "rates"):
            return p if quantity == "momentum" else -(p * velocity).sum(1, keepdim=True) - constant
        terms = reached.abs() + (t * constant.abs())[:, 0] + (p.abs() * (x.abs() + foot.abs())).sum(1)
        bounds = [reached - (t * constant)[:, 0], precision(x.shape[1]) * terms]
        return torch.column_stack([*bounds, p] if quantity == "neuron" else bounds).detach()
