"""The command line that every example shares."""

import argparse
import sys
from pathlib import Path

from matplotlib.figure import Figure


def options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="run at a small size")
    parser.add_argument("--output", type=Path, default=f"{Path(sys.argv[0]).stem}.png", help="the picture")
    return parser.parse_args()


def save(figure: Figure, options: argparse.Namespace) -> None:
    figure.savefig(options.output, dpi=100, bbox_inches="tight")
    print(f"saved {options.output}")
