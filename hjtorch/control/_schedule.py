"""The problems of one sequence of steps, for every number of steps that may be left."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from hjtorch._minimax.bundle import Bundle
from hjtorch._minimax.program import Motion, Program, Solvable, principal_axes
from hjtorch._minimax.sets import Kind, UnitSet
from hjtorch._minimax.targets import Target
from hjtorch.control._feedback import Game, Strategy
from hjtorch.control._unbounded import Unbounded

# A plain function is evaluated at every corner of a box in the states that a disturbance moves.
_MOST_DISTURBED = 12


class Setting(NamedTuple):
    """What all schedules of a problem share."""

    controls: UnitSet | Callable[[Tensor], UnitSet]  # Unbounded controls are cut at given radii.
    disturbances: UnitSet | None
    targets: list[Any]  # For each part of the target, a `Target` or a function.
    measured: bool
    extent: Tensor  # [n]: a typical size of each state, for a target that shows none.
    growth_rate: float  # Of the least stable mode, or 0 if none grows.


class Schedule:
    """`guaranteed` holds for each part of the target a problem for each strategy. V is the least of them all.

    `nominal` holds for each part the problem in which the disturbance stays at its centre.
    """

    def __init__(self, setting: Setting, steps: Tensor, lengths: Tensor) -> None:
        """steps [N, n, n + k + l] are those of `Dynamics`, in the order of time, and have these lengths."""
        self.setting, self.steps, self.lengths = setting, steps, lengths
        dim = steps.shape[1]
        self.transition = transitions(steps)
        self.growth = (setting.growth_rate * pad(lengths.flip(0).cumsum(0), (1, 0))).exp()
        # From here on, steps are counted back from the horizon.
        self.local = steps.flip(0)[..., dim:]
        self.effects = self.transition[:-1] @ self.local
        controls, disturbances = setting.controls, setting.disturbances
        self.inputs = self.local.shape[2] - (len(disturbances.center) if disturbances else 0)
        self.game: Game | None = None
        self._immediate: list[Tensor] = []
        self.nominal: list[Solvable]
        if not isinstance(controls, UnitSet):
            self.nominal = [self._unbounded(controls, target) for target in setting.targets]
        else:
            motion = self._motion(controls)
            self.nominal = [_problem(motion, target) for target in setting.targets]
        self.guaranteed = [[problem] for problem in self.nominal]
        if isinstance(controls, UnitSet) and disturbances:
            self.game = self._build_game(motion, disturbances)

    def states(self, x: Tensor, controls: Tensor) -> Tensor:
        """The path [..., S + 1, n] from x under the last S steps' controls and the central disturbance."""
        dim, count, states = x.shape[-1], controls.shape[-2], [x]
        steps = self.steps[len(self.steps) - count :].to(x)
        pushes = torch.einsum("...sk,snk->s...n", controls, steps[..., dim : dim + self.inputs])
        if self.game:
            pushes = (
                pushes.movedim(0, -2) + steps[..., dim + self.inputs :] @ self.game.disturbances.center.to(x)
            ).movedim(-2, 0)
        for step, push in zip(steps[..., :dim].mT, pushes, strict=True):
            states.append(states[-1] @ step + push)
        return torch.stack(states, -2)

    def answer(self, left: int, winners: Tensor, disturbance: Tensor) -> Tensor:
        """What the winning problems [B] add to the control [B, k] for the present disturbance [B, l]."""
        assert self.game
        unit, (inverse, gains) = self.game.disturbances.to(winners.device), self._answers
        own = (disturbance - unit.center) @ inverse.to(disturbance)
        # The answer to a disturbance from outside its set must still keep the control within its own.
        own = own / unit.heights(own).amax(1, keepdim=True).clamp_min(1)
        return (gains[left].to(own)[winners] @ own[..., None])[..., 0]

    @cached_property
    def _answers(self) -> tuple[Tensor, Tensor]:
        """The map into the disturbances' unit set, and for each time and problem that on to the control."""
        assert self.game
        axes = self.game.disturbances.axes
        scales = vector_norm(axes, dim=1, keepdim=True)
        scales = scales.where(scales > 0, 1)
        gains = self.game.controls.axes @ torch.stack(self._immediate, 1)
        return torch.linalg.pinv(axes / scales).T / scales, torch.cat([torch.zeros_like(gains[:1]), gains])

    def _motion(self, controls: UnitSet) -> Motion:
        sets = [controls, self.setting.disturbances] if self.setting.disturbances else [controls]
        drift = pad((self.effects @ torch.cat([each.center for each in sets])).cumsum(0), (0, 0, 1, 0))
        effects = (self.effects[..., : self.inputs] @ controls.axes).transpose(0, 1).contiguous()
        limits = effects.new_ones(1, len(self.steps), controls.faces)
        return Motion(self.transition, drift, effects, limits, controls, self.growth)

    def _unbounded(self, cut: Callable[[Tensor], UnitSet], target: Any) -> Unbounded:
        # A control of 1 / strength, held throughout, moves the target's rows by about 1.
        rows = target.matrix @ self.effects if isinstance(target, Target) else self.effects
        strength = (vector_norm(rows.detach(), dim=1) / self.growth[:-1, None]).sum(0)
        strength = strength.where(strength > 0, 1)

        def distance(x: Tensor, left: int) -> Tensor:
            end = x @ self.transition[left].T.to(x) / self.growth[left].to(x)
            if not isinstance(target, Target):
                return end.abs().amax(1)
            return (end @ target.matrix.T.to(x) + target.offset.to(x)).abs().amax(1)

        floor = target.floor if isinstance(target, Target) else -torch.inf
        return Unbounded(
            cache(lambda radius: _problem(self._motion(cut(radius / strength)), target)), distance, floor
        )

    def _build_game(self, motion: Motion, disturbances: UnitSet) -> Game:
        noises = self.effects[..., self.inputs :] @ disturbances.axes
        game = Game(
            motion.controls, disturbances, motion.effects.transpose(0, 1), noises, self.setting.measured
        )
        local = self.local @ torch.block_diag(motion.controls.axes, disturbances.axes)
        common = [game.open_loop(), game.matching(local, self.lengths.flip(0))]
        # The vertices are those of the whole set of controls, and not of what a strategy leaves of it.
        tightened = partial(motion._replace, controls=motion.controls._replace(vertices=None))
        for part, (target, nominal) in enumerate(zip(self.setting.targets, self.nominal, strict=True)):
            strategies = common + game.regulators(self._metric(target, game))
            motions = [motion] + [tightened(limits=strategy.limits) for strategy in strategies[1:]]
            problems = map(partial(_under_strategy, game, target, nominal), motions, strategies)
            usable = [(problem, each) for problem, each in zip(problems, strategies, strict=True) if problem]
            self.guaranteed[part] = [problem for problem, _ in usable]
            self._immediate += [strategy.immediate for _, strategy in usable]
            if not self.guaranteed[part]:
                raise ValueError(
                    f"target must be made of the classes of hjtorch.convex if a disturbance moves more than "
                    f"{_MOST_DISTURBED} states, but has a plain function. Use a Polytope or an Ellipsoid."
                )
        return game

    def _metric(self, target: Any, game: Game) -> Tensor:
        """A matrix [r, n] under which a remainder of length 1 is as large as the target."""
        if isinstance(target, Target):
            matrix = target.matrix if target.widths is None else target.matrix / target.widths[:, None]
            last = torch.cat([game.control_effects[0], game.disturbance_effects[0]], 1)
            size = target.size if target.size > 0 else 10 * vector_norm(matrix @ last)
            matrix = matrix / size.clamp_min(1e-100)
        else:
            matrix = self.setting.extent.reciprocal().diag()
        return principal_axes(matrix, game.control_effects.transpose(0, 1)).T @ matrix


def transitions(steps: Tensor) -> Tensor:
    """For each number of steps left, the map from the state to the end point, [N + 1, n, n]."""
    dim = steps.shape[1]
    products = [torch.eye(dim).to(steps), *steps[..., :dim].unbind()[::-1]]
    for left in range(1, len(products)):
        products[left] = products[left - 1] @ products[left]
    if not (transition := torch.stack(products)).abs().max() < 1e100:
        raise ArithmeticError(
            "The state must stay within float64, but A makes it grow by more than 1e100. Shorten the horizon."
        )
    return transition


def _problem(motion: Motion, target: Any) -> Solvable:
    count = len(motion.drift)
    if not isinstance(target, Target):
        return Bundle(motion, target, torch.zeros_like(motion.drift)[:, None])
    basis = principal_axes(target.matrix, motion.effects)
    gains = (
        (basis.T @ target.matrix @ motion.effects.flatten(1)).detach().unflatten(1, motion.effects.shape[1:])
    )
    return Program(
        motion, target.kind, target.matrix, target.offset.expand(count, -1), target.constant.expand(count),
        float(target.size.detach()), target.squared, basis, gains, len(basis) * (target.kind == Kind.SIMPLEX),
    )  # fmt: skip


def _under_strategy(
    game: Game, target: Any, nominal: Any, motion: Motion, strategy: Strategy
) -> Solvable | None:
    """The nominal problem with a strategy's limits, and its target raised. None if that is too large."""
    if isinstance(target, Target):
        offset, constant = game.raised(target, strategy.remainders)
        return replace(nominal, motion=motion, offset=offset, constant=constant)
    lower, upper = game.enclosure(strategy.remainders)
    # A state whose disturbance is cancelled, up to rounding, needs no corners.
    moved = ((upper - lower)[-1] > 1e-13 * game.disturbance_effects.abs().sum((0, 2))).nonzero()[:, 0]
    if len(moved) > _MOST_DISTURBED:
        return None
    high = torch.zeros(2 ** len(moved), len(lower[0]), dtype=torch.bool, device="cpu")
    high[:, moved] = (torch.arange(len(high), device="cpu")[:, None] >> moved.argsort()) % 2 == 1
    return Bundle(motion, target, torch.where(high, upper[:, None], lower[:, None]))
