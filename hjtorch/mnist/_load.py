"""Reading MNIST (LeCun, Cortes and Burges), or a data set like it, from IDX files or an .npz archive."""

import gzip
import math
import struct
import zipfile
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np
import torch

from hjtorch.mnist._data import Data, Split, checked
from hjtorch.mnist._download import download
from hjtorch.mnist._search import IdxSet, find_data_set

MAX_BYTES = 2**32  # in one array
# The first four bytes of an IDX file give the type of its entries and the number of its axes.
IMAGE_HEADERS = {b"\0\0\x08\x03": "u1"}
LABEL_HEADERS = {b"\0\0\x08\x01": "u1", b"\0\0\x0c\x01": ">i4", b"\0\0\x0c\x02": ">i4"}
ARCHIVE_KEYS = ("x_train", "y_train", "x_test", "y_test")


def load(directory: str | Path | None = None) -> Data:
    """Read a data set from `directory`, or without one download MNIST once into torch's cache.

    `directory` is searched, with its subfolders, for four IDX files or for Keras's `mnist.npz`. Where it
    holds several data sets, pass the path of any file of the one that you want. Nothing is written there.
    """
    found = find_data_set(download() if directory is None else Path(directory).expanduser())
    if isinstance(found, Path):
        source, data = found, _read_archive(found)
    else:
        source, data = found.folder, Data(_read_split(found, "train"), _read_split(found, "test"))
    try:
        return checked(data)
    except ValueError as error:
        raise ValueError(f"in {source}, {error}") from None


def _read_split(found: IdxSet, split: str) -> Split:
    image_file, label_file = found.files[split, "images"], found.files[split, "labels"]
    images, labels = _read_idx(image_file, IMAGE_HEADERS), _read_idx(label_file, LABEL_HEADERS)
    if len(images) != len(labels):
        raise ValueError(
            f"{image_file} holds {len(images)} images, but {label_file} holds {len(labels)} labels. "
            "Take both from one data set."
        )
    if found.prefix.startswith("emnist"):  # EMNIST stores each image column by column.
        images = np.ascontiguousarray(images.swapaxes(1, 2))
    if labels.ndim == 2:  # QMNIST follows each label with seven numbers about the digit's origin.
        labels = labels[:, 0]
    return Split(torch.from_numpy(images).unsqueeze(1), torch.from_numpy(labels.astype(np.int64)))


def _read_idx(path: Path, headers: dict[bytes, str]) -> np.ndarray:
    try:
        with path.open("rb") as file:
            # Browsers unpack a download and keep its name, so the content decides whether it is gzipped.
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            return _parse_idx(gzip.GzipFile(fileobj=file) if zipped else file, headers)
    except (ValueError, EOFError, struct.error, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {error}. Replace it with a whole copy.") from error


def _parse_idx(file: BufferedIOBase, headers: dict[bytes, str]) -> np.ndarray:
    header = file.read(4)
    if header not in headers:
        expected = " or ".join(each.hex() for each in headers)
        raise ValueError(f"it starts with the bytes '{header.hex()}', not with the IDX header {expected}")
    dtype, axes = np.dtype(headers[header]), header[3]
    shape = struct.unpack(f">{axes}I", file.read(4 * axes))
    size = math.prod(shape) * dtype.itemsize
    if not 0 < size <= MAX_BYTES:
        raise ValueError(f"its header claims {size} bytes, and 1 to {MAX_BYTES} are allowed")
    # Read in pieces, so that a wrong header cannot allocate more memory than the file holds.
    content = bytearray()
    while len(content) <= size and (piece := file.read(2**22)):
        content += piece
    if len(content) != size:
        held = "more" if len(content) > size else len(content)
        raise ValueError(f"its header claims {size} bytes, but it holds {held}")
    return np.frombuffer(content, dtype).reshape(shape)


def _read_archive(path: Path) -> Data:
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {member.filename.removesuffix(".npy"): member.file_size for member in archive.infolist()}
        if not set(ARCHIVE_KEYS) <= sizes.keys():
            raise ValueError(f"it holds {', '.join(sizes) or 'nothing'}")
        if (largest := max(sizes[key] for key in ARCHIVE_KEYS)) > MAX_BYTES:
            raise ValueError(f"an array takes {largest} bytes, and up to {MAX_BYTES} are allowed")
        with np.load(path, allow_pickle=False) as arrays:
            return Data(
                *(_keras_split(arrays[f"x_{name}"], arrays[f"y_{name}"]) for name in ("train", "test"))
            )
    except (
        ValueError,
        TypeError,
        IndexError,
        EOFError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(
            f"cannot read {path}: {error}. It must be a whole .npz archive of {', '.join(ARCHIVE_KEYS)}."
        ) from error


def _keras_split(images: np.ndarray, labels: np.ndarray) -> Split:
    """Keras puts the channels last, if there are any, and some of its data sets have a column of labels."""
    images = np.moveaxis(images, 3, 1) if images.ndim == 4 else images[:, None]
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    return Split(torch.from_numpy(np.ascontiguousarray(images)), torch.from_numpy(labels.copy()))
