"""Time candidate tiles on this GPU, and write the fastest into the table that the package ships.

Candidates compile in parallel. One that fails or changes the result is dropped; one that spills ranks last.
To rehearse without a GPU, set TRITON_INTERPRET=1 and pass --quick and another --table.
"""

import argparse
import json
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import torch

from bench.compiled import inspect
from bench.measure import RESULTS, Table, time_call
from bench.tiles import compile_sample, sample, trying
from hjtorch.kernels import plan


def candidates(key: str) -> list[list[int]]:
    """[own, other, depth, warps, stages]. A fused gradient needs the depth of its forward pass."""
    family, task, widest = key.split()
    n = int(widest.replace("inf", "64"))
    depths = [n] if widest != "inf" else [64, 128]
    if family == "fma":
        shapes = [(128, 4, 1), (128, 8, 1), (256, 4, 1), (256, 8, 1), (256, 8, 2), (512, 16, 4)]
        return [[own, other, 16, warps, 1] for own, other, warps in shapes]
    if family == "fma64":
        return [[own, other, 16, 2, 1] for own, other in product([64, 128], [2, 4])]
    if family == "stored":
        return [[16, 64, 16, 4, 1]]
    if task == "gradient":
        shapes = [(64, 16, 4, 3), (64, 32, 4, 3), (64, 64, 4, 2), (128, 16, 8, 3), (128, 32, 8, 3)]
        if family in ("few", "double"):
            shapes = [(16, 16, 2, 3), (16, 32, 4, 3), (32, 16, 4, 2), (32, 32, 4, 2), (64, 16, 4, 2)]
        return [[own, other, depth, *rest] for (own, other, *rest), depth in product(shapes, depths)]
    if family == "few":
        shapes, depths = [(32, 1), (32, 2), (64, 2), (128, 4)], [n] if widest != "inf" else [32, 64]
        return [[16, other, d, warps, s] for (other, warps), d, s in product(shapes, depths, [3, 5])]
    if family == "double":
        return [[64, 32, 16, 4, 2], [64, 64, 16, 4, 3], [128, 64, 16, 8, 3], [64, 64, 32, 4, 3]]
    streamed = [[128, other, d, 8, s] for other, (d, s) in product([128, 256], [(32, 4), (64, 3), (64, 4)])]
    if widest == "inf":
        return [[64, 64, 64, 4, 3], [64, 64, 32, 4, 3], [64, 128, 64, 4, 3], *streamed]
    shapes = [
        (64, 64, 4, 3),
        (64, 128, 4, 3),
        (128, 64, 4, 2),
        (128, 64, 4, 3),
        (128, 64, 8, 3),
        (128, 128, 8, 2),
    ]
    resident = [[own, other, n, *rest] for own, other, *rest in shapes]
    return resident + (streamed if n > 128 and task != "lse" else [])


def spills(section: str, capability: int, job: tuple[str, list[int]]) -> int | None:
    """Compile into Triton's cache, and count the kernels that spill registers. None if it fails."""
    with suppress(Exception):
        return sum(inspect(kernel)["spilled"] > 0 for kernel in compile_sample(*job, section, capability))


def write(table: dict, path: Path) -> None:
    path.write_text(
        re.sub(r"\[[^]]*]", lambda tile: str(json.loads(tile[0])), json.dumps(table, indent=2)) + "\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", default="", help="a regular expression for the entries")
    parser.add_argument("--quick", action="store_true", help="two candidates, at a tiny size")
    parser.add_argument("--table", type=Path, default=plan.TABLE, help="where to write the table")
    parser.add_argument("--output", type=Path, default=RESULTS)
    args = parser.parse_args()
    device = torch.device(args.device)
    section = plan.card(device).table
    current = plan.tiles()[section]
    jobs = [
        (key, list(tile))
        for key in current
        if re.search(args.only, key)
        for tile in list(dict.fromkeys(map(tuple, [current[key], *candidates(key)])))[
            : 2 if args.quick else None
        ]
    ]
    spilling = [0] * len(jobs)
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
            spilling = list(pool.map(partial(spills, section, 10 * major + minor), jobs))

    log, fastest, expected = Table("tune", device, args.output), {}, {}
    for (key, tile), spilled in zip(jobs, spilling, strict=True):
        try:
            if spilled is None:
                raise RuntimeError("does not compile")
            with trying(section, key, tile):
                call = sample(key, args.device, (40, 20, 3) if args.quick else None)
                result = call().flatten()[:4096].double()
                reference = expected.setdefault(key, result)
                if not (result - reference).abs().max() <= 1e-2 * reference.abs().max():
                    raise RuntimeError("wrong result")
                seconds = time_call(call, device, 0.02).median
        except Exception as error:
            log.add(entry=key, tile=tile, dropped=str(error)[-200:])
            continue
        log.add(entry=key, tile=tile, ms=1e3 * seconds, spilled=spilled)
        if key not in fastest or (spilled, seconds) < fastest[key]:
            fastest[key], current[key] = (spilled, seconds), tile
            write(plan.tiles(), args.table)


if __name__ == "__main__":
    main()
