"""The damped Newton system (G + decay + λ / units²) δ = −g, solved by a factor or by conjugate gradients."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from hjtorch.optim._centring import Centring
from hjtorch.optim._cg import Solution, conjugate_gradients, recycle, shifted
from hjtorch.optim._factor import QRFactor
from hjtorch.optim._objective import Objective
from hjtorch.optim._root import Root
from hjtorch.optim._space import Operator, wide

# A fit is stationary once its parameters can change no more than this share of its residuals.
ORTHOGONAL = 1e-10


class System(Protocol):
    """Its vectors have the dtype and the device of `gradient`, which includes the weight decay's.

    Attributes:
        centring: if there is one, the vectors are in its coordinates.
        bends: whether `correction` can be used.
        misses: the corrections that may fail to lower the loss before the search gives up on them.
        negligible: a fall of the loss that is not worth a step.
        noise: the error of the loss that comes from rounding the residuals, where that is known.
        least_damping: with less, the gradient's rounding errors would throw redundant parameters far away.
    """

    gradient: Tensor
    units: Tensor
    centring: Centring | None
    bends: bool
    misses: int
    negligible: float
    noise: float
    least_damping: float

    def product(self, vector: Tensor) -> Tensor:
        """(G + decay) v."""

    def solve(self, damping: float, step: Tensor | None = None, free: Tensor | None = None) -> Tensor:
        """The change of `step` that minimises the damped quadratic model over the `free` parameters."""

    def correction(self, step: Tensor, straight: Tensor, size: float) -> Tensor:
        """The change of `step`, the last one tried, that cancels the nonlinear part of the outputs' change.

        `straight` is `size` times the last solution. The solve uses the Jacobian from the step's start.
        """


class FactoredSystem:
    misses = 1

    def __init__(self, objective: Objective, root: Root, decay: Tensor, weights: Tensor) -> None:
        self.objective, self.root, self.factor, self.matrix = objective, root, root.factor, root.factor.matrix
        self.centring = root.centring
        self.penalty = decay if root.penalty is None else decay + root.penalty
        self.remainder = decay * weights if root.remainder is None else root.remainder + decay * weights
        self.gradient = (
            self.remainder if root.residuals is None else root.residuals @ self.matrix + self.remainder
        )
        self.lengths = self.units = (self.factor.diagonal + self.penalty).rsqrt()
        self.bends, self.negligible, self.noise = root.residuals is not None, 0.0, 0.0
        self.least_damping, self.least_shift = 0.0, self.factor.diagonal * objective.space.epsilon
        if root.residuals is not None:
            # A residual is a difference of terms that are about as large as the weights' effects on it.
            effects = (self.factor.diagonal @ weights.square()).sqrt()
            residual, effect = objective.ranks.numbers(torch.linalg.vector_norm(root.residuals), effects)
            self.negligible = (ORTHOGONAL * residual) ** 2
            self.noise = objective.space.epsilon * residual * effect / len(self.matrix) ** 0.5
            self.least_shift *= residual / effect if residual < effect else 1

    def product(self, vector: Tensor) -> Tensor:
        return (self.matrix @ vector) @ self.matrix + self.penalty * vector

    @property
    def nearly_undamped(self) -> bool:
        """Whether the last solve's damping is known to be below the curvature in every direction."""
        if not isinstance(self.factor, QRFactor):
            return False
        share = (self.shift - self.penalty) @ self.factor.inverse.square().sum(1)
        return self.objective.ranks.numbers(share)[0] < 0.5

    def inverse(self, damping: float, units: Tensor, free: Tensor | None) -> Operator:
        """A preconditioner for CG."""
        self.factor.factorise(
            self.penalty + damping / wide(units) ** 2, free if free is None else wide(free) > 0
        )
        return lambda vector: self.factor.solve(None, wide(vector)).to(vector)

    def solve(self, damping: float, step: Tensor | None = None, free: Tensor | None = None) -> Tensor:
        self.shift = self.penalty.add(self.units.pow(-2), alpha=damping)
        # With a smaller shift, the Jacobian's rounding errors would throw redundant parameters far away.
        if (
            isinstance(self.factor, QRFactor)
            and (self.shift < self.least_shift).any()
            and self.factor.least_singular_value < 10 * self.objective.space.epsilon
        ):
            self.shift.clamp_min_(self.least_shift)
        self.factor.factorise(self.shift, free)
        r, q = self.root.residuals, self.remainder
        if step is not None:
            r, q = self.matrix @ step if r is None else r + self.matrix @ step, q + self.shift * step
        return -self.factor.solve_accurately(r, q)

    def correction(self, step: Tensor, straight: Tensor, size: float) -> Tensor:
        assert self.root.residuals is not None
        there = self.root.residuals_at(self.objective.trial_slopes(), self.objective.ranks)
        nonlinear = there - torch.addmv(self.root.residuals, self.matrix, straight)
        return -self.factor.solve(nonlinear, self.shift * (step - straight))


class IterativeSystem:
    """CG runs on the parameters divided by their units.

    Attributes:
        preconditioner: gives M⁻¹, for the parameters themselves, from λ, the units and the free parameters.
        pairs: [2, k, n], directions of earlier solves and their images, which improve the preconditioner.
        solutions: CG's, in the order of the solves.
    """

    misses = 0
    centring: Centring | None = None

    def __init__(
        self,
        objective: Objective,
        gradient: Tensor,
        decay: Tensor | None,
        forcing: float,
        options: dict[str, Any],
    ) -> None:
        self.objective, self.gradient, self.decay = objective, gradient, decay
        self.forcing, self.options = forcing, options
        self.units, self.bends, self.negligible, self.noise = torch.ones_like(gradient), False, 0.0, 0.0
        self.preconditioner: Callable[[float, Tensor, Tensor | None], Operator] | None = None
        self.least_damping = 0.0
        self.guess: Tensor | None = None
        self.pairs: Tensor | None = None
        self.solutions: list[Solution] = []

    def product(self, vector: Tensor) -> Tensor:
        result = self.objective.product(vector)
        return result if self.decay is None else result.addcmul_(self.decay, vector)

    def scaled_product(self, vector: Tensor) -> Tensor:
        return self.product(self.units * vector).mul_(self.units)

    def solve(self, damping: float, step: Tensor | None = None, free: Tensor | None = None) -> Tensor:
        def masked(vector: Tensor) -> Tensor:
            return vector if free is None else vector * free

        inverse = self.preconditioner(damping, self.units, free) if self.preconditioner else None
        scaled = (lambda vector: inverse(vector / self.units) / self.units) if inverse else None
        if self.pairs is not None:
            scaled = recycle(self.pairs[0], self.pairs[1], scaled)
        b, self.damping = -self.units * self.gradient, damping
        if step is not None:
            b -= self.units * self.product(step) + damping * step / self.units
        (largest,) = self.objective.ranks.numbers(masked(b).abs().max())
        b = masked(b) / (largest or 1)  # so that its norm neither overflows nor underflows
        solution = conjugate_gradients(
            lambda vector: masked(self.scaled_product(vector).add_(vector, alpha=damping)),
            b,
            self.objective.ranks,
            tolerance=self.forcing * self.objective.ranks.numbers(b.norm())[0],
            precondition=scaled and (lambda vector: masked(scaled(vector))),
            first=None if self.guess is None or step is not None else masked(self.guess / self.units),
            **self.options,
        )
        if self.solutions:  # Only the last one's directions are needed.
            self.solutions[-1] = self.solutions[-1]._replace(directions=b[:0], images=b[:0])
        self.solutions.append(solution)
        return solution.step * (largest * self.units)

    @property
    def can_redamp(self) -> bool:
        """Whether the last solution lies within the directions that were kept."""
        return self.bends and len(self.solutions[-1].directions) == self.solutions[-1].iterations

    def redamp(self, damping: float) -> Tensor:
        """The last solution for a larger λ, within the directions that CG found."""
        self.solutions[-1] = shifted(self.solutions[-1], -self.units * self.gradient, damping - self.damping)
        self.damping = damping
        return self.solutions[-1].step * self.units

    def correction(self, step: Tensor, straight: Tensor, size: float) -> Tensor:
        """Within the directions that CG found, for one backward pass and no products."""
        gradient = self.objective.frozen_gradient().sub_(self.gradient, alpha=1 - size)
        if self.decay is not None:
            gradient.addcmul_(self.decay, self.objective.weights + step)
        gradient = self.units * gradient + self.damping * step / self.units
        directions = self.solutions[-1].directions
        return -self.units * ((directions @ gradient) @ directions)
