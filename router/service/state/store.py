"""The state folder.

`journal.db` (SQLite) holds the routes, each flow's last move, the orders, the links that are out
and the flows that were removed, and is written before anything is published. `learned.zip` holds
all that the engine knows, and is replaced whole every few seconds. A failure to write is counted
and logged, and routing goes on.

Each file has its own format version, and goes from an older one to today's in one atomic write. So
a migration that is cut short leaves two files that both open.
"""

import errno
import fcntl
import io
import logging
import os
import secrets
import sqlite3
import time
import zipfile
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from router.engine.handover import Journal
from router.engine.links.estimates import Outage
from router.engine.saved import Saved
from router.errors import InputError
from router.protocol.control import Order
from router.protocol.routes import Route, RouteChange
from router.service import corrupt
from router.service.logs import ThrottledLog
from router.service.state import format1
from router.service.status import Storage

FORMAT_VERSION = 2
_DISK_FAULTS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
JOURNAL, LEARNED = "journal.db", "learned.zip"
MOST_SUPERSEDED_MOVES = 100_000
ROWS_IN_A_STATEMENT = 333
"""SQLite before 3.32 takes 999 values at most."""
WRITES_WORTH_A_CHECKPOINT = 100
_NUMPY_ARRAY = 1
_TABLE = (
    "CREATE TABLE IF NOT EXISTS entries (kind, name, value, PRIMARY KEY (kind, name)) WITHOUT ROWID"
)
_SETTINGS = """
    PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 10000;
"""
"""A checkpoint waits for the disk, so it is left to `Store.checkpoint` where possible."""
_SELECT = "SELECT * FROM entries ORDER BY kind, name"
_DELETE = "DELETE FROM entries WHERE (kind, name) IN (SELECT * FROM (VALUES {}))"

Row = tuple[str | bytes, ...]

log = logging.getLogger("router.state")


class FolderInUseError(InputError):
    pass


class Store:
    def __init__(self, folder: Path) -> None:
        """Takes the folder's lock, which the system releases however the process ends."""
        self.folder = folder
        self.write_failures = 0
        self.files_set_aside = 0
        self.failing: set[str] = set()
        self.learned_saved_at = 0.0
        self._database: sqlite3.Connection | None = None
        self._unwritten: dict[tuple[str, str], bytes | None] = {}
        self._writes = 0
        """Since the last checkpoint."""
        self._unrecorded: dict[str, bytes] = {}
        """Each flow's last move, if the history may not have it yet."""
        self._superseded: deque[str] = deque()
        """The entries for such moves that a later one has replaced."""
        self._outages: list[Outage] | None = None
        """The last whole list of them, unless more have been added since."""
        self._outage_additions = 0
        """Each is an entry, named by its number."""
        self._log = ThrottledLog(log)
        self._lock: int | None = None
        try:
            self._take_lock()
        except BlockingIOError:
            raise FolderInUseError(f"{folder}: another router is using this state folder") from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                cause = f"cannot keep state here ({error.strerror}); choose a --state-dir"
                raise InputError(f"{folder}: {cause}") from None

    def close(self) -> None:
        if self._database:
            with suppress(sqlite3.Error):
                self._database.close()
        if self._lock is not None:
            os.close(self._lock)
        self._database = self._lock = None

    @property
    def storage(self) -> Storage:
        counts = self.write_failures, self.files_set_aside
        return Storage(not self.failing, *counts, self.learned_saved_at)

    def read_journal(self) -> tuple[Journal, dict[str, float]]:
        """With when each flow that is gone was removed, oldest first."""
        if (self.folder / JOURNAL).exists():
            with self._setting_aside(JOURNAL):
                values: dict[str, list[bytes]] = defaultdict(list)
                for kind, name, value in self._connect().execute(_SELECT):
                    values[kind].append(value)
                    self._superseded += [name] * (kind == "superseded")

                self._outage_additions = len(values["outages"])
                decode = msgspec.json.decode
                outages = [decode(value, type=list[Outage]) for value in values["outages"]]
                removed = (decode(value, type=tuple[float, str]) for value in values["removed"])
                journal = Journal(
                    [decode(value, type=Route) for value in values["route"]],
                    [
                        decode(value, type=RouteChange)
                        for value in values["superseded"] + values["move"]
                    ],
                    [
                        order
                        for value in values["orders"]
                        for order in decode(value, type=list[Order])
                    ],
                    [*chain(*outages)] if outages else None,
                )
                return journal, {flow: at for at, flow in sorted(removed)}
        return Journal(), {}

    def read_learned(self) -> Saved | None:
        if (self.folder / LEARNED).exists():
            with self._setting_aside(LEARNED), zipfile.ZipFile(self.folder / LEARNED) as archive:
                self._check_version(LEARNED, version := int(archive.read("version")))
                packed = archive.read("learned.msgpack")
                if version == 1:
                    return format1.saved_from(
                        msgspec.msgpack.decode(packed, ext_hook=_unpack_array)
                    )
                return msgspec.msgpack.decode(packed, type=Saved, ext_hook=_unpack_array)
        return None

    def journal(
        self,
        routes: Mapping[str, bytes],
        moves: Mapping[str, bytes] | None = None,
        orders: list[Order] | None = None,
    ) -> None:
        """Record all of this or none of it. Routes and moves are by flow."""
        unwritten = self._unwritten
        unwritten.update((("route", flow), payload) for flow, payload in routes.items())
        if moves:
            self._keep_superseded(moves)
            unwritten.update((("move", flow), payload) for flow, payload in moves.items())
        if orders is not None:
            unwritten["orders", ""] = msgspec.json.encode(orders)
        self._write_journal()

    def set_outages(self, outages: list[Outage]) -> None:
        """They are written with the next call of `journal`."""
        if outages != self._outages:
            self._outages, self._unwritten["outages", ""] = outages, msgspec.json.encode(outages)
            for number in range(self._outage_additions):
                self._unwritten["outages", str(number)] = None
            self._outage_additions = 0

    def add_outages(self, outages: list[Outage]) -> None:
        """As `set_outages`, at a cost that does not grow with those that are out already."""
        if outages:
            self._unwritten["outages", str(self._outage_additions)] = msgspec.json.encode(outages)
            self._outages, self._outage_additions = None, self._outage_additions + 1

    def note_moves_recorded(self) -> None:
        """The history has every move so far, so each flow's last is all that need stay here."""
        self._unrecorded = {}
        while self._superseded:
            self._forget(("superseded", self._superseded.pop()))

    def forget_flows(self, flows: Iterable[str], removed_at: Mapping[str, float | None]) -> None:
        """Drop these flows' routes. Note when others were removed or, with None, forget it."""
        self._unwritten.update(((kind, flow), None) for flow in flows for kind in ("route", "move"))
        for flow, at in removed_at.items():
            self._unwritten["removed", flow] = (
                None if at is None else msgspec.json.encode((at, flow))
            )
        self._write_journal()

    def checkpoint(self) -> None:
        """Move the journal's log into its file, at a time when no route is waiting for that."""
        if self._database and self._writes >= WRITES_WORTH_A_CHECKPOINT:
            self._writes = 0
            with suppress(sqlite3.Error):  # The log is as good. If the disk is bad, writes say so.
                self._database.execute("PRAGMA wal_checkpoint").fetchone()

    def set_aside(self, name: str, damage: Exception) -> None:
        path = self.folder / name
        try:
            corrupt.set_aside(path, damage)
        except OSError as error:
            message = "%s is corrupt (%s), and cannot be set aside (%s); starting without it"
            log.error(message, path, damage, error.strerror)
        else:
            self.files_set_aside += 1

    def write_learned(self, learned: Saved) -> int:
        """Returns the size in bytes."""
        packed = msgspec.msgpack.encode(learned, enc_hook=_pack_array)
        draft = self.folder / f"{LEARNED}.new"
        with self._surviving(LEARNED):
            self._take_lock()
            try:
                with draft.open("wb") as file:
                    with zipfile.ZipFile(file, "w") as archive:
                        archive.writestr("version", str(FORMAT_VERSION))
                        archive.writestr("learned.msgpack", packed)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self.folder / LEARNED)
            finally:
                draft.unlink(missing_ok=True)
            self.learned_saved_at = time.time()
        return len(packed)

    def _keep_superseded(self, moves: Mapping[str, bytes]) -> None:
        for flow in self._unrecorded.keys() & moves.keys():
            if self._unrecorded[flow] == moves[flow]:  # A backlog can bring a move a second time.
                continue
            self._superseded.append(name := secrets.token_hex(8))
            self._unwritten["superseded", name] = self._unrecorded[flow]
        while len(self._superseded) > MOST_SUPERSEDED_MOVES:
            self._forget(("superseded", self._superseded.popleft()))
        self._unrecorded.update(moves)

    def _forget(self, key: tuple[str, str]) -> None:
        if self._unwritten.pop(key, None) is None:
            self._unwritten[key] = None

    def _write_journal(self) -> None:
        if unwritten := self._unwritten:
            self._writes += 1
            with self._surviving(JOURNAL), self._connect() as database:
                rows = [(*key, value) for key, value in unwritten.items() if value]
                _execute_for(database, "REPLACE INTO entries VALUES {}", rows)
                if len(rows) < len(unwritten):
                    _execute_for(database, _DELETE, [k for k, v in unwritten.items() if not v])
            if JOURNAL not in self.failing:
                unwritten.clear()

    def _take_lock(self) -> None:
        if self._lock is None:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
                raise
            self._lock = descriptor

    def _connect(self) -> sqlite3.Connection:
        if self._database is None:
            self._take_lock()
            database = sqlite3.connect(self.folder / JOURNAL, check_same_thread=False)
            try:
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
                [version] = database.execute("PRAGMA user_version").fetchone()
                self._check_version(JOURNAL, version)
                database.executescript(_SETTINGS)
                if version < FORMAT_VERSION:
                    _upgrade_journal(database)
            except BaseException:
                database.close()
                raise
            self._database = database
        return self._database

    def _check_version(self, name: str, version: int) -> None:
        if version > FORMAT_VERSION:
            cause = f"written by a newer release (format {version}); upgrade, or move it away"
            raise InputError(f"{self.folder / name}: {cause}")

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
            self.failing.discard(name)
        except (OSError, sqlite3.Error) as error:
            self.failing.add(name)
            self.write_failures += 1
            self._log.warn(name, "cannot save %s: %s; routing goes on", self.folder / name, error)

    @contextmanager
    def _setting_aside(self, name: str) -> Iterator[None]:
        path = self.folder / name
        try:
            yield
        except InputError:
            raise
        except PermissionError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        except Exception as error:  # Damaged bytes can surface as any error in a parser.
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DISK_FAULTS:
                log.error("cannot read %s (%s); starting without it", path, error)
                return
            if self._database and name == JOURNAL:
                self._database.close()
                self._database = None
            self.set_aside(name, error)


def _execute_for(database: sqlite3.Connection, statement: str, rows: Sequence[Row]) -> None:
    """`executemany` lets go of the GIL at each row, and a busy event loop is slow to return it."""
    for first in range(0, len(rows), ROWS_IN_A_STATEMENT):
        some = rows[first : first + ROWS_IN_A_STATEMENT]
        marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        database.execute(statement.format(marks), [*chain.from_iterable(some)])


def _upgrade_journal(database: sqlite3.Connection) -> None:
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


def _pack_array(array: object) -> msgspec.msgpack.Ext:
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(array), allow_pickle=False)
    return msgspec.msgpack.Ext(_NUMPY_ARRAY, buffer.getvalue())


def _unpack_array(code: int, data: memoryview) -> object:
    return np.load(io.BytesIO(data), allow_pickle=False)
