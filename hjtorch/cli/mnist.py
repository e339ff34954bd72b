"""Train a stable network, or the one-layer least-squares model, on MNIST.

For several processes, run: torchrun --standalone --nproc-per-node 2 -m hjtorch mnist
"""

import argparse
import ctypes
import platform
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from hjtorch.mnist import Processes, Settings, load, train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        metavar="PATH",
        help="a folder with IDX files or mnist.npz, or one such file (default: download MNIST)",
    )
    parser.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: cuda if there is one)")
    parser.add_argument("--report", type=Path, metavar="FILE.json", help="write the results and the history")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the learning curves")
    parser.add_argument(
        "--checkpoint", type=Path, metavar="FILE.pt", help="save after each epoch; resume if the file exists"
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    groups = {
        None: parser,
        "network": parser.add_argument_group("stable networks"),
        "least-squares": parser.add_argument_group("least squares"),
    }
    for option in fields(Settings):
        rules, default = option.metadata, option.default
        how: dict[str, Any] = {"action": "store_true", "help": rules["help"]}
        if not isinstance(default, bool):
            kind = rules.get("type", type(default))
            how = {"type": kind, "default": default, "choices": rules.get("choices")}
            how |= {"metavar": {int: "N", float: "X"}.get(kind)}
            how |= {"help": rules["help"] + ("" if default is None else f" (default: {default})")}
        groups[rules.get("only")].add_argument(Settings.flag(option.name), **how)


def run(args: argparse.Namespace) -> int:
    settings = Settings(**{option.name: getattr(args, option.name) for option in fields(Settings)})
    files = {"checkpoint": args.checkpoint, "report": args.report, "plot": args.plot}
    keep_freed_memory()
    with Processes.join(args.device) as processes:
        try:
            _, report = train(
                load(args.data), settings, processes=processes, progress=not args.quiet, **files
            )
        except torch.OutOfMemoryError as error:
            raise MemoryError(
                f"{processes.device} ran out of memory. "
                "Lower --width, --depth or --batch-size, or add --save-memory."
            ) from error
    if processes.rank == 0:
        print(_summary(report))
    return 0


def keep_freed_memory() -> None:
    """Have glibc keep freed memory. Otherwise each step pays page faults for its activations again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)


def _summary(report: dict[str, Any]) -> str:
    lines = []
    if "gradient_norms" in report:
        norms, iterations = report["gradient_norms"], report["cg_iterations"]
        lines.append(
            f"gradient {norms[0]:.3e} -> {norms[-1]:.3e} in {len(iterations)} Newton steps and "
            f"{sum(iterations)} CG iterations{'' if report['converged'] else ', short of --tolerance'}"
        )
    splits = [split for split in ("train", "validation", "test") if f"{split}_accuracy" in report]
    scores = ", ".join(f"{split} accuracy {report[f'{split}_accuracy']:.2%}" for split in splits)
    return "\n".join([*lines, f"{scores} after {report['train_seconds']:.1f} s of training"])
