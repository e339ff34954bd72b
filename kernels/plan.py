"""How a problem is scored and tiled: the compile-time constants of every kernel.

A plan's `method` is the arithmetic of the products <p, x>:

    fma      n <= 16. A thread owns a few points and the neurons are broadcast to it. Nothing is padded.
    dot      Tensor cores, on the operands as they are. Float32 is split into two TF32 terms.
    halves   Tensor cores, on float32 operands already split into two float16 halves (see halves.py).

A `stored` plan reads its products from memory, where the `products` kernel left a bounded number of them.

The backward pass must see the very scores that the forward pass saw, and `torch.func` may regroup batches
and heads between the two, so the arithmetic depends only on the points, neurons and dimension of one head.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

TABLE = Path(__file__).with_name("tiles.json")

FEW_POINTS = 32
# Multiply-adds from which a route repays the launches that it adds.
HALVES_WORK = 2**30
SCREEN_WORK = 2**33


@dataclass(frozen=True, eq=False)
class Card:
    """What tiling needs to know about a GPU. `table` names a section of tiles.json."""

    table: str
    processors: int


@dataclass(frozen=True, eq=False)
class Plan:
    """A program holds `own` rows of one side, and loops over the other side `other` rows at a time."""

    task: str  # max, argmax, screen, lse or gradient
    method: str
    stored: bool
    terms: int  # The products for each pair of coordinates: 3 for split float32, and otherwise 1.
    n: int
    times: int
    own: int
    other: int
    depth: int  # The coordinates in a step.
    warps: int
    stages: int
    real: tl.dtype  # Of the accumulators.

    width: int  # The coordinates in a row that a product runs over. Halves are padded.
    pitch: int  # The elements from one such row to the next.
    resident: bool  # One step covers a row, so the own tile is loaded once.
    carry: bool  # Long sums leave the tensor cores, which truncate, after every step.
    axis: int  # The axis of a tile of scores that runs along the other side.
    unmasked: bool  # Masks would slow the loop over the other side, so only a last, ragged tile has them.
    grain: int  # It divides the number of neurons, which allows vector loads of gamma.


@cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card("portable", 2)  # The interpreter.
    properties: Any = torch.cuda.get_device_properties(device)
    roomy = properties.major == 9 and properties.shared_memory_per_block_optin >= 227 * 1024
    return Card("hopper" if roomy else "portable", properties.multi_processor_count)


@cache
def tiles() -> dict[str, dict[str, list[int]]]:
    """section -> "family task widest_n" -> [own, other, depth, warps, stages], as bench/tune.py wrote it."""
    return json.loads(TABLE.read_text())


def family(dtype: torch.dtype, points: int, m: int, n: int) -> str:
    """The family of tiles that suits one head's problem."""
    double = dtype == torch.float64
    if points <= FEW_POINTS and m * n >= 2**16 and not (double and n <= 16):
        return "double" if double else "few"
    large = points * m * max(n, 16) >= HALVES_WORK and min(points, m) >= 128
    widest_fma = 16 if double else 8 if dtype != torch.float32 else 4 if large else 16
    if n <= widest_fma:
        return "fma64" if double else "fma"
    if dtype == torch.float32:
        return "halves" if large else "tf32"
    return "double" if double else "16bit"


def divides_n(points: int, m: int, n: int) -> bool:
    """Whether there are too few scores to fill a card, so that programs must share the coordinates."""
    return n >= 2048 and cdiv(points, 64) * cdiv(m, 64) <= (1024 if points <= FEW_POINTS else 32)


def screens(points: int, m: int, n: int) -> bool:
    """Whether max-plus should find its winners from the high halves, and verify them."""
    return n > 32 and m >= 512 and points * m * n >= SCREEN_WORK


@cache
def entry(card: Card, family: str, task: str, n: int) -> str:
    """The key of the narrowest tile that serves n. `any` serves each task but the gradient."""
    keys = (key.split() for key in tiles()[card.table])
    tasks = (task,) if task == "gradient" else (task, "any")
    fitting = [key for key in keys if key[0] == family and key[1] in tasks and n <= float(key[2])]
    return " ".join(min(fitting, key=lambda key: float(key[2])))


def stores_products(card: Card, family: str, n: int) -> bool:
    """Whether the backward pass does. A row that is too wide for one tile of gradients would otherwise be
    scored again for each block of its coordinates."""
    return entry(card, family, "gradient", n).endswith("inf")


@cache
def plan(
    card: Card,
    family: str,
    task: str,
    dtype: torch.dtype,
    n: int,
    times: int,
    most: int,
    grain: int,
    stored: bool,
    tf32: bool,
) -> Plan:
    """The plan for a task. `most` caps the other tile; `tf32` allows products at TF32 accuracy."""
    method = {"fma": "fma", "fma64": "fma", "halves": "halves"}.get(family, "dot")
    held = min(16, n + times) if method == "fma" else n  # The coordinates that take up registers.
    key = entry(card, "stored" if stored and task != "gradient" else family, "screen" if tf32 else task, held)
    own, other, depth, warps, stages = tiles()[card.table][key]
    terms = 3 if dtype == torch.float32 and not tf32 else 1
    depth = min(depth, max(16, next_power_of_2(n)))
    width = cdiv(n, 16) * 16 if method == "halves" else n
    return Plan(
        task=task,
        method=method,
        stored=stored,
        terms=terms,
        n=n,
        times=times,
        own=own,
        other=min(other, max(most, 4 if method == "fma" else 16)),
        depth=depth,
        warps=warps,
        stages=stages,
        real=tl.float64 if dtype == torch.float64 else tl.float32,
        width=width,
        pitch=2 * width if method == "halves" else n,
        resident=n <= depth and not stored,
        carry=terms == 3 and n > (1024 if method == "halves" else 256),
        axis=0 if method == "fma" else 1,
        unmasked=method == "fma" or (n <= depth and not stored and family in ("halves", "16bit")),
        grain=grain,
    )


def cut(programs: int, wanted: int, size: int, step: int, least: int) -> tuple[int, int]:
    """Cut `size` into spans, each a multiple of `step` and about `least` or more, to get `wanted` programs.

    Returns the span and how many there are.
    """
    count = max(1, min(wanted // programs, size // least))
    span = -(-size // (count * step)) * step
    return span, -(-size // span)
