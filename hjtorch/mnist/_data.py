"""Labelled images in memory, and the checks on them."""

from typing import NamedTuple

import torch
from torch import Tensor

MAX_CLASSES = 2**16


class Split(NamedTuple):
    """Images as bytes, [count, channels, height, width], and their labels, [count]."""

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
        data = Data(self.train.rows(slice(-count)), self.test, self.train.rows(slice(-count, None)))
        if _share_of_new_labels(self.train.labels[-count:], data.train.labels) > 0.5:
            raise ValueError(
                f"validation holds out the last {count} training examples, but most of them have a label "
                "that none of the others has. Shuffle the examples, or hold out fewer."
            )
        return data


def checked(data: Data) -> Data:
    """`data` with int64 labels, or an error if its splits cannot be trained and scored together."""
    splits = {
        name: _checked_split(split, name) for name, split in data._asdict().items() if split is not None
    }
    train = splits["train"]
    for name, split in list(splits.items())[1:]:
        if split.images.shape[1:] != train.images.shape[1:]:
            sizes = " and ".join("×".join(map(str, each.images.shape[1:])) for each in (train, split))
            raise ValueError(
                f"the train and {name} images must have one size; got {sizes}. Resize one split."
            )
        _require_same_numbering(split.labels, train.labels, name)
    return Data(**splits)


def _checked_split(split: Split, name: str) -> Split:
    images, labels = map(torch.as_tensor, split)
    if images.dtype != torch.uint8:
        raise ValueError(
            f"the {name} images must be torch.uint8, from 0 to 255; got {images.dtype}. "
            "For pixels in [0, 1], pass (255 * images).round().byte()."
        )
    if images.ndim != 4 or images.numel() == 0:
        raise ValueError(
            f"the {name} images must have shape [count, channels, height, width], with no 0 in it; got "
            f"{list(images.shape)}. Give grey images their channel with images[:, None]."
        )
    if labels.is_floating_point() or labels.shape != images.shape[:1]:
        raise ValueError(
            f"the {name} labels must be {len(images)} integers, one for each image; got {labels.dtype} of "
            f"shape {list(labels.shape)}. For one-hot labels, pass labels.argmax(1)."
        )
    labels = labels.long()
    if labels.min() < 0 or labels.max() >= MAX_CLASSES:
        raise ValueError(
            f"the {name} labels must lie between 0 and {MAX_CLASSES - 1}; got {_span(labels)}. "
            "Number the classes from 0."
        )
    return Split(images, labels)


def _require_same_numbering(labels: Tensor, known: Tensor, name: str) -> None:
    """A few labels that training never shows are allowed, unless they reveal that all are off by one."""
    new = _share_of_new_labels(labels, known)
    if new > 0.5 or (new > 0 and any(_share_of_new_labels(labels + by, known) == 0 for by in (-1, 1))):
        raise ValueError(
            f"the train and {name} labels must number the classes alike; got {_span(known)} and "
            f"{_span(labels)}, and {new:.0%} of the {name} labels never occur in training. "
            "If one split counts from 1, subtract 1 from its labels."
        )


def _share_of_new_labels(labels: Tensor, known: Tensor) -> float:
    return int(torch.isin(labels, known.unique().to(labels.device), invert=True).sum()) / len(labels)


def _span(labels: Tensor) -> str:
    return f"{int(labels.min())} to {int(labels.max())}"
