"""A classifier whose hidden layers are a stable network."""

import copy
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from hjtorch.nn._affine import LogSumExpHJ, MaxPlusHJ
from hjtorch.nn._schemes import AntisymmetricNet, EulerNet, HamiltonianNet, LeapfrogNet, VerletNet
from hjtorch.nn._stable import StableNet, require_count

SCHEMES: dict[str, type[StableNet]] = {
    "euler": EulerNet,
    "antisymmetric": AntisymmetricNet,
    "verlet": VerletNet,
    "leapfrog": LeapfrogNet,
    "hamiltonian": HamiltonianNet,
}
HEADS = ("linear", "max-plus", "log-sum-exp")


class StableClassifier(nn.Module):
    """Class scores head(closing(net(opening(x)))), where `net` is a stable network.

    For vectors the opening is a linear map to `width` features. For images it is two convolutions that
    give `width` channels at a quarter of the height and width, `net` is convolutional, and the closing
    is one more convolution, pooled to 2 × 2.

    Args:
        in_shape: the shape of one example, (features,) or (channels, height, width).
        classes: the number of scores. They are logits, for `cross_entropy`.
        scheme: "euler", "antisymmetric", "verlet", "leapfrog" or "hamiltonian".
        head: "linear", or "max-plus" or "log-sum-exp" for an HJ layer with `neurons` neurons a class.
        width: the features of `net`; by default 256 for vectors and 32 for images.
        depth: its layers.
        options: its `step` (by default 1 / depth), `activation` (ReLU), `tied`, `save_memory` or `gamma`.

    Shapes: [batch, *in_shape] -> [batch, classes].

    >>> model = StableClassifier((1, 28, 28), 10)
    >>> model(torch.rand(5, 1, 28, 28)).shape
    torch.Size([5, 10])
    >>> model.refined().net.depth
    4
    """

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
        if len(self.in_shape) not in (1, 3):
            raise ValueError(
                f"in_shape must be (features,) or (channels, height, width); got {in_shape}. "
                "Give a grey image one channel."
            )
        for name, value, choices in (("scheme", scheme, SCHEMES), ("head", head, HEADS)):
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
        images = len(self.in_shape) == 3
        width = (32 if images else 256) if width is None else width
        for size in self.in_shape:
            require_count("each entry of in_shape", size)
        for name, count in (("classes", classes), ("width", width), ("depth", depth)):
            require_count(name, count)
        if width % SCHEMES[scheme]._parts:
            raise ValueError(f"width must be even for the {scheme} scheme; got {width}. Try {width + 1}.")

        like: dict[str, Any] = {"device": device, "dtype": dtype}
        options = {"step": 1 / depth, "activation": torch.relu, **options}
        options.setdefault("kernel_size", 3 if images else None)
        if images != (options["kernel_size"] is not None):
            raise ValueError(f"kernel_size goes with images alone; got in_shape {in_shape}. Leave it out.")
        opening, closing, features = (_image_ends if images else _vector_ends)(self.in_shape, width, like)
        self.opening, self.net, self.closing = (
            opening,
            SCHEMES[scheme](width, depth, **options, **like),
            closing,
        )
        self.head: nn.Module
        if head == "linear":
            self.head = nn.Linear(features, classes, **like)
        elif head == "max-plus":
            self.head = MaxPlusHJ(features, neurons, heads=classes, **like)
        else:
            self.head = LogSumExpHJ(features, neurons, eps=1.0, heads=classes, **like)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.in_shape:
            sizes = ", ".join(map(str, self.in_shape))
            raise ValueError(f"x must have shape [batch, {sizes}]; got {list(x.shape)}. Reshape it.")
        if x.ndim == 4:
            # Channels-last, the fast layout for convolutions. `contiguous` would leave one channel as it is.
            x = x.permute(0, 2, 3, 1).flatten(1).unflatten(1, (*self.in_shape[1:], -1)).permute(0, 3, 1, 2)
        return self.head(self.closing(self.net(self.opening(x))))

    def smoothness_penalty(self) -> Tensor:
        """That of `net`: Σ ‖θⱼ - θⱼ₋₁‖² / (2h) over its layers."""
        return self.net.smoothness_penalty()

    def refined(self) -> Self:
        """A copy whose `net` has twice the depth and half the step."""
        return copy.deepcopy(self, {id(self.net): self.net.refined()})


class _Conv(nn.Conv2d):
    def reset_parameters(self) -> None:
        """He's variance. With torch's default, a sixth of it, the first scores hardly depend on the image."""
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")
        nn.init.zeros_(self.get_parameter("bias"))


def _vector_ends(
    shape: tuple[int, ...], width: int, like: dict[str, Any]
) -> tuple[nn.Module, nn.Module, int]:
    return nn.Linear(shape[0], width, **like), nn.ReLU(), width


def _image_ends(shape: tuple[int, ...], width: int, like: dict[str, Any]) -> tuple[nn.Module, nn.Module, int]:
    channels, *sides = shape
    stem = math.ceil(width / 2)
    opening = OrderedDict(
        stem=_Conv(channels, stem, 5, stride=2, padding=2, **like),
        stem_relu=nn.ReLU(inplace=True),
        conv=_Conv(stem, width, 3, padding=1, **like),
        pool=nn.MaxPool2d(2, ceil_mode=True),
        relu=nn.ReLU(),
    )
    # Two pooling windows a side, which overlap where the side is odd. Small images are padded to have them.
    rows, columns = (math.ceil(side / 4) for side in sides)
    padding = tuple(0 if side > 5 else 1 if side > 1 else 2 for side in (rows, columns))
    rows, columns = rows - 2 + 2 * padding[0], columns - 2 + 2 * padding[1]
    closing = OrderedDict(
        conv=_Conv(width, 2 * width, 3, padding=(padding[0], padding[1]), **like),
        pool=nn.MaxPool2d((rows - rows // 2, columns - columns // 2), (rows // 2, columns // 2)),
        relu=nn.ReLU(),
        flatten=nn.Flatten(),
    )
    return nn.Sequential(opening), nn.Sequential(closing), 8 * width
