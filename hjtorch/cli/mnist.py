"""Train a stable network, or the one-layer least-squares model, on MNIST.

For several processes, run: torchrun --standalone --nproc-per-node 2 -m hjtorch mnist
"""

import argparse
import ctypes
import json
import platform
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

from hjtorch.mnist import Settings, load, train
from hjtorch.mnist._checkpoint import write_atomically
from hjtorch.mnist._processes import join
from hjtorch.mnist._settings import flag_of

PICTURES = (".png", ".pdf", ".svg", ".jpg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="the four IDX files (default: download them)"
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
            how = {"type": type(default), "default": default, "choices": rules.get("choices")}
            how |= {"metavar": {int: "N", float: "X"}.get(type(default))}
            how |= {"help": f"{rules['help']} (default: {default})"}
        groups[rules.get("only")].add_argument(flag_of(option.name), **how)


def run(args: argparse.Namespace) -> int:
    settings = Settings(**{option.name: getattr(args, option.name) for option in fields(Settings)})
    _prepare_outputs(args)
    keep_freed_memory()
    with join(args.device) as processes:
        data = load(args.data)
        _, report = train(
            data, settings, processes=processes, checkpoint=args.checkpoint, progress=not args.quiet
        )
    if processes.rank == 0:
        print(_summary(report))
        if args.report:
            write_atomically(
                args.report, lambda file: file.write(json.dumps(report, indent=1).encode() + b"\n")
            )
        if args.plot:
            from hjtorch.mnist._plot import learning_curves

            figure = learning_curves(report)
            write_atomically(args.plot, lambda file: figure.savefig(file, format=args.plot.suffix[1:]))
    return 0


def keep_freed_memory() -> None:
    """Stop glibc from handing each activation back to the system, only to fault it in on the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)


def _prepare_outputs(args: argparse.Namespace) -> None:
    """Find out before training, not after it, that a result could not be written."""
    paths = {f"--{name}": path for name in ("report", "plot", "checkpoint") if (path := getattr(args, name))}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise ValueError(f"{' and '.join(paths)} must name different files.")
    if args.plot and args.plot.suffix.lower() not in PICTURES:
        raise ValueError(f"--plot must end in one of {', '.join(PICTURES)}; got {args.plot}.")
    for flag, path in paths.items():
        if path.exists() and not path.is_file():
            raise ValueError(f"{flag} must name an ordinary file; got {path}. Give it a file name.")
        try:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise OSError(
                f"{flag} {path} cannot be written ({error.strerror}). Choose another folder."
            ) from error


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
