"""Testing that a user's function is convex or concave."""

import torch
from torch import Tensor

from hjtorch._inputs.functions import Function, call, require_finite
from hjtorch._inputs.gradients import value_and_gradient
from hjtorch._inputs.points import describe


def chords(corners: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Ends of long and short segments all over the hull of corners [m, n], the same on every call."""
    count, dim = corners.shape
    samples = max(5, min(most, 2**20 // dim))
    samples += samples == dim  # so that a reduction over the wrong axis shows in the shape
    generator = torch.Generator().manual_seed(0)
    index = torch.randint(count, (2 * samples, 4), generator=generator, device="cpu").to(corners.device)
    draws = torch.rand(2 * samples, 6, generator=generator, dtype=torch.float64, device="cpu").to(corners)
    weights = (draws[:, :4].log() * (0.5 + 6 * draws[:, 4:5])).softmax(1)
    ends = torch.nn.functional.embedding_bag(index, corners, per_sample_weights=weights, mode="sum")
    start, end = ends.chunk(2)
    # Norms and their like have their kink at the centre, which mixtures of a few corners seldom come near.
    start[::4] = start[::4].lerp(corners.mean(0), draws[:samples:4, 5:] ** 0.25)
    return start, start.lerp(end, draws[samples:, 5:] ** 3)


def bends(
    function: Function, start: Tensor, end: Tensor, name: str, finite: bool = True
) -> tuple[Tensor, Tensor]:
    """How far the function lies below each chord at its middle, [B], and the rounding of that."""
    ends = (start, (start + end) / 2, end)
    first, middle, last = values = [call(function, at, name) for at in ends]
    if finite:
        require_finite(torch.cat(values), torch.cat(ends), name)
    size = torch.stack(values).abs().nan_to_num(0, 0)
    size = size.amax(0) + size.mean()
    # A function may round to float32 inside, or cancel. Over very short chords that is all that bends it.
    before, after = (call(function, ends[1].lerp(at, 2**-12), name) for at in (start, end))
    noise = (before + after - 2 * middle).abs().nan_to_num(0, 0).max()
    precision = 1e-6 if torch.equal(middle, middle.float().to(middle)) else 1e-12
    rounding = torch.minimum(16 * noise + precision * size, 1e-6 * size + 1e-13)
    return ((first + last) / 2 - middle).nan_to_num(0), rounding


@torch.no_grad()
def require_convexity(
    function: Function,
    convexity: str,
    corners: Tensor,
    name: str,
    remedy: str,
    samples: int,
    finite: bool = True,
) -> None:
    """Raise if sampling the hull of `corners` shows that the function is not "convex" or "concave"."""
    start, end = chords(corners, samples)
    call(function, trial := start.clone(), name)
    if not torch.equal(trial, start):
        raise ValueError(f"{name} must not change its argument, but does. Replace its in-place operations.")
    bend, rounding = bends(function, start, end, name, finite)
    if convexity == "neither":
        return
    excess = (-bend if convexity == "convex" else bend) - rounding
    if excess.max() > 0:
        worst = int(excess.argmax())
        raise ValueError(
            f"{name} must be {convexity}, but between {describe(start[worst])} and {describe(end[worst])} it "
            f"lies {bend[worst].abs():.3g} {'above' if convexity == 'convex' else 'below'} its chord. "
            f"{remedy}"
        )
    if convexity == "concave":
        return
    values, slopes = value_and_gradient(lambda points: call(function, points, name), start)
    excess = (values + (slopes * (end - start)).sum(1) - call(function, end, name) - rounding).nan_to_num(
        0, 0
    )
    if excess.max() > 0:
        raise ValueError(
            f"{name} must lie above the tangent planes that autograd gives, but does not at "
            f"{describe(start[int(excess.argmax())])}. Either it is not convex, or part of it bypasses "
            "autograd through detach, numpy or item."
        )
