"""Keeping the garbage collector away from what is built once and lives on."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_lived() -> Iterator[None]:
    """The collector rests during the block, and never looks at what it leaves.

    The imports hold 200,000 objects and a large network millions. A collection that went through
    them would stop every thread for up to a third of a second. They are still freed when the last
    reference goes, but a cycle that is alive now never is. So the engine must hold none.
    """
    gc.collect()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
