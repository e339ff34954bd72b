"""Reading IDX files as people keep them, and downloading them from a mirror on the loopback interface."""

import gzip
import hashlib
import os
import shlex
import socket
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from torchvision.datasets import MNIST

from hjtorch.cli import main
from hjtorch.mnist import Data, Settings, Split, load, train
from tests.mnist.samples import arrays, idx, write_data_set

IMAGES = "train-images-idx3-ubyte"
WHOLE = idx(arrays()[IMAGES])


def assert_is_the_sample(data):
    for tensor, array in zip([*data.train, *data.test], arrays().values(), strict=True):
        np.testing.assert_array_equal(tensor.squeeze(), array)
    assert data.classes == 3


@pytest.mark.parametrize("place", [".", "MNIST/raw", "raw"])
@pytest.mark.parametrize("joint", "-.")
@pytest.mark.parametrize("suffix, zipped", [("", False), (".gz", True), (".gz", False), ("", True)])
def test_every_layout_gives_the_same_data_and_stays_untouched(tmp_path, place, joint, suffix, zipped):
    folder = write_data_set(tmp_path / place, joint=joint, suffix=suffix, zipped=zipped)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for path in folder.iterdir():
        path.chmod(0o444)
    folder.chmod(0o555)
    try:
        assert_is_the_sample(load(tmp_path))
    finally:
        folder.chmod(0o755)
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_a_folder_named_like_a_file_is_passed_over(tmp_path):
    (write_data_set(tmp_path, joint=".") / IMAGES).mkdir()
    assert_is_the_sample(load(tmp_path))


def write_as(folder, rename, convert=lambda name, array: idx(array)):
    for name, array in arrays().items():
        path = folder / rename(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(convert(name, array)))


def write_archive(path, **changes):
    np.savez_compressed(path, **dict(zip(KERAS_KEYS, arrays().values(), strict=True)) | changes)


def write_emnist(folder, name):
    def by_columns(_, array):
        return idx(array.swapaxes(1, 2) if array.ndim == 3 else array)

    write_as(folder, lambda file: f"EMNIST/raw/emnist-{name}-{file.replace('t10k', 'test')}", by_columns)


def write_qmnist(folder):
    def with_origins(_, array):
        if array.ndim == 3:
            return idx(array)
        table = np.column_stack([array, np.full((len(array), 7), 70000)]).astype(">i4")
        return b"\0\0\x0c\x02" + struct.pack(">2I", *table.shape) + table.tobytes()

    def rename(name):
        return f"QMNIST/raw/qmnist-{name.replace('t10k', 'test').replace('idx1-ubyte', 'idx2-int')}.gz"

    write_as(folder, rename, with_origins)


def write_with_apple_metadata(folder):
    write_as(folder, lambda name: f"archive/{name}")
    write_as(folder, lambda name: f"__MACOSX/archive/._{name}", lambda *_: b"")


def write_keras_cache(folder):
    write_archive(folder / "mnist.npz")
    write_archive(folder / "imdb.npz", x_train=np.zeros(3))


def write_behind_a_link_with_a_cycle(folder):
    write_data_set(folder / ".store")
    (folder / "data").symlink_to(folder / ".store")
    (folder / ".store" / "up").symlink_to(folder)


KERAS_KEYS = "x_train", "y_train", "x_test", "y_test"
SHIPPED = {
    "Kaggle": partial(write_as, rename=lambda name: f"input/{name}/{name}"),
    "Kaggle, with both copies": lambda folder: [
        write_as(folder, rename)
        for rename in (lambda n: f"a/{n}/{n}", lambda n: f"a/{n.replace('-idx', '.idx')}")
    ],
    "a folder for each split": partial(write_as, rename=lambda name: f"{name.partition('-')[0]}/{name}"),
    "upper case": partial(write_as, rename=lambda name: f"{name}.gz".upper()),
    "another torchvision root": partial(write_as, rename=lambda name: f"data/FashionMNIST/raw/{name}"),
    "EMNIST": partial(write_emnist, name="digits"),
    "QMNIST": write_qmnist,
    "zipped on a Mac": write_with_apple_metadata,
    "Keras": write_keras_cache,
    "Keras, with a channel and a column": lambda folder: write_archive(
        folder / "MNIST.npz", x_train=arrays()[IMAGES][..., None], y_train=list(arrays().values())[1][:, None]
    ),
    "linked": write_behind_a_link_with_a_cycle,
}


@pytest.mark.parametrize("layout", SHIPPED)
def test_data_as_it_is_shipped(tmp_path, layout):
    SHIPPED[layout](tmp_path)
    assert_is_the_sample(load(tmp_path))


def test_several_sets_are_listed_and_each_option_chooses_one(tmp_path):
    folder = tmp_path / "my data"
    for write in partial(write_emnist, name="letters"), partial(write_emnist, name="digits"), write_qmnist:
        write(folder)
    write_archive(folder / "mnist.npz")
    with pytest.raises(ValueError, match="several data sets") as error:
        load(folder)
    paths = [shlex.split(line)[1] for line in str(error.value).splitlines()[1:]]
    assert len(set(paths)) == 4
    for path in paths:
        assert_is_the_sample(load(path))


@pytest.mark.parametrize("spelling", [{"suffix": ".gz"}, {"joint": "."}])
def test_a_named_file_is_not_mixed_with_another_set_in_its_folder(tmp_path, spelling):
    write_data_set(write_data_set(tmp_path, seed=1), **spelling)
    for name in "train-images{joint}idx3-ubyte{suffix}", "t10k-labels{joint}idx1-ubyte{suffix}":
        assert_is_the_sample(load(tmp_path / name.format(**{"joint": "-", "suffix": ""} | spelling)))


def test_mnist_itself_is_the_default_unless_it_is_incomplete(tmp_path):
    write_data_set(tmp_path / "FashionMNIST" / "raw", seed=1)
    folder = write_data_set(tmp_path / "MNIST" / "raw")
    assert_is_the_sample(load(tmp_path))
    (folder / IMAGES).unlink()
    with pytest.raises(ValueError, match=f"(?s)FashionMNIST.*but no {IMAGES}"):
        load(tmp_path)


def test_a_folder_without_data_is_listed(tmp_path):
    (tmp_path / "mnist_train.csv").touch()
    with pytest.raises(FileNotFoundError, match="mnist_train.csv"):
        load(tmp_path)
    with pytest.raises(ValueError, match="must be a folder"):
        load(tmp_path / "mnist_train.csv")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load(tmp_path / "absent")


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(b"<html>"),
        lambda path: np.savez(path, images=np.zeros(3)),
        partial(write_archive, x_test=np.array([{}, []], dtype=object)),
        partial(write_archive, x_train=arrays()[IMAGES] / 255),
        partial(write_archive, x_train=arrays()[IMAGES].reshape(96, -1)),
        partial(write_archive, y_test=np.eye(31, 3)),
        partial(write_archive, y_test=np.array(31 * ["a"])),
    ],
)
def test_a_bad_archive_is_named(tmp_path, write):
    write(tmp_path / "mnist.npz")
    with pytest.raises(ValueError, match="mnist.npz"):
        load(tmp_path)


def labelled(train_labels, test_labels):
    splits = (torch.as_tensor(labels) for labels in (train_labels, test_labels))
    return Data(*(Split(torch.ones(len(labels), 1, 2, 2, dtype=torch.uint8), labels) for labels in splits))


def test_least_squares_refuses_more_classes_than_fit_in_memory():
    data = labelled(torch.tensor([0, 65535]).repeat(2_000_000), [0])
    with pytest.raises(ValueError, match="GB to train.*labels reach 65535"):
        train(data, Settings("least-squares"))


@pytest.mark.parametrize(
    "data, words",
    [
        (labelled(range(1, 11), range(10)), "alike; got 1 to 10 and 0 to 9"),
        (labelled(range(10), [3, 4, 5, 10]), "alike"),
        (labelled(range(10), range(48, 58)), "alike"),
        (labelled([0, -1], [0]), "between 0 and"),
        (labelled([0, 10**9], [0]), "between 0 and"),
        (labelled([0.0, 1.0], [0]), "integers"),
        (labelled([0, 1], []), "no 0 in it"),
    ],
)
def test_labels_that_cannot_be_learned_are_refused(data, words):
    with pytest.raises(ValueError, match=words):
        train(data, Settings("least-squares"))


@pytest.mark.parametrize(
    "data",
    [labelled(range(1, 27), range(1, 20)), labelled(range(9), range(10)), labelled(*np.eye(2, dtype="u1"))],
)
def test_labels_from_one_in_both_splits_or_a_rare_new_class_are_accepted(data):
    assert train(data, Settings("least-squares")).model[1].out_features == data.classes


def test_holding_out_a_whole_class_of_sorted_data_is_refused():
    with pytest.raises(ValueError, match="Shuffle"):
        train(labelled([0, 0, 1, 1, 2, 2], [0]), Settings(validation=2))


FAULTS = {
    "empty": b"",
    "half a header": WHOLE[:9],
    "truncated": WHOLE[:-1],
    "too long": WHOLE + b"\0",
    "truncated archive": gzip.compress(WHOLE)[:-20],
    "wrong checksum": gzip.compress(WHOLE)[:-8] + bytes(8),
    "garbled archive": gzip.compress(WHOLE)[:10] + b"\xff" * 50,
    "claims gigabytes": WHOLE[:4] + struct.pack(">I", 50_000_000) + WHOLE[8:],
    "claims everything": WHOLE[:4] + b"\xff" * 12 + WHOLE[16:],
    "no images": WHOLE[:4] + bytes(4) + WHOLE[8:16],
    "floats": b"\0\0\x0d" + WHOLE[3:],
    "a web page": b"<html><body>Not found</body></html>",
    "fewer images than labels": idx(arrays()[IMAGES][:-1]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named(tmp_path, fault):
    (write_data_set(tmp_path) / IMAGES).write_bytes(FAULTS[fault])
    with pytest.raises(ValueError, match=IMAGES):
        load(tmp_path)


def test_images_of_two_sizes_are_refused(tmp_path):
    (write_data_set(tmp_path) / IMAGES).write_bytes(idx(arrays()[IMAGES][:, :5]))
    with pytest.raises(ValueError, match="1×5×10 and 1×8×10"):
        load(tmp_path)


def test_a_missing_file_is_named(tmp_path):
    (write_data_set(tmp_path) / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match="(?s)no t10k-labels.*--data"):
        load(tmp_path)


@pytest.fixture
def dead_mirror(monkeypatch, tmp_path):
    """torchvision knows one mirror: a port of ours on which nothing listens."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{port.getsockname()[1]}/"])
        yield


@pytest.fixture
def mirror(dead_mirror, monkeypatch, tmp_path):
    """A second mirror, which serves the folder that this returns."""
    folder = write_data_set(tmp_path / "mirror", suffix=".gz", zipped=True)
    sums = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in sorted(folder.iterdir())]
    monkeypatch.setattr(MNIST, "resources", sums)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        MNIST.mirrors.append(f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield folder
        server.shutdown()


def test_downloads_once_and_repairs_its_cache(mirror, tmp_path):
    assert_is_the_sample(load())
    (cached,) = (tmp_path / "cache").rglob(f"{IMAGES}.gz")
    cached.write_bytes(b"interrupted")
    assert_is_the_sample(load())
    MNIST.mirrors.pop()
    (abandoned := cached.with_name("tmp0")).mkdir()
    os.utime(abandoned, (0, 0))
    assert_is_the_sample(load())
    assert not abandoned.exists()


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror, tmp_path):
    (mirror / f"{IMAGES}.gz").write_bytes(gzip.compress(idx(arrays(seed=1)[IMAGES])))
    with pytest.raises(ConnectionError, match="corrupted"):
        load()
    assert not list((tmp_path / "cache").rglob(f"{IMAGES}*"))


def test_without_a_network_the_error_points_to_data(dead_mirror, capsys):
    assert main(["mnist"]) == 1
    assert "pass --data FOLDER" in capsys.readouterr().err
    assert socket.getdefaulttimeout() is None
