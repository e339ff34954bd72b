"""The processes of a run: one, or those that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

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
        return self.sum(tensor / self.count)


@contextmanager
def join(device_name: str | None) -> Iterator[Processes]:
    """Choose the device, by default a CUDA GPU if there is one, and join torchrun's other processes."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    refusal = f"--device must name a device that is present, of type {' or '.join(kinds)}; got {device_name}."
    try:
        # Other accelerators are used only on request: Apple's has no float64, which the optimiser needs.
        device = torch.device(device_name or ("cuda" if "cuda" in kinds else "cpu"))
    except RuntimeError as error:
        raise ValueError(refusal) from error
    if device.type not in kinds:
        raise ValueError(refusal)
    if device.type != "cpu":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= (count := torch.accelerator.device_count()):
            raise ValueError(
                f"{device.type}:{index} is past the {count} present. Use fewer, or --device cpu."
            )
        device = torch.device(device.type, index)
        torch.accelerator.set_device_index(index)
    if "WORLD_SIZE" not in os.environ:
        yield Processes(device)
        return
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield Processes(device, dist.group.WORLD, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
