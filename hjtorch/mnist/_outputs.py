"""The files that a run writes: checking their paths before it trains, and replacing them safely."""

import glob
import json
import os
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from hjtorch.mnist._search import is_data_name

PICTURE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")
# How a file of each kind starts. A file that starts otherwise may be data or a checkpoint, and is kept.
SIGNATURES = {"report": (b"{",), "plot": (b"\x89PNG", b"%PDF", b"<?xml", b"<svg", b"\xff\xd8")}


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


class Outputs:
    """The paths of a run's report, plot and checkpoint, each of which may be None."""

    def __init__(self, **paths: str | Path | None) -> None:
        self.paths = {kind: Path(path).expanduser() for kind, path in paths.items() if path is not None}
        if len({os.path.realpath(path) for path in self.paths.values()}) < len(self.paths):
            raise ValueError(f"{' and '.join(f'--{kind}' for kind in self.paths)} must name different files.")
        if (plot := self.paths.get("plot")) and plot.suffix.lower() not in PICTURE_SUFFIXES:
            raise ValueError(f"--plot must end in one of {', '.join(PICTURE_SUFFIXES)}; got {plot}.")
        for kind in self.paths:
            self._require_replaceable(kind)

    def prepare(self, writes: bool) -> None:
        """Make the folders, so that a path that cannot be written is found before training and not after.

        The process that `writes` the files also deletes what a killed run left of them.
        """
        for kind, path in self.paths.items():
            target = Path(os.path.realpath(path))
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=target.parent).close()
            except OSError as error:
                raise OSError(
                    f"--{kind} {path} cannot be written ({error.strerror}). Choose another folder."
                ) from error
            if writes:
                for partial in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
                    partial.unlink(missing_ok=True)
        for kind in self.paths:  # One path may have become the folder of another.
            self._require_replaceable(kind)

    def write(self, report: dict[str, Any]) -> None:
        """Write the report and draw the plot, if they were asked for."""
        if "report" in self.paths:
            self._replace("report", lambda file: file.write(json.dumps(report, indent=1).encode() + b"\n"))
        if "plot" in self.paths:
            from hjtorch.mnist._plot import learning_curves

            figure = learning_curves(report)
            self._replace("plot", lambda file: figure.savefig(file, format=self.paths["plot"].suffix[1:]))

    def _replace(self, kind: str, write: Callable[[IO[bytes]], object]) -> None:
        # Check again: where file names ignore case, this run's checkpoint may have taken the path by now.
        self._require_replaceable(kind)
        write_atomically(self.paths[kind], write)

    def _require_replaceable(self, kind: str) -> None:
        path, remedy = self.paths[kind], "Choose another name."
        if path.exists() and not path.is_file():
            raise ValueError(f"--{kind} must name an ordinary file; got {path}. {remedy}")
        if is_data_name(Path(os.path.realpath(path))):
            raise ValueError(f"--{kind} must not have the name of a data file; got {path}. {remedy}")
        if kind in SIGNATURES and path.exists():
            with path.open("rb") as file:
                start = file.read(8)
            if start and not start.startswith(SIGNATURES[kind]):
                raise ValueError(
                    f"--{kind} may replace only a {kind}, but {path} holds something else. {remedy}"
                )
