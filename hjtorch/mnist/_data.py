"""MNIST (LeCun, Cortes and Burges), or another data set in its IDX format."""

import gzip
import math
import os
import socket
import struct
import tempfile
import zlib
from http.client import HTTPException
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

MAX_BYTES = 2**32


class Split(NamedTuple):
    """Images as bytes, [count, 1, height, width], and their labels, [count]."""

    images: Tensor
    labels: Tensor

    def to(self, device: torch.device) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))

    def rows(self, index: slice | Tensor) -> "Split":
        return Split(self.images[index], self.labels[index])


class Data(NamedTuple):
    """The examples to train on, to test on and, if some are held out, to validate on."""

    train: Split
    test: Split
    validation: Split | None = None

    @property
    def classes(self) -> int:
        return 1 + max(int(split.labels.max()) for split in self if split is not None)

    def to(self, device: torch.device) -> "Data":
        return Data(
            self.train.to(device), self.test.to(device), self.validation and self.validation.to(device)
        )

    def hold_out(self, count: int) -> "Data":
        """Move the last `count` training examples to the validation split."""
        if not 0 <= count < len(self.train.labels):
            raise ValueError(f"validation must be below the {len(self.train.labels)} examples; got {count}.")
        if count == 0:
            return self
        return Data(self.train.rows(slice(-count)), self.test, self.train.rows(slice(-count, None)))


def load(directory: str | Path | None = None) -> Data:
    """Read the four IDX files from `directory`, or download MNIST once into torch's cache.

    The files may be gzipped or not, be named `train-images-idx3-ubyte` or `train-images.idx3-ubyte`, and lie
    in `directory`, `directory/MNIST/raw` or `directory/raw`. Nothing is written there.
    """
    folder = _download() if directory is None else Path(directory).expanduser()
    train, test = _read_split(folder, "train"), _read_split(folder, "t10k")
    if train.images.shape[1:] != test.images.shape[1:]:
        sizes = " and ".join("×".join(map(str, split.images.shape[2:])) for split in (train, test))
        raise ValueError(f"the training and test images in {folder} must have one size; got {sizes}.")
    return Data(train, test)


def _read_split(folder: Path, split: str) -> Split:
    image_file, label_file = _find(folder, f"{split}-images", 3), _find(folder, f"{split}-labels", 1)
    images, labels = _read_idx(image_file, 3), _read_idx(label_file, 1)
    if len(images) != len(labels):
        raise ValueError(
            f"{image_file} holds {len(images)} images, but {label_file} holds {len(labels)} labels. "
            "Take both from one data set."
        )
    return Split(images.unsqueeze(1), labels.long())


def _find(folder: Path, stem: str, axes: int) -> Path:
    names = [f"{stem}{joint}idx{axes}-ubyte{suffix}" for suffix in ("", ".gz") for joint in "-."]
    for place in (folder, folder / "MNIST" / "raw", folder / "raw"):
        for name in names:
            if (place / name).is_file():
                return place / name
    raise FileNotFoundError(
        f"{names[0]}[.gz] is not in {folder} or {folder / 'MNIST' / 'raw'}. "
        "Give --data the folder that holds the four IDX files, or leave it out to download MNIST."
    )


def _read_idx(path: Path, axes: int) -> Tensor:
    try:
        with path.open("rb") as file:
            # Browsers unpack a download and keep its name, so the content decides.
            return _parse_idx(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file, axes)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {error}. Replace it with a whole copy.") from error


def _parse_idx(file: BufferedIOBase, axes: int) -> Tensor:
    header = file.read(4 + 4 * axes)
    if len(header) < 4 + 4 * axes or header[:4] != bytes([0, 0, 8, axes]):
        raise ValueError(f"it does not start with the header of a {axes}-dimensional IDX array of bytes")
    shape = struct.unpack(f">{axes}I", header[4:])
    size = math.prod(shape)
    if not 0 < size <= MAX_BYTES:
        raise ValueError(f"its header claims {size} bytes, and 1 to {MAX_BYTES} are allowed")
    # In pieces, so that memory follows what the file holds and not what it claims.
    content = bytearray()
    while len(content) <= size and (piece := file.read(2**22)):
        content += piece
    if len(content) != size:
        held = "more" if len(content) > size else len(content)
        raise ValueError(f"its header claims {size} bytes, but it holds {held}")
    return torch.frombuffer(content, dtype=torch.uint8).view(shape)


def _download() -> Path:
    from torchvision.datasets import MNIST
    from torchvision.datasets.utils import check_integrity

    folder = Path(torch.hub.get_dir()) / "hjtorch" / "MNIST"
    for name, md5 in MNIST.resources:
        if not check_integrity(folder / name, md5):
            _fetch([mirror + name for mirror in MNIST.mirrors], folder / name, md5)
    return folder


def _fetch(urls: list[str], path: Path, md5: str) -> None:
    from torchvision.datasets.utils import download_url

    failures = []
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(20)  # torchvision sets none, and would wait for ever behind a silent firewall.
    try:
        for url in urls:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                # Several ranks may download at once; each sees only whole files.
                with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                    download_url(url, scratch, path.name, md5)
                    return os.replace(Path(scratch) / path.name, path)
            except (OSError, HTTPException, RuntimeError) as error:
                failures.append(f"{url}: {error}")
    finally:
        socket.setdefaulttimeout(timeout)
    raise ConnectionError(
        f"could not download MNIST ({'; '.join(failures)}). "
        "Copy its four IDX files into a folder, and pass --data FOLDER."
    )
