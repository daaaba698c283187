"""Compiled kernels on disk, each named by a digest of all that went into it.

numba's own cache looks only at the kernel's file. But callees and constants from other files are
compiled into a kernel, so after an upgrade it would go on running the old ones.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from itertools import chain
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from uuid import uuid4

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps


class KernelCache(NullCache):  # type: ignore[misc]
    def __init__(self, kernel: Any, on_miss: Callable[[], None]) -> None:
        self._kernel, self._on_miss = kernel, on_miss
        self._name = f"{kernel.__module__}.{kernel.__name__}.{sys.implementation.cache_tag}"

    @cached_property
    def _format(self) -> Any:
        """It knows numba's choice of folder. None if none is writable, and nothing is kept."""
        with suppress(RuntimeError):
            return CompileResultCacheImpl(self._kernel.py_func)

    @property
    def _folder(self) -> Path:
        return Path(self._format.locator.get_cache_path())

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # `context.refresh` would also load the compiler, in 0.3 s.
        if self._format:
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                packed = pickle.loads(self._file(signature, context.codegen()).read_bytes())
                return self._format.rebuild(context, packed)
        self._on_miss()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not (self._format and self._format.check_cachable(compiled)):
            return
        file, draft = self._file(signature, compiled.codegen), self._folder / f"{uuid4()}.new"
        with suppress(OSError):  # On a full disk, the next start compiles again.
            try:
                draft.write_bytes(dumps(self._format.reduce(compiled)))
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)
            for other in self._folder.glob(f"{self._name}.*"):
                if other.suffixes[-3] != file.suffixes[-3]:
                    other.unlink()

    def _file(self, signature: Any, codegen: Any) -> Path:
        version = _digest(numba.__version__, numba.config.BOUNDSCHECK, *_contents(self._kernel))
        variant = _digest(codegen.magic_tuple(), *map(_layout, signature))
        return self._folder / f"{self._name}.{version}.{variant}.nbc"


def _contents(value: Any) -> Iterator[object]:
    """All that numba compiles into a kernel that names this value."""
    if function := getattr(value, "py_func", None):
        yield from _contents(sorted(value.targetoptions.items()))
        yield from _contents(function.__defaults__)
        yield from _contents(function.__code__)
        for each in _globals_of(function):
            yield from _contents(each) if each is not value else ()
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


def _layout(kind: Any) -> object:
    """An argument's type, whose own name leaves out the fields of a named tuple."""
    members = kind.types if isinstance(kind, numba.types.BaseTuple) else ()
    fields = kind.fields if isinstance(kind, numba.types.BaseNamedTuple) else ()
    return str(kind), fields, [*map(_layout, members)]


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:16]
