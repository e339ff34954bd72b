"""The trainable parameters, seen as one vector."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

Operator = Callable[[Tensor], Tensor]
Preconditioner = Callable[[list[Tensor]], Sequence[Tensor]]


class Space:
    """Converts between tensors shaped like the parameters and flat vectors of at least float32."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        pairs = [(p, g) for g in groups for p in g["params"] if p.requires_grad and p.numel()]
        self.params: list[Tensor] = [p for p, _ in pairs]
        self.groups = [group for _, group in pairs]
        self.sizes = [p.numel() for p in self.params]
        self.size = sum(self.sizes)
        self.dtype = reduce(torch.promote_types, {p.dtype for p in self.params}, torch.float32)
        self.device = self.params[0].device if pairs else torch.device("cpu")
        self.uniform = all(p.dtype == self.dtype and p.device == self.device for p in self.params)

    def option(self, name: str) -> list[float]:
        """Each parameter's value of a group option."""
        return [float(group[name]) for group in self.groups]

    def spread(self, values: Sequence[float]) -> Tensor | float:
        """One value a parameter, as a factor for flat vectors."""
        if len(set(values)) == 1:
            return values[0]
        like = {"dtype": self.dtype, "device": self.device}
        return torch.cat([torch.full((n,), x, **like) for n, x in zip(self.sizes, values, strict=True)])

    def join(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """A new flat vector, in which None counts as zeros."""
        parts = [
            (torch.zeros_like(p) if t is None else t.to_dense() if t.is_sparse else t).reshape(-1)
            for p, t in zip(self.params, tensors, strict=True)
        ]
        return torch.cat(parts if self.uniform else [t.to(self.device, self.dtype) for t in parts])

    def views(self, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector, shaped like the parameters."""
        return [
            v.view(p.shape) for v, p in zip(vector.split_with_sizes(self.sizes), self.params, strict=True)
        ]

    def split(self, vector: Tensor) -> list[Tensor]:
        """Like `views`, in each parameter's own dtype and on its device."""
        views = self.views(vector)
        return views if self.uniform else [v.to(p) for v, p in zip(views, self.params, strict=True)]

    def read(self) -> Tensor:
        return self.join(self.params)

    def write(self, vector: Tensor) -> None:
        torch._foreach_copy_(self.params, self.views(vector))

    def operator(self, preconditioner: Preconditioner) -> Operator:
        """A user's preconditioner, acting on flat vectors."""

        def apply(vector: Tensor) -> Tensor:
            result = preconditioner(self.split(vector.clone()))
            shapes = [tuple(t.shape) for t in result]
            if shapes != (expected := [tuple(p.shape) for p in self.params]):
                raise ValueError(
                    f"preconditioner must return one tensor for each trainable parameter, shaped {expected}; "
                    f"got {shapes}. Return a list like the one it receives."
                )
            return self.join(result)

        return apply
