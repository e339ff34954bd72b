"""The trainable parameters, seen as one vector."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

Operator = Callable[[Tensor], Tensor]
State = dict[str, Any]
Preconditioner = Callable[[list[Tensor]], Sequence[Tensor]]


class Space:
    """Converts between tensors shaped like the parameters and flat vectors of at least float32."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        pairs = [(p, g) for g in groups if g["lr"] > 0 for p in g["params"] if p.requires_grad and p.numel()]
        self.params: list[Tensor] = [p for p, _ in pairs]
        self.groups = [group for _, group in pairs]
        self.data = [p.data for p in self.params]
        self.shapes = [p.shape for p in self.params]
        self.sizes = [p.numel() for p in self.params]
        self.size = sum(self.sizes)
        self.dtype = reduce(torch.promote_types, {p.dtype for p in self.params}, torch.float32)
        self.device = (self.params or [p for group in groups for p in group["params"]])[0].device
        self.uniform = all(p.dtype == self.dtype and p.device == self.device for p in self.params)

    def epsilon(self) -> float:
        """The machine precision of the coarsest parameter."""
        return max(torch.finfo(dtype).eps for dtype in {p.dtype for p in self.params})

    def adopt(self, state: State) -> State:
        """A parameter's state in this space's dtype and device, which differ after `model.to()` or a load."""
        sample = state.get("momentum", state.get("last_step"))
        if sample is None or (sample.dtype == self.dtype and sample.device == self.device):
            return state
        return {k: v.to(self.device, self.dtype) if isinstance(v, Tensor) else v for k, v in state.items()}

    def option(self, name: str) -> list[float]:
        """Each parameter's value of a group option."""
        return [float(group[name]) for group in self.groups]

    def spread(self, values: Sequence[float]) -> Tensor | float:
        """One value a parameter, as a factor for flat vectors."""
        if len(set(values)) == 1:
            return values[0]
        return torch.cat(
            [
                torch.full((n,), x, dtype=self.dtype, device=self.device)
                for n, x in zip(self.sizes, values, strict=True)
            ]
        )

    def join(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """A new flat vector, in which None counts as zeros."""
        parts = [
            (torch.zeros_like(p) if t is None else t.to_dense() if t.is_sparse else t).flatten()
            for p, t in zip(self.params, tensors, strict=True)
        ]
        return torch.cat(parts if self.uniform else [t.to(self.device, self.dtype) for t in parts])

    def views(self, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector, shaped like the parameters."""
        parts = zip(vector.split_with_sizes(self.sizes), self.shapes, strict=True)
        return [v if len(shape) == 1 else v.view(shape) for v, shape in parts]

    def split(self, vector: Tensor) -> list[Tensor]:
        """Like `views`, in each parameter's own dtype and on its device."""
        views = self.views(vector)
        return views if self.uniform else [v.to(p) for v, p in zip(views, self.params, strict=True)]

    def read(self) -> Tensor:
        return self.join(self.params)

    def write(self, vector: Tensor) -> None:
        """Set the parameters unseen by autograd, so a graph stays usable once its values are written back."""
        torch._foreach_copy_(self.data, self.split(vector))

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
            image = self.join(result)
            if image @ vector < 0:
                raise ValueError("preconditioner must be positive definite, but it gave vᵀM⁻¹v < 0.")
            return image

        return apply
