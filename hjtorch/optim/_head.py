"""The head of a loss: the convex function ℓ in ℓ(z(w), w), where z are the outputs and w covers penalties."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hjtorch.optim._closure import Evaluation
from hjtorch.optim._graph import (
    Edge,
    Tensors,
    edge_of,
    independent,
    leaf_of,
    pull_back,
    pull_back_recording,
    walk,
)
from hjtorch.optim._space import Space, Vectors
from hjtorch.optim._terms import Terms, find_terms

MAX_PLANS = 4  # for one closure, whose loss may take several forms


class Plan(NamedTuple):
    """`Terms` as positions in the walk of a graph, so that they serve every graph of the same structure."""

    structure: tuple
    cuts: dict[int, bool]  # for each, whether its term is a norm
    outer: list[int]
    flags: Terms


def _structure(edges: list[Edge], evaluation: Evaluation, space: Space) -> tuple:
    given = {edge_of(z) for z in evaluation.outputs if z.requires_grad}
    index = {id(p): i for i, p in enumerate(space.params)}
    return space.size, len(given), [(type(e[0]), e in given, index.get(id(leaf_of(e[0])))) for e in edges]


def _direct(edges: Iterable[Edge], space: Space) -> list[int]:
    leaves = {id(leaf_of(node)) for node, _ in edges}
    return [i for i, p in enumerate(space.params) if id(p) in leaves]


def locate_terms(evaluation: Evaluation, space: Space, plans: list[Plan], squares_only: bool) -> Terms:
    """The terms of the loss: where one of `plans` has them, or else from a search, which adds a plan."""
    roots = [edge_of(evaluation.loss)]
    for plan in plans:
        edges = list(walk(roots, plan.cuts))
        if (squares_only, _structure(edges, evaluation, space)) == plan.structure:
            break
    else:
        terms = find_terms(evaluation.loss, evaluation.outputs, space.params, squares_only)
        edges, cuts, outer = list(walk(roots, set(terms.cuts))), set(terms.cuts), set(terms.outer)
        plan = Plan(
            (squares_only, _structure(edges, evaluation, space)),
            {i: edge in terms.norms for i, edge in enumerate(edges) if edge in cuts},
            [i for i, edge in enumerate(edges) if edge[0] in outer],
            replace(terms, cuts=[], norms=[], outer=[], direct=_direct(edges, space) if cuts else None),
        )
        plans[:] = [plan, *plans][:MAX_PLANS]
    norms, nodes = [edges[i] for i, norm in plan.cuts.items() if norm], [edges[i][0] for i in plan.outer]
    return replace(plan.flags, cuts=[edges[i] for i in plan.cuts], norms=norms, outer=nodes)


class Diagonal(NamedTuple):
    """∇²ℓ as a diagonal matrix."""

    outputs: Tensor
    penalty: Tensor | None  # for the parameters
    exact: bool  # False if `penalty` only has the right size


class Head:
    """The partial derivatives of ℓ. With no cuts, ℓ is the whole loss.

    Attributes:
        cuts: the outputs z.
        direct: the parameters that reach the loss other than through the outputs.
        slopes: the derivatives by the outputs, then by those parameters.
        recorded: whether the slopes can be differentiated.
    """

    def __init__(self, loss: Tensor, space: Space, terms: Terms, *, graph: bool = True) -> None:
        self.loss, self.space, self.terms, self.cuts = loss, space, terms, terms.cuts
        self.direct = list(range(len(space.params))) if terms.direct is None else terms.direct
        if self.cuts and terms.direct is None:
            self.direct = _direct(walk([edge_of(loss)], set(self.cuts)), space)
        self.inputs: list[Edge | Tensor] = [*self.cuts, *(space.params[i] for i in self.direct)]
        with self._partial() as stack:
            for node in terms.outer:
                stack.enter_context(node.register_hook(_detach))
            arguments = [loss], self.inputs, [torch.ones_like(loss)]
            slopes, self.recorded = (
                pull_back_recording(*arguments) if graph else (pull_back(*arguments), False)
            )
        kept = [i for i, slope in enumerate(slopes) if slope is not None or i >= len(self.cuts)]
        self.cuts = [self.cuts[i] for i in kept if i < len(self.cuts)]
        self.inputs, self.slopes = [self.inputs[i] for i in kept], [slopes[i] for i in kept]

    def _partial(self) -> ExitStack:
        return independent(self.cuts if len(self.inputs) > 1 else ())

    @cached_property
    def output_slopes(self) -> list[Tensor]:
        return [slope.detach() for slope in self.slopes[: len(self.cuts)] if slope is not None]

    @cached_property
    def outputs(self) -> Vectors:
        return Vectors(self.output_slopes)

    def by_parameter(self, values: Tensors) -> Tensors:
        """From values for `inputs`, one for each parameter."""
        found = dict(zip(self.direct, values[len(self.cuts) :], strict=True))
        return [found.get(i) for i in range(len(self.space.params))]

    def tangents(self, of_outputs: Tensors, of_params: Tensors) -> Tensors:
        return [*of_outputs, *(of_params[i] for i in self.direct)]

    def hessian(self, tangents: Tensors) -> Tensors:
        """∇²ℓ t, which for the outputs needs no pass through the model."""
        with self._partial():
            return pull_back(self.slopes, self.inputs, tangents)

    def diagonal(self) -> Diagonal | None:
        """|∇²ℓ|, if its part for the outputs is diagonal. A norm ‖r‖ gets its upper bound I / ‖r‖."""
        space, count = self.space, len(self.cuts)
        outputs = self.outputs if self.cuts else Vectors([self.loss.new_zeros(0)])

        def times(v: Tensor, w: Tensor | None) -> tuple[Tensor, Tensors]:
            of_params = [None] * len(space.params) if w is None else space.split(w)
            image = self.hessian(self.tangents(outputs.split(v)[:count], of_params))
            return outputs.join(image[:count] or [None]), self.by_parameter(image)

        diagonal = times(torch.ones(outputs.size, dtype=outputs.dtype, device=outputs.device), None)[0]
        if self.terms.diagonal and not self.direct:
            return Diagonal(diagonal.abs(), None, True)
        image = times(v := outputs.random(0), None)[0]
        for cut, h, x, y in zip(self.cuts, *map(outputs.views, (diagonal, v, image)), strict=False):
            if cut in self.terms.norms:  # Its Hessian is h times a projection.
                y.copy_(h.copy_((y.square().sum() / (x * y).sum()).nan_to_num(0, 0, 0)) * x)
        if not _close(diagonal * v, image, outputs.epsilon):
            return None
        if not self.direct:
            return Diagonal(diagonal.abs(), None, True)
        w = space.random(0)
        penalty, probed = (space.join(times(0 * v, x)[1]) for x in (torch.ones_like(w), w))
        coupling = times(v, None)[1]
        if _close(penalty * w, probed + space.join(coupling), space.epsilon):
            return Diagonal(diagonal.abs(), penalty.abs(), True)
        sizes = [part.square().mean().sqrt().expand(part.numel()) for part in space.views(probed)]
        return Diagonal(diagonal.abs(), torch.cat(sizes), False)


def _detach(gradients: tuple, _: tuple) -> tuple:
    return tuple(g if g is None else g.detach() for g in gradients)


def _close(a: Tensor, b: Tensor, epsilon: float) -> bool:
    size = a.abs()
    return bool(((a - b).abs() <= epsilon**0.5 * (size + size.mean())).all())
