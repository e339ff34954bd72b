"""Strategies against a disturbance, each of which turns the game into a problem without one.

A strategy answers the disturbance d_j of step j by adding K_ij d_j to the control of each step i that may
know it. The controls' limits are lowered by the most that these answers can take. What is left of the
disturbance at the horizon, R_j d_j with R_j = F_j + sum_i G_i K_ij, raises the target. A plan for that
problem, with the answers added, then keeps the true target below its value, whatever the disturbance does.

Steps are counted back from the horizon, and the answers to d_j depend only on the steps up to j. So one step
later, the rest of a plan with its answers is again a plan of the same strategy, and solving anew at every
step keeps the guarantee. Controls and disturbances are in the coordinates of their unit sets.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from hjtorch._minimax.sets import Kind, UnitSet
from hjtorch._minimax.targets import Target

# The regulators' cost of an answer, beside that of a remainder of the target's size.
_COSTS = (0.1, 0.01, 0.001)
# The share of each limit that the regulators leave for steering.
_RESERVES = (0.1, 0.4, 0.03)


class Strategy(NamedTuple):
    remainders: Tensor  # R, [N, n, l]
    limits: Tensor  # As in `Motion`.
    immediate: Tensor  # K_jj, [N, k, l]. It is 0 unless the disturbance is measured.


class Game(NamedTuple):
    controls: UnitSet
    disturbances: UnitSet
    control_effects: Tensor  # G, [N, n, k]
    disturbance_effects: Tensor  # F, [N, n, l]
    measured: bool  # Whether the control of a step knows that step's disturbance.

    def open_loop(self) -> Strategy:
        """Do not answer."""
        effects = self.disturbance_effects
        limits = effects.new_ones(1, len(effects), self.controls.faces)
        return Strategy(
            effects, limits, effects.new_zeros(len(effects), self.controls.size, effects.shape[2])
        )

    def matching(self, steps: Tensor, lengths: Tensor) -> Strategy:
        """Cancel the disturbance as nearly as one control can: its own step's if measured, or else the next.

        steps [N, n, k + l] are the effects of both inputs at the end of their own step, of these lengths [N].
        """
        count, _, size = self.control_effects.shape
        inputs, noises = normalize(steps, dim=2, eps=1e-300).tensor_split([size], 2)
        answers, effects = -torch.linalg.pinv(inputs, rtol=1e-10) @ noises, self.control_effects
        if not self.measured:
            answers = answers * pad(lengths[1:] / lengths[:-1], (1, 0))[:, None, None]
            effects = effects.roll(1, 0)
        # What is left of the controls needs an interior. A thin polytope would be ill-conditioned.
        answers, taken = self._within(answers, 1 - (1e-4 if self.controls.kind == Kind.POLYTOPE else 1e-9))
        # With `left` steps to go, the disturbances are those of the steps below `left`.
        acting = torch.ones(count + 1, count).to(taken).tril(-1)[..., None] * taken
        limits = 1 - (acting if self.measured else acting.roll(-1, 1))
        return Strategy(self.disturbance_effects + effects @ answers, limits, answers * self.measured)

    def regulators(self, metric: Tensor) -> list[Strategy]:
        """Spread each answer over the steps that have room, to make |metric R|^2 + cost |K|^2 least."""
        G, F = self.control_effects, self.disturbance_effects
        count, _, size = G.shape
        costs, reserves = G.new_tensor(_COSTS)[:, None, None], G.new_tensor(_RESERVES)[:, None, None]
        gains, noises = (metric @ G).transpose(0, 1).flatten(1), metric @ F
        identity = torch.eye(len(metric)).to(G)
        limits, answers, immediate = [G.new_ones(len(costs), count, self.controls.faces)], [], []
        for step in range(count):
            known = step + self.measured
            room = (limits[-1][:, :known] - reserves).relu()
            least = (
                room.unflatten(2, (size, 2)).amin(3) if self.controls.kind == Kind.BOX else room.amin(2, True)
            )
            own = gains[:, : known * size]
            weighted = own * least.expand(-1, -1, size).flatten(1).square()[:, None]
            costate = torch.linalg.solve_ex(weighted @ own.T + costs * identity, noises[step][None])[0]
            answer, taken = self._within(-(weighted.mT @ costate).unflatten(1, (known, size)), room)
            limits.append(limits[-1] - pad(taken, (0, 0, 0, count - known)))
            answers.append(G[:known].transpose(0, 1).flatten(1) @ answer.flatten(1, 2))
            immediate.append(answer[:, step:].sum(1))
        return list(
            map(Strategy, F + torch.stack(answers, 1), torch.stack(limits, 1), torch.stack(immediate, 1))
        )

    def raised(self, target: Target, remainders: Tensor) -> tuple[Tensor, Tensor]:
        """The target's offset [N + 1, m] and constant [N + 1], raised by the most that the remainders add."""
        rows = _highest(target.kind, self.disturbances, target.matrix @ remainders)
        rises = pad(rows.cumsum(0), (0, 0, 1, 0))
        if target.kind == Kind.SIMPLEX:
            return target.offset + rises, target.constant.expand(len(rises))
        rises = rises.unflatten(1, (-1, 2)).amax(2) if target.kind == Kind.BOX else rises
        return target.offset.expand(len(rises), -1), target.constant + rises.sum(1)

    def enclosure(self, remainders: Tensor) -> tuple[Tensor, Tensor]:
        """The lower and upper corner [N + 1, n] of a box about all that the remainders can add."""
        rises = pad(_highest(Kind.BOX, self.disturbances, remainders).cumsum(0), (0, 0, 1, 0))
        return -rises[:, 1::2], rises[:, ::2]

    def _within(self, answers: Tensor, room: Tensor | float) -> tuple[Tensor, Tensor]:
        """Answers [..., k, l] scaled down to fit the room, and what they take of each face's limit."""
        normals = self.controls.normals
        taken = _highest(
            self.controls.kind, self.disturbances, answers if normals is None else normals @ answers
        )
        fits = taken <= room
        shares = (room / taken.where(~fits, 1)).where(~fits, 1)
        if self.controls.kind == Kind.BOX:
            shares = shares.unflatten(-1, (-1, 2)).amin(-1)
            return answers * shares[..., None], taken * shares.repeat_interleave(2, -1)
        shares = shares.amin(-1, keepdim=True)
        return answers * shares[..., None], taken * shares


def _highest(kind: Kind, disturbances: UnitSet, matrix: Tensor) -> Tensor:
    """Upper bounds over d on matrix d: on its length, on each entry, or on each entry and its negative."""
    if kind == Kind.BALL:
        return disturbances.stretch(matrix)[..., None]
    return disturbances.support(
        torch.stack([matrix, -matrix], -2).flatten(-3, -2) if kind == Kind.BOX else matrix
    )
