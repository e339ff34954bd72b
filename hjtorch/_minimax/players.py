"""One player's part in the interior-point method, for each kind of set. csrc/control/players.h mirrors it.

A player chooses `point` [B, blocks, size], each block from a copy of one set, to minimise its product with a
`gradient` that the other player's point determines. It also holds the multipliers of its constraints. With
those eliminated, its Newton step is -W (gradient + push + the change in the gradient), where W is block
diagonal and the push keeps the point away from the boundary.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.linalg import vector_norm

EPS = torch.finfo(torch.float64).eps


def factor(matrix: Tensor, added: float = 1e-200) -> Tensor:
    """The Cholesky factor of added I + a matrix that is positive semidefinite up to rounding."""
    diagonal = matrix.diagonal(0, -2, -1).abs()
    shift = 4 * matrix.shape[-1] * EPS * diagonal
    for _ in range(5):  # Where rounding exceeds the shift, the factor fails, and CUDA then returns NaN.
        root, failed = torch.linalg.cholesky_ex(matrix + (shift + added).diag_embed())
        failed = (failed > 0)[..., None] & diagonal.isfinite()
        if not failed.any():
            break
        shift = shift.where(~failed, 1000 * shift + EPS * diagonal.amax(-1, keepdim=True))
    return root


def total(a: Tensor) -> Tensor:
    """[B, blocks, size] -> [B, 1, 1]."""
    return a.sum((1, 2), keepdim=True)


class Player(ABC):
    """Numbers that belong to a whole problem, such as a step length, have shape [B, 1, 1]."""

    point: Tensor
    multipliers: Tensor  # One for each limit.
    degree: int  # On the central path, the complementarity is this many times the barrier's weight.

    @abstractmethod
    def start(self, gradient: Tensor, barrier: Tensor) -> None:
        """Choose multipliers that balance the gradient."""

    @abstractmethod
    def linearise(self) -> Tensor:
        """Compute W. Returns the complementarity: the product of the slacks and the multipliers."""

    @abstractmethod
    def weigh(self, a: Tensor) -> Tensor:
        """W a, for a [..., B, blocks, size]."""

    @abstractmethod
    def push(self, barrier: Tensor | float) -> Tensor:
        """The push towards the central path, with Mehrotra's correction for any step since `linearise`."""

    @abstractmethod
    def propose(self, step: Tensor, gradient: Tensor) -> Tensor:
        """Note a step and the gradient after it. Returns the reciprocal of its longest feasible share."""

    @abstractmethod
    def advance(self, share: Tensor) -> None:
        """Move the point and the multipliers by a share of the step."""


class Faces(Player):
    """A set with the linear constraints `heights(point) <= limits`."""

    def __init__(self, point: Tensor, limits: Tensor) -> None:
        self.point, self.limits, self.degree = point, limits, limits.numel()
        self.multipliers = torch.zeros_like(self.heights(point))

    @abstractmethod
    def heights(self, point: Tensor) -> Tensor:
        """C point."""

    @abstractmethod
    def combine(self, multipliers: Tensor) -> Tensor:
        """C^T multipliers."""

    def linearise(self) -> Tensor:
        self.slack = (self.limits - self.heights(self.point)).clamp_min(EPS * self.limits)
        self.stiffness = self.multipliers / self.slack
        self.slack_step = self.multiplier_step = torch.zeros_like(self.slack)
        return total(self.slack * self.multipliers)

    def push(self, barrier: Tensor | float) -> Tensor:
        self.aim = (barrier - self.slack_step * self.multiplier_step) / self.slack
        return self.combine(self.aim)

    def propose(self, step: Tensor, gradient: Tensor) -> Tensor:
        self.step, self.slack_step = step, -self.heights(step)
        self.multiplier_step = self.balanced(self.aim - self.stiffness * self.slack_step, gradient)
        self.multiplier_step = self.multiplier_step - self.multipliers
        primal, dual = -self.slack_step / self.slack, -self.multiplier_step / self.multipliers
        return torch.maximum(primal, dual).amax((1, 2), keepdim=True)

    def balanced(self, multipliers: Tensor, gradient: Tensor) -> Tensor:
        """The multipliers after a whole step, with any correction for rounding."""
        return multipliers

    def advance(self, share: Tensor) -> None:
        self.point = self.point + share * self.step
        self.multipliers = self.multipliers + share * self.multiplier_step


class Box(Faces):
    """The limits are on w_0, -w_0, w_1 and so on."""

    def heights(self, point: Tensor) -> Tensor:
        return torch.stack([point, -point], -1).flatten(-2)

    def combine(self, multipliers: Tensor) -> Tensor:
        return multipliers[..., ::2] - multipliers[..., 1::2]

    def start(self, gradient: Tensor, barrier: Tensor) -> None:
        self.multipliers = self.heights(-gradient).relu() + barrier / self.limits

    def weigh(self, a: Tensor) -> Tensor:
        return a / (self.stiffness[..., ::2] + self.stiffness[..., 1::2])


class Polytope(Faces):
    """The normals sum to 0, and their outer products to I."""

    def __init__(self, point: Tensor, limits: Tensor, normals: Tensor) -> None:
        self.normals = normals
        super().__init__(point, limits)

    def heights(self, point: Tensor) -> Tensor:
        return point @ self.normals.T

    def combine(self, multipliers: Tensor) -> Tensor:
        return multipliers @ self.normals

    def start(self, gradient: Tensor, barrier: Tensor) -> None:
        balance = self.heights(-gradient)
        self.multipliers = balance - balance.amin(-1, keepdim=True) + barrier / self.limits

    def linearise(self) -> Tensor:
        complementarity = super().linearise()
        self.root = factor(self.normals.T * self.stiffness[..., None, :] @ self.normals)
        return complementarity

    def weigh(self, a: Tensor) -> Tensor:
        columns = a.reshape(-1, *self.point.shape).movedim(0, -1)
        return torch.cholesky_solve(columns, self.root).movedim(-1, 0).reshape(a.shape)

    def balanced(self, multipliers: Tensor, gradient: Tensor) -> Tensor:
        return multipliers - self.stiffness * self.heights(self.weigh(gradient + self.combine(multipliers)))


class Simplex(Faces):
    """One block: `count` weights that sum to 1, then free entries, each at the cost of half its square."""

    def __init__(self, like: Tensor, count: int) -> None:
        self.count = count
        point = torch.zeros_like(like)
        point[..., :count] = 1 / count
        super().__init__(point, like.new_zeros(1, count))

    def heights(self, point: Tensor) -> Tensor:
        return -point[..., : self.count]

    def combine(self, multipliers: Tensor) -> Tensor:
        return torch.cat([-multipliers, self.point[..., self.count :]], -1)

    def start(self, gradient: Tensor, barrier: Tensor) -> None:
        costs = gradient[..., : self.count]
        self.multipliers = costs - costs.amin(-1, keepdim=True) + barrier * self.count

    def weigh(self, a: Tensor) -> Tensor:
        weights, costs = 1 / self.stiffness, a[..., : self.count]
        for _ in range(2):  # Large weights would magnify the rounding of the first mean.
            costs = costs - (weights * costs).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
        return torch.cat([weights * costs, a[..., self.count :]], -1)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _lorentz(a: Tensor, b: Tensor) -> Tensor:
    return a[..., :1] * b[..., :1] - _dot(a[..., 1:], b[..., 1:])


class Ball(Player):
    """(limit, point) lies in the second-order cone, as does the dual. W is Nesterov and Todd's."""

    def __init__(self, point: Tensor, limits: Tensor) -> None:
        self.point, self.limits, self.degree = point, limits, len(limits)
        self.multipliers = torch.zeros_like(point[..., :1])

    def start(self, gradient: Tensor, barrier: Tensor) -> None:
        self.multipliers = vector_norm(gradient, dim=-1, keepdim=True) + barrier / self.limits
        self.dual = torch.cat([self.multipliers, gradient], -1)

    def linearise(self) -> Tensor:
        self.slack = torch.cat([self.limits.expand_as(self.multipliers), self.point], -1)
        self.depths = [_lorentz(a, a).clamp_min(EPS * a[..., :1] ** 2) for a in (self.slack, self.dual)]
        slack, dual = self.slack / self.depths[0].sqrt(), self.dual / self.depths[1].sqrt()
        length = (2 + 2 * _dot(slack, dual).clamp_min(1)).sqrt()
        self.axis = (slack - dual)[..., 1:] / length
        self.height = (1 + _dot(self.axis, self.axis)).sqrt()
        self.weight = (self.depths[0] / self.depths[1]).sqrt()
        self.slack_step = self.dual_step = torch.zeros_like(self.slack)
        return total(self.slack * self.dual)

    def weigh(self, a: Tensor) -> Tensor:
        return self.weight * (a - self.axis * (2 * _dot(self.axis, a) / (2 * self.height**2 - 1)))

    def _boost(self, a: Tensor, sign: int) -> Tensor:
        """The scaling that takes the dual (sign 1) and the slack (sign -1) to one and the same vector."""
        along = _dot(self.axis, a[..., 1:])
        tail = a[..., 1:] + self.axis * (sign * a[..., :1] + along / (1 + self.height))
        return torch.cat([self.height * a[..., :1] + sign * along, tail], -1) * self.weight ** (sign / 2)

    def push(self, barrier: Tensor | float) -> Tensor:
        scaled, first = self._boost(self.dual, 1), self._boost(self.slack_step, -1)
        second = -scaled - first
        # Divide barrier - first * second by `scaled`, in the Jordan algebra of the cone.
        tail = -first[..., :1] * second[..., 1:] - second[..., :1] * first[..., 1:]
        head = scaled[..., :1] * (barrier - _dot(first, second)) - _dot(scaled[..., 1:], tail)
        head = head / (self.depths[0] * self.depths[1]).sqrt()
        self.aim = self._boost(torch.cat([head, (tail - head * scaled[..., 1:]) / scaled[..., :1]], -1), -1)
        return -self.aim[..., 1:]

    def propose(self, step: Tensor, gradient: Tensor) -> Tensor:
        along = _dot(self.axis, gradient - self.aim[..., 1:]) / (2 * self.height**2 - 1)
        self.slack_step = torch.cat([torch.zeros_like(along), step], -1)
        self.dual_step = torch.cat([self.aim[..., :1] - 2 * self.height * along, gradient], -1) - self.dual

        def reciprocal(start: Tensor, step: Tensor, depth: Tensor) -> Tensor:
            slope = _lorentz(start, step)
            roots = ((slope**2 - depth * _lorentz(step, step)).relu().sqrt() - slope) / depth
            return roots.amax((1, 2), keepdim=True)

        primal = reciprocal(self.slack, self.slack_step, self.depths[0])
        return torch.maximum(primal, reciprocal(self.dual, self.dual_step, self.depths[1]))

    def advance(self, share: Tensor) -> None:
        self.point = self.point + share * self.slack_step[..., 1:]
        self.dual = self.dual + share * self.dual_step
        self.multipliers = self.dual[..., :1]
