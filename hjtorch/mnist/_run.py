"""One run, from the data to the report."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm.auto import tqdm

from hjtorch.mnist._checkpoint import Checkpoint, read_checkpoint
from hjtorch.mnist._data import Data
from hjtorch.mnist._least_squares import train_least_squares
from hjtorch.mnist._network import build_network, train_network
from hjtorch.mnist._processes import Processes
from hjtorch.mnist._scoring import accuracy
from hjtorch.mnist._settings import Settings


class Result(NamedTuple):
    """The final model, in evaluation mode, and what `--report` writes."""

    model: nn.Module
    report: dict[str, Any]


def train(
    data: Data,
    settings: Settings | None = None,
    *,
    processes: Processes | None = None,
    checkpoint: str | Path | None = None,
    progress: bool = True,
) -> Result:
    """Train a model on `data`, or go on from `checkpoint` if that file exists.

    The model maps images [batch, 1, height, width], with pixels in [0, 1], to scores [batch, classes].

    >>> from hjtorch.mnist import Split
    >>> labels = torch.arange(4)
    >>> split = Split(255 * torch.eye(4, dtype=torch.uint8).view(4, 1, 2, 2), labels)
    >>> train(Data(split, split), Settings(model="least-squares"), progress=False).report["test_accuracy"]
    1.0
    """
    settings, processes = settings or Settings(), processes or Processes()
    for name, split in data._asdict().items():
        if split is not None and split.images.dtype != torch.uint8:
            raise ValueError(
                f"the {name} images must be torch.uint8, from 0 to 255; got {split.images.dtype}. "
                "For pixels in [0, 1], pass (255 * images).round().byte()."
            )
    data = data.hold_out(settings.validation)
    file = Checkpoint(None if checkpoint is None else Path(checkpoint), settings, data, processes)
    model, data = _build(settings, data.train.images.shape[1:], data.classes), data.to(processes.device)
    model.to(processes.device)
    loop = train_least_squares if settings.model == "least-squares" else train_network
    with tqdm(unit="step", disable=not progress or processes.rank > 0, mininterval=0.5) as bar:
        report = loop(model, settings, data, processes, file, bar)
    scores = {name: value for name, value in report["history"][-1].items() if name.endswith("accuracy")}
    if "test_accuracy" not in scores:
        scores["test_accuracy"] = accuracy(model, data.test, processes)
    context = {
        "parameters": sum(p.numel() for p in model.parameters()),
        "device": str(processes.device),
        "processes": processes.count,
        "threads": torch.get_num_threads(),
        "settings": asdict(settings),
    }
    return Result(model.eval(), scores | context | report)


def load_model(checkpoint: str | Path) -> nn.Module:
    """The model in a checkpoint, on the CPU and in evaluation mode."""
    saved = read_checkpoint(checkpoint)
    with torch.device("meta"):
        model = _build(Settings(**saved["settings"]), saved["data"]["shape"][1:], saved["data"]["classes"])
    model.load_state_dict(saved["model"], assign=True)
    return model.eval()


def _build(settings: Settings, image_shape: tuple[int, ...], classes: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        if settings.model != "least-squares":
            return build_network(settings, tuple(image_shape), classes)
        # The scores are AX. tanh keeps their order.
        linear = nn.Linear(math.prod(image_shape), classes, bias=False)
        nn.init.zeros_(linear.weight)
        return nn.Sequential(nn.Flatten(), linear)
