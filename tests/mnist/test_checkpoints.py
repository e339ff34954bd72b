"""Saving and resuming."""

import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from hjtorch.mnist import Settings, Split, load, load_model, train
from hjtorch.mnist._checkpoint import Checkpoint
from hjtorch.mnist._network import Learner
from hjtorch.mnist._outputs import write_atomically
from tests.mnist.samples import SMALL, write_data_set
from tests.released.mnist import save as released


@pytest.mark.parametrize(
    "settings",
    [
        Settings(width=4, batch_size=16, epochs=2.5),
        Settings(width=4, batch_size=16, epochs=2.5, optimizer="adam"),
        Settings("least-squares", alpha=1, tolerance=1e-4),
        Settings("antisymmetric", width=4, batch_size=16, epochs=4.5, depth=4, levels=3),
        Settings(width=4, batch_size=16, epochs=4, depth=6, levels=2, tied=True),
    ],
    ids=["hessian-free", "adam", "least-squares", "within a level", "between levels"],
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
    assert load_model(path)(data.test.images / 255).shape == (31, 3)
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


@pytest.mark.parametrize("split", ["test", "validation"])
def test_a_run_does_not_resume_with_other_examples_to_score(folder, tmp_path, split):
    data, settings = load(folder).hold_out(16), Settings("least-squares")
    train(data, settings, checkpoint=tmp_path / "run.pt")
    images, labels = getattr(data, split)
    with pytest.raises(ValueError, match=f"other {split} data"):
        train(
            data._replace(**{split: Split(images, labels.roll(1))}), settings, checkpoint=tmp_path / "run.pt"
        )


def test_a_flipped_bit_is_refused_or_changes_nothing(folder, tmp_path):
    path = tmp_path / "run.pt"
    weight = train(load(folder), Settings("least-squares"), checkpoint=path).model[1].weight
    whole, refused = path.read_bytes(), 0
    for at in range(0, len(whole), 23):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        try:
            assert torch.equal(load_model(path)[1].weight, weight)
        except ValueError as error:
            refused += "run.pt" in str(error)
    assert refused > len(whole) // 46


def test_a_tensor_marked_as_a_folder_is_refused(folder, tmp_path):
    path = tmp_path / "run.pt"
    train(load(folder), Settings("least-squares"), checkpoint=path)
    content = bytearray(path.read_bytes())
    entry = content.rindex(b"PK\1\2", 0, content.rindex(b"/data/0"))  # in the zip file's directory
    content[entry + 38] ^= 0x10
    path.write_bytes(content)
    with pytest.raises(ValueError, match="run.pt is damaged"):
        load_model(path)


@pytest.mark.parametrize("name", released.RUNS)
def test_checkpoints_of_version_1_open_and_resume(name, tmp_path):
    fixtures, data = Path(released.__file__).parent, released.data()
    path, expected = (
        shutil.copy(fixtures / f"{name}.pt", tmp_path),
        torch.load(fixtures / "expected.pt")[name],
    )
    x, history = data.test.images / 255, torch.load(path)["progress"]["history"]
    torch.testing.assert_close(load_model(path)(x), expected["saved"])
    model, report = train(data, released.RUNS[name], checkpoint=path)
    assert report["history"][: len(history)] == history and len(report["history"]) > len(history)
    torch.testing.assert_close(model(x), expected["final"], atol=0.02, rtol=0)
    assert report["test_accuracy"] == expected["test_accuracy"]
    assert report["settings"]["curvature_every"] == (1 if name == "hessian-free" else None)
    assert train(data, released.RUNS[name], checkpoint=path).report["history"] == report["history"]


def test_a_version_1_checkpoint_is_scored_on_the_present_test_set(tmp_path):
    path, data = shutil.copy(Path(released.__file__).with_name("least-squares.pt"), tmp_path), released.data()
    flipped = data._replace(test=Split(data.test.images, 1 - data.test.labels))
    report = train(flipped, Settings("least-squares", alpha=1, tolerance=1), checkpoint=path).report
    assert report["test_accuracy"] == report["history"][-1]["test_accuracy"] == 0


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
    assert load_model(path)[1].weight.any() and list(tmp_path.glob(".*.partial"))
    command("--model", "least-squares", "--checkpoint", path)
    assert not list(tmp_path.glob(".*.partial"))
