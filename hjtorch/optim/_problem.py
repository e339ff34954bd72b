"""The objective of one step, averaged over the ranks."""

from typing import Literal

import torch
from torch import Tensor

from hjtorch.optim._closure import Closure, Evaluator, Habits
from hjtorch.optim._curvature import Linearisation, direct_parameters, forward_quadratic
from hjtorch.optim._ranks import Ranks
from hjtorch.optim._space import Space

Need = Literal["products", "quadratic", None]


class Problem:
    """The loss, its gradient and its curvature at the parameters' current values, on flat vectors."""

    def __init__(
        self, closure: Closure, curvature_closure: Closure | None, space: Space, ranks: Ranks, habits: Habits
    ) -> None:
        self.closure, self.curvature_closure = closure, curvature_closure or closure
        self.space, self.ranks = space, ranks
        self.evaluate = Evaluator(space, habits)
        self.linearisation: Linearisation | None = None
        self.products = 0

    def start(self, need: Need) -> tuple[Tensor, Tensor, list[bool]]:
        """The loss, the gradient, and which parameters have one."""
        space = self.space
        used: list[bool] = []

        def compute() -> Tensor:
            evaluation = self.evaluate(self.closure)
            self.loss = evaluation.loss.detach()
            self.gauss_newton = bool(evaluation.outputs)
            shared = self.curvature_closure is self.closure
            if shared and need and (need == "products" or not self.gauss_newton):
                self.linearisation = Linearisation(evaluation, space)
                gradients = self.linearisation.gradients
            else:
                direct_parameters(evaluation, space.params)
                gradients = list(torch.autograd.grad(evaluation.loss, space.params, allow_unused=True))
            used.extend(g is not None for g in gradients)
            vector = space.join(gradients)
            if self.ranks.group is None:
                return vector
            return torch.cat([vector, self.loss.to(vector)[None], vector.new_tensor(used)])

        vector = self.ranks.mean(compute, space.size + 1 + len(space.params))
        if self.ranks.group is None:
            return self.loss.to(vector), vector, used
        self.loss = vector[space.size].to(self.loss, copy=True)
        return vector[space.size], vector[: space.size], (vector[space.size + 1 :] > 0).tolist()

    def value(self) -> float:
        def compute() -> Tensor:
            return self.evaluate(self.closure).loss.detach().to(self.space.dtype)

        return self.ranks.mean(compute, 1).item()

    def _linearised(self) -> Linearisation:
        if self.linearisation is None:
            self.linearisation = Linearisation(self.evaluate(self.curvature_closure), self.space)
        return self.linearisation

    def product(self, vector: Tensor) -> Tensor:
        self.products += 1
        return self.ranks.mean(lambda: self._linearised().product(vector), self.space.size)

    def quadratic(self, vector: Tensor) -> Tensor:
        def compute() -> Tensor:
            if self.gauss_newton:
                return forward_quadratic(self.evaluate, self.curvature_closure, self.space, vector).to(vector)
            return self._linearised().quadratic(vector).to(vector)

        self.products += 1
        return self.ranks.mean(compute, 1).reshape(())
