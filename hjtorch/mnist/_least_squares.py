"""The one-layer model of Abidi and Mang (2021): minimise ½‖tanh(AX) - Y‖² + (α/2) ‖LX‖² by Newton-CG.

Nearly all the time is spent in products with A. So the loss and the gradient are computed once for each X,
and the Hessian is estimated from a sample of the rows until the gradient is small. Plain CG uses all rows, as
the authors did.
"""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from hjtorch.mnist._batches import pixels
from hjtorch.mnist._checkpoint import Checkpoint
from hjtorch.mnist._data import Data, Split
from hjtorch.mnist._processes import Processes
from hjtorch.mnist._scoring import accuracies, accuracy
from hjtorch.mnist._settings import Settings
from hjtorch.optim import HessianFree

MAX_STEPS = 100
MAX_CG = 1000
MAX_PIXELS = 128 * 128  # for the preconditioner, whose AᵀA then takes 1 GiB
SAMPLE = 10000  # rows that estimate the preconditioner, and the Hessian until the gradient is small
SMALL_GRADIENT = 1e-2  # relative to the first
SHIFT = 0.05  # δ, relative to the mean eigenvalue of AᵀA; needed for pixels that are 0 in the whole sample


class Evaluation(NamedTuple):
    """The objective and its gradient at one weight."""

    weight: Tensor
    loss: Tensor
    gradient: Tensor


class LeastSquares:
    """The objective. A holds one image a row, Y the one-hot labels, and `weight` is Xᵀ, [classes, pixels].

    Each process holds a share of the rows, scaled so that the mean of their losses is the whole objective.
    """

    def __init__(self, split: Split, classes: int, settings: Settings, processes: Processes) -> None:
        images, labels = split.rows(processes.share)
        # Shuffled, so that the leading rows are a fair sample. MNIST's own order is periodic.
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(settings.seed))
        self.a = pixels(images[order].flatten(1))
        self.targets = nn.functional.one_hot(labels[order], classes).T.contiguous().to(self.a)
        self.shape, self.settings, self.processes = images.shape[1:], settings, processes
        self.subsampling = max(1, len(split.labels) // SAMPLE)
        self.shift = 0.0
        self.latest: Evaluation | None = None

    def loss(self, weight: Tensor, subsampling: int = 1) -> Tensor:
        """The objective, estimated from the first 1 / `subsampling` of the rows."""
        rows = len(self.a) // subsampling
        # BLAS computes XᵀAᵀ several times faster than A X.
        residual = torch.tanh(weight @ self.a[:rows].T) - self.targets[:, :rows]
        loss = residual.square().sum() * (subsampling * self.processes.count / 2)
        if self.settings.alpha:
            loss = loss + self.settings.alpha / 2 * self._times_l(weight).square().sum()
        return loss

    def at(self, weight: Tensor) -> Evaluation:
        """Cached, since the line search, the stopping test and the next step need it at the same weight."""
        if self.latest is None or not torch.equal(self.latest.weight, weight):
            loss = self.loss(weight)
            self.latest = Evaluation(
                weight.detach().clone(), loss.detach(), *torch.autograd.grad(loss, weight)
            )
        return self.latest

    def newton_step(self, optimizer: HessianFree, weight: Tensor, subsampling: int) -> None:
        """One step with the gradient from all rows, and the Hessian from 1 / `subsampling` of them."""

        def to_first_order() -> Tensor:
            here = self.at(weight)
            return here.loss + (here.gradient * (weight - here.weight)).sum()

        def with_curvature() -> Tensor:
            return (
                self.loss(weight, subsampling)
                + self.shift * (1 - 1 / subsampling) / 2 * weight.square().sum()
            )

        optimizer.step(to_first_order, with_curvature)

    def factorise(self) -> None:
        """Prepare the preconditioner AᵀA + α LᵀL + δI, which is the shifted Hessian at X = 0."""
        sample = self.a[: len(self.a) // self.subsampling]
        gram = self.processes.sum(sample.T @ sample).mul_(self.subsampling)
        self.shift = SHIFT * max(1.0, gram.diagonal().mean().item())
        if self.settings.alpha:
            lt = self._times_l(torch.eye(len(gram), device=gram.device))
            gram.addmm_(lt, lt.T, alpha=self.settings.alpha)
        # LᵀL may be singular. The second term keeps rounding from making the sum indefinite at a large α.
        gram.diagonal().add_(self.shift + 1e-5 * self.settings.alpha)
        self.factor = torch.linalg.cholesky(gram)

    def precondition(self, vectors: list[Tensor]) -> list[Tensor]:
        return [torch.cholesky_solve(vectors[0].T, self.factor).T]

    def _times_l(self, rows: Tensor) -> Tensor:
        """L applied to each row: the row itself, or the differences between neighbouring pixels."""
        if self.settings.regulariser == "identity":
            return rows
        images = rows.unflatten(1, self.shape)
        return torch.cat([images.diff(dim=-2).flatten(1), images.diff(dim=-1).flatten(1)], 1)


def train_least_squares(
    model: nn.Module, settings: Settings, data: Data, processes: Processes, checkpoint: Checkpoint, bar: tqdm
) -> dict[str, Any]:
    """Take Newton steps until the gradient has shrunk by `settings.tolerance`, saving after each."""
    (weight,) = model.parameters()
    problem = LeastSquares(data.train, len(weight), settings, processes)
    preconditioner = None if settings.plain_cg or weight.shape[1] > MAX_PIXELS else problem.precondition
    optimizer = HessianFree(
        [weight],
        damping=0,
        convexify=False,
        max_cg=MAX_CG,
        preconditioner=preconditioner,
        process_group=processes.group,
    )
    progress = checkpoint.resume(model, optimizer)
    progress = progress or {"train_seconds": 0.0, "gradient_norms": [], "cg_iterations": [], "history": []}
    norms, iterations = progress["gradient_norms"], progress["cg_iterations"]

    start = time.perf_counter()
    if preconditioner:
        problem.factorise()
    while True:
        if len(norms) == len(iterations):  # A resumed run has recorded this point already.
            here = problem.at(weight)
            norms.append(processes.mean(here.gradient).norm().item())
            progress["train_seconds"] += time.perf_counter() - start
            record = {"seconds": progress["train_seconds"], "loss": processes.mean(here.loss).item()}
            progress["history"].append(record | accuracies(model, data, processes))
            checkpoint.save(model, optimizer, progress)
            start = time.perf_counter()
        converged = norms[-1] <= settings.tolerance * norms[0]
        if converged or len(iterations) >= MAX_STEPS:
            break
        sampled = preconditioner and norms[-1] > SMALL_GRADIENT * norms[0]
        problem.newton_step(optimizer, weight, problem.subsampling if sampled else 1)
        if optimizer.last_step is None or optimizer.last_step.status != "ok":
            break
        iterations.append(optimizer.last_step.cg_iterations)
        bar.update()
    return progress | {"converged": converged, "train_accuracy": accuracy(model, data.train, processes)}
