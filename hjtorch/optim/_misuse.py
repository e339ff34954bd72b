"""Refusing training code under which a step would minimise something other than what its author meant."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from hjtorch.optim._closure import EXAMPLE, Evaluation
from hjtorch.optim._graph import Tensors, attempt, edge_of, leaf_of, pull_back, trained_inputs, walk
from hjtorch.optim._space import Space


def check_result(evaluation: Evaluation) -> None:
    if not evaluation.loss.requires_grad:
        raise ValueError(
            "closure returned a loss that does not depend on the parameters; "
            f"remove any detach(), item() or no_grad() on its way:{EXAMPLE}"
        )


def _metadata(node: Any) -> dict:
    return node.metadata  # Node's type stub calls it a method.


def has_custom_backward(loss: Tensor, trusting: bool = False) -> bool:
    """With `trusting`, our own log-sum-exp does not count: it hides nothing and has every derivative."""
    nodes = (node for node, _ in walk([edge_of(loss)]) if isinstance(node, BackwardCFunction))
    return any(not (trusting and hasattr(node, "saved_layer")) for node in nodes)


class Inspection:
    """The checks that are made once for each closure. They need two evaluations, one after the other."""

    def __init__(self, space: Space) -> None:
        self.space, self.mark = space, object()

    def first(self, evaluation: Evaluation) -> None:
        loss, outputs = evaluation
        edges = set(walk([edge_of(loss)]))
        if unused := [i for i, z in enumerate(outputs) if not z.requires_grad or edge_of(z) not in edges]:
            raise ValueError(
                f"closure returned outputs that the loss was not computed from (positions {unused}). "
                "Return the very tensors that the loss function received, not a copy, a view or a second "
                f"pass:{EXAMPLE}"
            )
        if has_custom_backward(loss, trusting=True):
            self._check_hidden_parameters(loss, [leaf_of(node) for node, _ in edges])
        for node, inputs in trained_inputs([edge_of(loss)], self.space.params).items():
            if inputs:
                _metadata(node)["hjtorch"] = self.mark

    def renew_views(self) -> None:
        """A view of a parameter follows its value, wherever it was made. This gives such views new nodes."""
        torch.autograd.graph.increment_version(self.space.params)

    def second(self, evaluation: Evaluation) -> None:
        if any(_metadata(node).get("hjtorch") is self.mark for node, _ in walk([edge_of(evaluation.loss)])):
            raise ValueError(
                "closure uses a tensor that was computed from the parameters before the step, so it would "
                f"not change when they do. Compute everything inside the closure:{EXAMPLE}"
            )

    def _check_hidden_parameters(self, loss: Tensor, leaves: Tensors) -> None:
        """A reentrant checkpoint hides its parameters from the graph, and writes their `.grad` by itself."""
        params = self.space.params
        saved = {leaf: leaf.grad for leaf in (*params, *leaves) if leaf is not None}
        try:
            for leaf in saved:
                leaf.grad = None
            loss.backward(retain_graph=True)
            whole = self.space.join([p.grad for p in params])
        finally:
            for leaf, gradient in saved.items():
                leaf.grad = gradient
        gradients = attempt(lambda: pull_back([loss], params, [torch.ones_like(loss)]))
        if gradients is None or _differ(
            self.space.views(whole), self.space.views(self.space.join(gradients))
        ):
            raise ValueError(
                "closure hides parameters from torch.autograd.grad, as a reentrant checkpoint does, so they "
                "would not be trained. Write: checkpoint(block, x, use_reentrant=False)"
            )


def _differ(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    """Whether two gradients differ by more than the order of a GPU's additions can explain."""
    largest = max(a.abs().max() for a in these)
    pairs = zip(these, those, strict=True)
    return any((a - b).abs().max() > 0.05 * a.abs().max() + 1e-5 * largest * b.any() for a, b in pairs)


class OutsideGradients:
    """Notices `backward()` calls between steps, whose gradients a step would drop.

    Gradients that another optimiser has left behind do not change, and a single call may be for a diagnosis.
    The check ends for good once the gradients turn out to be the closure's own, or another optimiser's.
    """

    def __init__(self) -> None:
        self.earlier: Tensor | None = None
        self.watch: RemovableHandle | None = None  # for other optimisers' steps, once gradients have changed
        self.harmless = False

    def check(self, space: Space, own: Tensor) -> None:
        """`own` is the gradient of this step's closures."""
        watch, earlier, self.watch, self.earlier = self.watch, self.earlier, None, None
        if watch:
            watch.remove()
        if self.harmless or all(p.grad is None for p in space.params):
            return
        self.earlier = found = space.join([p.grad for p in space.params]).nan_to_num_()
        comparable = earlier is not None and earlier.shape == found.shape
        added = found - earlier.to(found) if earlier is not None and comparable else found
        if not (found.any() and added.any()):
            return
        self.harmless = any((x - own).abs().max() < 1e-3 * own.abs().max() for x in (found, added))
        if self.harmless:
            return
        if watch:
            raise RuntimeError(
                "backward() was called outside the closure before this step and the last, but HessianFree "
                "does not read .grad. To add up losses, write: optimizer.step([closure_1, closure_2]). In "
                "Lightning, leave accumulate_grad_batches at 1. If those gradients are not meant for this "
                "optimiser, call optimizer.zero_grad() before the step."
            )
        self.watch = register_optimizer_step_pre_hook(self._note_step)

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.harmless |= not isinstance(getattr(optimizer, "_outside", None), OutsideGradients)
