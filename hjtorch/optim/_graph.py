"""Reading a loss's autograd graph: where its outputs are, and what bypasses them."""

from collections.abc import Callable, Iterator

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from hjtorch.optim._closure import EXAMPLE, Evaluation

Edge = tuple[Node, int]  # a node, and which of its results

# Nodes that combine the terms of a loss, and nodes that are convex losses of their input.
_COMBINE = ("Add", "Sub", "Mul", "Div", "Neg", "Sum", "Mean", "NllLoss", "NllLoss2D", "View", "Stack", "Cat")
COMBINE = {f"{name}Backward{i}" for name in (*_COMBINE, "Squeeze", "ToCopy", "Clone") for i in (0, 1)}
_CONVEX = ("MseLoss", "HuberLoss", "SmoothL1Loss", "LogSoftmax", "BinaryCrossEntropyWithLogits")
CONVEX = {f"{name}Backward0" for name in _CONVEX}


def _edge(tensor: Tensor) -> Edge:
    node = tensor.grad_fn
    return get_gradient_edge(tensor)[:2] if node is None else (node, tensor.output_nr)


def _walk(loss: Tensor, enter: Callable[[Edge], bool]) -> Iterator[Edge]:
    """Each edge that can be reached from the loss through edges that satisfy `enter`."""
    pending, seen = [_edge(loss)], set()
    while pending:
        edge = pending.pop()
        if edge not in seen:
            seen.add(edge)
            yield edge
            if enter(edge):
                pending += [(node, i) for node, i in edge[0].next_functions if node is not None]


def has_custom_backward(loss: Tensor) -> bool:
    return any(isinstance(node, BackwardCFunction) for node, _ in _walk(loss, lambda edge: True))


def suits_reverse_products(loss: Tensor) -> bool:
    """False where a second backward pass is dear: for a convolution it computes three terms and uses one."""
    nodes = (node for node, _ in _walk(loss, lambda edge: True))
    return not any(isinstance(node, BackwardCFunction) or "Convolution" in node.name() for node in nodes)


def _inputs_of_convex_losses(loss: Tensor) -> list[Edge]:
    """The arguments of the squares, cross-entropies and the like that the loss is made of."""

    def combines(edge: Edge) -> bool:
        name = edge[0].name()
        if name.startswith(("Mul", "Div")):  # only by a constant
            return name in COMBINE and sum(node is not None for node, _ in edge[0].next_functions) == 1
        return name in COMBINE

    found: list[Edge] = []
    for node, _ in _walk(loss, combines):
        square = node.name() == "PowBackward0" and node._saved_exponent == 2  # type: ignore[attr-defined]
        if square or node.name() in CONVEX:
            found += [(n, i) for n, i in node.next_functions if n is not None and not hasattr(n, "variable")]
    return list(dict.fromkeys(found))


def cut(evaluation: Evaluation, params: list[Tensor], find: bool) -> tuple[list[GradientEdge], list[int]]:
    """Where the graph is cut into model and loss, and which parameters reach the loss past the cuts.

    The cuts are the closure's outputs. If it gave none and `find` is set, they are looked for in the graph.
    """
    loss, outputs = evaluation
    if not loss.requires_grad:
        raise ValueError(
            "closure returned a loss that does not depend on the parameters; "
            f"remove any detach(), item() or no_grad() on its way:{EXAMPLE}"
        )
    cuts = [_edge(z) for z in outputs if z.requires_grad]
    if find and not outputs:
        cuts = _inputs_of_convex_losses(loss)
    if not cuts and not outputs:
        return [], list(range(len(params)))
    stops = set(cuts)
    reached = set(_walk(loss, lambda edge: edge not in stops))
    if unused := [i for i, z in enumerate(outputs) if not z.requires_grad or _edge(z) not in reached]:
        raise ValueError(
            f"closure returned outputs that the loss was not computed from (positions {unused}). Return the "
            f"very tensors that the loss function received, not a copy, a view or a second pass:{EXAMPLE}"
        )
    leaves = {id(getattr(node, "variable", None)) for node, _ in reached - stops}
    return [GradientEdge(*edge) for edge in cuts], [i for i, p in enumerate(params) if id(p) in leaves]
