"""Lists of tensors seen as flat vectors: the trainable parameters, and the outputs of a model."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hjtorch._torch_private import copy_all, flatten_all, transforms_active, unflatten_all
from hjtorch.optim._graph import Tensors

Operator = Callable[[Tensor], Tensor]
State = dict[str, Any]
Preconditioner = Callable[[list[Tensor]], Sequence[Tensor]]

_PLAIN = {torch.float32}, {torch.float64}


def wide(tensor: Tensor) -> Tensor:
    """The tensor in float64. Apple's MPS lacks that dtype, so its tensors go to the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Vectors:
    """Converts between lists shaped like `examples` and real flat vectors of at least float32."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        self.examples = examples
        self.shapes = [tuple(x.shape) for x in examples]
        self.dtypes, self.device = {x.dtype for x in examples}, examples[0].device
        self.dtype = examples[0].dtype
        self.uniform = self.dtypes in _PLAIN and len({x.device for x in examples}) == 1
        if not self.uniform:
            self.shapes = [(*x.shape, 2) if x.is_complex() else tuple(x.shape) for x in examples]
            self.dtypes = {dtype.to_real() for dtype in self.dtypes}
            self.dtype = reduce(torch.promote_types, self.dtypes, torch.float32)
        self.sizes = list(map(math.prod, self.shapes))
        self.size = sum(self.sizes)

    @property
    def epsilon(self) -> float:
        """The machine precision of the coarsest tensor."""
        return max(torch.finfo(dtype).eps for dtype in self.dtypes)

    def join(self, tensors: Tensors) -> Tensor:
        """A new flat vector, in which None counts as zeros."""
        parts = [
            x.new_zeros(x.shape) if t is None else t.to_dense() if t.is_sparse else t
            for x, t in zip(self.examples, tensors, strict=True)
        ]
        if not self.uniform:
            parts = [_real(t).to(self.device, self.dtype) for t in parts]
        if len(parts) == 1:
            return parts[0].clone() if parts[0].dim() == 1 else parts[0].flatten().clone()
        return torch.cat([t.flatten() for t in parts]) if transforms_active() else flatten_all(parts)

    def views(self, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector, one for each tensor."""
        if len(self.shapes) == 1:
            return [vector if len(self.shapes[0]) == 1 else vector.view(self.shapes[0])]
        if self.uniform and all(self.sizes) and not transforms_active():
            return list(unflatten_all(vector, self.examples))
        return [v.view(s) for v, s in zip(vector.split_with_sizes(self.sizes), self.shapes, strict=True)]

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


def _trained(groups: list[dict[str, Any]]) -> list[tuple[Tensor, dict[str, Any]]]:
    return [(p, g) for g in groups if g["lr"] > 0 for p in g["params"] if p.requires_grad and p.numel()]


class Space(Vectors):
    """The parameters that a step trains. If there are none, `params` is empty and the rest means nothing.

    Attributes:
        joined: by a key of the parameters' states, the flat vector last stored there and its views.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        pairs = _trained(groups)
        self.params: list[Tensor] = [p for p, _ in pairs]
        self.groups = [group for _, group in pairs]
        self.data = [p.data for p in self.params]
        super().__init__(self.data or [p for group in groups for p in group["params"]])
        contiguous = self.uniform and all(x.is_contiguous() for x in self.data)
        self._flat = [x.view(-1) for x in self.data] if contiguous else None
        self._infinite: Tensor | None = None  # the parameters at the step's start, if some are infinite
        self.joined: dict[str, tuple[Tensor, list[Tensor]]] = {}

    def describes(self, groups: list[dict[str, Any]]) -> bool:
        """Whether the same parameters are still trained, in the same memory, so that this can serve again."""
        pairs = _trained(groups)
        return 0 < len(pairs) == len(self.params) and all(
            p is q and g is h and p.is_set_to(x)
            for (p, g), q, h, x in zip(pairs, self.params, self.groups, self.data, strict=True)
        )

    def adopt(self, state: State) -> State:
        """A parameter's state in this space's dtype and device, which differ after `model.to()` or a load."""
        sample = state.get("momentum", state.get("last_step"))
        if sample is None or (sample.dtype == self.dtype and sample.device == self.device):
            return state
        return {k: v.to(self.device, self.dtype) if isinstance(v, Tensor) else v for k, v in state.items()}

    def option(self, name: str) -> list[float]:
        """Each parameter's value of a group option."""
        return [float(group[name]) for group in self.groups]

    def start(self) -> Tensor:
        """A step's first `read`. An infinite parameter, like an ignored neuron's offset, stays as it is."""
        self._infinite = None
        vector = self.read()
        if math.isfinite(vector.sum().item()) or not vector.isinf().any():
            return vector
        self._infinite = vector
        return self.read()

    def read(self) -> Tensor:
        vector = torch.cat(self._flat) if self._flat else self.join(self.data)
        return vector if self._infinite is None else vector.masked_fill_(self._infinite.isinf(), 0)

    def write(self, vector: Tensor) -> None:
        """Set the parameters unseen by autograd, so a graph stays usable once its values are written back."""
        if self._infinite is not None:
            vector = self._infinite.where(self._infinite.isinf(), vector)
        if self._flat:
            torch.split_with_sizes_copy(vector.to(self.device, self.dtype), self.sizes, out=self._flat)
        else:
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
