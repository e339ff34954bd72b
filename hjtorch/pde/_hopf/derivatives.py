"""Derivatives of Hopf's formula, from its maximiser. None goes through the iterations that found it.

Near the maximiser, S is the stationary value of the Lagrangian

    L(a, b) = <p, x> - <a, gamma> - sum_r b_r (tangent plane r of t H)(p),    p = sum_i a_i p_i,

over the weights a on the neurons and the shares b of the planes. First derivatives of S are those of L (the
envelope theorem). The weights and shares get theirs from the implicit function theorem, and only when a
second derivative asks for them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hjtorch._inputs.functions import Function, call, trainable_tensors
from hjtorch._inputs.gradients import recordable, recording, value_and_gradient, variable
from hjtorch.pde._hopf.implicit import pull_back
from hjtorch.pde._hopf.problem import combine, dot


def energy(
    hamiltonians: Sequence[Function],
    momenta: Tensor,
    times: Tensor,
    stand_ins: Mapping[int, Tensor] | None = None,
) -> Tensor:
    """sum_k t_k H_k(p) for momenta [B, n] and times [B, N]."""
    terms = [
        recordable(t) * call(h, momenta, "hamiltonian", stand_ins)
        for h, t in zip(hamiltonians, times.T, strict=True)
    ]
    return sum(terms[1:], terms[0])


def require_same_tensors(functions: Sequence[Function], trained: Sequence[Tensor], points: Tensor) -> None:
    """In a backward pass, raise if the functions use other tensors than in the forward one."""
    if trained and {*map(id, trainable_tensors(functions, points, "hamiltonian"))} != {*map(id, trained)}:
        raise RuntimeError(
            "A solution's functions must use the same tensors in the backward pass as in the forward one, "
            "but they were replaced, as by torch.func.functional_call. Call backward before replacing them."
        )


def mix(p: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """sum_k weights[b, k] p[index[b, k]], through whichever of [B, m] and [B, K, n] is smaller."""
    if len(p) <= index.shape[1] * p.shape[1]:
        return weights.new_zeros(len(index), len(p)).scatter_add(1, index, weights) @ p
    return combine(weights, p[index])


@dataclass
class Lagrangian:
    """L for some points, as a function of (weights, shares, x, times, p, gamma, *trainable)."""

    hamiltonians: Sequence[Function]
    trainable: Sequence[Tensor]  # what the Hamiltonians close over
    index: Tensor  # [B, K]
    probes: Tensor  # [B, C, d]
    basis: Tensor | None  # [d, n], if the probes are weights on the neurons

    def __call__(self, *inputs: Tensor, transport: bool = False) -> Tensor:
        weights, shares, x, times, p, gamma, *trainable = inputs
        stand_ins = dict(zip(map(id, self.trainable), trainable, strict=True))
        momentum = mix(p, self.index, weights)
        require_same_tensors(self.hamiltonians, self.trainable, p[:2])
        probes = self.moving_probes(momentum)
        times = times.repeat_interleave(shares.shape[1], 0)
        heights = energy(self.hamiltonians, probes, times, stand_ins)
        if shares.shape[1] > 1:
            # With `transport`, each plane's slope is extrapolated to the momentum by the curvature of H.
            # Planes on one smooth piece of H then coincide, and only those across a kink differ.
            at = variable(probes if transport else probes.detach())
            slopes = value_and_gradient(lambda at: energy(self.hamiltonians, at, times, stand_ins), at)[1]
            reach = momentum.repeat_interleave(shares.shape[1], 0) - probes
            heights = heights + dot(slopes, reach.detach())
        return dot(momentum, x) - dot(weights, gamma[self.index]) - dot(shares, heights.view_as(shares))

    def moving_probes(self, momentum: Tensor) -> Tensor:
        """The probes [B * C, n], with the derivatives of the momentum."""
        probes = self.probes if self.basis is None else self.probes @ self.basis
        return (probes + (momentum - momentum.detach())[:, None]).flatten(0, 1)


class Value(torch.autograd.Function):
    """Gives the values that were found the derivatives of L."""

    @staticmethod
    def forward(ctx: Any, lagrangian: Lagrangian, value: Tensor, *inputs: Tensor) -> Tensor:
        ctx.lagrangian = lagrangian
        ctx.save_for_backward(*inputs)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        create_graph = torch.is_grad_enabled()
        needs = (False, False, *ctx.needs_input_grad[4:])  # L is stationary in the weights and the shares
        with recording():
            inputs = [variable(a) if need else a for a, need in zip(ctx.saved_tensors, needs, strict=True)]
            return None, None, *pull_back([ctx.lagrangian(*inputs)], [grad], inputs, needs, create_graph)


class Stationary(torch.autograd.Function):
    """Gives the weights and shares that were found the derivatives that keep L stationary."""

    @staticmethod
    def forward(ctx: Any, lagrangian: Lagrangian, weights: Tensor, shares: Tensor, *data: Tensor) -> Any:
        ctx.lagrangian = lagrangian
        ctx.set_materialize_grads(False)
        weights, shares = weights.clone(), shares.clone()
        ctx.save_for_backward(weights, shares, *data)
        return weights, shares

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, create_graph = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        with recording():
            inputs = [variable(a) for a in ctx.saved_tensors]
            weights, shares = unknowns = inputs[:2]
            total = ctx.lagrangian(*inputs, transport=True).sum()
            residual = torch.cat(torch.autograd.grad(total, unknowns, create_graph=True), 1)
            rows = [
                torch.cat(pull_back([column.sum()], [None], unknowns, (True, True), create_graph), 1)
                for column in residual.unbind(1)[: weights.shape[1]]
            ]
        top = torch.stack(rows, 1)
        hessian = torch.cat([top, pad(top[:, :, len(rows) :].mT, (0, shares.shape[1]))], 1)
        projection = _tangent_projection(weights > 0, shares > 0)
        scale = hessian.detach().abs().amax((1, 2), keepdim=True).clamp_min(1e-300)
        hessian = (projection @ (hessian / scale) @ projection).nan_to_num(0)
        inverse = torch.linalg.pinv(hessian, rtol=1e-9, atol=1e-13, hermitian=True) / scale
        # Where H has no gradient, the derivative is NaN and not 0, unless the maximiser is a single neuron.
        unknown = residual.isnan().any(1) & ((weights > 0).sum(1) > 1)
        inverse = inverse.masked_fill(unknown[:, None, None], torch.nan)
        grad = torch.cat(
            [torch.zeros_like(a) if g is None else g for a, g in zip(unknowns, grads, strict=True)], 1
        )
        return None, *pull_back([residual], [-combine(grad, inverse)], inputs, needs, create_graph)


def _tangent_projection(*in_use: Tensor) -> Tensor:
    """[B, K + C, K + C], onto the changes that keep each set of weights on its face of the simplex."""
    used = torch.cat(in_use, 1).double()
    projection, start = torch.diag_embed(used), 0
    for part in in_use:
        block = slice(start, start := start + part.shape[1])
        ones = used[:, block]
        projection[:, block, block] -= ones[:, :, None] * (ones / ones.sum(1, keepdim=True))[:, None]
    return projection
