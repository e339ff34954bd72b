"""Checkpoints: written whole or not at all, and read without running code."""

import os
import pickle
import uuid
import zlib
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import torch

from hjtorch.mnist._data import Data
from hjtorch.mnist._processes import Processes
from hjtorch.mnist._settings import Settings, flag_of

FORMAT = "hjtorch.mnist"
VERSION = 1
# These say how far or by what means to go, not what is being solved.
MAY_CHANGE = ("epochs", "tolerance", "save_memory")


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Replace `path` with what `write` produces. Until that is on the disk, the old file stays whole."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """The contents of a checkpoint, with its tensors on the CPU."""
    remedy = "Give --checkpoint another path."
    with open(path, "rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{path} holds more than tensors and numbers, so it was not read. {remedy}"
            ) from error
        except Exception as error:  # Damaged archives fail in many ways.
            raise ValueError(f"{path} is damaged, or is not a checkpoint. {remedy}") from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f"{path} is not a checkpoint of hjtorch mnist. {remedy}")
    if saved.get("version") != VERSION:
        raise ValueError(f"{path} has format version {saved.get('version')}, not {VERSION}. Upgrade hjtorch.")
    return saved


class Checkpoint:
    """The file that one run saves to and resumes from. With no path it does nothing."""

    def __init__(self, path: Path | None, settings: Settings, data: Data, processes: Processes) -> None:
        self.path, self.writes = path, processes.rank == 0
        self.header: dict[str, Any] = {"format": FORMAT, "version": VERSION, "settings": asdict(settings)}
        if path is not None:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            if 0 < processes.sum(torch.tensor(int(path.exists()), device=processes.device)) < processes.count:
                raise ValueError(f"only some processes can see {path}. Copy it to every machine.")
            images, labels = (tensor.to("cpu", torch.uint8).contiguous().numpy() for tensor in data.train)
            crc = zlib.crc32(labels.data, zlib.crc32(images.data))
            self.header["data"] = {"shape": list(images.shape), "classes": data.classes, "crc32": crc}

    def save(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, progress: dict[str, Any]
    ) -> None:
        if self.path is not None and self.writes:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "progress": progress}
            write_atomically(self.path, lambda file: torch.save(self.header | state, file))

    def resume(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Load the saved state, if there is one, and return its progress."""
        if self.path is None or not self.path.exists():
            return {}
        saved = read_checkpoint(self.path)
        try:
            self._require_same_run(saved)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            return saved["progress"]
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(
                f"{self.path} is damaged ({error!r}). Give --checkpoint another path."
            ) from error

    def _require_same_run(self, saved: dict[str, Any]) -> None:
        differences = [
            f"{flag_of(name)} {value} (now {self.header['settings'][name]})"
            for name, value in saved["settings"].items()
            if name not in MAY_CHANGE and value != self.header["settings"][name]
        ]
        if saved["data"] != self.header["data"]:
            differences.append("other training data")
        if differences:
            raise ValueError(
                f"{self.path} belongs to a run with {', '.join(differences)}. "
                "Repeat that run's options to resume it, or give --checkpoint another path."
            )
