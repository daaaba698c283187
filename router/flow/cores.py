"""Large searches on all cores. Kernels let go of the GIL, so plain threads will do.

No result depends on the number of cores. `NUMBA_NUM_THREADS` limits how many are used.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numba

Piece = TypeVar("Piece")
Result = TypeVar("Result")

threads: int = numba.config.NUMBA_NUM_THREADS


def on_all_cores(job: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
    if threads == 1 or len(pieces) < 2:
        return list(map(job, pieces))
    with ThreadPoolExecutor(min(threads, len(pieces)), "search") as pool:
        return list(pool.map(job, pieces))


def shares_of(count: int, least: int) -> list[slice]:
    """A share of `count` things for each core, or fewer shares if they would be under `least`."""
    shares = max(1, min(threads, count // max(least, 1)))
    return [slice(count * k // shares, count * (k + 1) // shares) for k in range(shares)]
