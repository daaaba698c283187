"""How kernels are compiled: on first call, cached, and without the GIL so that none starves I/O."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import numba
import numpy as np
from numba.core.registry import CPUDispatcher

from router.flow.jit_cache import KernelCache

MOST_NUMBERS_INTERPRETED = 100_000
"""A kernel that is given more than this is worth waiting for."""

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


class _Compiler(NamedTuple):
    thread: int
    on_miss: Callable[[], None]


_compiler: _Compiler | None = None


@contextmanager
def interpreting_meanwhile(on_miss: Callable[[], None]) -> Iterator[None]:
    """While this thread compiles, others run any kernel that is not ready as plain Python.

    That is hundreds of times slower, but a small network need not wait. `on_miss` is called for
    each kernel that is not in the cache.
    """
    global _compiler
    _compiler = _Compiler(threading.get_ident(), on_miss)
    try:
        yield
    finally:
        _compiler = None


class _Kernel(CPUDispatcher):  # type: ignore[misc]
    def _compile_for_args(self, *arguments: Any) -> Any:
        """numba calls this for arguments that it has no code for, and then calls the result."""
        is_elsewhere = (compiler := _compiler) and compiler.thread != threading.get_ident()
        if is_elsewhere and _numbers_in(arguments) <= MOST_NUMBERS_INTERPRETED:
            return self._interpret
        return super()._compile_for_args(*arguments)

    def _interpret(self, *arguments: Any) -> Any:
        with np.errstate(all="ignore"):
            return _as_python(self.interpreted(*arguments))

    @cached_property
    def interpreted(self) -> Callable[..., Any]:
        """The function as it was written, calling other kernels as they were."""
        function, scope = self.py_func, self.py_func.__globals__
        named = {name: scope.get(name) for name in function.__code__.co_names}
        callees = {name: k.interpreted for name, k in named.items() if isinstance(k, _Kernel)}
        return FunctionType(function.__code__, scope | callees, None, function.__defaults__)


def _as_python(result: Any) -> Any:
    """Compiled code returns Python's numbers, and not NumPy's."""
    if type(result) in (tuple, list):
        return type(result)(map(_as_python, result))
    return result.item() if isinstance(result, np.number | np.bool_) else result


def _numbers_in(value: Any) -> int:
    return sum(map(_numbers_in, value)) if isinstance(value, tuple) else np.size(value)


def _note_miss() -> None:
    if compiler := _compiler:
        compiler.on_miss()


def _compile(function: Callable[P, R], fastmath: bool | set[str], **more: bool) -> Callable[P, R]:
    if numba.config.DISABLE_JIT:
        return function
    options = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = _Kernel(function, targetoptions={**options, "fastmath": fastmath, **more})
    compiled._cache = KernelCache(compiled, _note_miss)
    return cast(Callable[P, R], compiled)


@kernel
def stored(value: float) -> float:
    """Wrap "the new value or else the old" in this when storing it in a vector loop.

    LLVM would make that a masked store, which takes AMD processors several times as long.
    """
    return value + 0.0
