"""Finding the files of one data set in a folder, as its publishers and the usual tools lay them out."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

# The usual names of the four IDX files, by their split and content.
PARTS = {
    ("train", "images"): "train-images-idx3-ubyte",
    ("train", "labels"): "train-labels-idx1-ubyte",
    ("test", "images"): "t10k-images-idx3-ubyte",
    ("test", "labels"): "t10k-labels-idx1-ubyte",
}
IDX_NAME = re.compile(
    r"(.*?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.](?:ubyte|int)(?:\.gz)?", re.I
)
MAX_FOLDER_DEPTH, MAX_ENTRIES = 5, 100_000
MAX_LISTED = 12


class IdxSet(NamedTuple):
    """The IDX files in one folder that share a prefix, such as "emnist-letters-"."""

    folder: Path
    prefix: str
    files: dict[tuple[str, str], Path]

    @property
    def missing(self) -> list[str]:
        return [self.prefix + name for part, name in PARTS.items() if part not in self.files]


def is_data_name(path: Path) -> bool:
    """Whether a search would take a file of this name for part of a data set."""
    return bool(IDX_NAME.fullmatch(path.name)) or _is_archive(path)


def find_data_set(path: Path) -> IdxSet | Path:
    """The IDX files or the .npz archive that `path` means. It is a folder, or one file of the data set."""
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Give --data a folder, or leave it out to download MNIST."
        )
    if path.is_file():
        return path if path.suffix.lower() == ".npz" else _set_of_file(path)
    # MNIST itself is the default, wherever torchvision would put it and whatever else lies beside it.
    for folder in (path, path / "MNIST" / "raw", path / "raw"):
        for found in _idx_sets(list(_files(folder, depth=0))):
            if not found.prefix and not found.missing:
                return found
    files = list(_files(path, MAX_FOLDER_DEPTH))
    sets = _idx_sets(files)
    complete: list[IdxSet | Path] = [
        *(found for found in sets if not found.missing),
        *filter(_is_archive, files),
    ]
    incomplete = [found for found in sets if found.missing]
    if not complete:
        raise _not_found(path, incomplete, files)
    if len(complete) > 1 or incomplete:  # The user may have meant an incomplete one.
        listing = _listing([_describe(found) for found in (*complete, *incomplete)])
        raise ValueError(f"{path} holds several data sets. Choose one by naming its file:{listing}")
    return complete[0]


def _set_of_file(path: Path) -> IdxSet:
    if not (match := IDX_NAME.fullmatch(path.name)):
        raise ValueError(
            f"--data must be a folder, an .npz archive or an IDX file such as {PARTS['train', 'images']}; "
            f"got {path}. If that is another kind of archive, unpack it first."
        )
    folder, prefix = _set_folder(path.absolute()), match[1].lower()
    files = [path.absolute(), *_files(path.absolute().parent, depth=0), *_files(folder, depth=2)]
    # Files that are named differently, say without .gz, may belong to another data set, so they come last.
    files.sort(key=lambda file: _separators(file) != _separators(path))
    found = next(each for each in _idx_sets(files) if (each.folder, each.prefix) == (folder, prefix))
    if found.missing:
        raise _not_found(folder, [found], files)
    return found


def _separators(file: Path) -> str:
    """What the four names of one download share: their dots, dashes and underscores, .gz's dot included."""
    return re.sub(r"[^-_.]", "", file.name)


def _files(folder: Path, depth: int) -> Iterator[Path]:
    """The visible files up to `depth` folders down, nearest first. Links to folders are followed once."""
    level, seen, left = [folder], {os.path.realpath(folder)}, MAX_ENTRIES
    for _ in range(depth + 1):
        parents, level = level, []
        for parent in parents:
            with suppress(OSError), os.scandir(parent) as scan:  # A folder may be absent or unreadable.
                entries = sorted(
                    islice(scan, left), key=lambda entry: (entry.name.endswith(".gz"), entry.name)
                )
                left -= len(entries)
                for entry in entries:
                    if entry.name.startswith("."):
                        continue
                    if os.path.isfile(entry):
                        yield Path(entry)
                    elif os.path.isdir(entry) and (real := os.path.realpath(entry)) not in seen:
                        seen.add(real)
                        level.append(Path(entry))


def _idx_sets(files: list[Path]) -> list[IdxSet]:
    """Group the IDX files into data sets. Of several copies of one file, the first is used."""
    sets: dict[tuple[Path, str], IdxSet] = {}
    for file in files:
        if match := IDX_NAME.fullmatch(file.name):
            prefix, split, content = map(str.lower, match.groups())
            key = _set_folder(file), prefix
            found = sets.setdefault(key, IdxSet(*key, {}))
            found.files.setdefault((split.replace("t10k", "test"), content), file)
    return list(sets.values())


def _set_folder(file: Path) -> Path:
    """Kaggle puts each file in a folder named after it, and some people give each split a folder."""
    folder = file.parent
    while IDX_NAME.fullmatch(folder.name) or folder.name.lower() in ("train", "test", "t10k"):
        folder = folder.parent
    return folder


def _is_archive(path: Path) -> bool:
    """Keras keeps other data sets, such as imdb.npz, in the same folder and with the same keys."""
    return path.suffix.lower() == ".npz" and "mnist" in path.name.lower()


def _not_found(folder: Path, sets: list[IdxSet], files: list[Path]) -> FileNotFoundError:
    found = _listing([_describe(each) for each in sets] or [str(file) for file in files]) or " no files."
    return FileNotFoundError(
        f"{folder} holds no whole data set. Found:{found}\n"
        "Give --data the folder with the four IDX files, or an .npz archive. "
        "Or leave it out to download MNIST."
    )


def _describe(found: IdxSet | Path) -> str:
    if isinstance(found, IdxSet) and found.missing:
        return f"IDX files in {found.folder}, but no {' or '.join(found.missing)}"
    file = found if isinstance(found, Path) else found.files["train", "images"]
    return f"--data {shlex.quote(str(file))}"


def _listing(lines: list[str]) -> str:
    more = [f"and {len(lines) - MAX_LISTED} more"] if len(lines) > MAX_LISTED else []
    return "".join(f"\n  {line}" for line in [*lines[:MAX_LISTED], *more])
