"""Timing and result tables, shared by the benchmarks."""

import csv
import ctypes
import math
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from cpuinfo import get_cpu_info

RESULTS = Path(__file__).parent / "results"


class Timing(NamedTuple):
    """Seconds a call: the median, and the 20% and 80% quantiles."""

    median: float
    q20: float
    q80: float


def time_call(call: Callable[[], object], device: str | torch.device = "cpu", budget: float = 0.2) -> Timing:
    """Wall-clock time of `call`, after one call to warm up, over about `budget` seconds.

    Short calls run back to back in bursts, so a GPU figure is the larger of the host's and the card's time.
    """

    def burst(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if torch.device(device).type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    burst(1)
    first = burst(1)
    if first > budget:
        return Timing(first, first, first)
    calls = max(1, int(budget / 10 / first))
    samples = [burst(calls) for _ in range(min(10, max(2, int(budget / first))))]
    q20, *_, q80 = statistics.quantiles(samples, n=5, method="inclusive")
    return Timing(statistics.median(samples), q20, q80)


class Table:
    """Rows that are printed, and saved with the hardware and versions, as they are added."""

    def __init__(self, name: str, device: str | torch.device = "cpu", folder: Path = RESULTS) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{name}.csv"
        self.rows: list[dict] = []
        self.context = {"python": platform.python_version(), "torch": torch.__version__}
        if torch.device(device).type == "cuda":
            self.context |= {"triton": version("triton"), "hardware": torch.cuda.get_device_name(device)}
        else:
            self.context["hardware"] = f"{get_cpu_info()['brand_raw']}, {torch.get_num_threads()} threads"

    def add(self, **row: object) -> None:
        print(*(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items()), flush=True)
        self.rows.append(row)
        columns = [*dict.fromkeys(key for row in self.rows for key in row), *self.context]
        with self.path.open("w", newline="") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(row | self.context for row in self.rows)


def peak_megabytes(call: Callable[[], object], device: str | torch.device = "cpu") -> float:
    """The most memory that `call` holds beyond what is held already: on the card, or resident (Linux)."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    if sys.platform != "linux":
        return math.nan

    def high_water() -> int:
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = high_water()
    call()
    return (high_water() - before) / 1e6
