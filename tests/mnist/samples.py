"""A small data set in MNIST's format: three classes of noisy 8 × 10 images."""

import gzip
import struct

import numpy as np

SMALL = ("--width", 8, "--batch-size", 16)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def arrays(seed=0):
    random = np.random.default_rng(seed)
    patterns = np.zeros((3, 8, 10))
    patterns[0, :3], patterns[1, :, :4], patterns[2, 4:, 5:] = 1, 1, 1
    result = {}
    for split, count in (("train", 96), ("t10k", 31)):
        labels = random.integers(3, size=count, dtype="uint8")
        images = 150 * patterns[labels] + random.integers(100, size=(count, 8, 10))
        result[f"{split}-images-idx3-ubyte"] = images.astype("uint8")
        result[f"{split}-labels-idx1-ubyte"] = labels
    return result


def write_data_set(folder, *, joint="-", suffix="", zipped=False, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays(seed).items():
        content = gzip.compress(idx(array)) if zipped else idx(array)
        (folder / (name.replace("-idx", f"{joint}idx") + suffix)).write_bytes(content)
    return folder
