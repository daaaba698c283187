"""The file that `router record` adds to. It is a whole trace after every write."""

import fcntl
import gzip
import os
import stat
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path

from router.errors import InputError
from router.network.files import MAX_LINE_CHARACTERS, STANDARD_INPUT, file_errors, read_lines
from router.runtime.files import replacing
from router.runtime.tasks import batches
from router.sim.rows import Row
from router.sim.trace import (
    EARLIER_LIVE_HEADERS,
    LIVE_HEADER,
    is_whole_row,
    rows_as_text,
    whole_lines,
)

GZIP_WINDOW, CHUNK_BYTES = 31, 2**16
LINES_COPIED_AT_ONCE = 10_000


class TraceFile:
    def __init__(self, path: Path, file: FileIO) -> None:
        self._path, self._file = path, file
        self.is_gzipped = _is_gzipped(path)
        if not file.seek(0, os.SEEK_END):
            self._write(LIVE_HEADER)
        elif next(read_lines(path), "") != LIVE_HEADER:
            raise InputError.at(path, None, "it exists, and is no recording; choose another name")
        elif self.is_gzipped:
            file.truncate(self._length_of_whole_members())
        else:
            self._mend_last_row()

    def add(self, rows: Sequence[Row]) -> None:
        with file_errors(self._path):
            self._write(rows_as_text(rows))

    def _write(self, text: str) -> None:
        content = _encoded(text, self._path)
        while content:
            content = content[self._file.write(content) :]

    def _mend_last_row(self) -> None:
        start = self._file.seek(max(0, self._file.tell() - MAX_LINE_CHARACTERS))
        *_, unended = (tail := self._file.read()).rpartition(b"\n")
        if is_whole_row(unended.decode(errors="replace"), LIVE_HEADER):
            self._write("\n")
        else:
            self._file.truncate(start + len(tail) - len(unended))

    def _length_of_whole_members(self) -> int:
        length, member = self._file.seek(0), zlib.decompressobj(GZIP_WINDOW)
        while chunk := self._file.read(CHUNK_BYTES):
            member.decompress(chunk)
            while member.eof:
                chunk, member = member.unused_data, zlib.decompressobj(GZIP_WINDOW)
                length = self._file.tell() - len(chunk)
                member.decompress(chunk)
        if not length:
            raise EOFError
        return length


@contextmanager
def open_trace_file(path: Path) -> Iterator[TraceFile]:
    """Starts the file, or carries on after its last whole row."""
    if path == STANDARD_INPUT or (path.exists() and not path.is_file()):
        raise InputError.at(path, None, "a recording must be a plain file")
    with ExitStack() as stack:
        with file_errors(path):
            file = stack.enter_context(_locked(path))
            if path.stat().st_size and next(read_lines(path), "") in EARLIER_LIVE_HEADERS:
                _add_new_columns(path)
                file = stack.enter_context(_locked(path))
            trace_file = TraceFile(path, file)
        yield trace_file


@contextmanager
def _locked(path: Path) -> Iterator[FileIO]:
    with FileIO(path, "a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError.at(path, None, "another `router record` is writing it") from None
        yield file


def _add_new_columns(path: Path) -> None:
    """To an older recording, which stays as it is until the whole of its copy is on the disk."""
    header = next(lines := whole_lines(path))
    rows = (_widened(line, header) for line in lines if line != header)
    try:
        with replacing(path.resolve()) as copy:
            os.fchmod(copy.fileno(), stat.S_IMODE(path.stat().st_mode))
            copy.write(_encoded(LIVE_HEADER, path))
            for batch in batches(rows, LINES_COPIED_AT_ONCE):
                copy.write(_encoded("".join(batch), path))
    except OSError as error:
        cause = f"it lacks the newer columns, and a copy with them failed: {error.strerror}"
        raise InputError.at(path, None, f"{cause}; record to a new file") from None


def _encoded(text: str, path: Path) -> bytes:
    """Each write is a gzip member of its own, so that none waits for a trailer."""
    return gzip.compress(text.encode(), 6) if _is_gzipped(path) else text.encode()


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _widened(line: str, header: str) -> str:
    """The new columns come before the last four, none of which can hold a comma."""
    line = line.removesuffix("\n")
    if line.count(",") >= header.count(","):
        start, *last_four = line.rsplit(",", 4)
        new_cells = [""] * (LIVE_HEADER.count(",") - header.count(","))
        line = ",".join([start, *new_cells, *last_four])
    return line + "\n"
