"""Saves checkpoints of format version 1 in the middle of a run, and what their models and runs give.

Run it with hjtorch 0.1 installed.
"""

from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from hjtorch.mnist import Data, Settings, Split, load_model, train
from hjtorch.mnist._checkpoint import Checkpoint

RUNS = {
    "hessian-free": Settings(width=2, batch_size=8, epochs=4),
    "adam": Settings("antisymmetric", "adam", width=2, batch_size=8, epochs=4, validation=8),
    "least-squares": Settings("least-squares", alpha=1, tolerance=1e-4),
}


def data():
    labels = torch.arange(64) % 2
    images = torch.from_numpy(np.random.RandomState(0).randint(50, size=(64, 1, 8, 8), dtype="uint8"))
    images[labels == 1, :, :4] += 200
    return Data(Split(images[:48], labels[:48]), Split(images[48:], labels[48:]))


def save_and_stop(checkpoint, model, optimizer, progress, save=Checkpoint.save):
    save(checkpoint, model, optimizer, progress)
    if len(progress["history"]) > 1:
        raise KeyboardInterrupt


if __name__ == "__main__":
    x, expected = data().test.images / 255, {}
    for name, settings in RUNS.items():
        path = Path(__file__).with_name(f"{name}.pt")
        with patch.object(Checkpoint, "save", save_and_stop), suppress(KeyboardInterrupt):
            train(data(), settings, checkpoint=path, progress=False)
        model, report = train(data(), settings, progress=False)
        scores = {"saved": load_model(path)(x).detach(), "final": model(x).detach()}
        expected[name] = scores | {"test_accuracy": report["test_accuracy"]}
    torch.save(expected, Path(__file__).with_name("expected.pt"))
