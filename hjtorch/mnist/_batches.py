"""Shuffled and randomly distorted mini-batches."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from hjtorch.mnist._data import Split
from hjtorch.mnist._processes import Processes
from hjtorch.mnist._settings import Settings

# The relative sizes of the entries of a distortion: stretch on the diagonal, shear or rotation, then shift.
PROPORTIONS = ((1.0, 1.4, 1.0), (1.4, 1.0, 1.0))


def pixels(images: Tensor) -> Tensor:
    """Bytes as the numbers in [0, 1] that the models take."""
    return images / 255


class Batches:
    """The batches of a run. Each depends on the seed and its step alone, so a run can resume at any step."""

    def __init__(self, split: Split, settings: Settings, processes: Processes) -> None:
        self.split, self.settings, self.share = split, settings, processes.share
        self.size = min(settings.batch_size, len(split.labels))
        if self.size < processes.count:
            raise ValueError(
                f"--batch-size must be at least the {processes.count} processes; got {self.size}."
            )
        self.per_epoch = len(split.labels) // self.size
        self.steps = max(1, round(settings.epochs * self.per_epoch))
        # Each pixel's (x, y, 1). One product with these is several times faster than affine_grid.
        identity = torch.eye(2, 3, device=split.images.device)
        grid = affine_grid(identity[None], [1, *split.images.shape[1:]], align_corners=False).view(-1, 2)
        self.points = torch.cat([grid, torch.ones_like(grid[:, :1])], 1).T.contiguous()
        self.identity, self.proportions = identity, identity.new_tensor(PROPORTIONS)

    def starting_at(self, first: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This process's share of the images and labels, for each step from `first` on."""
        count, device = len(self.split.labels), self.points.device
        for step in range(first, self.steps):
            epoch, batch = divmod(step, self.per_epoch)
            if batch == 0 or step == first:
                random = np.random.default_rng([self.settings.seed, epoch])
                order = torch.as_tensor(random.permutation(count), device=device)
                noise = torch.as_tensor(random.uniform(-1, 1, (count, 2, 3)).astype("float32"), device=device)
            rows = order[batch * self.size : (batch + 1) * self.size][self.share]
            images, labels = self.split.rows(rows)
            yield self._distort(pixels(images), noise[rows], step), labels

    def _distort(self, images: Tensor, noise: Tensor, step: int) -> Tensor:
        # Distortions help only if images are seen more than once, so a run of one epoch has none. They shrink
        # in the last third of a run, so that the final steps see nearly the true images.
        remaining = (self.steps - step) / self.steps
        size = self.settings.distortion * min(1, 0.3 + 2 * remaining) * min(1, (self.settings.epochs - 1) / 2)
        if size <= 0:
            return images
        maps = self.identity.addcmul(noise, self.proportions, value=size)
        grid = (maps @ self.points).mT.unflatten(1, images.shape[2:])
        return grid_sample(images, grid, align_corners=False)
