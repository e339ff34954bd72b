"""The check of a layer's arguments."""

from collections.abc import Sequence


def broadcast_time(points: Sequence[int], times: Sequence[int], several: bool = False) -> tuple[int, ...]:
    """The leading shape of a result, from those of x and t. With `several` times, t has one more axis.

    A column of times, [B, 1] for B points, is refused: it would broadcast to [B, B], which is rarely meant.
    """
    points, times = tuple(points), tuple(times)
    if times == (*points, 1) and any(size > 1 for size in points):
        raise ValueError(
            f"t must not be a column with a row for each point, but has leading shape {list(times)} where x "
            f"has {list(points)}. For one time at each point, pass t.squeeze({-2 if several else -1}). For "
            "every time at every point, pass x[None]."
        )
    rank = max(len(points), len(times))
    pairs = list(zip(*((1,) * (rank - len(shape)) + shape for shape in (points, times)), strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(
            f"t must broadcast with the leading shape of x, {list(points)}, but has leading shape "
            f"{list(times)}. Pass one time, or one for each point."
        )
    return tuple(b if a == 1 else a for a, b in pairs)
