"""What a step did."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "converged", "line search failed", "not finite"]
CGExit = Literal["tolerance", "stalled", "iteration cap", "negative curvature", "not finite"]
PreconditionerName = Literal["jacobian", "sketch", "dense", "offsets", "kronecker", "soap", "custom"]


@dataclass(frozen=True)
class StepReport:
    """The details of one call to `HessianFree.step`, kept as its `last_step`.

    Attributes:
        status: "ok" if the parameters moved or the batch was collected; "converged" at a stationary point,
            where no step in any units lowers the loss or the gradient by more than their rounding errors;
            otherwise "line search failed" or "not finite", which also warn.
        loss: the loss where the step started, averaged over the ranks.
        gradient_norm: the Euclidean norm of its gradient. A full-batch step leaves out what bounds block.
        new_loss: the loss where a full-batch step ended; None for a stochastic step.
        step_size: the multiple of the search direction that was taken, before each group's `lr`.
        curvature: the matrix that was used, "hessian" or "gauss-newton"; None if the step needed no product.
        damping: the Levenberg-Marquardt λ of a full-batch step.
        cg_iterations: the iterations of conjugate gradients; 0 if a factor solved the system by itself.
        cg_exit: why they stopped.
        products: the curvature products that were computed.
        evaluations: the calls to the closures.
        preconditioner: "jacobian" for the factor of the exact Gauss-Newton matrix, "sketch" for that of a
            sketch of the Jacobian, "dense" for that of the whole curvature of a few parameters, "offsets" for
            that of an estimate from log-sum-exp layers, "kronecker" or "soap" for Kronecker factors,
            "custom" for the user's function, or None.
        differences: whether the products came from central differences, for want of second derivatives.
        collected: the batches whose gradients wait for the next stochastic update. If it is above 0, this
            step made no update, and the parameters stayed.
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
    preconditioner: PreconditionerName | None = None
    differences: bool = False
    collected: int = 0
