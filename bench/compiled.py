"""Compile every entry of the tile table, with no GPU, and inspect the machine code.

Fails if a kernel exceeds its card's shared memory or, for sm_90, misses the tensor cores. It also prints
the registers that each kernel uses and spills, which differ from one version of Triton to the next.
"""

import argparse
import re
import subprocess
import sys
import tempfile

import triton
from triton.compiler import CompiledKernel

from bench.tiles import compile_sample
from hjtorch.kernels.plan import tiles

# Compute capability -> the section of the table, and the shared memory of a block.
CARDS = {90: ("hopper", 227 * 1024), 86: ("portable", 99 * 1024)}


def inspect(kernel: CompiledKernel) -> dict:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    unit = "wgmma" if "wgmma.mma_async" in ptx else "mma" if "mma.sync" in ptx else "-"
    return {"registers": registers, "spilled": stack, "shared": kernel.metadata.shared, "tensor_cores": unit}


def faults(key: str, capability: int) -> list[str]:
    section, shared = CARDS[capability]
    found, units = [], set()
    for kernel in compile_sample(key, tiles()[section][key], section, capability):
        facts = inspect(kernel)
        print(
            f"sm_{capability}  {key:20} {kernel.name:10}", *(f"{k}={v}" for k, v in facts.items()), flush=True
        )
        units.add(facts["tensor_cores"])
        if facts["shared"] > shared:
            found.append(f"sm_{capability} {key}: {kernel.name} has {facts}")
    if capability == 90 and key.startswith(("halves", "16bit", "tf32")) and "wgmma" not in units:
        found.append(f"sm_90 {key}: no wgmma instruction")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, choices=CARDS, nargs="+", default=list(CARDS))
    parser.add_argument("--only", default="", help="a regular expression for the entries")
    args = parser.parse_args()
    jobs = [(key, c) for c in args.capability for key in tiles()[CARDS[c][0]] if re.search(args.only, key)]
    found = [fault for job in jobs for fault in faults(*job)]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
