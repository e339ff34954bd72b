"""Downloading MNIST from torchvision's mirrors into torch's cache."""

import os
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import torch

TIMEOUT_SECONDS = 20
ABANDONED_AFTER_SECONDS = 3600


def download() -> Path:
    """The folder that holds MNIST, after fetching each file that is missing or fails its checksum."""
    from torchvision.datasets import MNIST
    from torchvision.datasets.utils import check_integrity

    folder = Path(torch.hub.get_dir()) / "hjtorch" / "MNIST"
    # A killed download leaves its scratch folder behind. A recent one may belong to another process.
    for scratch in folder.glob("tmp*"):
        with suppress(OSError):
            if time.time() - scratch.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                shutil.rmtree(scratch)
    for name, md5 in MNIST.resources:
        if not check_integrity(folder / name, md5):
            _fetch([mirror + name for mirror in MNIST.mirrors], folder / name, md5)
    return folder


def _fetch(urls: list[str], path: Path, md5: str) -> None:
    from torchvision.datasets.utils import download_url

    failures = []
    timeout = socket.getdefaulttimeout()
    # torchvision sets no timeout, and would wait for ever behind a firewall that drops its packets.
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        for url in urls:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                # Several processes may download at once, so a file gets its name only when it is whole.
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
