"""What the convex functions share: how they hold their tensors, check points and offer a proximal map."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.points import check_floating
from hjtorch._inputs.settings import ModuleWithSettings
from hjtorch._inputs.tracing import readable

ProximalMap = Callable[[Tensor, Tensor], Tensor]


class ConvexFunction(ModuleWithSettings):
    """The base class of the norms and the convex sets. `dim` is n, or None if any n will do.

    A tensor that requires grad is kept as it is, so that gradients reach it. Any other tensor, array, list or
    number is copied into a trainable parameter; lists and numbers become float64. Results have the dtype and
    the device of the points.

    >>> from hjtorch import convex
    >>> ball = convex.Ball([0.0, 0.0], 1.0)
    >>> ball.dim, ball.subgradient(torch.tensor([0.0, 2.0])).tolist()
    (2, [0.0, 1.0])
    """

    dim: int | None = None

    def subgradient(self, x: Tensor) -> Tensor:
        """The gradient at x, [..., n]. At a kink it is one of the subgradients."""
        self._check(x)
        return value_and_gradient(self, x.reshape(-1, x.shape[-1]))[1].reshape(x.shape)

    def prox(self, x: Tensor, step: float | Tensor = 1.0) -> Tensor:
        """The y that minimises step f(y) + |y - x|^2 / 2, [..., n]. step >= 0 is a number or [...]."""
        self._check(x)
        step = torch.as_tensor(step, dtype=x.dtype, device=x.device)
        if step.shape not in ((), x.shape[:-1]):
            raise ValueError(
                f"step must be a number or have the leading shape of x, {list(x.shape[:-1])}, but has shape "
                f"{list(step.shape)}."
            )
        if readable(step) and (step < 0).any():
            raise ValueError(f"step must not be negative, got {step.min().item():.6g}.")
        proximal_map = self.proximal_map(x)
        if proximal_map is None:
            raise NotImplementedError(
                f"{self} has no proximal map in closed form. Balls, ellipsoids, boxes and 2-norms have one, "
                "and so have the other norms if their matrix is diagonal and given as a vector."
            )
        return proximal_map(x, step[..., None])

    def proximal_map(self, like: Tensor) -> ProximalMap | None:
        """`prox` for use in a loop, or None if it has no closed form.

        The result maps x [..., n] and step [..., 1], in the dtype and on the device of `like`, to [..., n].
        It checks nothing, and holds the factors of the matrix as it is now.
        """
        return None

    def extra_repr(self) -> str:
        return "" if self.dim is None else f"dim={self.dim}"

    def _required_settings(self) -> dict[str, Any]:
        return {"class": type(self).__name__}

    def _hold(self, name: str, value: Any, shapes: dict[int, str], infinity: float | None = None) -> Tensor:
        """Register a tensor. `shapes` describes each rank that it may have, and it may contain `infinity`."""
        if not isinstance(value, Tensor):
            value = _as_tensor(value, name)
        if value.is_complex():
            raise TypeError(f"{name} must be real, but is {value.dtype}.")
        if value.ndim not in shapes or value.numel() == 0:
            raise ValueError(
                f"{name} must be {' or '.join(shapes.values())}, but has shape {list(value.shape)}."
            )
        value = value if value.is_floating_point() else value.double()
        wrong = ~value.isfinite() if infinity is None else ~value.isfinite() & (value != infinity)
        if readable(value) and wrong.any():
            rule = "finite" if infinity is None else f"finite or {infinity:+}"
            raise ValueError(f"{name} must be {rule}, but contains {value[wrong][0].item()}.")
        if value.requires_grad and not isinstance(value, nn.Parameter):
            self.register_buffer(name, value)
        else:
            setattr(self, name, value if isinstance(value, nn.Parameter) else nn.Parameter(value.clone()))
        return getattr(self, name)

    def _hold_coordinates(
        self, name: str, value: Any, shapes: dict[int, str], infinity: float | None = None
    ) -> Tensor:
        """`_hold` for a tensor whose last axis, if it has one, runs over the n coordinates."""
        held = self._hold(name, value, shapes, infinity)
        if held.ndim:
            if self.dim not in (None, held.shape[-1]):
                raise ValueError(
                    f"{name} must end in the same {self.dim} coordinates as the argument before it, but has "
                    f"shape {list(held.shape)}."
                )
            self.dim = held.shape[-1]
        return held

    def _check(self, x: Tensor, name: str = "x") -> None:
        check_floating(x, name)
        if x.ndim == 0 or self.dim not in (None, x.shape[-1]):
            raise ValueError(
                f"{name} must have shape [..., {self.dim or 'n'}], got {list(x.shape)}. Put the coordinates "
                "last."
            )


def _as_tensor(value: Any, name: str) -> Tensor:
    """A number, an array or nested lists as a float64 tensor. Tensors in the lists keep their graph."""
    try:
        if isinstance(value, list | tuple) and any(isinstance(a, list | tuple | Tensor) for a in value):
            return torch.stack([_as_tensor(entry, name) for entry in value])
        return torch.as_tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be a number, a tensor or a rectangular list of numbers, but is a "
            f"{type(value).__name__} that does not convert: {error}"
        ) from None
