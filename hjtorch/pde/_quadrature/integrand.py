"""The integrand of the Cole-Hopf integral for a group of points, in the coordinates of its lattices."""

import math

import torch
from torch import Tensor

from hjtorch._distances import soft_minimum
from hjtorch._inputs.chunks import map_chunks
from hjtorch._inputs.functions import Function, call
from hjtorch.functional import max_plus


def _rotation(dim: int) -> Tensor:
    """The lattices' axes, as rows. Users' data tend to have kinks along the coordinate axes and diagonals.

    A lattice that is parallel to a kink makes the same error all along it. On one that crosses it at an
    irrational slope those errors cancel, and the rule converges much faster.
    """
    if dim == 3:  # The slopes are cubic irrationals, which fractions approximate badly.
        angles = torch.tensor([[1, 2, 3]], dtype=torch.float64, device="cpu")
        return torch.sin(angles.T * angles * 2 * math.pi / 7) * 2 / math.sqrt(7)
    angle = torch.tensor(math.atan(1 / math.sqrt(2)) if dim == 2 else 0, dtype=torch.float64, device="cpu")
    return torch.stack([angle.cos(), angle.sin(), -angle.sin(), angle.cos()]).view(2, 2)[:dim, :dim]


class Integrand:
    """exp(-(J(y) + |x - y|^2 / (2 t)) / eps) for points x [B, n] and their times t [B, 1], in float64.

    Nodes are measured from the middle of the points, along rotated axes. The cost of a node for a point is
    J(y) + |x - y|^2 / (2 t).
    """

    def __init__(self, initial: Function, eps: float, x: Tensor, t: Tensor) -> None:
        self.initial, self.eps, self.dim = initial, eps, x.shape[1]
        low, high = x.detach().aminmax(dim=0)
        self.origin, self.axes = (low + high) / 2, _rotation(self.dim).to(x)
        self.x, self.t = (x - self.origin) @ self.axes.T, t
        self.earliest, self.latest = (float(time) for time in t.detach().aminmax())
        # The width of the heat kernel at each of those times.
        self.narrowest, self.widest = math.sqrt(eps * self.earliest), math.sqrt(eps * self.latest)
        # For each point, the lowest cost of any node so far, and the part of it that is the distance.
        self.lowest = torch.full_like(self.x[:, 0], torch.inf).detach()
        self.action = torch.zeros_like(self.lowest)

    def place(self, nodes: Tensor) -> Tensor:
        """Nodes [m, n] in the user's coordinates."""
        return torch.addmm(self.origin, nodes, self.axes)

    def data(self, nodes: Tensor) -> Tensor:
        """J at nodes [m, n], in chunks that leave room for wide temporaries in the data."""
        return map_chunks(
            lambda some: call(self.initial, self.place(some), "initial"), nodes, width=64, iterative=True
        )

    def record(self, nodes: Tensor, data: Tensor) -> None:
        """Lower `lowest` to the cost of these nodes, at which J is `data` [m]."""
        x, t = self.x, self.t
        index = max_plus(x / t, nodes, data, t=1 / t[:, 0], theta=_half_square(nodes), return_indices=True)[1]
        action = _half_square(x - nodes[index]) / t[:, 0]
        cost = action + data[index]
        self.action, self.lowest = (
            action.where(cost < self.lowest, self.action),
            torch.fmin(cost, self.lowest),
        )

    def depth(self, nodes: Tensor, data: Tensor) -> Tensor:
        """For each node, the least over all points of (its cost - `lowest`) / eps, [m].

        A node's weight is at most exp(-depth) times that of the heaviest. The points act as the neurons here.
        """
        x, t = self.x, self.t
        gamma = _half_square(x) / t[:, 0] - self.lowest
        return (data - max_plus(nodes, x / t, gamma, t=_half_square(nodes), theta=1 / t[:, 0])) / self.eps

    def heights(self, data: Tensor, spacing: float) -> Tensor:
        """The a_i of a Cole-Hopf net whose sites each stand for one cell of a lattice."""
        return data + self.eps * self.dim * math.log(math.sqrt(2 * math.pi * self.eps) / spacing)

    def evaluate(self, quantity: str, nodes: Tensor, heights: Tensor) -> Tensor:
        """A quantity of the Cole-Hopf net on these nodes, in the user's coordinates."""
        result = soft_minimum(quantity, self.x, self.t, nodes, heights, self.eps)
        return result @ self.axes if quantity == "momentum" else result

    def unit(self, quantity: str) -> Tensor:
        """The size [B] that eps and t alone give a quantity."""
        rate = self.eps / self.t.detach()[:, 0]
        if quantity == "value":
            return torch.full_like(rate, self.eps)
        return {"momentum": rate.sqrt(), "time_derivative": rate, "laplacian": rate / self.eps}[quantity]

    def rounding(self, quantity: str) -> Tensor:
        """A bound [B] on a quantity's rounding error. Large terms cancel in each score."""
        x, t = self.x.detach(), self.t.detach()[:, 0]
        slope = (2 * self.action / t).sqrt()
        terms = (
            self.lowest.abs()
            + self.action
            + x.square().sum(1) / t
            + slope * self.origin.norm()
            + 10 * self.eps
        )
        return 1e-14 * terms / self.eps * self.unit(quantity)


def _half_square(vectors: Tensor) -> Tensor:
    return vectors.square() @ vectors.new_full(vectors.shape[-1:], 0.5)
