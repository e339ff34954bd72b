"""Adding up what several programs computed, in a fixed order."""

import triton
import triton.language as tl


@triton.jit
def total(
    source: tl.tensor, target: tl.tensor, count: int, size: int, step: tl.constexpr, width: tl.constexpr
) -> None:
    """target[sheet, i] = the sum of source[sheet, :, i], in the target's dtype."""
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(size, width)
    sheet, i = program // tiles, program % tiles * width + tl.arange(0, width)
    sums = tl.zeros((step, width), source.dtype.element_ty)
    for first in range(0, count, step):
        part = first + tl.arange(0, step)[:, None]
        sums += tl.load(
            source + (sheet * count + part) * size + i[None, :], (part < count) & (i < size)[None, :], other=0
        )
    real: tl.constexpr = tl.float64 if target.dtype.element_ty == tl.float64 else tl.float32
    tl.store(target + sheet * size + i, tl.sum(sums, 0).to(real), i < size)
