"""Every public function and command at a small size, a usual one and ten times that: time and memory.

Targets: at most 1.15x the time of what a user would otherwise write (1.5x with `save_memory`), an import that
adds under 0.2 s to torch's, and no more growth from the usual size to ten times it than the job's own.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bench.measure import Table, peak_megabytes, time_call
from bench.sweep_cases import MARGIN, convex_sets, digits, equations, layers, networks, training

CHILD = """import contextlib, sys, time
from bench.measure import peak_megabytes
def run():
    with contextlib.suppress(SystemExit):
        import hjtorch
        if sys.argv[1:]:
            from hjtorch.cli import main
            assert main() == 0
start = time.perf_counter()
print(peak_megabytes(run), time.perf_counter() - start)"""


def commands(table, folder, pattern):
    """What each adds to a new process that has imported torch."""
    data = ["--data", digits(folder, 200), "--epochs", "1"]
    for arguments in (
        [],
        ["--help"],
        ["info"],
        ["demo", "--output", Path(folder, "demo.png")],
        ["mnist", *data],
    ):
        name = f"hjtorch {arguments[0]}" if arguments else "import hjtorch"
        if re.search(pattern, name):
            done = subprocess.run([sys.executable, "-c", CHILD, *arguments], capture_output=True, check=True)
            megabytes, seconds = map(float, done.stdout.split()[-2:])
            table.add(
                case=name, ms=1e3 * seconds, mb=megabytes, missed="time" * (not arguments and seconds > 0.2)
            )


def measure(table, case, device, quick):
    usual = {}
    for size in [case.small] if quick else [case.small, case.usual, 10 * case.usual]:
        torch.manual_seed(0)
        calls = case.build(size)
        # Taking turns keeps a slow moment of the machine from falling on one side alone.
        turns = [[time_call(call, device, 0.01).median for call in calls] for _ in calls]
        row = {}
        for prefix, call, seconds in zip(["", "plain_"], calls, zip(*turns, strict=True), strict=False):
            row |= {f"{prefix}ms": 1e3 * min(seconds), f"{prefix}mb": peak_megabytes(call, device)}
        if len(calls) == 2:
            row["ratio"] = row["ms"] / row["plain_ms"]
        if size == case.usual:
            usual = row
        elif usual:
            row["growth"] = row["ms"] / usual["ms"]
        misses = {
            "time": row.get("ratio", 0) > case.limit,
            "growth": row.get("growth", 0) > MARGIN * case.own,
        }
        table.add(
            case=case.name, axis=case.axis, size=size, **row, missed="+".join(filter(misses.get, misses))
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the small sizes alone")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases to run")
    options = parser.parse_args()
    table = Table("sweep", options.device)
    if options.device != "cpu":
        torch.set_default_device(options.device)
    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        for case in *layers(), *equations(), *convex_sets(), *networks(), *training(folder):
            if re.search(options.only, case.name):
                measure(table, case, options.device, options.quick)
        commands(table, folder, options.only)


if __name__ == "__main__":
    main()
