"""What a number in saved state may be. Kernels trust their arrays, so each is checked on loading.

A field of `Columns` names its range as its annotation, and may always hold its default.
"""

from sys import float_info
from typing import Annotated, Any, NamedTuple

import numpy as np

LARGEST_COUNT = 2**62
LARGEST_AMOUNT = 1e60
"""Above any sum of squared costs, and far enough from overflow to be squared again."""
LARGEST_MS = 1e30
"""Above any sum of costs."""
ROUNDING = 1e-6


class BadStateError(ValueError):
    """Saved state that no router could have saved. The message names the place and the cause."""


class Range(NamedTuple):
    least: float
    most: float
    also: float | None = None
    """One more value that is allowed, such as NaN or an infinity."""

    def check(self, name: str, values: Any, default: Any = None) -> None:
        values = np.asarray(values)
        if values.dtype.kind not in "biuf":
            raise BadStateError(f"{name} holds {values.dtype.name}, and not numbers")
        if not values.size or self.least <= values.min().item() <= values.max().item() <= self.most:
            return
        is_bad = ~((values >= np.float64(self.least)) & (values <= np.float64(self.most)))
        for allowed in (each for each in (self.also, default) if each is not None):
            is_bad &= ~np.isnan(values) if np.isnan(allowed).any() else values != allowed
        if is_bad.any():
            limits = f"from {self.least:g} to {self.most:g}"
            raise BadStateError(f"{name} has {values[is_bad][0]}, and must be {limits}")


COUNT, SIGNED = Range(0, LARGEST_COUNT), Range(-LARGEST_AMOUNT, LARGEST_AMOUNT)
MILLISECONDS, SHARE = Range(0, LARGEST_MS), Range(0, 1 + ROUNDING)
TIME = Range(-float_info.max, float_info.max)
"""By a clock that may be anyone's."""

Amount = Annotated[Any, Range(0, LARGEST_AMOUNT)]
AmountOrInfinite = Annotated[Any, Range(0, LARGEST_AMOUNT, np.inf)]
Milliseconds = Annotated[Any, MILLISECONDS]
Rate = Annotated[Any, Range(0, LARGEST_AMOUNT, np.nan)]
Period = Annotated[Any, Range(1e-9, LARGEST_AMOUNT)]
Share = Annotated[Any, SHARE]
Time = Annotated[Any, TIME]


def check_column(name: str, column: Any, default: Any, annotation: Any, rows: range) -> None:
    """With no annotation, a whole number is a count, and any other may have either sign."""
    like = np.asarray(default)
    check_shape(name, column, like.dtype, rows, like.shape)
    usual = SIGNED if like.dtype.kind == "f" else COUNT
    getattr(annotation, "__metadata__", [usual])[0].check(name, column, default)


def check_shape(
    name: str, array: Any, dtype: Any, rows: range, row_shape: tuple[int, ...] | None = ()
) -> None:
    """`rows` is how many it may have. With no `row_shape`, it is a table of any width but 0."""
    if not isinstance(array, np.ndarray) or not np.can_cast(array.dtype, dtype, "same_kind"):
        found = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
        raise BadStateError(f"{name} must be an array of {np.dtype(dtype).name}, and is {found}")
    is_table = array.ndim == 2 and array.shape[1] > 0
    fits = is_table if row_shape is None else array.ndim > 0 and array.shape[1:] == row_shape
    if not (fits and len(array) in rows):
        raise BadStateError(f"{name} has the shape {array.shape}, for {rows[-1]} rows")


def exactly(count: int) -> range:
    return range(count, count + 1)


def require(is_sound: Any, fault: str) -> None:
    if not np.all(is_sound):
        raise BadStateError(fault)
