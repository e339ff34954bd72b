"""Finding the places where a graph applies a weight to a batch.

A backward pass sums a weight's gradient over the batch. Just before that sum, each row of the batch has its
own gradient: for y = x W it is the outer product of the row's x and the row's ∂/∂y. These places are the
weight's *uses*. A graph that differentiates a network by its inputs uses each weight several times.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from hjtorch._torch_private import factor_slots, saved_factor, unsummed_gradient
from hjtorch.optim._graph import Edge, independent, leaf_of, pull_back, summarise_gradients, trained_inputs
from hjtorch.optim._space import Space, Vectors


class Use(NamedTuple):
    """One use of a weight. It holds no part of the graph, so it serves every graph of the same structure."""

    result: int  # the position of the operation's result in the walk of the graph
    slot: int | None  # which input the weight is; None if the result is itself a weight
    columns: Tensor  # [p, q]: the Jacobian's column for each entry of a row's gradient
    batch_axes: tuple[int, ...] | None  # of an elementwise operation; None for a factor of a matrix product
    transposed: bool = False
    start: int | None = None  # the first of `columns`, if they are consecutive
    batch: int = 0  # the number of rows
    on_data: bool = False  # whether the rows depend on no parameter
    biases: Tensor | None = None  # [results, 1]: for a first layer's weight, the columns of its bias

    def rows(self, edges: list[Edge], gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        """From the result's gradient: the part of each row's gradient that depends on it, and the other part.

        Row b has the gradient own[b] ⊗ other[b], laid out like `columns` or, if `transposed`, its transpose.
        """
        node = edges[self.result][0]
        if self.batch_axes is not None:
            own = _elementwise_gradient(node, self.slot, gradient)
            own = own.movedim(self.batch_axes, tuple(range(len(self.batch_axes))))
            return own.reshape(-1, self.columns.numel()), None
        assert self.slot is not None
        return product_rows(node, self.slot, gradient), product_rows(node, self.slot)


def product_rows(node: Node, slot: int, gradient: Tensor | None = None) -> Tensor:
    """For a matrix product with a weight in `slot`: the rows of its result's gradient, or of its input."""
    left, right = factor_slots(node)
    x = saved_factor(node, left if slot == right else right).detach() if gradient is None else gradient
    x = x[:, None] if x.dim() == 1 else x
    return (x.mT if slot == left else x).flatten(end_dim=-2)


def _elementwise_gradient(node: Node, slot: int | None, gradient: Tensor) -> Tensor:
    return gradient if slot is None or factor_slots(node) else unsummed_gradient(node, slot, gradient)


class Uses:
    """The uses that one block of residuals depends on.

    Attributes:
        found: the uses.
        derived: tensors that the whole batch shares but that are computed from parameters, such as a
            normalised weight, each as its position and an example. Their columns follow the parameters'.
        unsupported: the parameters that reach an operation whose rows cannot be told apart.
    """

    def __init__(
        self, edges: list[Edge], root: Edge, block: Vectors, space: Space, trained: list[int]
    ) -> None:
        self.found: list[Use] = []
        self.derived: list[tuple[int, Tensor]] = []
        self.unsupported: set[int] = set()
        self.width = space.size
        below = trained_inputs([root], [space.params[i] for i in trained])
        if not below:
            return
        position, index = {edge: i for i, edge in enumerate(edges)}, {id(space.params[i]): i for i in trained}
        order = {node: i for i, node in enumerate(below)}
        inner = [edge for edge in edges if edge[0] in below]
        inner.sort(key=lambda edge: order[edge[0]])
        gradients = summarise_gradients(root, inner, block.split(block.random(0))[0], _zeros_like)
        common = _reached_by_all(root, block, inner)
        numbered = space.views(torch.arange(space.size, device=space.device))
        columns: dict[Edge, Tensor] = {}  # of each tensor that the batch shares, shaped like it
        sources: dict[Edge, set[int]] = {}  # the parameters that it is computed from
        for edge in inner:
            node, gradient = edge[0], gradients.get(edge)
            if gradient is None:
                continue
            if not below[node]:
                i = index[id(leaf_of(node))]
                columns[edge], sources[edge] = numbered[i].to(gradient.device), {i}
                continue
            inputs = {slot: e for slot, e in below[node].items() if e in gradients}
            shared = {slot: e for slot, e in inputs.items() if e in columns}
            if inputs and len(shared) == len(inputs):
                sources[edge] = set().union(*(sources[e] for e in shared.values()))
                known = {e: columns[e] for e in shared.values()}
                small = not factor_slots(node) and gradient.numel() <= sum(
                    len(c.unique()) for c in known.values()
                )
                if (copied := _copied_columns(edge, gradient, known)) is not None:
                    columns[edge] = copied
                elif (small or edge in common) and not gradient.is_complex():
                    self.derived.append((position[edge], torch.zeros_like(gradient)))
                    start, self.width = self.width, self.width + gradient.numel()
                    columns[edge] = torch.arange(start, self.width, device=gradient.device).view_as(gradient)
                if edge in columns:
                    continue
            for slot, source in shared.items():
                use = _use(position[edge], node, slot, gradient, columns[source])
                self._add(use and use._replace(on_data=len(shared) == len(inputs)), sources[source])
        if root in columns:
            self._add(Use(position[root], None, columns[root].reshape(-1, 1), (), batch=1), sources[root])

    def _add(self, use: Use | None, sources: set[int]) -> None:
        if use is None:
            self.unsupported |= sources
            return
        consecutive = (use.columns.flatten().diff() == 1).all()
        self.found.append(use._replace(start=int(use.columns[0, 0]) if consecutive else None))


def _zeros_like(gradient: Tensor) -> Tensor:
    """Only a gradient's shape is needed, so one zero stands for all its entries."""
    return gradient if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)


def _reached_by_all(root: Edge, block: Vectors, edges: list[Edge]) -> set[Edge]:
    """The tensors with an entry that each of three small random sets of residuals depends on."""
    common: dict[Edge, Tensor | bool] = dict.fromkeys(edges, True)
    count, weights = max(1, block.size // 128), block.random(1)
    for chosen in weights.argsort()[: 3 * count].tensor_split(3):
        seed = torch.zeros_like(weights).index_copy_(0, chosen, weights[chosen])
        reached = summarise_gradients(root, edges, block.split(seed)[0], lambda g: g.to_dense() != 0)
        masks = {edge: reached.pop(edge) & mask for edge, mask in common.items() if edge in reached}
        common = {edge: mask for edge, mask in masks.items() if mask.any()}
    return set(common)


def _copied_columns(edge: Edge, example: Tensor, inputs: dict[Edge, Tensor]) -> Tensor | None:
    """The result's columns, if the operation only copies entries, as a transpose or a slice does.

    Such an operation's derivative maps the inputs' column numbers c to its own, and likewise any function of
    c.
    """
    if example.dtype not in (torch.float32, torch.float64) or example.is_sparse or factor_slots(edge[0]):
        return None
    seed = torch.zeros_like(example, requires_grad=True)
    try:
        with independent(list(inputs)):
            pulled = pull_back([edge], list(inputs), [seed], graph=True)
        numbers, sines = (
            pull_back(pulled, [seed], [f(c.to(example.dtype) + 1) for c in inputs.values()])[0]
            for f in (torch.clone, torch.sin)
        )
    except RuntimeError:  # It has no second derivative.
        return None
    if numbers is None or sines is None or numbers.min() < 1 or (numbers.sin() - sines).abs().max() > 1e-5:
        return None
    return numbers.long() - 1


def _use(result: int, node: Node, slot: int, gradient: Tensor, columns: Tensor) -> Use | None:
    if gradient.is_complex():
        return None
    if slot in (slots := factor_slots(node)):
        stack = columns[:, None][None] if columns.dim() == 1 else columns.reshape(-1, *columns.shape[-2:])
        if (stack != stack[0]).any():
            return None
        columns = stack[0] if slot == slots[0] else stack[0].T
        transposed = bool(columns[0, -1] > columns[-1, 0]) and min(columns.shape) > 1
        batch = gradient.numel() // len(columns)
        return Use(result, slot, columns.T if transposed else columns, None, transposed, batch=batch)
    try:
        own = _elementwise_gradient(node, slot, gradient)
        columns = columns.expand(own.shape)
    except (TypeError, RuntimeError):  # A custom Function, or an operation with several results.
        return None
    axes = tuple(a for a in range(own.dim()) if (columns == columns.narrow(a, 0, 1)).all())
    columns = columns[tuple(0 if a in axes else slice(None) for a in range(own.dim()))]
    if own.numel() == columns.numel() < gradient.numel() and own.shape != gradient.shape:
        return None  # The operation has summed over the batch by itself, as a convolution does.
    return Use(result, slot, columns.reshape(-1, 1), axes, batch=own.numel() // columns.numel())
