"""A classifier whose hidden layers are a stable network."""

import copy
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from hjtorch.nn._affine import LogSumExpHJ, MaxPlusHJ
from hjtorch.nn._schemes import AntisymmetricNet, EulerNet, HamiltonianNet, LeapfrogNet, VerletNet
from hjtorch.nn._stable import StableNet, require_count


class StableClassifier(nn.Module):
    """Class scores head(closing(net(opening(x)))), where `net` is a stable network.

    For vectors the opening is a linear map to `width` features. For signals, images and volumes it is two
    convolutions that give `width` channels at a quarter of the size along each axis. `net` is then
    convolutional, and the closing is one more convolution, pooled to two positions along each axis.

    Args:
        in_shape: the shape of one example: (features,), (channels, length), (channels, height, width) or
            (channels, depth, height, width).
        classes: the number of scores. They are logits, for `cross_entropy`.
        scheme: "euler", "antisymmetric", "verlet", "leapfrog" or "hamiltonian".
        head: "linear", or "max-plus" or "log-sum-exp" for an HJ layer with `neurons` neurons a class.
        width: the features of `net`; by default 256 for vectors and 32 otherwise.
        depth: its layers.
        options: its other arguments. By default `step` is 1 / depth, `activation` is ReLU, and the
            `kernel_size` of a convolutional net is 3.

    Shapes: [batch, *in_shape] -> [batch, classes].

    >>> model = StableClassifier((1, 28, 28), 10)
    >>> model(torch.rand(5, 1, 28, 28)).shape
    torch.Size([5, 10])
    >>> model.refined().net.depth
    4
    >>> StableClassifier((6, 500), 3)(torch.randn(5, 6, 500)).shape  # six channels of 500 samples
    torch.Size([5, 3])
    """

    SCHEMES: ClassVar[dict[str, type[StableNet]]] = {
        "euler": EulerNet,
        "antisymmetric": AntisymmetricNet,
        "verlet": VerletNet,
        "leapfrog": LeapfrogNet,
        "hamiltonian": HamiltonianNet,
    }
    HEADS: ClassVar[tuple[str, ...]] = ("linear", "max-plus", "log-sum-exp")

    def __init__(
        self,
        in_shape: int | Sequence[int],
        classes: int,
        *,
        scheme: str = "verlet",
        head: str = "linear",
        width: int | None = None,
        depth: int = 2,
        neurons: int = 4,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.in_shape = tuple(in_shape) if isinstance(in_shape, Sequence) else (in_shape,)
        if not 1 <= len(self.in_shape) <= 4:
            raise ValueError(
                f"in_shape must be (features,), or the channels and then 1 to 3 sizes; got {in_shape}. "
                "Leave out the batch axis."
            )
        for name, value, choices in (("scheme", scheme, self.SCHEMES), ("head", head, self.HEADS)):
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
        spatial_dims = len(self.in_shape) - 1
        width = (32 if spatial_dims else 256) if width is None else width
        for size in self.in_shape:
            require_count("each entry of in_shape", size)
        for name, count in (("classes", classes), ("width", width), ("depth", depth)):
            require_count(name, count)
        if width % self.SCHEMES[scheme]._parts:
            raise ValueError(f"width must be even for the {scheme} scheme; got {width}. Try {width + 1}.")

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        convolution = {"kernel_size": 3, "spatial_dims": spatial_dims} if spatial_dims else {}
        options = {"step": 1 / depth, "activation": torch.relu, **convolution, **options}
        if spatial_dims != (0 if options.get("kernel_size") is None else options.get("spatial_dims", 2)):
            raise ValueError(
                f"kernel_size and spatial_dims must suit in_shape {in_shape}, which has {spatial_dims} axes "
                "after the channels or features. Leave them out."
            )
        ends = (_convolutional_ends if spatial_dims else _dense_ends)(self.in_shape, width, **factory)
        self.opening = ends.opening
        self.net = self.SCHEMES[scheme](width, depth, **options, **factory)
        self.closing = ends.closing
        self.head: nn.Module
        if head == "linear":
            self.head = nn.Linear(ends.features, classes, **factory)
        elif head == "max-plus":
            self.head = MaxPlusHJ(ends.features, neurons, heads=classes, **factory)
        else:
            self.head = LogSumExpHJ(ends.features, neurons, eps=1.0, heads=classes, **factory)

    def forward(self, x: Tensor) -> Tensor:
        """The logits, [batch, classes]."""
        if x.shape[1:] != self.in_shape:
            sizes = ", ".join(map(str, self.in_shape))
            raise ValueError(f"x must have shape [batch, {sizes}]; got {list(x.shape)}. Reshape it.")
        if x.ndim >= 4:
            # Convolutions are fastest with the channels last in memory. Flattening sets those strides even
            # for a single channel, where `contiguous(memory_format=...)` would change nothing.
            x = x.movedim(1, -1).flatten(1).unflatten(1, (*self.in_shape[1:], -1)).movedim(-1, 1)
        return self.head(self.closing(self.net(self.opening(x))))

    def smoothness_penalty(self) -> Tensor:
        """The penalty of `net`: Σ ‖θⱼ - θⱼ₋₁‖² / (2h) over its layers."""
        return self.net.smoothness_penalty()

    def refined(self) -> Self:
        """A copy whose `net` has twice the depth and half the step."""
        return copy.deepcopy(self, {id(self.net): self.net.refined()})


class _HeInitialised(nn.Module):
    """He's variance for a convolution. With torch's, a sixth of it, the initial logits barely vary."""

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.get_parameter("weight"), nonlinearity="relu")
        nn.init.zeros_(self.get_parameter("bias"))


class _Conv1d(_HeInitialised, nn.Conv1d):
    pass


class _Conv(_HeInitialised, nn.Conv2d):  # Models saved whole refer to this class by name.
    pass


class _Conv3d(_HeInitialised, nn.Conv3d):
    pass


class _Ends(NamedTuple):
    """The parts of a classifier before and after its stable network."""

    opening: nn.Module
    closing: nn.Module
    features: int  # in the closing's output


def _dense_ends(in_shape: tuple[int, ...], width: int, **factory: Any) -> _Ends:
    return _Ends(nn.Linear(in_shape[0], width, **factory), nn.ReLU(), width)


def _convolutional_ends(in_shape: tuple[int, ...], width: int, **factory: Any) -> _Ends:
    channels, *sides = in_shape
    conv: Any = (_Conv1d, _Conv, _Conv3d)[len(sides) - 1]
    pool: Any = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)[len(sides) - 1]
    stem = math.ceil(width / 2)
    opening = OrderedDict(
        stem=conv(channels, stem, 5, stride=2, padding=2, **factory),
        stem_relu=nn.ReLU(inplace=True),
        conv=conv(stem, width, 3, padding=1, **factory),
        pool=pool(2, ceil_mode=True),
        relu=nn.ReLU(),
    )
    # The closing pools each axis into two windows, which overlap if its size is odd. Short axes are padded.
    sides = [math.ceil(side / 4) for side in sides]
    padding = tuple(0 if side > 5 else 1 if side > 1 else 2 for side in sides)
    sides = [side - 2 + 2 * pad for side, pad in zip(sides, padding, strict=True)]
    closing = OrderedDict(
        conv=conv(width, 2 * width, 3, padding=padding, **factory),
        pool=pool(tuple(side - side // 2 for side in sides), tuple(side // 2 for side in sides)),
        relu=nn.ReLU(),
        flatten=nn.Flatten(),
    )
    return _Ends(nn.Sequential(opening), nn.Sequential(closing), 2 * width * 2 ** len(sides))
