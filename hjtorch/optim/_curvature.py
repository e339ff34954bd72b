"""Gradients and curvature products by automatic differentiation.

Write the loss as ℓ(z(w), w), where z are the outputs and the second argument covers penalties. With
J = ∂z/∂w, the Gauss-Newton matrix acts as

    G v = [J; I]ᵀ ∇²ℓ [J v; v].

With no outputs this is the Hessian, so one piece of code serves both.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge

from hjtorch.optim._closure import Evaluation
from hjtorch.optim._graph import cut
from hjtorch.optim._space import Space

Tensors = Sequence[Tensor | None]  # None stands for zeros
Places = Sequence[Tensor | GradientEdge | None]


def pull_back(ys: Places, xs: Places, weights: Tensors, *, graph: bool = False) -> Tensors:
    """Σ weightᵀ ∂y/∂x for each x. The graph of the ys is kept, and with `graph` the result has one too."""
    pairs = [
        (y, weight)
        for y, weight in zip(ys, weights, strict=True)
        if weight is not None and y is not None and getattr(y, "requires_grad", True)
    ]
    if not pairs or not xs:
        return [None] * len(xs)
    roots, seeds = zip(*pairs, strict=True)
    inputs: Any = xs
    return torch.autograd.grad(roots, inputs, seeds, retain_graph=True, create_graph=graph, allow_unused=True)


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def inner(xs: Tensors, ys: Tensors, space: Space) -> Tensor:
    pairs = [(x, y) for x, y in zip(xs, ys, strict=True) if x is not None and y is not None]
    pairs = [(_real(x), _real(y)) for x, y in pairs]
    terms = [(x.to_dense().to(space.dtype) * y).sum().to(space.device) for x, y in pairs]
    return sum(terms[1:], terms[0]) if terms else torch.zeros((), dtype=space.dtype, device=space.device)


class Head:
    """The partial derivatives of ℓ: `slopes` holds those for the outputs, then those for `direct`."""

    def __init__(self, evaluation: Evaluation, space: Space, find: bool, *, graph: bool = True) -> None:
        self.space, self.loss = space, evaluation.loss
        self.outputs, self.direct = cut(evaluation, space.params, find)
        self.inputs: Places = [*self.outputs, *(space.params[i] for i in self.direct)]
        with self._holding_outputs():
            self.slopes = pull_back([self.loss], self.inputs, [torch.ones_like(self.loss)], graph=graph)

    def _holding_outputs(self) -> ExitStack:
        """While open, no gradient flows on from an output into the model."""
        stack = ExitStack()
        for output in self.outputs if len(self.inputs) > 1 else ():

            def block(grads: tuple, slot: int = output.output_nr) -> tuple:
                return (*grads[:slot], None, *grads[slot + 1 :])

            stack.enter_context(output.node.register_prehook(block))
        return stack

    def tangents(self, of_outputs: Tensors, of_params: Sequence[Tensor]) -> Tensors:
        return [*of_outputs, *(of_params[i] for i in self.direct)]

    def add_direct(self, through_outputs: Tensors) -> Tensors:
        """The whole gradient, from the part that came through the outputs."""
        total = list(through_outputs)
        for i, slope in zip(self.direct, self.slopes[len(self.outputs) :], strict=True):
            if slope is not None:
                total[i] = slope if (other := total[i]) is None else slope.to_dense() + other
        return total

    def quadratic(self, tangents: Tensors) -> Tensor:
        """tᵀ ∇²ℓ t, which for the outputs needs no pass through the model."""
        with self._holding_outputs():
            return inner(pull_back(self.slopes, self.inputs, tangents), tangents, self.space)


class Linearisation:
    """The gradient, and any number of products, from one evaluation.

    The backward pass u ↦ Jᵀu is linear, so differentiating it with respect to u gives v ↦ J v without
    running the model again.
    """

    def __init__(self, evaluation: Evaluation, space: Space, find: bool) -> None:
        self.space, self.find = space, find
        self.head = head = Head(evaluation, space, find)
        self.seeds = [
            u if u is None else u.detach().requires_grad_() for u in head.slopes[: len(head.outputs)]
        ]
        self.pulled = pull_back(head.outputs, space.params, self.seeds, graph=True)
        self.gradients = head.add_direct(self.pulled)

    def _tangents(self, vector: Tensor) -> Tensors:
        parts = self.space.split(vector)
        moved = iter(pull_back(self.pulled, [seed for seed in self.seeds if seed is not None], parts))
        return self.head.tangents([None if seed is None else next(moved) for seed in self.seeds], parts)

    def product(self, vector: Tensor) -> Tensor:
        """G v."""
        return self.space.join(pull_back(self.head.slopes, self.space.params, self._tangents(vector)))

    def quadratic(self, vector: Tensor) -> Tensor:
        """vᵀG v, for half the cost of G v."""
        return self.head.quadratic(self._tangents(vector))

    def frozen_gradient(self, elsewhere: Evaluation, weights: Tensor) -> Tensor:
        """[J; I]ᵀ ∇ℓ, with J from here and ∇ℓ from where the parameters are now. Its derivative is G.

        It returns the parameters to `weights`, their values here.
        """
        head = Head(elsewhere, self.space, self.find, graph=False)
        self.space.write(weights)
        slopes = head.slopes[: len(head.outputs)]
        if [u is None or u.shape for u in slopes] != [u is None or u.shape for u in self.seeds]:
            return torch.full_like(weights, torch.nan)  # the outputs depend on a branch or a mask that moved
        return self.space.join(head.add_direct(pull_back(self.head.outputs, self.space.params, slopes)))

    def difference(self, vector: Tensor, evaluate: Callable[[], Evaluation]) -> Tensor:
        """G v by central differences, for models with no second derivatives."""
        weights = self.space.read()
        h = self.space.epsilon() ** (1 / 3) * weights.abs().max().clamp_min(0.1)
        h = h / vector.abs().max().clamp_min(1e-30)
        ends = []
        for move in (h * vector, -h * vector):
            self.space.write(weights + move)
            ends.append(self.frozen_gradient(evaluate(), weights))
        return (ends[0] - ends[1]) / (2 * h)


def forward_quadratic(evaluate: Callable[[], Evaluation], space: Space, vector: Tensor) -> tuple[Tensor, Any]:
    """vᵀG v and the loss's derivative along v, from one forward-mode evaluation that returns outputs."""
    parts = space.split(vector)
    with forward_ad.dual_level() as level:
        for p, tangent in zip(space.params, parts, strict=True):
            # A copy is the only way to give a tangent to a tensor that the closure already holds.
            p.copy_(torch._make_dual(p.detach(), tangent, level=level or 0))
        evaluation = evaluate()
        slope, *moved = (forward_ad.unpack_dual(z).tangent for z in (evaluation.loss, *evaluation.outputs))
    if not moved:
        raise NotImplementedError("Forward mode gives Gauss-Newton products only.")
    head = Head(evaluation, space, find=False)
    return head.quadratic(head.tangents(moved, parts)), slope
