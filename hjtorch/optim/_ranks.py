"""Agreement between processes."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from hjtorch.optim._space import Space


class Ranks:
    """The collectives of a step. Without a group each is the identity."""

    def __init__(self, group: "dist.ProcessGroup | None", space: Space) -> None:
        self.group, self.space = group, space
        self.rank, self.count = (0, 1) if group is None else (group.rank(), group.size())

    def mean(self, compute: Callable[[], Tensor], size: int) -> Tensor:
        """The mean of the ranks' vectors `compute()`, of length `size`.

        If it raises on one rank it raises on all, so that none is left waiting.
        """
        if self.group is None:
            return compute()
        message = torch.zeros(size + 1, dtype=self.space.dtype, device=self.space.device)
        try:
            message[:size] = compute()
        except Exception:
            message[size] = 1
            dist.all_reduce(message, group=self.group)
            raise
        dist.all_reduce(message, group=self.group)
        if message[size]:
            raise RuntimeError("The closure raised on another rank, so every rank has undone this step.")
        return message[:size] / self.count

    def gather(self, compute: Callable[[], list[int]], size: int) -> list[list[int]]:
        """Each rank's `size` integers `compute()`. If it raises on one rank it raises on all."""
        if self.group is None:
            return [compute()]
        table = torch.zeros(self.count, size, dtype=torch.long)

        def fill() -> Tensor:
            table[self.rank] = torch.tensor(compute())
            return torch.zeros(0)

        self.mean(fill, 0)
        return self.sum(table.to(self.space.device)).tolist()

    def sum(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with its sum over the ranks."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def agree(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with the first rank's: ranks with other thread counts round differently."""
        if self.group is not None:
            dist.broadcast(tensor, group=self.group, group_src=0)
        return tensor

    def numbers(self, *scalars: Tensor) -> list[float]:
        """Scalars to decide by, the same on every rank, for one host synchronisation."""
        if self.group is None and self.space.device.type == "cpu":
            return [x.item() for x in scalars]
        return self.agree(torch.stack(scalars)).tolist()
