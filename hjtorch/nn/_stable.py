"""What the stable networks share: the weights, the layer loop, the regulariser and refinement in depth."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from hjtorch._inputs.settings import ModuleWithSettings, fingerprint
from hjtorch.nn._recompute import recomputed

State = tuple[Tensor, ...]
Layer = tuple[Tensor, ...]

# A state dict identifies the activation by its values here. Stored state dicts depend on these numbers.
ACTIVATION_POINTS = (-7.1, -2.3, -0.7, -0.1, 0.3, 1.1, 2.9, 25.0)


def require_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number, at least 1; got {value!r}.")


class StableNet(ModuleWithSettings):
    """A residual network read as `depth` time steps of a differential equation.

    A subclass gives the scheme: its first state, the tensors that a layer needs, and one step.

    Args:
        features: the width n of a dense net, or the channels of a convolutional one.
        depth: the number of layers.
        step: the time step h.
        activation: the elementwise function σ.
        kernel_size: None for dense layers on [..., n]; an odd number for convolutions on [batch, n, height,
            width], padded with zeros. Kᵀ is then the adjoint convolution.
        tied: use one K and one b in every layer.
        save_memory: keep about √depth states for the backward pass, and recompute the others.

    Attributes:
        weight: the layers' K stacked by rows, [layers * n, n] or [layers * n, n, k, k]. Tied nets store one.
        bias: the layers' b end to end, [layers * n].
    """

    # The number of parts of the input that have a K of their own.
    _parts: ClassVar[int] = 1
    _restored_settings: ClassVar[tuple[str, ...]] = ("step",)

    def __init__(
        self,
        features: int,
        depth: int,
        *,
        step: float = 0.1,
        activation: Callable[[Tensor], Tensor] = torch.tanh,
        kernel_size: int | None = None,
        tied: bool = False,
        save_memory: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_count("features", features)
        require_count("depth", depth)
        if features % self._parts:
            raise ValueError(
                f"features must be even, to split into y and z; got {features}. Pad with a zero."
            )
        if not 0 < step < math.inf:
            raise ValueError(f"step must be positive and finite; got {step}. Use the final time / depth.")
        if not callable(activation) or isinstance(activation, type):
            raise TypeError(
                f"activation must be a function or a module; got {activation!r}. Pass, say, torch.relu."
            )
        if kernel_size is not None:
            require_count("kernel_size", kernel_size)
            if kernel_size % 2 == 0:
                raise ValueError(f"kernel_size must be odd, to keep the shape; got {kernel_size}. Try 3.")
        self.features, self.depth, self.step = features, depth, float(step)
        self.activation, self.kernel_size = activation, kernel_size
        self.tied, self.save_memory = tied, save_memory

        # One tensor for all layers: a deep net costs an optimiser two updates, not two a layer.
        rows = features if tied else depth * features
        window = () if kernel_size is None else (kernel_size, kernel_size)
        shape = (rows, features // self._parts, *window)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(rows, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw K as `torch.nn.Linear` does, which gives ‖K‖ near 1, and set b = 0."""
        bound = self.weight[0].numel() ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        """The last layer's y, shaped as `x`."""
        state, operands = self._start(self._batch(x)), self._stacked_operands()
        last = self.depth
        if self.save_memory and torch.is_grad_enabled():
            # The backward pass needs the last stretch at once, so that one is kept.
            last = math.isqrt(self.depth - 1) + 1
            counts = [min(last, left) for left in range(self.depth - last, 0, -last)]
            pieces = [[s] * (len(counts) + 1) if self.tied else s.split([*counts, last]) for s in operands]
            *stretches, operands = zip(*pieces, strict=True)
            for count, stretch in zip(counts, stretches, strict=True):
                state = recomputed(partial(self._run, count, len(state)), self.activation, *state, *stretch)
        state = self._run(last, len(state), *state, *operands)
        return self._output(state).view(x.shape)

    def states(self, x: Tensor) -> Tensor:
        """The output after 0, 1, ..., depth layers: [depth + 1, *x.shape]."""
        return torch.stack([self._output(state) for state in self._sweep(x)]).view(self.depth + 1, *x.shape)

    def phase_space(self, x: Tensor) -> tuple[Tensor, ...]:
        """Every variable of the scheme after 0, 1, ..., depth layers: (y,) or (y, z), each [depth + 1, ...].

        For the leapfrog scheme z is the velocity (y - y⁻) / h.
        """
        shape = list(x.shape)
        shape[self._axis] //= self._parts
        paths = zip(*self._sweep(x), strict=True)
        return tuple(torch.stack(path).view(self.depth + 1, *shape) for path in paths)

    def smoothness_penalty(self) -> Tensor:
        """Σ ‖θⱼ - θⱼ₋₁‖² / (2h) over the layers' θ = (K, b), which approximates ½ ∫ ‖θ′(t)‖² dt."""
        weight, bias = (
            self._by_layer(theta).diff(dim=0).square().sum() for theta in (self.weight, self.bias)
        )
        return (weight + bias) / (2 * self.step)

    def refined(self) -> Self:
        """A copy with twice the depth and half the step, its weights interpolated linearly in time."""
        if not self.tied and not {"weight", "bias"} <= self._parameters.keys():
            raise ValueError(
                "refined() needs weight and bias as plain parameters; got a parametrised or pruned one. "
                "Remove that first, and apply it again to the copy."
            )
        net = copy.deepcopy(self)
        net.depth, net.step = 2 * self.depth, self.step / 2
        if not self.tied:
            for name, parameter in (("weight", self.weight), ("bias", self.bias)):
                now = self._by_layer(parameter.detach())
                halfway = now.lerp(torch.cat([now[1:], now[-1:]]), 0.5)
                finer = torch.stack([now, halfway], 1).flatten(0, 2)
                setattr(net, name, nn.Parameter(finer, parameter.requires_grad))
        return net

    def extra_repr(self) -> str:
        shown: dict[str, Any] = {"step": self.step, "kernel_size": self.kernel_size, "tied": self.tied}
        shown |= {"save_memory": self.save_memory, "activation": getattr(self.activation, "__name__", None)}
        return ", ".join([f"{self.features}, {self.depth}", *(f"{k}={v}" for k, v in shown.items() if v)])

    def _required_settings(self) -> dict[str, Any]:
        # A subclass that leaves the formulas alone, as torch's parametrisations do, is the same scheme.
        scheme = next(cls for cls in type(self).__mro__ if {"_operands", "_advance"} & vars(cls).keys())
        points = torch.tensor(ACTIVATION_POINTS, dtype=torch.float64, device="cpu")
        activation = fingerprint(self.activation, points)
        return {"scheme": scheme.__name__, "depth": self.depth, "activation": activation}

    def _start(self, x: Tensor) -> State:
        return (x,)

    def _operands(self, k: Tensor, b: Tensor) -> Sequence[Tensor]:
        """What `_advance` takes, for all layers at once. By default K, Kᵀ and b."""
        return self._operator(k), self._operator(self._transpose(k)), b

    def _advance(self, state: State, layer: Layer) -> State:
        raise NotImplementedError

    def _output(self, state: State) -> Tensor:
        return state[0]

    def _run(self, count: int, variables: int, *tensors: Tensor) -> State:
        """`count` layers. `tensors` holds the state's variables, then those layers' stacked operands."""
        state = tensors[:variables]
        for layer in self._layers(count, tensors[variables:]):
            state = self._advance(state, layer)
        return state

    def _sweep(self, x: Tensor) -> Iterator[State]:
        layers = self._layers(self.depth, self._stacked_operands())
        return accumulate(layers, self._advance, initial=self._start(self._batch(x)))

    def _stacked_operands(self) -> Sequence[Tensor]:
        return self._operands(self._by_layer(self.weight), self._by_layer(self.bias))

    def _layers(self, count: int, operands: Sequence[Tensor]) -> Iterable[Layer]:
        if self.tied:
            return [tuple(stack[0] for stack in operands)] * count
        if count <= 64 or torch.compiler.is_compiling():
            return list(zip(*(stack.unbind() for stack in operands), strict=True))
        # A few layers at a time: thousands of live views would set off Python's full garbage collections.
        groups = zip(*(stack.split(64) for stack in operands), strict=True)
        return (layer for group in groups for layer in self._layers(len(group[0]), group))

    def _by_layer(self, parameter: Tensor) -> Tensor:
        return parameter.unflatten(0, (-1, self.features))

    def _transpose(self, k: Tensor) -> Tensor:
        """Kᵀ for each layer. The adjoint of a convolution is the one with the flipped kernel."""
        return k.mT if self.kernel_size is None else k.transpose(1, 2).flip(3, 4)

    def _operator(self, k: Tensor) -> Tensor:
        """K for each layer, laid out for `_affine`."""
        return k.mT if self.kernel_size is None else k

    def _affine(self, operator: Tensor, y: Tensor, b: Tensor | None = None) -> Tensor:
        """K y + b."""
        if self.kernel_size is not None:
            return torch.conv2d(y, operator, b, padding=self.kernel_size // 2)
        return torch.mm(y, operator) if b is None else torch.addmm(b, y, operator)

    @property
    def _axis(self) -> int:
        return -1 if self.kernel_size is None else -3

    def _batch(self, x: Tensor) -> Tensor:
        """`x` with one batch axis."""
        if x.ndim < -self._axis or x.shape[self._axis] != self.features:
            shape = f"[..., {self.features}{', height, width' if self.kernel_size else ''}]"
            raise ValueError(
                f"x must have shape {shape}; got {list(x.shape)}. Move the features to that axis."
            )
        return x if x.ndim == 1 - self._axis else x.reshape(-1, *x.shape[self._axis :])
