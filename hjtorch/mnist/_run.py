"""One run, from the data to the report."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm.auto import tqdm

from hjtorch.mnist._checkpoint import Checkpoint, read_checkpoint, reporting_damage, saved_depth
from hjtorch.mnist._data import Data, checked
from hjtorch.mnist._least_squares import train_least_squares
from hjtorch.mnist._memory import require_memory
from hjtorch.mnist._network import build_network, train_network
from hjtorch.mnist._outputs import Outputs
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
    report: str | Path | None = None,
    plot: str | Path | None = None,
    progress: bool = True,
) -> Result:
    """Train a model on `data`, or go on from `checkpoint` if that file exists.

    The model maps images [batch, channels, height, width], with pixels in [0, 1], to scores [batch, classes].
    `report` is a file for the results as JSON, and `plot` one for a picture of the learning curves.

    >>> from hjtorch.mnist import Split
    >>> labels = torch.arange(4)
    >>> split = Split(255 * torch.eye(4, dtype=torch.uint8).view(4, 1, 2, 2), labels)
    >>> train(Data(split, split), Settings(model="least-squares"), progress=False).report["test_accuracy"]
    1.0
    """
    settings, processes = settings or Settings(), processes or Processes()
    outputs = Outputs(report=report, plot=plot, checkpoint=checkpoint)
    data = checked(data).hold_out(settings.validation)
    image_shape, classes = data.train.images.shape[1:], data.classes
    with torch.device("meta"):
        final_model = _build(settings, settings.depth, image_shape, classes)
    require_memory(final_model, settings, data.train, processes)
    outputs.prepare(writes=processes.rank == 0)
    file = Checkpoint(outputs.paths.get("checkpoint"), settings, data, processes)
    settings = file.settings
    model, data = _build(settings, file.depth, image_shape, classes), data.to(processes.device)
    model.to(processes.device)
    loop = train_least_squares if settings.model == "least-squares" else train_network
    with tqdm(unit="step", disable=not progress or processes.rank > 0, mininterval=0.5) as bar:
        record = loop(model, settings, data, processes, file, bar)
    results = _report(model.eval(), settings, data, processes, record)
    if processes.rank == 0:
        try:
            outputs.write(results)
        except (OSError, ValueError) as error:
            raise OSError(
                f"training ended with a test accuracy of {results['test_accuracy']:.2%}, but its results "
                f"could not be written: {error}"
            ) from error
    return Result(model, results)


def load_model(checkpoint: str | Path) -> nn.Module:
    """The model in a checkpoint, on the CPU and in evaluation mode."""
    saved = read_checkpoint(Path(checkpoint).expanduser())
    with reporting_damage(checkpoint):
        settings, data = Settings(**saved["settings"]), saved["data"]
        with torch.device("meta"):
            model = _build(settings, saved_depth(saved), data["shape"][1:], data["classes"])
        model.load_state_dict(saved["model"], assign=True)
    return model.eval()


def _build(settings: Settings, depth: int, image_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        if settings.model != "least-squares":
            return build_network(replace(settings, depth=depth, levels=1), tuple(image_shape), classes)
        # The model's scores are AX. The objective applies tanh to them, which keeps their order.
        linear = nn.Linear(math.prod(image_shape), classes, bias=False)
        nn.init.zeros_(linear.weight)
        return nn.Sequential(nn.Flatten(), linear)


def _report(
    model: nn.Module, settings: Settings, data: Data, processes: Processes, record: dict[str, Any]
) -> dict[str, Any]:
    """The training loop's `record`, with the accuracies of this very model and a description of the run."""
    splits = {"validation_accuracy": data.validation, "test_accuracy": data.test}
    scores = {name: accuracy(model, split, processes) for name, split in splits.items() if split is not None}
    last = record["history"][-1]
    last.update({name: score for name, score in scores.items() if name in last})
    context = {
        "parameters": sum(p.numel() for p in model.parameters()),
        "device": str(processes.device),
        "processes": processes.count,
        "threads": torch.get_num_threads(),
        "settings": asdict(settings),
    }
    return scores | context | record
