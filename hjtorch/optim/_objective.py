"""What one step minimises: the sum of the closures' losses, averaged over the ranks.

Products take the first mode that the model supports: forward (for vᵀG v through convolutions or a curvature
closure), then reverse over reverse, then central differences.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from traceback import walk_tb
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from hjtorch.optim import _curvature
from hjtorch.optim._closure import Cache, Closure, Evaluation, Evaluator
from hjtorch.optim._curvature import Linearisation, Slopes
from hjtorch.optim._factor import FEW
from hjtorch.optim._graph import attempt, gradients_of, map_rows, pull_back
from hjtorch.optim._head import Head, locate_terms
from hjtorch.optim._misuse import Inspection, OutsideGradients, check_result, has_custom_backward
from hjtorch.optim._ranks import Ranks
from hjtorch.optim._terms import Terms

T = TypeVar("T")
Need = Literal["jacobian", "products", "quadratic"]


def _outside_the_domain(error: Exception) -> bool:
    """Whether a factorisation failed, or torch.distributions refused a value."""
    module = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)][-1]
    refused = isinstance(error, ValueError) and module.startswith("torch.distributions")
    return refused or isinstance(error, torch.linalg.LinAlgError)


class Objective:
    """The loss, its gradient and its curvature, on flat vectors.

    Attributes:
        gauss_newton: for which bare losses the terms are looked for: "none", "least squares" or "all".
        differences: whether products come from central differences.
    """

    def __init__(
        self,
        closures: Sequence[Closure],
        curvature_closures: Sequence[Closure],
        ranks: Ranks,
        cache: Cache,
        outside: OutsideGradients,
    ) -> None:
        self.closures, self.curvature_closures = closures, curvature_closures
        self.same_data = curvature_closures is closures
        self.space, self.ranks, self.cache, self.outside = ranks.space, ranks, cache, outside
        self.evaluator = Evaluator(self.space, cache)
        self.gauss_newton: Literal["none", "least squares", "all"] = "none"
        self.curvature: Literal["hessian", "gauss-newton"] | None = None
        self.linearisation: Linearisation | None = None  # kept if there is one curvature closure
        self._trial: list[Slopes | Evaluation] = []
        self.differences = self.moved = self.forward = False
        self.least_squares = True  # until a closure's loss is found to be something else
        self.products = 0
        self.inspection = Inspection(self.space)
        self.new_closure = not all(cache.traits(closure).inspected for closure in closures)

    def start(self, weights: Tensor, need: Need | None) -> tuple[Tensor, Tensor, list[bool]]:
        """The loss and the gradient at the parameters' present values, and which parameters have one."""
        space, used = self.space, [False] * len(self.space.params)
        self.weights, total = weights, list[Tensor]()

        def add(i: int, evaluation: Evaluation) -> Tensor:
            check_result(evaluation)
            if self.new_closure:
                self.inspection.first(evaluation)
            self.forward = need == "quadratic" and self._suits_forward_mode(evaluation)
            if self.same_data and need and not self.forward:
                products_follow = (need != "jacobian" or space.size <= FEW) and len(self.closures) == 1
                gradients = self._linearise(i, evaluation).gradients(products_follow)
            else:
                gradients = gradients_of(evaluation.loss, space.params)
            used[:] = [u or g is not None for u, g in zip(used, gradients, strict=True)]
            total[:] = [space.join(gradients).add_(total[0])] if total else [space.join(gradients)]
            return evaluation.loss.detach()

        def compute() -> Tensor:
            self.loss = reduce(torch.add, self.evaluator.map(self.closures, add))
            self.outside.check(space, total[0])
            if self.ranks.group is not None:
                return torch.cat(
                    [total[0], self.loss.to(weights)[None], weights.new_tensor([self.new_closure, *used])]
                )
            if not any(used):
                raise ValueError(
                    "closure's loss depends on none of the parameters being trained. "
                    "Build HessianFree from the parameters of the model that the closure calls."
                )
            return total[0]

        vector = self.ranks.mean(compute, space.size + 2 + len(space.params))
        if self.ranks.group is None:
            self.gradient = vector
            return self.loss.to(vector), vector, used
        self.gradient = vector[: space.size]
        self.loss = vector[space.size].to(self.loss, copy=True)
        self.new_closure, *used = (vector[space.size + 1 :] > 0).tolist()
        return vector[space.size], self.gradient, used

    def finish_inspection(self) -> None:
        """The last check of a new closure. It comes after the step's work, whose graph it invalidates."""

        def compute() -> Tensor:
            self.linearisation, self._trial = None, []
            self._move(self.weights)
            self.inspection.renew_views()
            self.evaluator.map(self.closures, lambda _, evaluation: self.inspection.second(evaluation))
            return self.weights[:0]

        if self.new_closure:
            end = self.space.read()
            self.moved = True
            self.ranks.mean(compute, 0)
            self.space.write(end)
            for closure in self.closures:
                self.cache.traits(closure).inspected = True

    def idle(self) -> Tensor:
        """The loss, for a step with nothing to train."""
        with self.evaluator.during_step():
            return self._sum(lambda _, evaluation: evaluation.loss.detach(), 1).reshape(())

    def _sum(self, use: Callable[[int, Evaluation], Tensor], size: int) -> Tensor:
        return self.ranks.mean(lambda: reduce(torch.add, self.evaluator.map(self.closures, use)), size)

    def _move(self, weights: Tensor) -> None:
        if self.moved or weights is not self.weights:
            self.space.write(weights)
        self.moved = weights is not self.weights

    def value(self, weights: Tensor, slopes: bool = False) -> Tensor:
        """The loss at `weights`. It is infinite outside the closure's domain, where a step was too long."""

        def loss(i: int, evaluation: Evaluation) -> Tensor:
            if slopes:  # The slopes are often not needed, but only one graph may be kept.
                self._trial.append(
                    evaluation if len(self.closures) == 1 else self._slopes(self.closures[i], evaluation)
                )
            return evaluation.loss.detach().to(weights)

        def compute() -> Tensor:
            try:
                return reduce(torch.add, self.evaluator.map(self.closures, loss))
            except Exception as error:
                if not _outside_the_domain(error):
                    raise
                return weights.new_tensor(torch.inf)

        self._move(weights)
        self._trial = []
        return self.ranks.mean(compute, 1).reshape(())

    def trial_slopes(self) -> list[Slopes]:
        """Each closure's slopes at the last `value`, which must have asked for them."""
        trial, self._trial = self._trial, []
        return [x if isinstance(x, Slopes) else self._slopes(self.closures[0], x) for x in trial]

    def value_and_gradient(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The loss at `weights` and its gradient. Both are infinite outside the closure's domain."""
        space, total = self.space, weights.new_zeros(self.space.size + 1)

        def add(_: int, evaluation: Evaluation) -> None:
            gradient = space.join(gradients_of(evaluation.loss, space.params))
            total.add_(torch.cat([gradient, evaluation.loss.detach().to(weights)[None]]))

        def compute() -> Tensor:
            try:
                self.evaluator.map(self.closures, add)
            except Exception as error:
                if not _outside_the_domain(error):
                    raise
                total.fill_(torch.inf)
            return total

        self._move(weights)
        total = self.ranks.mean(compute, space.size + 1)
        return total[-1], total[:-1]

    def update_statistics(self, weights: Tensor, steps: int, most: float) -> None:
        """Let batch norm's running statistics describe the model at `weights`, which costs an evaluation.

        It stands for several `steps`, so their momentum is multiplied by that, but not raised above `most`.
        """
        replay = self.evaluator.replay

        def compute() -> Tensor:
            if slots := replay.statistics():
                modules = {replay.slots[i][0] for i in slots}
                momenta: dict[Any, float] = {m: x for m in modules if (x := getattr(m, "momentum", None))}
                self._move(weights)
                try:
                    for module, momentum in momenta.items():
                        # With one value of a feature for each example, a mean needs more batches.
                        limit = 0.4 * most if isinstance(module, torch.nn.BatchNorm1d) else most
                        module.momentum = max(momentum, min(steps * momentum, limit))
                    self.evaluator.map(self.closures, lambda *_: None)
                finally:
                    for module, momentum in momenta.items():
                        module.momentum = momentum
                replay.keep_statistics()
            return weights[:0]

        self.ranks.mean(compute, 0)

    def _terms(self, closure: Closure, evaluation: Evaluation) -> Terms:
        if self.gauss_newton == "none" and not evaluation.outputs:
            return Terms()
        squares_only = self.gauss_newton != "all" and not evaluation.outputs
        terms = locate_terms(evaluation, self.space, self.cache.traits(closure).plans, squares_only)
        return Terms() if squares_only and not terms.least_squares else terms

    def convex_head(self, i: int, linearisation: Linearisation) -> Head:
        """The head that the Gauss-Newton matrix would have, even if this step uses the Hessian."""
        if (head := linearisation.head).cuts or self.gauss_newton != "least squares":
            return head
        plans = self.cache.traits(self.curvature_closures[i]).plans
        return Head(head.loss, self.space, locate_terms(Evaluation(head.loss, ()), self.space, plans, False))

    def _slopes(self, closure: Closure, evaluation: Evaluation) -> Slopes:
        terms = self._terms(closure, evaluation)
        return Slopes.of(Head(evaluation.loss, self.space, terms, graph=terms.reweighted))

    def _linearise(self, i: int, evaluation: Evaluation) -> Linearisation:
        check_result(evaluation)
        closure = self.curvature_closures[i]
        modes = self.cache.traits(closure).modes
        linearisation = Linearisation(Head(evaluation.loss, self.space, self._terms(closure, evaluation)))
        if "reverse" not in modes:
            modes["reverse"] = True
            if has_custom_backward(evaluation.loss, trusting=True):
                works = self._attempt(
                    "reverse", lambda: _curvature.has_second_derivatives(evaluation.loss, self.space)
                )
                modes["reverse"] = bool(works)
        self.differences |= not modes["reverse"]
        self.least_squares &= linearisation.head.terms.least_squares
        if self.curvature != "gauss-newton":
            self.curvature = "gauss-newton" if linearisation.head.cuts else "hessian"
        if len(self.curvature_closures) == 1:
            self.linearisation = linearisation
        return linearisation

    def each_linearisation(self, use: Callable[[int, Linearisation], T]) -> list[T]:
        """use(i, linearisation) for each curvature closure at the step's start, on this rank."""
        self._move(self.weights)
        if self.linearisation:
            return [use(0, self.linearisation)]
        return self.evaluator.map(self.curvature_closures, lambda i, e: use(i, self._linearise(i, e)))

    def sum_linearised(self, use: Callable[[int, Linearisation], Tensor]) -> Tensor:
        total: list[Tensor] = []

        def add(i: int, linearisation: Linearisation) -> None:
            total[:] = [use(i, linearisation) + total[0] if total else use(i, linearisation)]

        self.each_linearisation(add)
        return total[0]

    def frozen_gradient(self) -> Tensor:
        """The gradient at the last `value`, had the Jacobian of the outputs stayed as it was at the start."""
        return self.ranks.mean(lambda: self._frozen_gradient(self.trial_slopes()), self.space.size)

    def _frozen_gradient(self, slopes: list[Slopes]) -> Tensor:
        return self.sum_linearised(lambda i, linearisation: linearisation.frozen_gradient(slopes[i]))

    def product(self, vector: Tensor) -> Tensor:
        """G v."""
        self.products += 1
        return self.ranks.mean(
            lambda: self._differentiate(lambda g: g.product(vector), lambda: self._difference(vector)),
            self.space.size,
        )

    def matrix(self) -> Tensor:
        """G itself, for a few parameters."""
        eye = torch.eye(size := self.space.size, dtype=self.space.dtype, device=self.space.device)

        def compute() -> Tensor:
            return self._differentiate(
                lambda g: map_rows(g.product, eye, size),
                lambda: torch.stack([self._difference(v) for v in eye]),
            ).flatten()

        self.products += size
        return self.ranks.mean(compute, size * size).view(size, size)

    def quadratic(self, vector: Tensor) -> Tensor:
        """vᵀG v."""

        def compute() -> Tensor:
            if self.forward and not self.differences:
                result = self._try_forward(vector)
                if result is not None:
                    return result
            return self._differentiate(
                lambda g: g.quadratic(vector), lambda: vector @ self._difference(vector)
            )

        self.products += 1
        return self.ranks.mean(compute, 1).reshape(())

    def _attempt(self, mode: str, compute: Callable[[], T]) -> T | None:
        if (result := attempt(compute)) is None:
            self.cache.traits(self.curvature_closures[0]).modes[mode] = False
        return result

    def _differentiate(
        self, exactly: Callable[[Linearisation], Tensor], otherwise: Callable[[], Tensor]
    ) -> Tensor:
        def product(_: int, linearisation: Linearisation) -> Tensor:
            result = None if self.differences else self._attempt("reverse", lambda: exactly(linearisation))
            self.differences = result is None
            return self.weights.new_zeros(()) if result is None else result

        result = None if self.differences else self.sum_linearised(product)
        return otherwise() if result is None or self.differences else result

    def _difference(self, vector: Tensor) -> Tensor:
        """G v by central differences, for models with no second derivatives."""
        weights, closures, ends = self.weights, self.curvature_closures, []
        h = self.space.epsilon ** (1 / 3) / (vector / self._lengths()).abs().max().clamp_min(1e-30)
        for move in (h * vector, -h * vector):
            self._move(weights + move)
            ends.append(
                self._frozen_gradient(self.evaluator.map(closures, lambda i, e: self._slopes(closures[i], e)))
            )
        return (ends[0] - ends[1]) / (2 * h)

    def _lengths(self) -> Tensor:
        """For each parameter, a distance over which the loss is smooth."""
        sizes = self.weights.abs()
        usual = sizes.max().clamp_min(0.1)
        return sizes.maximum((self.loss.to(sizes) / self.gradient).abs().nan_to_num(torch.inf).minimum(usual))

    def _suits_forward_mode(self, evaluation: Evaluation) -> bool:
        """It saves the second backward pass, which for a convolution computes three terms and uses one."""
        traits = self.cache.traits(closure := self.curvature_closures[0])
        if len(self.curvature_closures) > 1 or not evaluation.outputs:
            return False
        if "forward" not in traits.modes:
            if self.same_data and not (traits.convolves or has_custom_backward(evaluation.loss)):
                traits.modes["forward"] = False  # Reusing this graph is cheaper.
            elif not self._terms(closure, evaluation).given:
                traits.modes["forward"] = False
        return traits.modes.get("forward", True)

    def _try_forward(self, vector: Tensor) -> Tensor | None:
        """The closure runs inside this mode, so an error that does not come again was the closure's own."""
        try:
            return self._forward(vector)
        except RuntimeError:
            if self._attempt("forward", lambda: self._forward(vector)) is not None:
                raise
            return None

    def _forward(self, vector: Tensor) -> Tensor | None:
        space, modes = self.space, self.cache.traits(self.curvature_closures[0]).modes
        with _curvature.with_tangent(space, vector):
            (evaluation,) = self.evaluator.map(self.curvature_closures, lambda _, evaluation: evaluation)
            slope, *tangents = _curvature.tangents_of(evaluation)
        if "forward" not in modes:
            gradients = pull_back([evaluation.loss], space.params, [torch.ones_like(evaluation.loss)])
            modes["forward"] = bool(tangents) and _curvature.agrees(slope, space.join(gradients) @ vector)
        if not modes["forward"]:
            return None
        self.curvature = "gauss-newton"
        return _curvature.forward_quadratic(evaluation, tangents, space, vector)
