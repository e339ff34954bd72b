"""Hamilton-Jacobi layers, stable ResNets and Hessian-free Newton training for PyTorch."""

import argparse
import sys
from collections.abc import Sequence

from hjtorch import __version__
from hjtorch.cli import check, demo, info, mnist

COMMANDS = {"demo": demo, "mnist": mnist, "info": info, "check": check}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `hjtorch` command and return its exit status."""
    parser = argparse.ArgumentParser(prog="hjtorch", description=__doc__)
    parser.add_argument("--version", action="version", version=f"hjtorch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        return COMMANDS[args.command].run(args) or 0
    except (OSError, ValueError, FloatingPointError, MemoryError) as error:
        print(f"hjtorch {args.command}: error: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
