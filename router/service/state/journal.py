"""The journal's file: values by kind and name, in SQLite. Each write is all or nothing."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec

from router.runtime.files import check_format
from router.runtime.tasks import batches
from router.service.database import Database
from router.service.state import format1

FORMAT_VERSION = 2
ROWS_IN_A_STATEMENT = 333
"""SQLite before 3.32 takes 999 values at most."""
WRITES_WORTH_A_CHECKPOINT = 100

_TABLE = (
    "CREATE TABLE IF NOT EXISTS entries (kind, name, value, PRIMARY KEY (kind, name)) WITHOUT ROWID"
)
_SETTINGS = """
    PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 10000;
"""
"""A checkpoint waits for the disk, so it is left to `JournalFile.checkpoint` where possible."""
_REPLACE = "REPLACE INTO entries VALUES {}"
_DELETE = "DELETE FROM entries WHERE (kind, name) IN (SELECT * FROM (VALUES {}))"


class JournalFile:
    """Its methods raise `sqlite3.Error`, and keep what they could not write for the next try."""

    def __init__(self, file: Path) -> None:
        self.unwritten: dict[tuple[str, str], bytes | None] = {}
        """By kind and name. None deletes an entry."""
        self._cleared: set[str] = set()
        self._file = file
        self._database = Database(file, self._prepare)
        self._writes_since_checkpoint = 0

    def read(self) -> dict[str, dict[str, bytes]]:
        """By kind, and then in the order of their names."""
        entries: dict[str, dict[str, bytes]] = defaultdict(dict)
        rows = self._database.connect().execute("SELECT * FROM entries ORDER BY 1, 2")
        for kind, name, value in rows:
            entries[kind][name] = value
        return entries

    def clear(self, kind: str) -> None:
        """The next write begins by deleting all of this kind."""
        self._cleared.add(kind)
        for key in [key for key in self.unwritten if key[0] == kind]:
            del self.unwritten[key]

    def write(self) -> None:
        changes = self.unwritten.items()
        self._writes_since_checkpoint += 1
        with self._database.connect() as database:
            for kind in self._cleared:
                database.execute("DELETE FROM entries WHERE kind = ?", [kind])
            _execute_for(database, _REPLACE, [(*key, value) for key, value in changes if value])
            _execute_for(database, _DELETE, [key for key, value in changes if not value])
        self.unwritten.clear()
        self._cleared.clear()

    def checkpoint(self) -> None:
        """Move SQLite's log into the file now, so that it does not fall to a write of routes."""
        if self._writes_since_checkpoint >= WRITES_WORTH_A_CHECKPOINT:
            self._writes_since_checkpoint = 0
            # The log is as good as the file. If the disk is bad, writes say so.
            with suppress(OSError, sqlite3.Error):
                self._database.connect().execute("PRAGMA wal_checkpoint").fetchone()

    def close(self) -> None:
        self._database.close()

    def _prepare(self, database: sqlite3.Connection) -> None:
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        [version] = database.execute("PRAGMA user_version").fetchone()
        check_format(self._file, version, FORMAT_VERSION)
        database.executescript(_SETTINGS)
        if version < FORMAT_VERSION:
            _upgrade(database)


def _execute_for(
    database: sqlite3.Connection, statement: str, rows: Sequence[tuple[str | bytes, ...]]
) -> None:
    """`executemany` lets go of the GIL at each row, and a busy event loop is slow to return it."""
    for some in batches(rows, ROWS_IN_A_STATEMENT):
        row_marks = ",".join("?" for _ in some[0])
        marks = ",".join(f"({row_marks})" for _ in some)
        database.execute(statement.format(marks), [*chain.from_iterable(some)])


def _upgrade(database: sqlite3.Connection) -> None:
    """Make a new journal, or bring one of format 1 up to date, in one transaction."""
    with database:
        database.execute("BEGIN")
        database.execute(_TABLE)
        for (dead,) in database.execute("SELECT value FROM entries WHERE kind = 'dead'").fetchall():
            outages = msgspec.json.encode(format1.outages_from(dead))
            database.execute(
                "UPDATE entries SET kind = 'outages', value = ? WHERE kind = 'dead'", [outages]
            )
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
