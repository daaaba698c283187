"""An SQLite file that is opened when it is first needed, and again after a failure."""

import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


class Database:
    """One thread at a time may use it."""

    def __init__(self, file: Path, prepare: Callable[[sqlite3.Connection], None]) -> None:
        """`prepare` checks the format of each new connection, and makes or upgrades the tables."""
        self._file, self._prepare = file, prepare
        self._connection: sqlite3.Connection | None = None

    def connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            connection = sqlite3.connect(self._file, check_same_thread=False)
            try:
                self._prepare(connection)
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def close(self) -> None:
        if self._connection:
            with suppress(sqlite3.Error):
                self._connection.close()
        self._connection = None
