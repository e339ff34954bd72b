"""The objective of one step, averaged over the ranks, and the choice of how to differentiate it.

Products take the first mode that the model supports: forward (for vᵀG v with given outputs), then reverse
over reverse, then central differences. An operation with no rule either raises or silently returns zeros,
so a mode is checked against the gradient when it is first used.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from hjtorch.optim._closure import Closure, Evaluation, Evaluator, Habits, kind
from hjtorch.optim._curvature import Linearisation, forward_quadratic, inner, pull_back
from hjtorch.optim._graph import cut, has_custom_backward, suits_reverse_products
from hjtorch.optim._ranks import Ranks
from hjtorch.optim._space import Space

_NO_RULE = re.compile(
    "forward.(mode|AD)|jvp|not implemented|double.backward|differentiate twice|derivative|sparse",
    re.IGNORECASE,
)
_OUTSIDE = re.compile("to satisfy the constraint|to be within the support")  # says torch.distributions


def _close(a: Tensor | None, b: Tensor) -> bool:
    return not abs((0.0 if a is None else a.item()) - b.item()) > 0.02 * abs(b.item())


class Problem:
    """The loss, its gradient and its curvature at the parameters' current values, on flat vectors."""

    def __init__(
        self, closure: Closure, curvature_closure: Closure | None, space: Space, ranks: Ranks, habits: Habits
    ) -> None:
        self.closure = closure
        self.curvature_closure = closure if curvature_closure is None else curvature_closure
        self.one_closure = self.curvature_closure is closure
        self.space, self.ranks, self.modes = space, ranks, habits.modes
        self.evaluate = Evaluator(space, habits)
        self.linearisation: Linearisation | None = None
        self.curvature: Literal["hessian", "gauss-newton"] | None = None
        self.find_outputs = self.differences = False
        self.products = 0

    def start(self, need: Literal["products", "quadratic"] | None) -> tuple[Tensor, Tensor, list[bool]]:
        """The loss, the gradient, and which parameters have one."""
        space = self.space
        used: list[bool] = []

        def compute() -> Tensor:
            evaluation = self.evaluate(self.closure)
            self.loss = evaluation.loss.detach()
            self.given_outputs = bool(evaluation.outputs)
            undecided = self.one_closure and need == "quadratic" and self._key("forward") not in self.modes
            if undecided and evaluation.loss.requires_grad and suits_reverse_products(evaluation.loss):
                self.modes[self._key("forward")] = False  # reusing this graph is cheaper
            if self.one_closure and need and (need == "products" or not self._suits("forward")):
                gradients = self._linearise(evaluation).gradients
            else:
                cut(evaluation, space.params, find=False)  # for its checks
                gradients = torch.autograd.grad(evaluation.loss, space.params, allow_unused=True)
            used.extend(g is not None for g in gradients)
            if not any(used) and self.ranks.group is None:
                raise ValueError(
                    "closure's loss depends on none of the parameters being trained. "
                    "Build HessianFree from the parameters of the model that the closure calls."
                )
            vector = space.join(gradients)
            if self.ranks.group is None:
                return vector
            return torch.cat([vector, self.loss.to(vector)[None], vector.new_tensor(used)])

        vector = self.ranks.mean(compute, space.size + 1 + len(space.params))
        if self.ranks.group is None:
            return self.loss.to(vector), vector, used
        self.loss = vector[space.size].to(self.loss, copy=True)
        return vector[space.size], vector[: space.size], (vector[space.size + 1 :] > 0).tolist()

    def idle(self) -> Tensor:
        """The loss, for a step with nothing to train."""
        with self.evaluate.during_step():
            return self.ranks.mean(lambda: self.evaluate(self.closure).loss.detach(), 1).reshape(())

    def value(self, weights: Tensor) -> Tensor:
        """Move the parameters to `weights` and return the loss there."""

        def compute() -> Tensor:
            self.trial: Evaluation | None = None  # frees the last graph first
            try:
                self.trial = self.evaluate(self.closure)
            except (ValueError, torch.linalg.LinAlgError) as error:
                if isinstance(error, ValueError) and not _OUTSIDE.search(str(error)):
                    raise
                return weights.new_tensor(torch.inf)  # the step was too long, just as when it gives NaN
            return self.trial.loss.detach().to(weights)

        self.space.write(weights)
        return self.ranks.mean(compute, 1).reshape(())

    def update_statistics(self, weights: Tensor) -> None:
        """Let batch norm's running statistics describe the model at `weights`, which costs an evaluation."""

        def compute() -> Tensor:
            if self.evaluate.replay.statistics():
                self.space.write(weights)
                self.evaluate(self.closure)
                self.evaluate.replay.keep_statistics()
            return weights[:0]

        self.ranks.mean(compute, 0)

    def frozen_gradient(self, start: Tensor) -> Tensor:
        """The gradient at the last `value`, had the Jacobian of the outputs stayed as it was at `start`."""

        def compute() -> Tensor:
            assert self.trial is not None
            return self._linearised().frozen_gradient(self.trial, start)

        return self.ranks.mean(compute, self.space.size)

    def product(self, vector: Tensor) -> Tensor:
        """G v."""

        def compute() -> Tensor:
            linear = self._linearised()
            result = self._attempt("reverse", lambda: linear.product(vector))
            return self._difference(vector) if result is None else result

        self.products += 1
        return self.ranks.mean(compute, self.space.size)

    def quadratic(self, vector: Tensor) -> Tensor:
        """vᵀG v."""

        def compute() -> Tensor:
            result = self._attempt("forward", lambda: self._forward(vector))
            if result is None:
                linear = self._linearised()
                result = self._attempt("reverse", lambda: linear.quadratic(vector))
            return vector @ self._difference(vector) if result is None else result

        self.products += 1
        return self.ranks.mean(compute, 1).reshape(())

    def _key(self, mode: str) -> tuple[str, bool, object]:
        return mode, self.one_closure, kind(self.curvature_closure)

    def _suits(self, mode: str) -> bool:
        if self.differences or (mode == "forward" and not self.given_outputs):
            return False
        return self.modes.get(self._key(mode), True)

    def _attempt(self, mode: str, compute: Callable[[], Tensor | None]) -> Tensor | None:
        if not self._suits(mode):
            return None
        try:
            return compute()
        except RuntimeError as error:
            if not isinstance(error, NotImplementedError) and not _NO_RULE.search(str(error)):
                raise
        self.modes[self._key(mode)] = False
        return None

    def _forward(self, vector: Tensor) -> Tensor | None:
        evaluate, key = partial(self.evaluate, self.curvature_closure), self._key("forward")
        result, slope = forward_quadratic(evaluate, self.space, vector)
        if key not in self.modes:
            gradients = torch.autograd.grad(evaluate().loss, self.space.params, allow_unused=True)
            self.modes[key] = _close(slope, self.space.join(gradients) @ vector)
        self.curvature = "gauss-newton"
        return result if self.modes[key] else None

    def _check_reverse(self, loss: Tensor) -> None:
        """A backward pass is linear in its seed; autograd agrees only if it can see through all of it."""
        seed = torch.ones_like(loss, requires_grad=True)
        gradients = pull_back([loss], self.space.params, [seed], graph=True)
        values = [None if g is None else g.detach().to_dense() for g in gradients]
        (slope,) = pull_back(gradients, [seed], values)
        self.modes[self._key("reverse")] = _close(slope, inner(values, values, self.space))

    def _linearise(self, evaluation: Evaluation) -> Linearisation:
        self.linearisation = Linearisation(evaluation, self.space, self.find_outputs)
        self.curvature = "gauss-newton" if self.linearisation.head.outputs else "hessian"
        if self._key("reverse") not in self.modes:
            self.modes[self._key("reverse")] = True
            if has_custom_backward(evaluation.loss):
                self._attempt("reverse", lambda: self._check_reverse(evaluation.loss))
        return self.linearisation

    def _linearised(self) -> Linearisation:
        return self.linearisation or self._linearise(self.evaluate(self.curvature_closure))

    def _difference(self, vector: Tensor) -> Tensor:
        return self._linearised().difference(vector, partial(self.evaluate, self.curvature_closure))
