"""Saving and resuming."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from hjtorch.mnist import Settings, load, load_model, train
from hjtorch.mnist._checkpoint import Checkpoint, write_atomically
from hjtorch.mnist._network import Learner
from tests.mnist.samples import SMALL, write_data_set


@pytest.mark.parametrize(
    "settings",
    [
        Settings(width=4, batch_size=16, epochs=2.5),
        Settings(width=4, batch_size=16, epochs=2.5, optimizer="adam"),
        Settings("least-squares", alpha=1, tolerance=1e-4),
    ],
    ids=["hessian-free", "adam", "least-squares"],
)
def test_an_interrupted_run_resumes_to_the_same_weights(folder, tmp_path, monkeypatch, settings):
    data, path, save, saves = load(folder), tmp_path / "run.pt", Checkpoint.save, []
    unbroken = train(data, settings)

    def save_twice_and_stop(*arguments):
        saves.append(save(*arguments))
        if len(saves) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_twice_and_stop)
    with pytest.raises(KeyboardInterrupt):
        train(data, settings, checkpoint=path)
    resumed = train(data, settings, checkpoint=path)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    losses = [[point["loss"] for point in run.report["history"]] for run in (resumed, unbroken)]
    assert losses[0] == losses[1]
    assert len(saves) == sum("test_accuracy" in point for point in unbroken.report["history"])


def test_a_finished_run_is_reported_again_or_extended(command, refusal, tmp_path):
    options = [*SMALL, "--checkpoint", tmp_path / "run.pt", "--epochs"]
    first = command(*options, 1)
    assert command(*options, 1) == first
    longer = command(*options, 2)
    assert longer["steps"] == 12 and longer["history"][:6] == first["history"]
    assert "--epochs must be at least the 2" in refusal(*options, 1)


def test_another_run_does_not_overwrite_a_checkpoint(command, refusal, tmp_path):
    path = tmp_path / "run.pt"
    options = [*SMALL, "--epochs", 1, "--checkpoint", path]
    command(*options)
    saved = path.read_bytes()
    assert "--model verlet (now euler)" in refusal(*options, "--model", "euler")
    assert "other training data" in refusal(*options, "--data", write_data_set(tmp_path / "other", seed=1))
    assert path.read_bytes() == saved


def test_a_last_step_that_diverges_does_not_replace_the_checkpoint(folder, tmp_path, monkeypatch):
    data, path, step = load(folder), tmp_path / "run.pt", Learner.step
    train(data, Settings(width=4, epochs=1), checkpoint=path)
    saved = path.read_bytes()

    def diverge(learner, *arguments):
        loss = step(learner, *arguments)
        learner.model[1].head.bias.detach().fill_(torch.nan)
        return loss

    monkeypatch.setattr(Learner, "step", diverge)
    with pytest.raises(FloatingPointError, match="weights are not finite"):
        train(data, Settings(width=4, epochs=2), checkpoint=path)
    assert path.read_bytes() == saved


@pytest.mark.parametrize("head", ["max-plus", "log-sum-exp"])
def test_a_sweep_over_numpy_values_saves_readable_checkpoints_in_a_new_folder(folder, tmp_path, head):
    settings = Settings(head=np.str_(head), width=np.int64(4), lr=np.float64(0.5), epochs=np.float32(1))
    data, path = load(folder), tmp_path / "sweep" / "run.pt"
    model, report = train(data, settings, checkpoint=path)
    assert train(data, settings, checkpoint=path).report == report
    assert torch.equal(load_model(path)(data.test.images / 255), model(data.test.images / 255))
    with pytest.raises(ValueError, match="--batch-size must be of type int"):
        Settings(batch_size=16.5)


class RunsCodeWhenLoaded:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_files_that_are_not_ours_are_refused_and_kept(command, refusal, tmp_path):
    path = tmp_path / "run.pt"
    command("--model", "least-squares", "--checkpoint", path)
    whole, ours = path.read_bytes(), torch.load(path, weights_only=True)
    for content, words in [
        (ours | {"progress": RunsCodeWhenLoaded(tmp_path / "ran")}, "was not read"),
        (ours | {"version": 99}, "Upgrade"),
        (ours | {"model": {}}, "damaged"),
        ({"weight": torch.ones(2)}, "not a checkpoint"),
        (whole[: len(whole) // 2], "damaged"),
    ]:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        before = path.read_bytes()
        message = refusal("--model", "least-squares", "--checkpoint", path)
        assert words in message and "run.pt" in message and path.read_bytes() == before
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_during_a_write_leaves_the_previous_checkpoint_whole(command, tmp_path):
    path, context = tmp_path / "run.pt", multiprocessing.get_context("fork")
    command("--model", "least-squares", "--checkpoint", path)
    before, halfway = path.read_bytes(), context.Event()

    def write_half(file):
        file.write(before[:100])
        file.flush()
        halfway.set()
        time.sleep(600)

    writer = context.Process(target=write_atomically, args=(path, write_half))
    writer.start()
    halfway.wait(600)
    writer.kill()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL and path.read_bytes() == before
    assert load_model(path)[1].weight.any()
