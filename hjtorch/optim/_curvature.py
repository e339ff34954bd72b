"""Gradients and curvature products of one closure, by automatic differentiation.

Write the loss as ℓ(z(w), w), where z are the outputs and the second argument covers penalties. With
J = ∂z/∂w, the Gauss-Newton matrix acts as

    G v = [J; I]ᵀ ∇²ℓ [J v; v].

With no outputs this is the Hessian, so one piece of code serves both.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hjtorch._torch_private import make_dual
from hjtorch.optim._closure import Evaluation
from hjtorch.optim._graph import Tensors, edge_of, pull_back, pull_back_recording
from hjtorch.optim._head import Head
from hjtorch.optim._space import Space, Vectors
from hjtorch.optim._terms import Terms


def inner(xs: Tensors, ys: Tensors, space: Space) -> Tensor:
    pairs = [(x, y) for x, y in zip(xs, ys, strict=True) if x is not None and y is not None]
    pairs = [(x.to_dense().to(torch.promote_types(x.dtype, space.dtype)), y) for x, y in pairs]
    terms = [(x.conj() * y).real.sum().to(space.device, space.dtype) for x, y in pairs]
    return sum(terms[1:], terms[0]) if terms else torch.zeros((), dtype=space.dtype, device=space.device)


def _add(these: Tensors, those: Tensors) -> Tensors:
    pairs = zip(these, those, strict=True)
    return [a if b is None else b if a is None else a.to_dense() + b for a, b in pairs]


class Slopes(NamedTuple):
    """∇ℓ at some weights, with no graph."""

    outputs: list[Tensor]
    direct: Tensors
    curvature: Tensor | None = None  # of the outputs, if a function of the squares changes it

    @staticmethod
    def of(head: Head) -> "Slopes":
        direct = [g if g is None else g.detach() for g in head.by_parameter(head.slopes)]
        diagonal = head.diagonal() if head.recorded and head.terms.reweighted else None
        return Slopes(head.output_slopes, direct, diagonal and diagonal.outputs)  # type: ignore[arg-type]

    def fit(self, outputs: Vectors | None) -> bool:
        """False if the outputs depend on a branch or a mask that has changed."""
        return [u.shape for u in self.outputs] == [u.shape for u in (outputs.examples if outputs else ())]


class Linearisation:
    """The gradient, and any number of products, from one evaluation.

    The backward pass u ↦ Jᵀu is linear, so differentiating it with respect to u gives v ↦ J v without
    running the model again.
    """

    def __init__(self, head: Head) -> None:
        self.head, self.space, self.recorded = head, head.space, head.recorded
        self.seeds = [u.detach().requires_grad_() for u in head.output_slopes]
        self.pulled: Tensors | None = None

    def record(self) -> Tensors:
        """Jᵀ seeds, with a graph."""
        if self.pulled is None:
            self.pulled, recorded = pull_back_recording(self.head.cuts, self.space.params, self.seeds)
            self.recorded &= recorded
        return self.pulled

    def gradients(self, products_follow: bool) -> Tensors:
        head = self.head
        pulled = self.record() if products_follow else pull_back(head.cuts, self.space.params, self.seeds)
        return _add(pulled, head.by_parameter(head.slopes))

    def _tangents(self, vector: Tensor) -> Tensors:
        parts, pulled = self.space.split(vector), self.record()
        if not self.recorded:
            raise NotImplementedError("The backward pass could not be recorded.")
        return self.head.tangents(pull_back(pulled, self.seeds, parts), parts)

    def product(self, vector: Tensor) -> Tensor:
        """G v."""
        return self.space.join(pull_back(self.head.slopes, self.space.params, self._tangents(vector)))

    def quadratic(self, vector: Tensor) -> Tensor:
        """vᵀG v, for half the cost of G v."""
        tangents = self._tangents(vector)
        return inner(self.head.hessian(tangents), tangents, self.space)

    def frozen_gradient(self, slopes: Slopes) -> Tensor:
        """[J; I]ᵀ ∇ℓ, with J from here and ∇ℓ from other weights. Its derivative by those weights is G."""
        if not slopes.fit(self.head.outputs if self.head.cuts else None):
            return torch.full_like(self.space.read(), torch.nan)
        return self.space.join(
            _add(pull_back(self.head.cuts, self.space.params, slopes.outputs), slopes.direct)
        )


def agrees(derivative: Tensor | None, expected: Tensor) -> bool:
    """An operation that lacks a rule may silently give zeros, so each mode is compared with the gradient."""
    got = 0.0 if derivative is None else derivative.item()
    return not abs(got - expected.item()) > 0.02 * abs(expected.item())


def has_second_derivatives(loss: Tensor, space: Space) -> bool:
    """A backward pass is linear in its seed; autograd agrees only if it can see through all of it."""
    seed = torch.ones_like(loss, requires_grad=True)
    gradients = pull_back([loss], space.params, [seed], graph=True)
    values = [None if g is None else g.detach().to_dense() for g in gradients]
    return agrees(pull_back(gradients, [seed], values)[0], inner(values, values, space))


@contextmanager
def with_tangent(space: Space, vector: Tensor) -> Iterator[None]:
    """Inside, evaluations also carry their derivative along `vector`."""
    with forward_ad.dual_level() as level:
        for p, tangent in zip(space.params, space.split(vector), strict=True):
            # A copy is the only way to give a tangent to a tensor that the closure already holds.
            p.copy_(make_dual(p.detach(), tangent, level=level or 0))
        yield


def tangents_of(evaluation: Evaluation) -> Tensors:
    return [forward_ad.unpack_dual(z).tangent for z in (evaluation.loss, *evaluation.outputs)]


def forward_quadratic(evaluation: Evaluation, of_outputs: Tensors, space: Space, vector: Tensor) -> Tensor:
    """vᵀG v, from the tangents that forward mode gave the closure's outputs."""
    cuts = [edge_of(z) for z in evaluation.outputs]
    head, tangent = Head(evaluation.loss, space, Terms(cuts)), dict(zip(cuts, of_outputs, strict=True))
    tangents = head.tangents([tangent[cut] for cut in head.cuts], space.split(vector))
    return inner(head.hessian(tangents), tangents, space)
