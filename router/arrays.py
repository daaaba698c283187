"""Names for the array types that cross module borders."""

from collections.abc import Mapping, MutableSequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Indices = NDArray[np.uint32]
"""For hot loops: an unsigned index spares numba its check for a negative one."""
Records = NDArray[Any]
"""A structured array: one record of named fields for each link or flow."""
Bools = NDArray[np.bool_]


def quick_view(array: Floats) -> MutableSequence[float]:
    """The same memory, several times faster to index one element at a time from Python."""
    return cast(MutableSequence[float], array.data)


def positions_of(marks: Bools | Ints) -> Ints:
    """As `np.flatnonzero`, whose wrappers cost more than a small network's search."""
    return marks.nonzero()[0]


def keys_among(mapping: Mapping[int, object], numbers: Ints) -> set[int]:
    """Quick if the mapping is empty, as most are, however many the numbers."""
    return mapping.keys() & numbers.tolist() if mapping else set()
