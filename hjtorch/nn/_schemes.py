"""The five stable networks (Haber and Ruthotto, 2017; Chang et al., 2018). Formulas treat y as a column."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hjtorch.nn._stable import Layer, StableNet, State


class EulerNet(StableNet):
    """The plain ResNet: y += h σ(Kᵀy + b). It is stable only where |1 + hλ| ≤ 1 for each eigenvalue λ of K.

    Maps [..., features] to the same shape. `StableNet` describes the arguments and the methods.

    >>> net = EulerNet(2, depth=21, step=0.1, tied=True)
    >>> _ = net.weight.data.copy_(torch.tensor([[2.0, -2.0], [0.0, 2.0]]))
    >>> round(net(torch.tensor([0.0, 0.5])).norm().item(), 3)
    2.513
    """

    def _operands(self, k: Tensor, b: Tensor) -> Sequence[Tensor]:
        return self._operator(self._transpose(k)), b

    def _advance(self, state: State, layer: Layer) -> State:
        (y,), (kt, b) = state, layer
        return (y.add(self.activation(self._affine(kt, y, b)), alpha=self.step),)


class AntisymmetricNet(EulerNet):
    """Euler steps with an antisymmetric matrix: y += h σ(½ (K - Kᵀ - γI)ᵀ y + b).

    The differential equation neither grows nor decays at γ = 0, but its Euler steps grow unless about
    γ ≥ h ω², with ω the spectral radius of ½ (K - Kᵀ). The default is γ = h, and the initial weights
    have ω ≈ 1 in every direction, so that they neither grow nor decay.

    Maps [..., features] to the same shape. `StableNet` describes the other arguments and the methods.

    >>> AntisymmetricNet(8, depth=21, gamma=0.2)(torch.randn(5, 8)).shape
    torch.Size([5, 8])
    """

    _restored_settings = ("step", "gamma")

    def __init__(self, features: int, depth: int, *, gamma: float | None = None, **options: Any) -> None:
        super().__init__(features, depth, **options)
        if gamma is not None and not 0 <= gamma < math.inf:
            raise ValueError(
                f"gamma must be finite and at least 0; got {gamma}. Leave it out for gamma = step."
            )
        self.gamma = self.step if gamma is None else float(gamma)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Make every layer the same rotation within random pairs of features, and set b = 0.

        A layer multiplies lengths by |1 + h (iω - γ / 2)|, which is 1 for γ = h and ω² = 1 - h² / 4. A random
        matrix would have a range of frequencies ω, and γ would damp all but the highest.
        """
        if self.weight.is_meta:
            return
        pairs = self.features // 2
        first, second = torch.randperm(self.features, device="cpu")[: 2 * pairs].view(2, pairs)
        k = torch.zeros(self.features, self.features, dtype=self.weight.dtype, device="cpu")
        frequency = math.sqrt(1 - min(self.step, 1) ** 2 / 4)
        k[first, second], k[second, first] = frequency, -frequency
        self._by_layer(self.weight).copy_(self._pointwise(k))
        self.bias.zero_()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gamma={self.gamma}"

    def _operands(self, k: Tensor, b: Tensor) -> Sequence[Tensor]:
        identity = self._pointwise(torch.eye(self.features, dtype=k.dtype, device=k.device))
        return self._operator((self._transpose(k) - k).sub(identity, alpha=self.gamma) / 2), b

    def _pointwise(self, matrix: Tensor) -> Tensor:
        """The K that multiplies the features by `matrix` at each position, and mixes no positions."""
        if self.kernel_size is None:
            return matrix
        centre = matrix.view(*matrix.shape, *[1] * self.spatial_dims)
        return torch.nn.functional.pad(centre, [self.kernel_size // 2] * (2 * self.spatial_dims))


class _ReversibleNet(StableNet):
    """A scheme with two variables, each updated from the other, so that a layer can be undone."""

    def inverse(self, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The (y, z) before the first layer, from the (y, z) after the last.

        Both have the shape of one layer's entry in `phase_space`. The result is exact up to rounding if the
        activation is a fixed function, and it can be differentiated.

        >>> net, x = VerletNet(4, depth=100, dtype=torch.float64), torch.randn(5, 4, dtype=torch.float64)
        >>> y, z = net.phase_space(x)
        >>> first_y, first_z = net.inverse(y[-1], z[-1])
        >>> torch.allclose(first_y, x, rtol=0, atol=1e-10)
        True
        """
        features = self.features // self._parts
        state: State = self._batch(y, "y", features), self._batch(z, "z", features)
        if y.shape != z.shape:
            raise ValueError(
                f"y and z must have one shape; got {list(y.shape)} and {list(z.shape)}. "
                "Take both from the last entry of phase_space(x)."
            )
        state = self._through_layers(self._undo, state, [stack.flip(0) for stack in self._stacked_operands()])
        return state[0].view(y.shape), state[1].view(z.shape)

    def _undo(self, state: State, layer: Layer) -> State:
        """The inverse of `_advance`."""
        raise NotImplementedError


class VerletNet(_ReversibleNet):
    """Verlet steps from z = 0: z -= h σ(Kᵀy + b), then y += h σ(Kz + b).

    The map of (y, z) keeps volume, and `inverse` undoes it. It is linearly stable for h ‖K‖ < 2 if K changes
    slowly from layer to layer, as the initial weights do.

    Maps [..., features] to the same shape. `StableNet` describes the arguments and the methods.

    >>> net = VerletNet(4, depth=10, kernel_size=3)
    >>> net.states(torch.randn(2, 4, 7, 7)).shape
    torch.Size([11, 2, 4, 7, 7])
    """

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the first and the last layer's K as `torch.nn.Linear` does, interpolate, and set b = 0.

        With an independent K in each layer, the features would grow exponentially under ReLU or GELU.
        """
        super().reset_parameters()
        k = self._by_layer(self.weight)
        if len(k) > 2 and not k.is_meta:
            # Weights of cos and sin, unlike 1 - s and s, give every layer the same variance.
            angles = torch.linspace(0, math.pi / 2, len(k), device=k.device).view(-1, *[1] * (k.ndim - 1))
            k.copy_(angles.cos() * k[0] + angles.sin() * k[-1])

    def _start(self, x: Tensor) -> State:
        return x, torch.zeros_like(x)

    def _advance(self, state: State, layer: Layer) -> State:
        (y, z), (k, kt, b) = state, layer
        z = z.add(self.activation(self._affine(kt, y, b)), alpha=-self.step)
        return y.add(self.activation(self._affine(k, z, b)), alpha=self.step), z

    def _undo(self, state: State, layer: Layer) -> State:
        (y, z), (k, kt, b) = state, layer
        y = y.add(self.activation(self._affine(k, z, b)), alpha=-self.step)
        return y, z.add(self.activation(self._affine(kt, y, b)), alpha=self.step)


class LeapfrogNet(_ReversibleNet):
    """Leapfrog steps from rest: y⁺ = 2y - y⁻ - h² Kᵀσ(Ky + b). It is linearly stable for h ‖K‖ < 2.

    Maps [..., features] to the same shape. `StableNet` describes the arguments and the methods.

    >>> LeapfrogNet(3, depth=100)(torch.randn(5, 3)).shape
    torch.Size([5, 3])
    """

    def _start(self, x: Tensor) -> State:
        return x, torch.zeros_like(x)

    def _advance(self, state: State, layer: Layer) -> State:
        # Carrying the velocity z = (y - y⁻) / h avoids the cancellation in 2y - y⁻ at small h.
        (y, z), (k, kt, b) = state, layer
        z = z.add(self._affine(kt, self.activation(self._affine(k, y, b))), alpha=-self.step)
        return y.add(z, alpha=self.step), z

    def _undo(self, state: State, layer: Layer) -> State:
        (y, z), (k, kt, b) = state, layer
        y = y.add(z, alpha=-self.step)
        return y, z.add(self._affine(kt, self.activation(self._affine(k, y, b))), alpha=self.step)


class HamiltonianNet(_ReversibleNet):
    """Symplectic steps on y and z, the first and the second half of an even number of features:
    y += h K₁ᵀσ(K₁z + b₁), then z -= h K₂ᵀσ(K₂y + b₂).

    Maps [..., features] to the same shape. `StableNet` describes the arguments and the methods. A layer's
    rows of `weight` are K₁ above K₂, so that `weight` has features / 2 columns.

    >>> net = HamiltonianNet(6, depth=50)
    >>> jacobian = torch.autograd.functional.jacobian(net, torch.randn(6))
    >>> round(jacobian.det().item(), 3)
    1.0
    """

    _parts = 2

    def _start(self, x: Tensor) -> State:
        return x.chunk(2, 1)

    def _operands(self, k: Tensor, b: Tensor) -> Sequence[Tensor]:
        (k1, k2), (b1, b2) = k.chunk(2, 1), b.chunk(2, 1)
        return *super()._operands(k1, b1), *super()._operands(k2, b2)

    def _advance(self, state: State, layer: Layer) -> State:
        (y, z), (k1, k1t, b1, k2, k2t, b2) = state, layer
        y = y.add(self._affine(k1t, self.activation(self._affine(k1, z, b1))), alpha=self.step)
        return y, z.add(self._affine(k2t, self.activation(self._affine(k2, y, b2))), alpha=-self.step)

    def _undo(self, state: State, layer: Layer) -> State:
        (y, z), (k1, k1t, b1, k2, k2t, b2) = state, layer
        z = z.add(self._affine(k2t, self.activation(self._affine(k2, y, b2))), alpha=self.step)
        return y.add(self._affine(k1t, self.activation(self._affine(k1, z, b1))), alpha=-self.step), z

    def _output(self, state: State) -> Tensor:
        return torch.cat(state, 1)
