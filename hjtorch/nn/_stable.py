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

from hjtorch._inputs.fingerprints import as_samples, fingerprint
from hjtorch._inputs.settings import ModuleWithSettings
from hjtorch.nn._recompute import recomputed

State = tuple[Tensor, ...]  # the scheme's variables between two layers: (y,) or (y, z)
Layer = tuple[Tensor, ...]  # the tensors that one layer needs, such as (K, Kᵀ, b)
Step = Callable[[State, Layer], State]

CONVOLUTIONS = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
SPATIAL_AXES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
# A state dict identifies the activation by its values here. Stored state dicts depend on these numbers.
ACTIVATION_POINTS = (-7.1, -2.3, -0.7, -0.1, 0.3, 1.1, 2.9, 25.0)


def require_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number, at least 1; got {value!r}.")


class StableNet(ModuleWithSettings):
    """A residual network whose `depth` layers are time steps of a differential equation.

    This is the base class of the five schemes. A subclass defines its first state in `_start`, the tensors
    that its layers need in `_operands`, and one layer in `_advance`.

    Args:
        features: the width n of a dense net, or the channels of a convolutional one.
        depth: the number of layers.
        step: the time step h.
        activation: the elementwise function σ.
        kernel_size: None for dense layers on [..., n]. An odd number makes K a convolution, padded with
            zeros, and Kᵀ its adjoint.
        spatial_dims: the axes of that convolution: 1 for signals [..., n, length], 2 for images
            [..., n, height, width], and 3 for volumes [..., n, depth, height, width].
        tied: use one K and one b in every layer.
        save_memory: keep about √depth states for the backward pass, and recompute the others.

    Attributes:
        weight: the layers' K stacked by rows, [layers * n, n], followed by a convolution's `spatial_dims`
            axes of `kernel_size`. A tied net stores one layer.
        bias: the layers' b end to end, [layers * n].
    """

    # The number of parts of the input that have a K of their own.
    _parts: ClassVar[int] = 1
    _restored_settings: ClassVar[tuple[str, ...]] = ("step",)
    spatial_dims: int = 2  # Models that hjtorch 0.1 saved whole lack this attribute.

    def __init__(
        self,
        features: int,
        depth: int,
        *,
        step: float = 0.1,
        activation: Callable[[Tensor], Tensor] = torch.tanh,
        kernel_size: int | None = None,
        spatial_dims: int = 2,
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
        _check_convolution(kernel_size, spatial_dims)
        self.features, self.depth, self.step = features, depth, float(step)
        self.activation, self.kernel_size, self.spatial_dims = activation, kernel_size, spatial_dims
        self.tied, self.save_memory = tied, save_memory

        # All layers share one tensor, so that an optimiser makes two updates in all and not two a layer.
        rows = features if tied else depth * features
        window = () if kernel_size is None else (kernel_size,) * spatial_dims
        shape = (rows, features // self._parts, *window)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(rows, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw each layer's K as `torch.nn.Linear` does, which gives ‖K‖ near 1, and set b = 0."""
        bound = self.weight[0].numel() ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        """The last layer's output, shaped like `x`."""
        state = self._start(self._batch(x, "x", self.features))
        return self._output(self._through_layers(self._advance, state, self._stacked_operands())).view(
            x.shape
        )

    def states(self, x: Tensor) -> Tensor:
        """The output after 0, 1, ..., depth layers: [depth + 1, *x.shape]."""
        outputs = [self._output(state) for state in self._all_states(x)]
        return torch.stack(outputs).view(self.depth + 1, *x.shape)

    def phase_space(self, x: Tensor) -> tuple[Tensor, ...]:
        """Every variable of the scheme after 0, 1, ..., depth layers: (y,) or (y, z), each [depth + 1, ...].

        For the leapfrog scheme z is the velocity (y - y⁻) / h.
        """
        paths = list(zip(*self._all_states(x), strict=True))
        shape = list(x.shape)
        shape[-1 - len(self._spatial_axes)] //= self._parts
        return tuple(torch.stack(path).view(self.depth + 1, *shape) for path in paths)

    def smoothness_penalty(self) -> Tensor:
        """Σ ‖θⱼ - θⱼ₋₁‖² / (2h) over the layers' θ = (K, b), which approximates ½ ∫ ‖θ′(t)‖² dt."""
        weight, bias = (
            self._by_layer(theta).diff(dim=0).square().sum() for theta in (self.weight, self.bias)
        )
        return (weight + bias) / (2 * self.step)

    def refined(self) -> Self:
        """A copy with twice the depth and half the step, its weights interpolated linearly in time."""
        if not self.tied and not {"weight", "bias"} <= dict(self.named_parameters(recurse=False)).keys():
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
        shown: dict[str, Any] = {"step": self.step, "kernel_size": self.kernel_size}
        shown |= {"spatial_dims": len(self._spatial_axes), "tied": self.tied, "save_memory": self.save_memory}
        shown |= {"activation": getattr(self.activation, "__name__", None)}
        return ", ".join([f"{self.features}, {self.depth}", *(f"{k}={v}" for k, v in shown.items() if v)])

    def _required_settings(self) -> dict[str, Any]:
        # A subclass that leaves the formulas alone, as torch's parametrisations do, is the same scheme.
        scheme = next(cls for cls in type(self).__mro__ if {"_operands", "_advance"} & vars(cls).keys())
        points = torch.tensor(ACTIVATION_POINTS, dtype=torch.float64, device="cpu")
        activation = fingerprint(self.activation, lambda f: as_samples(f(points.clone())))
        return {"scheme": scheme.__name__, "depth": self.depth, "activation": activation}

    def _start(self, x: Tensor) -> State:
        """The state before the first layer."""
        return (x,)

    def _operands(self, k: Tensor, b: Tensor) -> Sequence[Tensor]:
        """The tensors that `_advance` takes, each stacked over the layers. By default K, Kᵀ and b."""
        return self._operator(k), self._operator(self._transpose(k)), b

    def _advance(self, state: State, layer: Layer) -> State:
        """The state after one more layer."""
        raise NotImplementedError

    def _output(self, state: State) -> Tensor:
        return state[0]

    def _through_layers(self, step: Step, state: State, operands: Sequence[Tensor]) -> State:
        """Apply `step` for each layer. With `save_memory`, do so in segments of about √depth layers."""
        count = self.depth
        if self.save_memory and torch.is_grad_enabled():
            # The backward pass starts with the last segment, so recomputing that one would save nothing.
            count = math.isqrt(self.depth - 1) + 1
            counts = [min(count, left) for left in range(self.depth - count, 0, -count)]
            pieces = [[s] * (len(counts) + 1) if self.tied else s.split([*counts, count]) for s in operands]
            *segments, operands = zip(*pieces, strict=True)
            for length, segment in zip(counts, segments, strict=True):
                run = partial(self._run_segment, step, length, len(state))
                state = recomputed(run, self.activation, *state, *segment)
        return self._run_segment(step, count, len(state), *state, *operands)

    def _run_segment(self, step: Step, count: int, variables: int, *tensors: Tensor) -> State:
        """Run `count` layers. `tensors` holds the state's variables, then those layers' stacked operands."""
        state = tensors[:variables]
        for layer in self._layers(count, tensors[variables:]):
            state = step(state, layer)
        return state

    def _all_states(self, x: Tensor) -> Iterator[State]:
        layers = self._layers(self.depth, self._stacked_operands())
        return accumulate(layers, self._advance, initial=self._start(self._batch(x, "x", self.features)))

    def _stacked_operands(self) -> Sequence[Tensor]:
        return self._operands(self._by_layer(self.weight), self._by_layer(self.bias))

    def _layers(self, count: int, operands: Sequence[Tensor]) -> Iterable[Layer]:
        """Split stacked operands into those of each of `count` layers."""
        if self.tied:
            return [tuple(stack[0] for stack in operands)] * count
        if count <= 64 or torch.compiler.is_compiling():
            return list(zip(*(stack.unbind() for stack in operands), strict=True))
        # Make 64 layers' views at a time. Thousands at once would trigger Python's full garbage collection.
        groups = zip(*(stack.split(64) for stack in operands), strict=True)
        return (layer for group in groups for layer in self._layers(len(group[0]), group))

    def _by_layer(self, parameter: Tensor) -> Tensor:
        """A view of `weight` or `bias` whose first axis is the layer."""
        return parameter.unflatten(0, (-1, self.features))

    def _transpose(self, k: Tensor) -> Tensor:
        """Kᵀ for each layer. The adjoint of a convolution swaps the channels and flips the kernel."""
        return k.mT if self.kernel_size is None else k.transpose(1, 2).flip(list(range(3, k.ndim)))

    def _operator(self, k: Tensor) -> Tensor:
        """K for each layer, in the form that `_affine` takes. Dense layers multiply rows by its transpose."""
        return k.mT if self.kernel_size is None else k

    def _affine(self, operator: Tensor, y: Tensor, b: Tensor | None = None) -> Tensor:
        """K y + b."""
        if self.kernel_size is not None:
            return CONVOLUTIONS[self.spatial_dims](y, operator, b, padding=self.kernel_size // 2)
        return torch.mm(y, operator) if b is None else torch.addmm(b, y, operator)

    @property
    def _spatial_axes(self) -> tuple[str, ...]:
        """The names of the axes that follow the features. A dense net has none."""
        return () if self.kernel_size is None else SPATIAL_AXES[self.spatial_dims]

    def _batch(self, x: Tensor, name: str, features: int) -> Tensor:
        """Check the shape of `x`, and flatten its leading axes into one."""
        axis = -1 - len(self._spatial_axes)
        if x.ndim < -axis or x.shape[axis] != features:
            shape = ", ".join(["...", str(features), *self._spatial_axes])
            remedy = "Move the features to that axis" + (
                ", or set spatial_dims." if self.kernel_size else "."
            )
            raise ValueError(f"{name} must have shape [{shape}]; got {list(x.shape)}. {remedy}")
        return x if x.ndim == 1 - axis else x.reshape(-1, *x.shape[axis:])


def _check_convolution(kernel_size: int | None, spatial_dims: int) -> None:
    if not isinstance(spatial_dims, Integral) or spatial_dims not in CONVOLUTIONS:
        raise ValueError(
            f"spatial_dims must be 1, 2 or 3; got {spatial_dims!r}. Count the axes after the channels."
        )
    if kernel_size is not None:
        require_count("kernel_size", kernel_size)
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, to keep the shape; got {kernel_size}. Try 3.")
    elif spatial_dims != 2:
        raise ValueError(
            f"spatial_dims={spatial_dims} needs a convolution; got no kernel_size. Pass kernel_size=3."
        )
