"""Checkpoints: what they hold, and the checks that one is undamaged and belongs to this run."""

import pickle
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from hjtorch.mnist._data import Data, Split
from hjtorch.mnist._outputs import write_atomically
from hjtorch.mnist._processes import Processes
from hjtorch.mnist._settings import Settings

FORMAT = "hjtorch.mnist"
# Version 1 lacks the checksums under "scored_on", the setting "levels", and "depth" in the progress.
VERSION = 2
# A resumed run may change these settings, which do not alter the model or the loss.
MAY_CHANGE = ("epochs", "tolerance", "save_memory")
REMEDY = "Give --checkpoint another path."


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """The contents of a checkpoint, with its tensors on the CPU. No code in the file is run."""
    with open(path, "rb") as file:
        try:
            # torch.save writes a zip archive with a checksum for each member, which torch.load ignores.
            archive = zipfile.ZipFile(file)
            if (name := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"the checksum of {name} is wrong")
            # No checksum covers this flag, and torch.load leaves a member that has it uninitialised.
            if any(member.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY for member in archive.infolist()):
                raise zipfile.BadZipFile("a member is marked as a folder")
            file.seek(0)
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{path} holds more than tensors and numbers, so it was not read. {REMEDY}"
            ) from error
        except Exception as error:  # Damaged archives fail in many ways.
            raise ValueError(f"{path} is damaged, or is not a checkpoint. {REMEDY}") from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f"{path} is not a checkpoint of hjtorch mnist. {REMEDY}")
    if saved.get("version") not in range(1, VERSION + 1):
        raise ValueError(f"{path} has format version {saved.get('version')}, not {VERSION}. Upgrade hjtorch.")
    return saved


@contextmanager
def reporting_damage(path: str | Path) -> Iterator[None]:
    """Name the file if its contents turn out to be incomplete or not to fit the model."""
    try:
        yield
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). {REMEDY}") from error


def saved_depth(saved: dict[str, Any]) -> int:
    """The depth of the saved model, which in multilevel training may be below that of the settings."""
    return saved["progress"].get("depth", saved["settings"]["depth"])


class Checkpoint:
    """The file that one run saves to and resumes from. With no path it does nothing.

    Attributes:
        depth: the depth of the model that `resume` expects.
        settings: those given, except that a run saved with a product at every step goes on that way.
    """

    def __init__(self, path: Path | None, settings: Settings, data: Data, processes: Processes) -> None:
        self.path, self.writes, self.depth = path, processes.rank == 0, settings.first_depth
        self.settings = settings
        self.saved: dict[str, Any] | None = None
        if path is None:
            return
        if 0 < processes.sum(torch.tensor(int(path.exists()), device=processes.device)) < processes.count:
            raise ValueError(f"only some processes can see {path}. Copy it to every machine.")
        shape, crc32 = list(data.train.images.shape), _checksum(data.train)
        self.header: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "settings": asdict(settings),
            "data": {"shape": shape, "classes": data.classes, "crc32": crc32},
            "scored_on": {
                "test": _checksum(data.test),
                "validation": data.validation and _checksum(data.validation),
            },
        }
        if path.exists():
            self.saved = read_checkpoint(path)
            with reporting_damage(path):
                if settings.curvature_every is None and self.saved["settings"]["curvature_every"] == 1:
                    self.settings = replace(settings, curvature_every=1)  # the default of version 0.1
                    self.header["settings"] = asdict(self.settings)
                self._require_same_run(self.saved)
                self.depth = saved_depth(self.saved)

    def save(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, progress: dict[str, Any]
    ) -> None:
        if self.path is not None and self.writes:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "progress": progress}
            users_choice = torch.serialization.get_crc32_options()
            torch.serialization.set_crc32_options(True)
            try:
                write_atomically(self.path, lambda file: torch.save(self.header | state, file))
            finally:
                torch.serialization.set_crc32_options(users_choice)

    def resume(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Load the saved state, if there is one, and return its progress."""
        saved, self.saved = self.saved, None
        if self.path is None or saved is None:
            return {}
        with reporting_damage(self.path):
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            return saved["progress"]

    def _require_same_run(self, saved: dict[str, Any]) -> None:
        now = self.header["settings"]
        differences = [
            f"{Settings.flag(name)} {value} (now {now[name]})"
            for name, value in asdict(Settings(**saved["settings"])).items()
            if name not in MAY_CHANGE and value != now[name]
        ]
        if saved["data"] != self.header["data"]:
            differences.append("other training data")
        for name, checksum in saved.get("scored_on", {}).items():
            if checksum != self.header["scored_on"][name]:
                differences.append(f"other {name} data")
        if differences:
            raise ValueError(
                f"{self.path} belongs to a run with {', '.join(differences)}. "
                "Repeat that run's options to resume it, or give --checkpoint another path."
            )


def _checksum(split: Split) -> int:
    images, labels = (tensor.to("cpu", torch.uint8).contiguous().numpy() for tensor in split)
    return zlib.crc32(labels.data, zlib.crc32(images.data))
