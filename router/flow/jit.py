"""How kernels are compiled: on first call, cached, and without the GIL so that none starves I/O."""

from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar, cast

import numba

from router.flow.jit_cache import KernelCache

P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    return _compile(function, fastmath=False)


def lean_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """A kernel that makes no array, and so is spared counting references to those it is given."""
    return _compile(function, fastmath=False, _nrt=False)


def lean_reordering_kernel(function: Callable[P, R]) -> Callable[P, R]:
    return _compile(function, fastmath={"reassoc", "contract"}, _nrt=False)


def reordering_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """A kernel whose sums may be taken in any order, so that they vectorise."""
    return _compile(function, fastmath={"reassoc", "contract"})


def _compile(function: Callable[P, R], fastmath: bool | set[str], **more: bool) -> Callable[P, R]:
    options = {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": fastmath,
        "no_cfunc_wrapper": True,
        **more,
    }
    compiled = numba.njit(function, **options)
    with suppress(RuntimeError):  # No folder is writable, so every start compiles.
        compiled._cache = KernelCache(compiled)
    return cast(Callable[P, R], compiled)


@kernel
def stored(value: float) -> float:
    """Wrap "the new value or else the old" in this when storing it in a vector loop.

    LLVM would make that a masked store, which takes AMD processors several times as long.
    """
    return value + 0.0
