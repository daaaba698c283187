"""Compiled kernels on disk, each named by a digest of all that went into it.

numba's cache looks only at the kernel's own file. But callees and constants from other files are
compiled into a kernel, so after an upgrade it would go on running the old ones.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from inspect import get_annotations
from itertools import chain
from pathlib import Path
from pickle import UnpicklingError
from types import CodeType, FunctionType, ModuleType
from typing import Any, get_args

import numba
import numpy as np

CACHE_ERRORS = OSError, EOFError, UnpicklingError


@dataclass(eq=False)
class JitSource:
    function: Callable[..., Any]
    options: dict[str, object]
    """For `numba.njit`."""


def compile_cached(source: JitSource) -> Any:
    """As `numba.njit`, with a cache if any folder is writable. Deletes older versions from it."""
    function, code = source.function, source.function.__code__
    classes = [each for each in function.__globals__.values() if isinstance(each, type)]
    kinds = *classes, *function.__annotations__.values()
    layouts = [layout for kind in kinds for layout in _fields_in(kind)]
    parts = numba.config.BOUNDSCHECK, code.co_firstlineno, layouts, *_contents(source)
    digest = sha256(repr(parts).encode()).hexdigest()[:16]
    # numba names the files after the function.
    renamed = FunctionType(code, function.__globals__)
    renamed.__qualname__ = f"{function.__name__}.{sys.implementation.cache_tag}.{digest}"
    try:
        dispatcher = numba.njit(renamed, cache=True, **source.options)
    except RuntimeError:  # No folder is writable.
        return numba.njit(function, **source.options)
    delete_cached(dispatcher, keep=digest)
    return dispatcher


def delete_cached(dispatcher: Any, keep: str | None = None) -> None:
    """Delete a kernel's files, apart from those with the digest `keep`."""
    if not (folder := dispatcher.stats.cache_path):
        return
    module, name = Path(dispatcher.py_func.__code__.co_filename).stem, dispatcher.__name__
    for file in Path(folder).glob(f"{module}.{name}.{sys.implementation.cache_tag}.*"):
        if not (keep and keep in file.name):
            with suppress(OSError):
                file.unlink()


def _contents(value: Any) -> Iterator[object]:
    """All that numba compiles into a kernel that names this value."""
    if isinstance(value, JitSource):
        yield from _contents(sorted(value.options.items()))
        yield from _contents(value.function.__code__)
        for each in _globals_of(value.function):
            yield from _contents(each)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_argcount
        yield from _contents(value.co_consts)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, tuple | list | set | frozenset):
        yield len(value), getattr(value, "_fields", None)
        for each in value if isinstance(value, tuple | list) else sorted(value):
            yield from _contents(each)
    elif isinstance(value, ModuleType) or callable(value):
        yield value.__name__, getattr(value, "_fields", None), getattr(value, "__members__", None)
    else:
        yield value


def _fields_in(annotation: Any) -> Iterator[object]:
    """Those of the named tuples in a type. numba knows such a tuple only by name."""
    members = get_args(annotation)
    if hasattr(annotation, "_fields"):
        yield annotation.__module__, annotation.__name__, annotation._fields
        members = tuple(get_annotations(annotation).values())
    for member in members:
        yield from _fields_in(member)


def _globals_of(function: Callable[..., Any]) -> Iterator[Any]:
    """Those that it names, with what it names in any that is a module."""
    names, scope = _names_in(function.__code__), function.__globals__
    for value in (scope[name] for name in names if name in scope):
        yield value
        if isinstance(value, ModuleType) and value is not np:  # It loads names as they are used.
            yield from (vars(value)[name] for name in names if name in vars(value))


def _names_in(code: CodeType) -> list[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return list(chain(code.co_names, *inner))
