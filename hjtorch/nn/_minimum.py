"""What the min-plus nets share: the search for the lowest branch, and the checks on their branches."""

from collections.abc import Callable

import torch
from torch import Tensor

from hjtorch._inputs.chunks import budget, chunks, map_chunks
from hjtorch._inputs.points import check_floating


@torch.no_grad()
def lowest_branch(values: Callable[[slice, slice], Tensor], x: Tensor, branches: int, width: int) -> Tensor:
    """The index [B] of the lowest of the values [B, branches], which are never stored. Ties go to the first.

    `values(rows, columns)` gives one block, at the cost of `width` numbers an entry. The caller evaluates the
    winner again, so that its derivatives of every order cost no more than those of one branch.
    """
    columns = min(branches, max(1, budget(x) // width))
    winners = []
    for block in chunks(x, columns * width):
        parts = [values(block, slice(first, first + columns)).min(1) for first in range(0, branches, columns)]
        if len(parts) == 1:
            winners.append(parts[0].indices)
            continue
        part = torch.stack([part.values for part in parts], 1).argmin(1, keepdim=True)
        winners.append(
            (part * columns + torch.stack([part.indices for part in parts], 1).gather(1, part))[:, 0]
        )
    return torch.cat(winners)


def only_values(x: Tensor, t: float | Tensor, sites: Tensor) -> bool:
    """Whether a call is valid, has one time, wants no gradient, and fits a point's branches in a chunk."""
    return (
        not torch.is_grad_enabled()
        and isinstance(t, float | int)
        and t > 0
        and isinstance(x, Tensor)
        and x.dtype == sites.dtype
        and x.dtype in (torch.float32, torch.float64)
        and x.device == sites.device
        and x.shape[-1:] == sites.shape[1:]
        and x.numel() > 0
        and sites.numel() <= budget(x)
    )


def lowest_value(values: Callable[[Tensor], Tensor], x: Tensor, branches: int) -> Tensor:
    """The minimum [...] for x [..., n] of `values`, which maps [B, 1, n] to [B, branches].

    Where `only_values` holds, this spares the search for an index and the winner's second evaluation.
    """
    points = x.reshape(-1, 1, x.shape[-1])
    return map_chunks(lambda part: values(part).amin(1), points, width=branches * x.shape[-1]).view(
        x.shape[:-1]
    )


def check_branches(**tensors: Tensor) -> None:
    """Each tensor, in order, must have one axis fewer than the last: [..., m, n], then [m]."""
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
