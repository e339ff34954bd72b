"""Walking an autograd graph, and differentiating between places in it."""

import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from hjtorch._torch_private import run_backward

T = TypeVar("T")
Edge = tuple[Node, int]  # a tensor in the graph: the node that made it, and which of its results it is
Tensors = Sequence[Tensor | None]  # None stands for zeros
Places = Sequence[Tensor | Edge | None]


def edge_of(tensor: Tensor) -> Edge:
    node = tensor.grad_fn
    return get_gradient_edge(tensor)[:2] if node is None else (node, tensor.output_nr)


def leaf_of(node: Node | None) -> Tensor | None:
    """The tensor whose gradient this node accumulates, if it does that."""
    return getattr(node, "variable", None)


def walk(roots: Sequence[Edge], stops: Container[int | Edge] = ()) -> Iterator[Edge]:
    """Each edge that the roots were computed from, in an order that depends only on the graph's structure.

    The walk does not pass through `stops`, which are edges or their positions in that order.
    """
    pending, seen = list(roots), set[Edge]()
    while pending:
        edge = pending.pop()
        if edge not in seen:
            if len(seen) not in stops and edge not in stops:
                for below in edge[0].next_functions:
                    if below[0] is not None:
                        pending.append(below)  # type: ignore[arg-type]
            seen.add(edge)
            yield edge


def trained_inputs(roots: Sequence[Edge], params: Sequence[Tensor]) -> dict[Node, dict[int, Edge]]:
    """For each node between the parameters and the roots, its inputs that depend on a parameter, by slot.

    A node comes after its inputs, and the nodes of the parameters themselves have no inputs.
    """
    trained, found = {id(p) for p in params}, dict[Node, dict[int, Edge]]()
    pending, entered = [(node, False) for node, _ in roots], set[Node]()
    while pending:
        node, inputs_done = pending.pop()
        if inputs_done:
            edges: Any = node.next_functions
            inputs = {slot: edge for slot, edge in enumerate(edges) if edge[0] in found}
            if inputs or id(leaf_of(node)) in trained:
                found[node] = inputs
        elif node not in entered:
            entered.add(node)
            pending.append((node, True))
            pending += [(below, False) for below, _ in node.next_functions if below is not None]
    return found


def pull_back(ys: Places, xs: Places, weights: Tensors, *, graph: bool = False, keep: bool = True) -> Tensors:
    """Σ weightᵀ ∂y/∂x for each x. With `graph` the result has one, and with `keep` the ys keep theirs."""
    roots, seeds = list[Any](), list[Tensor]()
    for y, weight in zip(ys, weights, strict=True):
        if weight is not None and y is not None and (isinstance(y, tuple) or y.requires_grad):
            roots.append(GradientEdge(*y) if isinstance(y, tuple) else y)
            seeds.append(weight)
    if not roots or not xs:
        return [None] * len(xs)
    inputs = tuple([GradientEdge(*x) if isinstance(x, tuple) else x for x in xs])
    return run_backward(tuple(roots), tuple(seeds), keep, graph, inputs, True, False)


def gradients_of(loss: Tensor, params: Sequence[Tensor]) -> Tensors:
    """The gradient of a loss whose graph is not needed again."""
    return pull_back([loss], params, [torch.ones_like(loss)], keep=False)


def summarise_gradients(
    root: Edge, edges: Sequence[Edge], seed: Tensor, summary: Callable[[Tensor], T]
) -> dict[Edge, T]:
    """summary(gradient) at each edge that a backward pass reaches on its way to the leaves among `edges`.

    Keeping the gradients themselves would take as much memory as the graph.
    """
    found: dict[Edge, T] = {}

    def note(edge: Edge, gradients: Tensors) -> None:
        if (gradient := gradients[edge[1]]) is not None:
            found[edge] = summary(gradient)

    leaves = [edge for edge in edges if leaf_of(edge[0]) is not None]
    with ExitStack() as stack:
        for edge in set(edges).difference(leaves):
            stack.enter_context(edge[0].register_prehook(partial(note, edge)))
        for leaf, gradient in zip(leaves, pull_back([root], leaves, [seed]), strict=True):
            note(leaf, [gradient])
    return found


def attempt(differentiate: Callable[[], T]) -> T | None:
    """None if an operation lacks a rule that this needs. Any other error recurs in what is tried next."""
    try:
        return differentiate()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return None


def pull_back_recording(ys: Places, xs: Places, weights: Tensors) -> tuple[Tensors, bool]:
    """`pull_back` with a graph if the backward pass can be recorded, and whether it could."""
    recorded = attempt(lambda: pull_back(ys, xs, weights, graph=True))
    return (pull_back(ys, xs, weights), False) if recorded is None else (recorded, True)


def independent(edges: Sequence[Edge]) -> ExitStack:
    """While this is open, no gradient flows on from these edges, so that derivatives by them are partial."""
    stack = ExitStack()
    for node, position in edges:

        def block(grads: tuple, i: int = position) -> tuple:
            return (*grads[:i], None, *grads[i + 1 :])

        stack.enter_context(node.register_prehook(block))
    return stack


def map_rows(function: Callable[[Tensor], Tensor], rows: Tensor, chunk: int) -> Tensor:
    """The stack of `function(row)`, for a function that runs backward passes on `chunk` rows at once."""
    if min(len(rows), chunk) > 3:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # where vmap has to loop
            mapped = torch.vmap(function, chunk_size=chunk if chunk < len(rows) else None)
            if (stack := attempt(lambda: mapped(rows))) is not None:
                return stack
    return torch.stack([function(row) for row in rows])
