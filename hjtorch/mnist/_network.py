"""Training a stable classifier on mini-batches."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from hjtorch.mnist._batches import Batches
from hjtorch.mnist._checkpoint import Checkpoint
from hjtorch.mnist._data import Data
from hjtorch.mnist._processes import Processes
from hjtorch.mnist._scoring import accuracies
from hjtorch.mnist._settings import Settings
from hjtorch.nn import StableClassifier
from hjtorch.optim import HessianFree

LABEL_SMOOTHING = 0.1
CURVATURE_EXAMPLES = 16  # of each batch, over all processes
NEWTON_STEP, WEIGHT_DECAY = 1.4, 0.6
# Without curvature a step size has to be searched for. These did best on held-out training images.
ADAM_STEP, ADAM_WARM_UP = 0.01, 0.2
PRECONDITIONED_STEP, PRECONDITIONED_WARM_UP = 0.02, 0.03
POINTS_PER_EPOCH = 20  # on the curve of the training loss


def build_network(settings: Settings, image_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    """The classifier that `settings` describes, for images [batch, *image_shape] with pixels in [0, 1]."""
    classifier = StableClassifier(
        math.prod(image_shape) if settings.dense else image_shape,
        classes,
        scheme=settings.model,
        head=settings.head,
        width=settings.width or None,
        depth=settings.depth,
        tied=settings.tied,
        save_memory=settings.save_memory,
    )
    return nn.Sequential(nn.Flatten() if settings.dense else nn.Identity(), classifier)


class Learner:
    """A model with its optimiser and the schedule of its step size.

    Attributes:
        model: the result of `build_network`. Its second module is the `StableClassifier`.
        products: the number of curvature products so far.
    """

    def __init__(self, model: Any, settings: Settings, processes: Processes) -> None:
        self.model, self.settings, self.processes, self.products = model, settings, processes, 0
        self._make_optimizer()

    @property
    def depth(self) -> int:
        return self.model[1].net.depth

    def refine_for(self, done: int, steps: int) -> None:
        """Double the depth when the next level is due. Each level gets an equal share of the steps."""
        levels_left = (steps - 1 - done) * self.settings.levels // steps
        while self.depth < self.settings.depth // 2**levels_left:
            self.model[1] = self.model[1].refined()
            self._make_optimizer()

    def _make_optimizer(self) -> None:
        model, settings, processes = self.model, self.settings, self.processes
        self.forward: Callable[[Tensor], Tensor] = model
        self.optimizer: torch.optim.Optimizer
        if settings.optimizer == "adam":
            self.peak, self.warm_up = ADAM_STEP, ADAM_WARM_UP
            self.optimizer = torch.optim.AdamW(
                model.parameters(), betas=(0.9, 0.99), weight_decay=0.1, fused=True
            )
            if processes.group is not None:
                self.forward = DistributedDataParallel(model)
        else:
            curvature = settings.curvature_every != 0
            self.peak, self.warm_up = (
                (NEWTON_STEP, 0.0) if curvature else (PRECONDITIONED_STEP, PRECONDITIONED_WARM_UP)
            )
            self.optimizer = HessianFree(
                model.parameters(),
                stochastic=True,
                weight_decay=WEIGHT_DECAY,
                curvature_every=settings.curvature_every,
                average=False,
                process_group=processes.group,
            )

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.forward(images)
        loss = cross_entropy(scores, labels, label_smoothing=LABEL_SMOOTHING)
        if self.settings.smoothness:
            loss = loss + self.settings.smoothness * self.model[1].smoothness_penalty()
        return loss, scores

    def step(self, images: Tensor, labels: Tensor, done: int, steps: int) -> Tensor:
        """One step, whose length rises linearly during the warm-up and then falls linearly to zero."""
        self.refine_for(done, steps)
        ramp = min((done + 1) / (self.warm_up * steps + 1), (1 - done / steps) / (1 - self.warm_up), 1)
        self.optimizer.param_groups[0]["lr"] = self.settings.lr * self.peak * ramp
        if isinstance(self.optimizer, HessianFree):
            few = slice(math.ceil(CURVATURE_EXAMPLES / self.processes.count))
            loss = self.optimizer.step(
                lambda: self.loss(images, labels), lambda: self.loss(images[few], labels[few])
            )
            self.products += self.optimizer.last_step.products if self.optimizer.last_step else 0
            return loss
        self.optimizer.zero_grad()
        loss, _ = self.loss(images, labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def train_network(
    model: nn.Module, settings: Settings, data: Data, processes: Processes, checkpoint: Checkpoint, bar: tqdm
) -> dict[str, Any]:
    """Train `model` in place, saving after each epoch. The recorded times leave out scoring and saving."""
    learner, batches = Learner(model, settings, processes), Batches(data.train, settings, processes)
    progress = checkpoint.resume(model, learner.optimizer)
    progress = progress or {"steps": 0, "train_seconds": 0.0, "curvature_products": 0, "history": []}
    first, learner.products = progress["steps"], progress["curvature_products"]
    if first > batches.steps:
        raise ValueError(
            f"--epochs must be at least the {first / batches.per_epoch:g} that are already saved."
        )
    if first == batches.steps and learner.depth < settings.depth:
        raise ValueError(
            f"--epochs must be above the {first / batches.per_epoch:g} that are already saved, since the "
            f"saved model has only {learner.depth} of its {settings.depth} layers."
        )
    bar.reset(batches.steps)
    bar.update(first)
    interval, losses = math.ceil(batches.per_epoch / POINTS_PER_EPOCH), []
    start = time.perf_counter()
    for step, (images, labels) in enumerate(batches.starting_at(first), first + 1):
        losses.append(learner.step(images, labels, step - 1, batches.steps))
        bar.update()
        end_of_epoch = step % batches.per_epoch == 0 or step == batches.steps
        if not end_of_epoch and len(losses) < interval:
            continue
        loss, losses = processes.mean(torch.stack(losses).mean()).item(), []
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss} at step {step}. Lower --lr.")
        progress["train_seconds"] += time.perf_counter() - start
        progress |= {"steps": step, "curvature_products": learner.products, "depth": learner.depth}
        point = {"epoch": step / batches.per_epoch, "seconds": progress["train_seconds"], "loss": loss}
        point["depth"] = learner.depth
        progress["history"].append(point)
        if end_of_epoch:
            # The loss was computed before the last step, which may still have diverged.
            if not all(p.isfinite().all() for p in model.parameters()):
                raise FloatingPointError(f"the weights are not finite after step {step}. Lower --lr.")
            point |= (scores := accuracies(model, data, processes))
            bar.set_description(", ".join(f"{name.replace('_', ' ')} {x:.2%}" for name, x in scores.items()))
            checkpoint.save(model, learner.optimizer, progress)
        bar.set_postfix(epoch=f"{point['epoch']:.2f}", loss=f"{loss:.4f}", refresh=False)
        start = time.perf_counter()
    return progress
