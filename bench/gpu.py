"""One visit to a GPU: check the kernels, run the tests, time everything, and check the memory accesses.

Each stage is stopped after 470 s, and writes its output to a log as it happens. A failure does not stop the
later stages. Without a GPU, --quick rehearses all the stages but the sanitizer at tiny sizes.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import torch

from bench.measure import RESULTS

LIMIT = 470
STAGES = "check", "tests", "layers", "applications", "sanitizer"


def commands(stage: str, args: argparse.Namespace) -> list[str]:
    python, device = shlex.quote(sys.executable), "cuda" if torch.cuda.is_available() else "cpu"
    jobs, quick = min(os.cpu_count(), 16), "--quick" * args.quick
    pytest = f"{python} -m pytest -q -n {jobs} --dist worksteal --tb=short"
    data = f"--data {shlex.quote(str(args.data))}" if args.data else ""
    return {
        "check": [f"{python} -m hjtorch check"],
        "tests": [f"OMP_NUM_THREADS=1 {pytest} {'tests/cli' * args.quick}"],
        "layers": [
            f"{python} -m bench.layers --jobs {jobs} --output {shlex.quote(str(args.output))} {quick}"
        ],
        "applications": [
            f"{python} -m hjtorch mnist {data} {'--epochs 0.01' * args.quick}",
            f"{python} -m bench.fitting --device {device} --only scaling {quick}",
            f"{python} -m bench.pde --device {device} --only convex waves min_plus {quick}",
        ],
        # Without the cache, each tensor is an allocation of its own. torch's kernels have _Z in their names.
        "sanitizer": [
            "OMP_NUM_THREADS=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 "
            f"--target-processes all --kernel-name-exclude kns=_Z {pytest} tests/kernels/test_routes.py"
        ],
    }[stage]


def run(stage: str, args: argparse.Namespace) -> str:
    if stage == "sanitizer" and not torch.cuda.is_available():
        return "not run, as it needs a GPU"
    script = "; ".join(
        ["failed=0", *(f"{line} || failed=1" for line in commands(stage, args)), "exit $failed"]
    )
    log = shlex.quote(str(args.output / f"{stage}.log"))
    limited = f"PYTHONUNBUFFERED=1 timeout {args.limit} bash -c {shlex.quote(script)}"
    line = f"set -o pipefail; {limited} 2>&1 | tee {log}"
    return {0: "passed", 124: "FAILED: out of time"}.get(
        subprocess.run(["bash", "-c", line]).returncode, "FAILED"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--data", type=Path, help="the folder of MNIST, which is otherwise downloaded")
    parser.add_argument("--quick", action="store_true", help="tiny sizes and a few tests, to try the script")
    parser.add_argument("--limit", type=int, default=LIMIT, help="seconds for each stage")
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for the logs")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    summary = []
    for stage in args.only:
        start = time.perf_counter()
        summary.append(f"{stage}: {run(stage, args)} ({time.perf_counter() - start:.0f} s)")
        print(summary[-1], flush=True)
    print("", *summary, sep="\n")
    sys.exit(any("FAILED" in line for line in summary))


if __name__ == "__main__":
    main()
