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
    γ ≥ h ω², with ω the spectral radius of ½ (K - Kᵀ). The default, γ = h, suits the initial weights.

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

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gamma={self.gamma}"

    def _operands(self, k: Tensor, b: Tensor) -> Sequence[Tensor]:
        identity = torch.eye(self.features, dtype=k.dtype, device=k.device)
        if self.kernel_size is not None:
            identity = torch.nn.functional.pad(identity[..., None, None], [self.kernel_size // 2] * 4)
        return self._operator((self._transpose(k) - k).sub(identity, alpha=self.gamma) / 2), b


class VerletNet(StableNet):
    """Verlet steps from z = 0: z -= h σ(Kᵀy + b), then y += h σ(Kz + b).

    The map of (y, z) is reversible and keeps volume. It is linearly stable for h ‖K‖ < 2.

    Maps [..., features] to the same shape. `StableNet` describes the arguments and the methods.

    >>> net = VerletNet(4, depth=10, kernel_size=3)
    >>> net.states(torch.randn(2, 4, 7, 7)).shape
    torch.Size([11, 2, 4, 7, 7])
    """

    def _start(self, x: Tensor) -> State:
        return x, torch.zeros_like(x)

    def _advance(self, state: State, layer: Layer) -> State:
        (y, z), (k, kt, b) = state, layer
        z = z.add(self.activation(self._affine(kt, y, b)), alpha=-self.step)
        return y.add(self.activation(self._affine(k, z, b)), alpha=self.step), z


class LeapfrogNet(StableNet):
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


class HamiltonianNet(StableNet):
    """Symplectic steps on the two halves y and z of the features, whose number must be even:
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

    def _output(self, state: State) -> Tensor:
        return torch.cat(state, 1)
