"""Gradients and curvature products by automatic differentiation.

Write the loss as ℓ(z(w), w), where z are the outputs and the second argument covers penalties. With J = ∂z/∂w,

    G v = [J; I]ᵀ ∇²ℓ [J v; v].

With no outputs this is the Hessian, so one piece of code serves both.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge

from hjtorch.optim._closure import EXAMPLE, Closure, Evaluation, Evaluator
from hjtorch.optim._space import Space

Tensors = Sequence[Tensor | None]  # None stands for zeros


def pull_back(ys: Tensors, xs: Sequence[Tensor], weights: Tensors, *, graph: bool = False) -> Tensors:
    """Σ weightᵀ ∂y/∂x for each x; the graph of the ys is kept."""
    pairs = [(y, w) for y, w in zip(ys, weights, strict=True) if y is not None and w is not None]
    pairs = [(y, w) for y, w in pairs if y.requires_grad]
    if not pairs or not xs:
        return [None] * len(xs)
    roots, seeds = zip(*pairs, strict=True)
    return torch.autograd.grad(roots, xs, seeds, retain_graph=True, create_graph=graph, allow_unused=True)


def direct_parameters(evaluation: Evaluation, params: list[Tensor]) -> list[int]:
    """Which parameters reach the loss other than through the outputs. Checks that it uses every output."""
    loss, outputs = evaluation
    if not loss.requires_grad:
        raise ValueError(
            "closure returned a loss that does not depend on the parameters; "
            f"remove any detach(), item() or no_grad() on its way:{EXAMPLE}"
        )
    if not outputs:
        return list(range(len(params)))
    cuts = [get_gradient_edge(z)[:2] if z.requires_grad else None for z in outputs]
    pending, seen, leaves = [get_gradient_edge(loss)[:2]], set(), set()
    while pending:
        edge = pending.pop()
        if edge[0] is not None and edge not in seen:
            seen.add(edge)
            if edge not in cuts:
                pending += edge[0].next_functions
                leaves.add(id(getattr(edge[0], "variable", None)))
    if unused := [i for i, cut in enumerate(cuts) if cut not in seen]:
        raise ValueError(
            f"closure returned outputs that the loss was not computed from (positions {unused}). Return the "
            f"very tensors that the loss function received, not a copy, a view or a second pass:{EXAMPLE}"
        )
    return [i for i, p in enumerate(params) if id(p) in leaves]


class Head:
    """The partial derivatives of ℓ, with their graph: `slopes` for the outputs, then for `direct`."""

    def __init__(self, evaluation: Evaluation, params: list[Tensor]) -> None:
        loss, self.outputs = evaluation
        self.direct = direct_parameters(evaluation, params)
        self.inputs = [*self.outputs, *(params[i] for i in self.direct)]
        with self._holding_outputs():
            self.slopes = pull_back([loss], self.inputs, [torch.ones_like(loss)], graph=True)

    def _holding_outputs(self) -> ExitStack:
        """While open, no gradient flows on from an output into the model."""
        stack = ExitStack()
        for z in self.outputs if len(self.inputs) > 1 else ():
            if z.grad_fn is not None:

                def block(grads: tuple, slot: int = z.output_nr) -> tuple:
                    return (*grads[:slot], None, *grads[slot + 1 :])

                stack.enter_context(z.grad_fn.register_prehook(block))
        return stack

    def tangents(self, of_outputs: Tensors, of_params: Sequence[Tensor]) -> Tensors:
        return [*of_outputs, *(of_params[i] for i in self.direct)]

    def quadratic(self, tangents: Tensors) -> Tensor:
        """tᵀ ∇²ℓ t, which needs no pass through the model."""
        with self._holding_outputs():
            return inner(pull_back(self.slopes, self.inputs, tangents), tangents)


def inner(xs: Tensors, ys: Tensors) -> Tensor:
    pairs = [(x, y) for x, y in zip(xs, ys, strict=True) if x is not None and y is not None]
    terms = [(x.to(torch.promote_types(x.dtype, torch.float32)) * y).sum() for x, y in pairs]
    return torch.stack([t.to(terms[0].device) for t in terms]).sum() if terms else torch.zeros(())


class Linearisation:
    """The gradient, and any number of products, from one evaluation.

    The backward pass u ↦ Jᵀu is linear, so differentiating it with respect to u gives v ↦ J v without
    running the model again.
    """

    def __init__(self, evaluation: Evaluation, space: Space) -> None:
        self.space = space
        self.head = head = Head(evaluation, space.params)
        count = len(head.outputs)
        self.seeds = [
            (torch.zeros_like(z) if u is None else u.detach()).requires_grad_()
            for z, u in zip(head.outputs, head.slopes, strict=False)
        ]
        self.pulled = pull_back(head.outputs, space.params, self.seeds, graph=True)
        self.gradients = list(self.pulled)
        for i, slope in zip(head.direct, head.slopes[count:], strict=True):
            if slope is not None:
                through = self.gradients[i]
                self.gradients[i] = slope if through is None else slope + through

    def _tangents(self, vector: Tensor) -> Tensors:
        parts = self.space.split(vector)
        return self.head.tangents(pull_back(self.pulled, self.seeds, parts), parts)

    def product(self, vector: Tensor) -> Tensor:
        """G v."""
        return self.space.join(pull_back(self.head.slopes, self.space.params, self._tangents(vector)))

    def quadratic(self, vector: Tensor) -> Tensor:
        """vᵀG v, for half the cost of G v."""
        return self.head.quadratic(self._tangents(vector))


def forward_quadratic(evaluate: Evaluator, closure: Closure, space: Space, vector: Tensor) -> Tensor:
    """vᵀG v from one forward-mode evaluation."""
    parts = space.split(vector)
    with forward_ad.dual_level():
        for p, tangent in zip(space.params, parts, strict=True):
            p.copy_(torch._make_dual(p.detach(), tangent, level=0))
        evaluation = evaluate(closure)
        moved = [forward_ad.unpack_dual(z).tangent for z in evaluation.outputs]
    head = Head(evaluation, space.params)
    return head.quadratic(head.tangents(moved, parts))
