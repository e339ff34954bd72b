"""Reading IDX files as people keep them, and downloading them from a mirror on the loopback interface."""

import gzip
import hashlib
import socket
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from torchvision.datasets import MNIST

from hjtorch.cli import main
from hjtorch.mnist import load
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
    with pytest.raises(ValueError, match="5×10 and 8×10"):
        load(tmp_path)


def test_a_missing_file_is_named(tmp_path):
    (write_data_set(tmp_path) / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match="t10k-labels.*--data"):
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
    assert_is_the_sample(load())


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror, tmp_path):
    (mirror / f"{IMAGES}.gz").write_bytes(gzip.compress(idx(arrays(seed=1)[IMAGES])))
    with pytest.raises(ConnectionError, match="corrupted"):
        load()
    assert not list((tmp_path / "cache").rglob(f"{IMAGES}*"))


def test_without_a_network_the_error_points_to_data(dead_mirror, capsys):
    assert main(["mnist"]) == 1
    assert "pass --data FOLDER" in capsys.readouterr().err
    assert socket.getdefaulttimeout() is None
