"""Refusing a model that cannot fit in memory, before the operating system ends the process for it."""

import math
import os

import torch
from torch import nn

from hjtorch.mnist._data import Split
from hjtorch.mnist._processes import Processes
from hjtorch.mnist._settings import Settings

# The least number of tensors of the weights' size that a step holds, the gradient and the weights included.
WEIGHT_COPIES = {"adam": 4, "hessian-free": 8}


def require_memory(model: nn.Sequential, settings: Settings, train: Split, processes: Processes) -> None:
    """Compare a low estimate of a training step's memory with the machine's. `model` may be on "meta"."""
    if not hasattr(os, "sysconf"):  # Windows
        return
    weights = sum(parameter.numel() for parameter in model.parameters())
    if settings.model == "least-squares":
        classes, pixels = model.get_parameter("1.weight").shape
        remedy = f"Use fewer images, or number the classes without gaps: the labels reach {classes - 1}."
        # Each row has its pixels and, for each class, a target, a score, a residual and a gradient.
        step = len(train.labels) / processes.count * (pixels + 4 * classes)
    else:
        remedy = "Lower --width, --depth or --batch-size, or add --save-memory."
        batch = min(settings.batch_size, len(train.labels)) / processes.count
        positions = 1 if settings.dense else math.prod(math.ceil(side / 4) for side in train.images.shape[2:])
        state = batch * positions * model.get_parameter("1.net.weight").shape[1]
        states = 2 * (2 * math.sqrt(settings.depth) if settings.save_memory else settings.depth)
        step = WEIGHT_COPIES[settings.optimizer] * weights + (states + 8) * state
    # Every model is built on the CPU. A step on an accelerator raises its own error if memory runs out.
    needed = (step if processes.device.type == "cpu" else weights) * torch.get_default_dtype().itemsize
    present = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > present:
        raise ValueError(
            f"a model of {weights:,} parameters needs over {needed / 1e9:,.0f} GB to train, and this "
            f"machine has {present / 1e9:,.0f} GB. {remedy}"
        )
