"""The extension built from csrc/hopf. x, times, results and parallel_for are addresses."""

def solve(
    pair: bytes,
    count: int,
    item_size: int,
    x: int,
    times: int,
    time: float,
    tolerance: float,
    results: int,
    first: int,
    width: int,
    parallel_for: int,
    threads: int,
    plainest: bool,
    /,
) -> int: ...
