"""Finding the convex terms of a loss in its autograd graph, however they are spelt.

Gauss-Newton cuts the graph into a model and a convex function of the model's outputs. The search goes down
from the loss and classifies each operation by differentiating it, so it needs no list of operations. Any cut
gives the right gradient: a poor one costs only time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from hjtorch._torch_private import factor_slots
from hjtorch.optim._graph import Edge, edge_of, independent, pull_back, pull_back_recording, trained_inputs
from hjtorch.optim._space import Vectors

LOOKAHEAD = 4  # operations below a convex one that may belong to the same term, as in sqrt(sum(r * r)) ** 2


@dataclass
class Terms:
    cuts: list[Edge] = field(default_factory=list)  # the arguments of the convex terms
    norms: list[Edge] = field(default_factory=list)  # those of them whose term is a Euclidean norm
    outer: list[Node] = field(default_factory=list)  # functions of squares, as in log(mse), to be linearised
    direct: list[int] | None = None  # the parameters that reach the loss past the cuts, if that is known
    diagonal: bool = False  # whether every term is a weighted sum of squares
    given: bool = False  # whether the closure's outputs can serve as the cuts: none is a term of the loss
    least_squares: bool = False  # whether every term is a square or a norm

    @property
    def reweighted(self) -> bool:
        """Whether the weights of the squares change with the residuals."""
        return bool(self.norms or self.outer)


class Function:
    """⟨upstream, top⟩ as a function of `inputs`, and what a few of its derivatives show about it."""

    def __init__(self, top: Edge, upstream: Tensor, inputs: Sequence[Edge]) -> None:
        with independent(inputs):
            slopes, recorded = pull_back_recording([top], inputs, [upstream])
        self.slopes = {edge: slope for edge, slope in zip(inputs, slopes, strict=True) if slope is not None}
        self.inputs = list(self.slopes)
        self.vectors = Vectors([*self.slopes.values()] or [upstream])
        self.tolerance, self.custom = self.vectors.epsilon**0.5, isinstance(top[0], BackwardCFunction)
        self.linear, self.convex, self.piecewise = recorded, False, False
        if any(slope.requires_grad for slope in self.slopes.values()):
            try:
                self._classify()
            except RuntimeError:  # It has no second derivative.
                self.linear = False

    def _differentiate(self, ys: Sequence[Tensor | None], v: Tensor, graph: bool = False) -> list:
        with independent(self.inputs):
            return list(pull_back(ys, self.inputs, self.vectors.split(v), graph=graph))

    def _hessian(self, v: Tensor) -> Tensor:
        return self.vectors.join(self._differentiate([*self.slopes.values()], v)) / self.scale

    def _classify(self) -> None:
        self.probe = v = self.vectors.random(0)
        self.second = self._differentiate([*self.slopes.values()], v, graph=True)
        self.linear = all(part is None for part in self.second)
        if self.linear:
            return
        image = self.vectors.join(self.second).detach().nan_to_num(0, 0, 0)
        self.scale = image.abs().max().item()
        if not self.scale:
            self.linear = self.piecewise = True
            return
        self.image = image / self.scale
        suspect = v * (v * self.image < 0)  # If the Hessian is diagonal, these are its negative entries.
        lowest = min(v @ self.image, suspect @ self._hessian(suspect).nan_to_num(0, 0, 0))
        self.convex = bool(lowest >= -self.tolerance * (v * self.image).abs().sum())
        if self.convex and len(self.inputs) > 1:  # The test above easily misses the saddle of a · b or a / b.
            first = v * self.vectors.spread([1, *[0] * (len(self.inputs) - 1)])
            image, rest = self._hessian(first).nan_to_num(0, 0, 0).double(), (v - first).double()
            own, mixed, other = image @ first.double(), image @ rest, (self.image - image) @ rest
            self.convex = bool(mixed**2 <= (1 + self.tolerance) * own * other) or not mixed

    def _negligible(self, difference: Tensor, beside: Tensor) -> bool:
        return bool(difference.abs().max() <= self.tolerance * beside.abs().max())

    @cached_property
    def _slope(self) -> Tensor:
        return self.vectors.join([*self.slopes.values()]).detach() / self.scale

    @cached_property
    def _off_diagonal(self) -> Tensor:
        return self._hessian(torch.ones_like(self.probe)) * self.probe - self.image

    @property
    def diagonal(self) -> bool:
        return self._negligible(self._off_diagonal, self.image)

    @property
    def diagonal_in_any_units(self) -> bool:
        """Each row is judged by its own size."""
        return bool((self._off_diagonal.abs() <= self.tolerance * self.image.abs()).all())

    @cached_property
    def square(self) -> bool:
        """Whether it is convex and its third and fourth derivatives are zero."""
        if self.custom or not self.convex:  # A fused kernel's higher derivatives are slow, if it has any.
            return False
        derivative, length = self.second, self._slope.abs().max()
        for order in 1, 2:
            try:
                derivative = self._differentiate(derivative, self.probe, graph=True)
            except RuntimeError:
                return False
            values = self.vectors.join(derivative).detach().nan_to_num(0, 0, 0) / self.scale
            if not self._negligible(values * length**order, self.image):
                return False
        return True

    @cached_property
    def norm(self) -> bool:
        """Whether its Hessian is a multiple of the projection that removes the gradient, like that of ‖r‖."""
        if not (self.convex and len(self.inputs) == 1):
            return False
        unit = self._slope / self._slope.norm()
        projected = self.probe - unit * (unit @ self.probe)
        multiple = (self.image @ projected) / (projected @ projected)
        return self._negligible(self.image - multiple * projected, self.image)


class _Search:
    def __init__(self, loss: Tensor, outputs: Sequence[Tensor], params: Sequence[Tensor]) -> None:
        self.below = trained_inputs([edge_of(loss)], params)
        self.given = {edge_of(z) for z in outputs}
        self.linear: dict[Edge, bool] = {}

    def _inputs(self, edge: Edge) -> list[Edge]:
        return list(dict.fromkeys(self.below[edge[0]].values()))

    def run(self, loss: Tensor, squares_only: bool) -> Terms:
        terms, root = Terms(least_squares=True, diagonal=True), edge_of(loss)
        pending = {root: torch.ones_like(loss)} if root[0] in self.below else {}
        opened: dict[Edge, list[Edge]] = {}
        order = {node: i for i, node in enumerate(self.below)}
        squares, convex, nonlinear, kinks = set[Edge](), set[Edge](), list[Edge](), list[Edge]()
        layers = list[Edge]()
        while pending:
            # An edge comes after all that use it, so that its slope is the sum over them.
            upstream = pending.pop(edge := max(pending, key=lambda edge: order[edge[0]]))
            if squares_only and hasattr(edge[0], "saved_layer"):
                return Terms()  # A log-sum-exp is no square, and to find that out takes three passes.
            upstream = upstream if upstream.any() else torch.ones_like(upstream)  # A weight may be 0 for now.
            function, opened[edge] = Function(edge, upstream, self._inputs(edge)), []
            if not function.linear and (term := self._term(edge, upstream, function)):
                cuts = [] if self._is_penalty(edge, upstream, term) else term.inputs
                terms.cuts += [cut for cut in cuts if self.below[cut[0]]]
                terms.norms += cuts * term.norm
                convex.add(edge)
                squares.update([edge] * (term.square or term.norm))
                terms.least_squares &= edge in squares
                terms.diagonal = terms.diagonal and term.square and term.diagonal
                continue
            if self._is_layer(edge, function):
                layers.append(edge)
                terms.least_squares = False
                continue
            # The loss rises with each of its terms, so an input with a negative slope is part of the model.
            slopes = {e: s.detach() for e, s in function.slopes.items()}
            opened[edge] = [e for e, s in slopes.items() if function.linear or not (s.real < 0).any()]
            terms.least_squares &= len(opened[edge]) == len(slopes) > 0
            pending |= {e: slopes[e] + pending[e] if e in pending else slopes[e] for e in opened[edge]}
            nonlinear += [edge] * (not function.linear)
            kinks += [e for e in slopes if function.piecewise and self.below[e[0]]]

        for edge in sorted(opened, key=lambda edge: order[edge[0]]):
            for group in squares, convex:
                if not group.isdisjoint(opened[edge]):
                    group.add(edge)
        terms.outer = [edge[0] for edge in nonlinear if edge in squares]
        # Beside convex terms, a term with no curvature is cut too: at an output, at a kink as in |r|, or
        # at a network's last layer, as for the load in the energy |∇u|² / 2 − f u.
        terms.cuts += layers * bool(terms.cuts)
        if terms.cuts or (kinks and self.given):
            terms.cuts += [e for e in opened if (e in self.given or e in kinks) and e not in convex]
        terms.given = bool(self.given) and self.given.isdisjoint(convex) and not terms.outer
        terms.cuts = list(dict.fromkeys(terms.cuts))
        terms.least_squares &= bool(terms.cuts)
        terms.diagonal &= terms.least_squares
        return terms

    def _term(self, edge: Edge, upstream: Tensor, function: Function) -> Function | None:
        """The convex term that ends in this nonlinear operation, if there is one."""
        if len(function.inputs) > 1 and (source := self._common_source(function)):
            function = Function(edge, upstream, [source])
        if not function.convex and not any((slope.real < 0).any() for slope in function.slopes.values()):
            return None  # It rises with its inputs, which may be terms themselves.
        if not function.square and (outputs := self._given_below(edge)):
            return Function(edge, upstream, outputs)
        if not function.convex:
            return None
        last = function
        for _ in range(LOOKAHEAD):
            if len(last.inputs) != 1 or not self.below[last.inputs[0][0]] or function.norm:
                break
            ((top, slope),) = last.slopes.items()
            last = Function(top, slope.detach(), self._inputs(top))
            if len(last.inputs) > 1 and not last.linear and (source := self._common_source(last)):
                last = Function(top, slope.detach(), [source])
            if (last.piecewise or not last.linear) and len(last.inputs) == 1:
                longer = Function(edge, upstream, last.inputs)
                if longer.convex and (not function.square or (longer.diagonal and longer.square)):
                    return longer
        return function

    def _is_layer(self, edge: Edge, function: Function) -> bool:
        """Whether this multiplies two matrices that are trained apart, such as a weight and its input."""
        factors = [self.below[edge[0]].get(slot) for slot in factor_slots(edge[0])]
        return bool(factors) and all(factors) and not self._common_source(function)

    def _common_source(self, function: Function) -> Edge | None:
        """The one tensor of which all inputs are linear functions, as in (weight * r) * r."""
        chains = []
        for edge, slope in function.slopes.items():
            chains.append([edge])
            while len(inputs := self._inputs(edge)) == 1:
                step = Function(edge, slope.detach(), inputs)
                if not (step.linear and step.slopes):
                    break
                ((edge, slope),) = step.slopes.items()
                chains[-1].append(edge)
        return next((edge for edge in chains[0] if all(edge in chain for chain in chains)), None)

    def _given_below(self, top: Edge) -> list[Edge]:
        """The closure's outputs below this edge, if there are any, and the parameters that bypass them."""
        found, pending, seen = [], self._inputs(top) if self.given else [], set()
        while pending:
            if (edge := pending.pop()) not in seen:
                seen.add(edge)
                found += [edge] * (edge in self.given or not self.below[edge[0]])
                pending += self._inputs(edge) * (edge not in self.given)
        return found if self.given.intersection(found) else []

    def _is_penalty(self, edge: Edge, upstream: Tensor, term: Function) -> bool:
        """Whether the term is a sum of squares of single weights, as in ‖w − w₀‖², and so needs no cut."""
        inputs = term.inputs
        for _ in range(LOOKAHEAD):
            inputs = [below for top in inputs if self.below[top[0]] for below in self._inputs(top)]
        if inputs or not term.square:
            return False
        pending, leaves = [*term.slopes.items()], []
        for _ in range(LOOKAHEAD):
            leaves += [top for top, _ in pending if not self.below[top[0]]]
            steps = [Function(top, s.detach(), self._inputs(top)) for top, s in pending if self.below[top[0]]]
            if not all(step.linear for step in steps):
                return False
            pending = [item for step in steps for item in step.slopes.items()]
        whole = Function(edge, upstream, list(dict.fromkeys(leaves)))
        return whole.square and whole.diagonal_in_any_units


def find_terms(
    loss: Tensor, outputs: Sequence[Tensor], params: Sequence[Tensor], squares_only: bool
) -> Terms:
    """The terms of a loss. The closure's `outputs` mark where a term that is not a square begins.

    With `squares_only`, a loss that is no sum of squares may get no terms.
    """
    return _Search(loss, outputs, params).run(loss, squares_only)
