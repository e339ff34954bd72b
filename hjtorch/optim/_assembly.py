"""Assembling the weighted Jacobian over all closures and ranks, and checking it against autograd."""

import math
from enum import IntFlag, auto
from functools import cached_property, reduce
from operator import or_

import torch
from torch import Tensor

from hjtorch.optim._centring import Centring, Moments, centred
from hjtorch.optim._curvature import Linearisation
from hjtorch.optim._factor import FEW, factor_of
from hjtorch.optim._graph import Edge, attempt, pull_back, walk
from hjtorch.optim._head import Head
from hjtorch.optim._jacobian import Rows, add_jacobian
from hjtorch.optim._layout import Layout, find_layout, loose_layout
from hjtorch.optim._objective import Objective
from hjtorch.optim._root import Part, Root
from hjtorch.optim._space import wide

MAX_BLOCKS = 64  # Each block of residuals needs a backward pass for its rows.


class Seen(IntFlag):
    """What any closure on any rank has shown."""

    UNSUPPORTED = auto()  # a head that is not diagonal, or too many loose parameters
    PENALTY = auto()
    COUPLED_PENALTY = auto()
    FLAT_TERM = auto()  # an output with a slope but no curvature, which no residual can stand for
    GUESS = auto()  # a layout, or a failure, that the check must judge
    FIRST_LAYER = auto()


def jacobian_root(
    objective: Objective,
    residuals: list[int],
    height: int,
    max_loose: int,
    seed: int,
    centre: Tensor | None = None,
) -> Root | None:
    """The root with `height` rows, given each rank's number of residuals.

    `centre` says which coordinates may be centred, unless they have a penalty.

    Returns None if the head is not diagonal, or if no layout with up to `max_loose` loose weights is right.
    """
    everything = set(range(len(objective.space.params)))
    loose: set[int] = set()
    for retry in range(4):  # with the saved layouts, new ones, more loose parameters, and only loose ones
        assembly = Assembly(objective, residuals, height, loose, max_loose, seed)
        seen = assembly.fill()
        if Seen.UNSUPPORTED in seen:
            return None
        if centre is not None and Seen.FIRST_LAYER in seen and Seen.COUPLED_PENALTY not in seen:
            assembly.centre(centre)
        if Seen.GUESS not in seen or not (wrong := assembly.wrong_parameters()):
            return assembly.root(seen)
        del assembly  # so that two matrices are never held
        objective.cache.layouts.clear()
        loose = loose if not retry else loose | wrong if retry == 1 else everything
    return None


class Assembly:
    def __init__(
        self,
        objective: Objective,
        residuals: list[int],
        height: int,
        loose: set[int],
        max_loose: int,
        seed: int,
    ) -> None:
        self.objective, self.space, self.ranks = objective, objective.space, objective.ranks
        self.loose, self.max_loose, self.seed = loose, max_loose, seed
        self.whole, self.offset = height == sum(residuals), sum(residuals[: self.ranks.rank])
        self.residuals = wide(objective.weights.new_zeros(height))
        self.factor = factor_of(self.residuals.new_zeros(height, self.space.size))
        self.expected, self.penalty, self.direct = objective.weights.new_zeros(3, self.space.size)
        self.parts: dict[int, Part] = {}
        self.centring: Centring | None = None
        self.moments = Moments(self.residuals, self.space.size)

    @cached_property
    def probe(self) -> Tensor:
        return self.factor.random_residuals(self.seed)

    def fill(self) -> Seen:
        def compute() -> list[int]:
            return [reduce(or_, self.objective.each_linearisation(self._add))]

        seen = Seen(reduce(or_, (flags for (flags,) in self.ranks.gather(compute, 1))))
        if Seen.UNSUPPORTED not in seen:
            self.ranks.sum(self.factor.matrix)
            if Seen.PENALTY in seen:
                self.ranks.sum(self.penalty)
        return seen

    def centre(self, allowed: Tensor) -> None:
        self.ranks.sum(self.moments.sums)
        self.centring = self.moments.centring(allowed & (self.penalty == 0), self.space.epsilon)
        if self.centring:
            self.centring.gradient(self.factor.matrix)

    def _centred(self, gradient: Tensor) -> Tensor:
        return centred(wide(gradient), self.centring)

    def root(self, seen: Seen) -> Root:
        root = Root("jacobian" if self.whole else "sketch", self.factor, parts=self.parts)
        root.centring = self.centring
        if Seen.PENALTY in seen:
            root.penalty, root.complete = wide(self.penalty), Seen.COUPLED_PENALTY not in seen
        if not self.objective.same_data:
            root.remainder = self._centred(self.objective.gradient)
            return root
        root.residuals = self.ranks.sum(self.residuals)
        if not self.whole or Seen.FLAT_TERM in seen:
            root.remainder = self._centred(self.objective.gradient) - root.residuals @ self.factor.matrix
        elif Seen.PENALTY in seen:
            root.remainder = self._centred(self.ranks.sum(self.direct))
        return root

    def wrong_parameters(self) -> set[int]:
        """Those whose entries of probeᵀ A differ from autograd's by more than rounding explains."""
        error = (self.probe @ self.factor.matrix - self._centred(self.ranks.sum(self.expected))).abs()
        norms, space = self.factor.diagonal.sqrt(), self.space
        if self.centring:  # The rounding errors are those of the columns before they were centred.
            weights, biases, centres = self.centring
            norms = norms.index_add(0, weights, centres.abs() * norms[biases])
        typical = torch.cat([part.mean().expand(part.numel()) for part in space.views(norms)])
        right = error <= math.sqrt(space.epsilon) * (norms + typical + 1e-3 * norms.median())
        verdicts = self.ranks.numbers(*(part.all().float() for part in space.views(right)))
        return {i for i, verdict in enumerate(verdicts) if not verdict}

    def _add(self, i: int, linearisation: Linearisation) -> Seen:
        head, share, seen = linearisation.head, 1 / self.ranks.count, Seen(0)
        if self.space.size > FEW:
            linearisation.pulled = None  # It is as large as the graph, and rows do not need it.
        if not (head.recorded and (diagonal := attempt(head.diagonal))):
            return Seen.UNSUPPORTED
        if diagonal.penalty is not None:
            self.penalty += share * diagonal.penalty
            self.direct += share * self.space.join(head.by_parameter(head.slopes))
            seen = Seen.PENALTY if diagonal.exact else Seen.PENALTY | Seen.COUPLED_PENALTY
        return seen | self._add_rows(i, linearisation, diagonal.outputs, share) if head.cuts else seen

    def _add_rows(self, i: int, linearisation: Linearisation, curvature: Tensor, share: float) -> Seen:
        head = linearisation.head
        space, outputs, matrix = self.space, head.outputs, self.factor.matrix
        edges, layout = self._layout(i, head)
        loose = sum(space.sizes[k] for k in layout.loose)
        if loose > (0 if self.objective.differences else self.max_loose):
            return Seen.UNSUPPORTED
        rows, weights = Rows(layout, outputs, self.offset, len(matrix)), (share * curvature).sqrt_()
        if not self.whole:
            weights *= outputs.random(-1 - self.seed - self.offset).sign()  # The probes have other seeds.
        self.offset, seen = self.offset + outputs.size, Seen(0)
        try:
            add_jacobian(matrix, rows, edges, linearisation, weights, self.moments)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError):  # The layout does not fit this graph.
            self.expected.fill_(torch.nan)
            return Seen.GUESS
        if space.size > FEW:
            seeds = outputs.split(rows.spread(self.probe, outputs) * weights)
            self.expected += space.join(pull_back(head.cuts, space.params, seeds))
            seen = Seen.GUESS | Seen.FIRST_LAYER if self.moments.found else Seen.GUESS
        factors, slopes = share / weights, outputs.join(head.output_slopes)
        if not weights.all():
            factors = factors.where(weights != 0, 0)
            seen |= Seen.FLAT_TERM if slopes[weights == 0].any() else 0
        self.parts[i] = Part(rows, outputs, curvature, factors)
        rows.add(wide(slopes * factors), self.residuals)
        return seen

    def _layout(self, i: int, head: Head) -> tuple[list[Edge], Layout]:
        layouts, space, outputs = self.objective.cache.layouts, self.space, head.outputs
        if space.size <= FEW or len(head.cuts) > MAX_BLOCKS:
            return [], loose_layout(space)
        edges = list(walk(head.cuts))
        structure = (
            [type(node) for node, _ in edges],
            outputs.shapes,
            outputs.device,
            outputs.dtype,
            space.shapes,
        )
        if i not in layouts or layouts[i][0] != structure:
            layout = attempt(lambda: find_layout(edges, head.cuts, outputs, space, self.loose))
            layouts[i] = structure, layout or loose_layout(space)
        return edges, layouts[i][1]
