"""The file that `router record` adds to. It is a whole trace after every write."""

import fcntl
import gzip
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from router.errors import InputError
from router.network.files import MAX_LINE_CHARACTERS, STANDARD_INPUT, file_errors, read_lines
from router.sim.trace import LIVE_HEADER, ReceivedMeasurement, is_whole_row, rows_as_text

GZIP_WINDOW, CHUNK_BYTES = 31, 2**16


class TraceFile:
    def __init__(self, path: Path, file: FileIO) -> None:
        self._path, self._file = path, file
        self.is_gzipped = path.suffix.lower() == ".gz"
        if not file.seek(0, os.SEEK_END):
            self._write(LIVE_HEADER)
        elif next(read_lines(path), "") != LIVE_HEADER:
            raise InputError.at(path, None, "it exists, and is no recording; choose another name")
        elif self.is_gzipped:
            file.truncate(self._length_of_whole_members())
        else:
            self._mend_last_row()

    def add(self, rows: Sequence[ReceivedMeasurement]) -> None:
        with file_errors(self._path):
            self._write(rows_as_text(rows))

    def _write(self, text: str) -> None:
        """Each write is a gzip member of its own, so that none waits for a trailer."""
        content = gzip.compress(text.encode(), 6) if self.is_gzipped else text.encode()
        while content:
            content = content[self._file.write(content) :]

    def _mend_last_row(self) -> None:
        start = self._file.seek(max(0, self._file.tell() - MAX_LINE_CHARACTERS))
        *_, unended = (tail := self._file.read()).rpartition(b"\n")
        if is_whole_row(unended.decode(errors="replace")):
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
    with file_errors(path):
        file = FileIO(path, "a+")
    with file:
        with file_errors(path):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError.at(path, None, "another `router record` is writing it") from None
            trace_file = TraceFile(path, file)
        yield trace_file
