"""Accuracy on the examples that were not trained on."""

import torch
from torch import nn

from hjtorch.mnist._batches import pixels
from hjtorch.mnist._data import Data, Split
from hjtorch.mnist._processes import Processes


@torch.no_grad()
def accuracy(model: nn.Module, split: Split, processes: Processes) -> float:
    """The fraction of `split` that `model` labels correctly. A score that is not finite counts as wrong."""
    correct = split.labels.new_zeros(())
    images, labels = split.rows(processes.share)
    for start in range(0, len(labels), 250):
        rows = slice(start, start + 250)
        best = model(pixels(images[rows])).max(1)
        correct += ((best.indices == labels[rows]) & best.values.isfinite()).sum()
    return processes.sum(correct).item() / len(split.labels)


def accuracies(model: nn.Module, data: Data, processes: Processes) -> dict[str, float]:
    """The accuracy for the learning curve: on the validation split, or without one on the test split."""
    if data.validation is None:
        return {"test_accuracy": accuracy(model, data.test, processes)}
    return {"validation_accuracy": accuracy(model, data.validation, processes)}
