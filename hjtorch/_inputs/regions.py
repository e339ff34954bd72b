"""The sets on which a user's function is tested for convexity, and how to draw points and directions in them.

Directions are given in `rank` coordinates that are scaled to the set, so that nothing depends on the units
of the points. All draws are seeded, and so are the same on every call.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

# Up to this many dimensions, a hull gets coordinates in which it is about as wide in every direction.
_WHITENED = 1024
# The scales tried in all of space reach this many powers of ten below and above the given one.
_DECADES = 9


class Region(ABC):
    """A convex set of points with `dim` coordinates, in float64."""

    rank: int

    def __init__(self, like: Tensor) -> None:
        self.like, self.dim = like, like.shape[-1]
        self.generator = torch.Generator().manual_seed(0)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float64, device="cpu").to(self.like)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu").to(self.like)

    @abstractmethod
    def chords(self, count: int) -> tuple[Tensor, Tensor]:
        """The two ends [count, dim] of long and short segments all over the set."""

    @abstractmethod
    def inner_points(self, count: int) -> tuple[Tensor, Tensor]:
        """Points [count, dim] and their room [count, 1]. Adding room times any `step` stays in the set."""

    @abstractmethod
    def step(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        """Steps [..., dim] along unit directions [..., rank], and their lengths in coordinates, [..., 1]."""

    @abstractmethod
    def slopes(self, gradient: Tensor) -> Tensor:
        """A function's derivatives in the coordinates, [..., rank], from its gradient [..., dim]."""

    @abstractmethod
    def downhill(self, points: Tensor, room: Tensor, slopes: Tensor) -> Tensor:
        """Distant points with the same room, at which linear functions with these slopes are low."""


class Hull(Region):
    """The convex hull of corners [m, dim]."""

    def __init__(self, corners: Tensor) -> None:
        super().__init__(corners)
        self.corners = corners
        self._axes: tuple[Tensor, Tensor, Tensor | None] | None = None
        self.rank = self.dim if self.dim < len(corners) and self.dim <= _WHITENED else len(self._some())

    def chords(self, count: int) -> tuple[Tensor, Tensor]:
        index = (self.uniform(2 * count, 4) * len(self.corners)).long()
        draws = self.uniform(2 * count, 6)
        weights = (draws[:, :4].log() * (0.5 + 6 * draws[:, 4:5])).softmax(1)
        start, end = embedding_bag(index, self.corners, per_sample_weights=weights, mode="sum").chunk(2)
        # Norms and similar functions have their kink at the centre, far from mixtures of a few corners.
        start[::4] = start[::4].lerp(self.corners.mean(0), draws[:count:4, 5:] ** 0.25)
        return start, start.lerp(end, draws[count:, 5:] ** 0.5)

    def inner_points(self, count: int) -> tuple[Tensor, Tensor]:
        room = torch.logspace(-0.3, -2, count, dtype=torch.float64, device=self.like.device)[:, None]
        centre, points = self._frame()[0], self.chords(count)[0]
        points[0] = centre
        return points.lerp(centre, room), room

    def step(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        # The centre has the weight 1 / m on each corner, and no weight may become negative.
        weights, offsets = self._weights(direction), self._frame()[1]
        length = 1 / (len(offsets) * weights.abs().amax(-1, keepdim=True).clamp_min(1 / len(offsets)))
        return (weights * length) @ offsets, length

    def slopes(self, gradient: Tensor) -> Tensor:
        _, offsets, basis = self._frame()
        return gradient @ offsets.T if basis is None else gradient @ (offsets.T @ basis)

    def downhill(self, points: Tensor, room: Tensor, slopes: Tensor) -> Tensor:
        centre, offsets, _ = self._frame()
        return centre + (1 - room) * offsets[self._weights(slopes).argmin(-1)]

    def _some(self) -> Tensor:
        """Enough of the corners to span the hull's directions."""
        return self.corners[:: -(-len(self.corners) // max(4096, 4 * self.dim))]

    def _frame(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The centre, the corners less the centre, and the map [m, rank] from coordinates to weights."""
        if self._axes is None:
            some = self._some()
            offsets = some - some.mean(0)
            self._axes = some.mean(0), offsets, torch.linalg.qr(offsets).Q if self.rank < len(some) else None
        return self._axes

    def _weights(self, direction: Tensor) -> Tensor:
        basis = self._frame()[2]
        weights = direction if basis is None else direction @ basis.T
        return weights - weights.mean(-1, keepdim=True)


class Space(Region):
    """All of space, at many distances from a centre, but mostly near a typical size [dim] of each axis."""

    def __init__(self, size: Tensor, centre: Tensor | float = 0.0) -> None:
        super().__init__(size)
        self.size, self.rank, self.centre = size, len(size), centre

    def chords(self, count: int) -> tuple[Tensor, Tensor]:
        start, room = self.inner_points(count)
        end = self.centre + 10 * room * self.size * self.normal(count, self.dim)
        return start, start.lerp(end, self.uniform(count, 1))

    def inner_points(self, count: int) -> tuple[Tensor, Tensor]:
        spread = torch.linspace(-1, 1, count + 2, dtype=torch.float64, device=self.like.device)[1:-1, None]
        radius = 10 ** (_DECADES * spread * spread.abs())
        return self.centre + radius * self.size * self.normal(count, self.dim), radius / 10

    def step(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        return direction * self.size, torch.ones_like(direction[..., :1])

    def slopes(self, gradient: Tensor) -> Tensor:
        return gradient * self.size

    def downhill(self, points: Tensor, room: Tensor, slopes: Tensor) -> Tensor:
        return points - 30 * room * self.size * slopes / slopes.abs().amax(-1, keepdim=True).clamp_min(1e-300)
