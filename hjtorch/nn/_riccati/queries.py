"""What both Riccati modules answer, and how the answers follow from the lowest branch's form."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from hjtorch._inputs.chunks import budget, map_chunks
from hjtorch._inputs.points import flatten_points
from hjtorch._inputs.settings import ModuleWithSettings
from hjtorch._inputs.tracing import readable
from hjtorch._precision import matmul

Quantity = Literal["value", "momentum", "time_derivative", "active", "control"]


class RiccatiQueries(ModuleWithSettings):
    """The methods of `RiccatiHJ` and `IntegratedRiccatiHJ`. x is [..., n], and t broadcasts with [...]."""

    dim: int
    horizon: float

    def value(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """V, the least cost from x at time t: [...]."""
        return self._evaluate("value", x, t)

    def momentum(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The gradient of V in x, P_k x + q_k for the lowest branch k: [..., n]."""
        return self._evaluate("momentum", x, t)

    def control(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The optimal control -R^-1 B^T p, [..., l]. Without B, the velocity -M p that it adds, [..., n]."""
        return self._evaluate("control", x, t)

    def time_derivative(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The derivative of V in t: [...]."""
        return self._evaluate("time_derivative", x, t)

    def active(self, x: Tensor, t: float | Tensor = 0.0) -> Tensor:
        """The index of the lowest branch, [...]: the terminal cost that the optimal path pays."""
        return self._evaluate("active", x, t)

    def _evaluate(self, quantity: Quantity, x: Tensor, t: float | Tensor) -> Tensor:
        raise NotImplementedError

    def _points(
        self, x: Tensor, t: float | Tensor, device: torch.device, like: Tensor
    ) -> tuple[Tensor, Tensor, torch.Size]:
        """Check x and t. Returns x [B, n] and the time to go [B or 1] like `like`, and the leading shape."""
        rule = (
            f"t must lie between 0 and the horizon, {self.horizon}, got {{}}. If it is outside only by "
            "rounding, clamp it to that range."
        )
        x, t, shape = flatten_points(x, t, self.dim, device, lambda t: (t >= 0) & (t <= self.horizon), rule)
        t = t[:, 0].to(like.device)
        to_go = self.horizon - t.to(torch.promote_types(t.dtype, like.dtype))
        # A float32 t that is the horizon, rounded either way, means the horizon.
        to_go = to_go - (t >= self.horizon) * to_go.detach()
        return x.to(like.device).to(like.dtype), to_go.to(like.dtype), shape


def homogeneous(x: Tensor, centre: Tensor) -> Tensor:
    """z = (x - centre, 1)."""
    return pad(x - centre, (0, 1), value=1)


def answer(
    quantity: Quantity, z: Tensor, coefficients: Tensor, piece: Tensor, weights: Tensor, slopes: Tensor | None
) -> Tensor:
    """The quantity at points z [B, n + 1], from a table's coefficients and what `Table.weights` gives."""
    width = z.shape[1]
    coefficients = coefficients if quantity == "control" else coefficients[..., :width, :]
    weights = torch.stack([weights] if slopes is None else [weights, slopes], 1)
    shared = weights.shape[0] == 1
    each = coefficients[0, 0, :, :, 0] if shared else coefficients[0]  # what gathering stores for a point
    if not readable(z) or len(z) * each.numel() <= budget(z):
        products, index = _lowest_by_gathering(z, _mix(weights, coefficients[piece]))
    else:
        if shared:  # Mix the forms once. The weights then only choose between a form and its derivative.
            coefficients, piece = _mix(weights, coefficients[piece]), torch.zeros_like(piece).expand(len(z))
            weights = torch.eye(weights.shape[1], dtype=z.dtype, device=z.device).expand(len(z), -1, -1)
        products, index = _lowest_by_groups(z, coefficients, piece, weights)
    match quantity:
        case "value":
            return (z * products).sum(1) / 2
        case "time_derivative":
            return (z * products).sum(1) / -2
        case "momentum":
            return products[:, : width - 1]
        case "control":
            return products[:, width:]
    return index


def _mix(weights: Tensor, coefficients: Tensor) -> Tensor:
    """Weights [U, k, D] and coefficients [U, D, ...] give forms [U, k, ...]."""
    return matmul(weights, coefficients.flatten(2)).unflatten(2, coefficients.shape[2:])


def _lowest_by_gathering(z: Tensor, forms: Tensor) -> tuple[Tensor, Tensor]:
    """The winner [B] among forms[:, 0], and its last form times z. This stores every branch's product."""
    flat = forms.flatten(1, 3)
    products = matmul(z, flat[0].T) if forms.shape[0] == 1 else matmul(flat, z[:, :, None])[:, :, 0]
    products = products.unflatten(1, forms.shape[1:4])
    index = (products[:, 0, :, : z.shape[1]] * z[:, None]).sum(2).argmin(1)
    return products[:, -1].gather(1, index[:, None, None].expand(-1, 1, forms.shape[3]))[:, 0], index


def _lowest_by_groups(
    z: Tensor, coefficients: Tensor, piece: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The same for many points, in memory that does not grow with the branches.

    The winners are found without a graph. Then each group of points with one piece and winner takes one
    matrix product, so that derivatives of every order cost no more than those of one branch.
    """
    _, terms, count, rows, width = coefficients.shape

    def features(z: Tensor, weights: Tensor) -> Tensor:
        return z if terms == 1 else (weights[:, :, None] * z[:, None]).flatten(1)

    def winners(z: Tensor, weights: Tensor, matrix: Tensor) -> Tensor:
        return (
            matmul(features(z, weights), matrix[0]).view(-1, count, width).mul_(z[:, None]).sum(2).argmin(1)
        )

    index = torch.zeros_like(piece)
    if count > 1:
        with torch.no_grad():
            order, pieces, sizes = _groups(piece)
            for k, members in zip(pieces.tolist(), order.split(sizes), strict=True):
                matrix = coefficients[k, :, :, :width].permute(0, 3, 1, 2).reshape(1, terms * width, -1)
                size = max(count, terms) * width
                index[members] = map_chunks(winners, z[members], weights[members, 0], matrix, width=size)

    order, keys, sizes = _groups(piece * count + index)
    matrices = (
        coefficients[keys // count, :, keys % count].transpose(2, 3).reshape(-1, 1, terms * width, rows)
    )
    groups = zip(z[order].split(sizes), weights[order, -1].split(sizes), matrices.unbind(), strict=True)
    products = [
        map_chunks(
            lambda z, weights, matrix: matmul(features(z, weights), matrix[0]), *group, width=terms * width
        )
        for group in groups
    ]
    return torch.cat(products)[order.argsort()], index


def _groups(keys: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """The order that sorts the keys, the distinct keys, and how many there are of each."""
    keys, order = keys.sort(stable=True)
    distinct, sizes = keys.unique_consecutive(return_counts=True)
    return order, distinct, sizes.tolist()
