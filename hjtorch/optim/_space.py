"""Lists of tensors seen as flat vectors: the trainable parameters, and the outputs of a model."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from hjtorch._torch_private import copy_all
from hjtorch.optim._graph import Tensors

Operator = Callable[[Tensor], Tensor]
State = dict[str, Any]
Preconditioner = Callable[[list[Tensor]], Sequence[Tensor]]


def wide(tensor: Tensor) -> Tensor:
    """The tensor in float64. Apple's MPS lacks that dtype, so its tensors go to the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Vectors:
    """Converts between lists shaped like `examples` and real flat vectors of at least float32."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        self.examples = examples
        self.shapes = [(*x.shape, 2) if x.is_complex() else tuple(x.shape) for x in examples]
        self.sizes = [x.numel() * (1 + x.is_complex()) for x in examples]
        self.size = sum(self.sizes)
        self.dtypes = {x.dtype.to_real() for x in examples}
        self.dtype = reduce(torch.promote_types, self.dtypes, torch.float32)
        self.device = examples[0].device
        self.uniform = all(x.dtype == self.dtype and x.device == self.device for x in examples)

    @property
    def epsilon(self) -> float:
        """The machine precision of the coarsest tensor."""
        return max(torch.finfo(dtype).eps for dtype in self.dtypes)

    def join(self, tensors: Tensors) -> Tensor:
        """A new flat vector, in which None counts as zeros."""
        pairs = zip(self.examples, tensors, strict=True)
        parts = [_real(x.new_zeros(x.shape) if t is None else t).flatten() for x, t in pairs]
        return torch.cat(parts if self.uniform else [t.to(self.device, self.dtype) for t in parts])

    def views(self, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector, one for each tensor."""
        parts = zip(vector.split_with_sizes(self.sizes), self.shapes, strict=True)
        return [v if len(shape) == 1 else v.view(shape) for v, shape in parts]

    def split(self, vector: Tensor) -> list[Tensor]:
        """The inverse of `join`: each tensor in its own dtype and on its own device."""
        views = self.views(vector.to(self.device, self.dtype))
        if self.uniform:
            return views
        pairs = zip(views, self.examples, strict=True)
        return [(torch.complex(*v.unbind(-1)) if x.is_complex() else v).to(x) for v, x in pairs]

    def spread(self, values: Sequence[float]) -> Tensor | float:
        """One value for each tensor, as a factor for flat vectors."""
        if len(set(values)) == 1:
            return values[0]
        pairs = zip(self.sizes, values, strict=True)
        return torch.cat([torch.full((n,), x, dtype=self.dtype, device=self.device) for n, x in pairs])

    def random(self, seed: int) -> Tensor:
        """A standard normal vector that leaves the user's random state alone."""
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(self.size, generator=generator, dtype=self.dtype, device=self.device)


class Space(Vectors):
    """The parameters that a step trains. If there are none, `params` is empty and the rest means nothing."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        pairs = [(p, g) for g in groups if g["lr"] > 0 for p in g["params"] if p.requires_grad and p.numel()]
        self.params: list[Tensor] = [p for p, _ in pairs]
        self.groups = [group for _, group in pairs]
        self.data = [p.data for p in self.params]
        super().__init__(self.data or [p for group in groups for p in group["params"]])

    def adopt(self, state: State) -> State:
        """A parameter's state in this space's dtype and device, which differ after `model.to()` or a load."""
        sample = state.get("momentum", state.get("last_step"))
        if sample is None or (sample.dtype == self.dtype and sample.device == self.device):
            return state
        return {k: v.to(self.device, self.dtype) if isinstance(v, Tensor) else v for k, v in state.items()}

    def option(self, name: str) -> list[float]:
        """Each parameter's value of a group option."""
        return [float(group[name]) for group in self.groups]

    @cached_property
    def _infinite(self) -> Tensor | None:
        """The parameters, if some are infinite, like an ignored neuron's offset. Those stay as they are."""
        vector = self.join(self.data)
        return vector if vector.isinf().any() else None

    def read(self) -> Tensor:
        vector = self.join(self.data)
        return vector if self._infinite is None else vector.masked_fill_(self._infinite.isinf(), 0)

    def write(self, vector: Tensor) -> None:
        """Set the parameters unseen by autograd, so a graph stays usable once its values are written back."""
        if self._infinite is not None:
            vector = self._infinite.where(self._infinite.isinf(), vector)
        copy_all(self.data, self.split(vector))

    def operator(self, preconditioner: Preconditioner) -> Operator:
        """A user's preconditioner, acting on flat vectors."""

        def apply(vector: Tensor) -> Tensor:
            result = preconditioner(self.split(vector.clone()))
            if (shapes := [tuple(t.shape) for t in result]) != self.shapes:
                raise ValueError(
                    "preconditioner must return one tensor for each trainable parameter, shaped "
                    f"{self.shapes}; got {shapes}. Return a list like the one it receives."
                )
            image = self.join(result)
            if image @ vector < 0:
                raise ValueError("preconditioner must be positive definite, but it gave vᵀM⁻¹v < 0.")
            return image

        return apply
