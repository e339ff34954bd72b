"""What the nets that are a minimum of branches share: finding the lowest, and checking their parameters."""

from collections.abc import Callable

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch._inputs.points import check_floating

# (points [B, n], a time or times [B or 1, 1]) -> every branch at every point, [B, m]
Branches = Callable[[Tensor, float | Tensor], Tensor]


@torch.no_grad()
def winners(branches: Branches, x: Tensor, t: Tensor, width: int) -> Tensor:
    """The index [B] of the lowest branch. Only the winner is then evaluated with a graph."""
    return map_chunks(lambda x, t: branches(x, t).min(1).indices, x, t, width=width)


def values_only(x: Tensor, t: float | Tensor, rows: Tensor) -> bool:
    """Whether a call wants no gradient, has one time, and needs no conversion or error message."""
    return (
        not torch.is_grad_enabled()
        and isinstance(t, float | int)
        and t > 0
        and isinstance(x, Tensor)
        and x.dtype == rows.dtype
        and x.itemsize >= 4
        and x.device == rows.device
        and x.shape[-1:] == rows.shape[1:]
    )


def lowest_value(branches: Branches, x: Tensor, t: float, width: int) -> Tensor:
    """The minimum [...] at x [..., n]. On few points this is twice as fast as evaluating the winner again."""
    points = x.reshape(-1, x.shape[-1])
    return map_chunks(lambda x: branches(x, t).amin(1), points, width=width).view(x.shape[:-1])


def add_product(values: Tensor, t: float | Tensor, rates: Tensor) -> Tensor:
    """values + t * rates, in one operation."""
    return torch.addcmul(values, t, rates) if isinstance(t, Tensor) else torch.add(values, rates, alpha=t)


def check_branches(**tensors: Tensor) -> None:
    """Raise unless the tensors are ([m, n, n],) [m, n] and [m], in that order, with one dtype and device."""
    first = next(iter(tensors.values()))
    for rank, (name, tensor) in zip(range(len(tensors), 0, -1), tensors.items(), strict=True):
        check_floating(tensor, name)
        if (
            tensor.ndim != rank
            or tensor.numel() == 0
            or tensor.shape != (len(first), *first.shape[-1:] * (rank - 1))
        ):
            wanted = ", ".join(["m", "n", "n"][:rank])
            shapes = ", ".join(f"{key} {list(getattr(a, 'shape', ()))}" for key, a in tensors.items())
            raise ValueError(
                f"{name} must have shape [{wanted}] with m, n >= 1, but the shapes are {shapes}."
            )
        if (tensor.dtype, tensor.device) != (first.dtype, first.device):
            raise ValueError(
                f"{name} must be {first.dtype} on {first.device} like the others, but is {tensor.dtype} on "
                f"{tensor.device}. Convert it with .to()."
            )
