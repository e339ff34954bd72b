"""What a step did."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "converged", "line search failed", "not finite"]
CGExit = Literal["tolerance", "stalled", "iteration cap", "negative curvature", "not finite"]


@dataclass(frozen=True)
class StepReport:
    """The details of one call to `HessianFree.step`, kept as its `last_step`.

    Attributes:
        status: "ok" if the parameters moved; "converged" if the gradient is zero, or no decrease is left
            that the dtype can show; otherwise "line search failed" or "not finite", which also warn.
        loss: the loss where the step started, averaged over the ranks.
        gradient_norm: the Euclidean norm of its gradient.
        new_loss: the loss where a full-batch step ended; None for a stochastic step.
        step_size: the multiple of the search direction that was taken, before each group's `lr`.
        curvature: the matrix that was used, "hessian" or "gauss-newton"; None if the step needed no product.
        damping: the Levenberg-Marquardt λ of a full-batch step.
        cg_iterations: the iterations of conjugate gradients.
        cg_exit: why they stopped.
        products: the curvature products that were computed.
        evaluations: the calls to the closures.
    """

    status: Status
    loss: float
    gradient_norm: float
    new_loss: float | None = None
    step_size: float = 0.0
    curvature: Literal["hessian", "gauss-newton"] | None = None
    damping: float = 0.0
    cg_iterations: int = 0
    cg_exit: CGExit | None = None
    products: int = 0
    evaluations: int = 0
