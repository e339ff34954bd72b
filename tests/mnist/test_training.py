"""`hjtorch mnist` from end to end, on a small data set."""

import json

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares

from hjtorch.mnist import Data, Processes, Settings, Split, _least_squares, load, load_model, train
from hjtorch.mnist._batches import Batches
from tests.mnist.samples import SMALL, write_data_set


@pytest.mark.parametrize(
    "options",
    [
        "--model verlet",
        "--model euler --tied",
        "--model antisymmetric --dense",
        "--model leapfrog --head max-plus",
        "--model hamiltonian --head log-sum-exp",
        "--depth 4 --save-memory",
        "--depth 8 --levels 3",
        "--optimizer adam",
        "--curvature-every 0",
        "--curvature-every 1",
    ],
)
def test_every_model_learns(command, options, device):
    report = command(*SMALL, "--epochs", 4, "--device", device, *options.split())
    assert report["test_accuracy"] > 0.9 and report["train_seconds"] > 0
    assert report["history"][-1]["loss"] < 0.5 * report["history"][0]["loss"]
    # Of 24 steps, the first 8 measure the curvature, and so do steps 12, 16 and 24. Each level starts afresh.
    products = {"--optimizer adam": 0, "--curvature-every 0": 0, "--curvature-every 1": 24}
    assert report["curvature_products"] == (products | {"--depth 8 --levels 3": 24}).get(options, 11)


def test_defaults_train_on_fewer_examples_than_a_batch_and_draw_the_curves(command, tmp_path, capsys):
    report = command("--plot", tmp_path / "new" / "curves.png")
    assert (report["settings"]["model"], report["settings"]["optimizer"]) == ("verlet", "hessian-free")
    assert report["steps"] == report["curvature_products"] == Settings.epochs
    assert (tmp_path / "new" / "curves.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr()
    assert f"test accuracy {report['test_accuracy']:.2%}" in printed.out and "100%" in printed.err


def test_an_apple_gpu_is_not_the_default(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    with Processes.join(None) as processes:
        assert processes.device.type == "cpu"


def test_pixels_that_are_already_scaled_are_refused(folder):
    train_split, (images, labels), _ = load(folder)
    with pytest.raises(ValueError, match="test images must be torch.uint8"):
        train(Data(train_split, Split(images / 255, labels)), Settings("least-squares"))


def test_the_seed_decides_the_run_and_the_global_generator_is_left_alone(folder):
    state = torch.get_rng_state()
    first, again, other = (
        train(load(folder), Settings(width=4, epochs=2, seed=seed)).model[1].net.weight for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_the_report_scores_the_final_model(command, folder, tmp_path):
    options = ["--epochs", 0.4, "--validation", 16, "--device", "cpu"]  # where the loaded model runs
    report = command(*SMALL, *options, "--checkpoint", tmp_path / "run.pt")
    model, data = load_model(tmp_path / "run.pt"), load(folder)
    assert report["steps"] == 2
    for name, (images, labels) in (("test", data.test), ("validation", data.train.rows(slice(80, None)))):
        expected = (model(images / 255).argmax(1) == labels).double().mean().item()
        assert report[f"{name}_accuracy"] == pytest.approx(expected)


def test_a_model_whose_scores_overflow_gets_nothing_right(command):
    assert command("--optimizer", "adam", "--lr", 1e30, "--epochs", 1)["test_accuracy"] == 0


def test_the_penalty_smooths_the_weights_in_depth(folder):
    rough, smooth = (
        train(load(folder), Settings(width=4, epochs=3, batch_size=16, smoothness=weight)).model[1]
        for weight in (0, 0.1)
    )
    assert smooth.smoothness_penalty() < 0.5 * rough.smoothness_penalty()


def test_each_level_gets_an_equal_share_of_the_steps_and_the_last_is_always_reached(folder):
    model, report = train(load(folder), Settings(width=4, batch_size=16, epochs=1, depth=12, levels=3))
    assert [point["depth"] for point in report["history"]] == [3, 3, 6, 6, 12, 12]
    assert (model[1].net.depth, model[1].net.step) == (12, pytest.approx(1 / 12))
    assert train(load(folder), Settings(width=4, epochs=1, depth=8, levels=4)).model[1].net.depth == 8


def test_an_epoch_shows_each_example_once_and_distorts_it_slightly(folder):
    images, _ = split = load(folder).train
    plain, distorted = (
        torch.cat([x for x, _ in Batches(split, settings, Processes()).starting_at(0)][:6])
        for settings in (Settings(batch_size=16, distortion=size) for size in (0, 1e-3))
    )
    torch.testing.assert_close(plain.unique(dim=0), (images / 255).unique(dim=0))
    assert 0 < (distorted - plain).abs().max() < 0.03


@pytest.mark.parametrize("regulariser", ["identity", "gradient"])
def test_least_squares_finds_scipys_minimum(folder, regulariser, monkeypatch):
    monkeypatch.setattr(_least_squares, "SAMPLE", 48)
    data, alpha = load(folder), 3.0
    a, y = data.train.images.flatten(1).numpy() / 255, np.eye(3)[data.train.labels]
    down, across = np.diff(np.eye(8), axis=0), np.diff(np.eye(10), axis=0)
    differences = np.vstack([np.kron(down, np.eye(10)), np.kron(np.eye(8), across)])
    lx = np.sqrt(alpha) * (np.eye(80) if regulariser == "identity" else differences)
    expected = [least_squares(lambda x, t=t: np.r_[np.tanh(a @ x) - t, lx @ x], np.zeros(80)).x for t in y.T]
    for plain_cg in (False, True):
        options = {"alpha": alpha, "regulariser": regulariser, "tolerance": 1e-5, "plain_cg": plain_cg}
        model, report = train(data, Settings("least-squares", **options))
        np.testing.assert_allclose(model[1].weight.detach(), expected, atol=1e-3)
        assert report["gradient_norms"][0] == pytest.approx(np.linalg.norm(a.T @ y))


def test_least_squares_reports_each_newton_step(command, tmp_path, device):
    report = command("--model", "least-squares", "--device", device, "--plot", tmp_path / "curves.svg")
    norms = report["gradient_norms"]
    assert len(norms) == len(report["cg_iterations"]) + 1 and report["converged"]
    assert norms[-1] <= 0.01 * norms[0] < norms[-2]
    assert report["test_accuracy"] == report["train_accuracy"] == 1
    assert "<svg" in (tmp_path / "curves.svg").read_text()


def test_images_too_large_for_the_preconditioner_train_without_it():
    split = Split(torch.randint(256, (2, 1, 130, 130), dtype=torch.uint8), torch.arange(2))
    assert train(Data(split, split), Settings("least-squares")).report["test_accuracy"] == 1


@pytest.mark.filterwarnings("ignore:HessianFree")
def test_an_unreachable_tolerance_is_reported(command, capsys):
    assert not command("--model", "least-squares", "--alpha", 1, "--tolerance", 1e-30)["converged"]
    assert "short of --tolerance" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options, words",
    [
        ("--epochs 0", "--epochs must be"),
        ("--lr nan", "--lr must be"),
        ("--seed -1", "--seed must be"),
        (f"--seed {2**64}", "--seed must be"),
        ("--epochs 1e308", "--epochs must be"),
        ("--width 1000000000", "--width must be"),
        ("--depth 1000000000 --tied", "--depth must be"),
        ("--width 90000 --depth 90000", "GB to train"),
        ("--depth 6 --levels 3", "multiple of 4"),
        ("--smoothness 1e300", "--smoothness must be"),
        ("--model hamiltonian --width 7", "width must be even"),
        ("--validation 96", "validation must be"),
        ("--device abacus", "--device must"),
        ("--device meta", "--device must"),
        ("--alpha 1", "--alpha does not apply"),
        ("--model least-squares --optimizer adam", "need --optimizer hessian-free"),
        ("--plot curves.doc", "--plot must end in"),
        ("--report .", "--report must name"),
        ("--report taken/report.json", "cannot be written"),
        ("--report same --checkpoint ./same", "different files"),
        ("--optimizer adam --lr 1e30", "Lower --lr"),
    ],
)
def test_bad_options_are_refused(refusal, options, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").write_text(json.dumps({}))
    assert words in refusal(*options.split())
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


@pytest.mark.parametrize("flag, link", [("--report", "link.json"), ("--plot", "link.png")])
def test_results_replace_only_their_own_kind_of_file(command, refusal, tmp_path, flag, link):
    data, old = write_data_set(tmp_path / "data", suffix=".gz", zipped=True), tmp_path / "old.png"
    options = ["--model", "least-squares", "--data", data]
    command(*options, "--checkpoint", old)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for target in old, data / "t10k-labels-idx1-ubyte.gz", data / "t10k-labels-idx1-ubyte":
        (tmp_path / link).symlink_to(target)
        assert "Choose another name" in refusal(*options, flag, tmp_path / link)
        (tmp_path / link).unlink()
    assert "Choose another name" in refusal(*options, flag, old)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert "ordinary file" in refusal(
        *options, flag, tmp_path / link, "--checkpoint", tmp_path / link / "a.pt"
    )


@pytest.mark.parametrize("suffix", [".png", ".pdf", ".svg", ".JPG"])
def test_a_second_run_replaces_the_first_ones_results(command, tmp_path, suffix):
    for seed in 0, 1:
        report = command("--model", "least-squares", "--seed", seed, "--plot", tmp_path / f"curves{suffix}")
    assert report["settings"]["seed"] == 1
