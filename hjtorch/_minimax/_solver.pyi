def most_lanes() -> int: ...

# `Search` in csrc/control/program.h explains the arguments. Tensors and functions are passed by address.
def search(
    lanes: int,
    across: bool,
    alternatives: int,
    count: int,
    earliest: bool,
    tolerance: float,
    points: int,
    item_size: int,
    x: int,
    extra: int,
    extra_stride: int,
    results: int,
    first: int,
    width: int,
    parallel_for: int,
    threads: int,
    /,
) -> int: ...
