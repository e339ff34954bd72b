"""The processes of a run: one, or those that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Processes:
    """This process's device and place in the group."""

    device: torch.device = torch.device("cpu")
    group: "dist.ProcessGroup | None" = None
    rank: int = 0
    count: int = 1

    @property
    def share(self) -> slice:
        """The rows that this process works on."""
        return slice(self.rank, None, self.count)

    def sum(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with its sum over the processes."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def mean(self, tensor: Tensor) -> Tensor:
        """The mean of `tensor` over the processes."""
        return self.sum(tensor / self.count)

    @classmethod
    @contextmanager
    def join(cls, device: str | None = None) -> Iterator[Self]:
        """A context that gives this process its device, and joins the others if torchrun started several.

        The default device is a CUDA GPU if there is one, and otherwise the CPU.
        """
        chosen = _choose_device(device)
        if "WORLD_SIZE" not in os.environ:
            yield cls(chosen)
            return
        dist.init_process_group(dist.get_default_backend_for_device(chosen))
        try:
            yield cls(chosen, dist.group.WORLD, dist.get_rank(), dist.get_world_size())
        finally:
            dist.destroy_process_group()


def _choose_device(device_name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    refusal = f"--device must name a device that is present, of type {' or '.join(kinds)}; got {device_name}."
    try:
        # Other accelerators, such as Apple's, are untested, so they are used only on request.
        device = torch.device(device_name or ("cuda" if "cuda" in kinds else "cpu"))
    except RuntimeError as error:
        raise ValueError(refusal) from error
    if device.type not in kinds:
        raise ValueError(refusal)
    if device.type != "cpu":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= (count := torch.accelerator.device_count()):
            raise ValueError(
                f"this process needs {device.type}:{index}, but only {count} such devices are present. "
                "Choose a lower index, start fewer processes, or pass --device cpu."
            )
        device = torch.device(device.type, index)
        torch.accelerator.set_device_index(index)
    return device
