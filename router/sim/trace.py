"""Recordings of measurements: CSV traces, and files of RIPE Atlas results."""

import csv
import gzip
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from math import floor
from pathlib import Path
from typing import NamedTuple

from router.errors import InputError
from router.network.files import file_errors, read_bytes, read_lines
from router.network.table import LINK_COLUMNS, Table
from router.protocol.measurements import Measurement
from router.service.probes import atlas
from router.sim.cells import Cells

COLUMNS = {
    "time": ("time", "timestamp", "datetime", "times", "timeutc", "ts", "epoch", "date"),
    "date": ("date",),
    **LINK_COLUMNS,
    "delay_ms": ("delayms", "latencyms"),
    "loss": ("loss", "packetloss"),
    "sent": ("sent", "packetssent"),
    "jitter_ms": ("jitterms",),
    "probe": ("probe",),
}
REQUIRED = ("time", "src", "dst", "delay_ms")
NAME_COLUMNS = ("src", "dst", "link", "probe")
BLANKS = frozenset(["", "-", "null", "none", "nan", "na", "n/a", "#n/a", "timeout"])
MILLISECONDS_IN = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "μs": 1e-3, "ms": 1, "s": 1e3, "min": 6e4}
ATLAS_SUFFIXES = (".json", ".ndjson", ".jsonl")
MAX_ROWS_TO_SORT = 20_000_000
_UNIT = re.compile(rf"({'|'.join(MILLISECONDS_IN)})$")
_FORMULA = re.compile(r"'*[=+\-@]")


class Round(NamedTuple):
    time: float
    measurements: list[Measurement]


class Recording:
    """A file that has been checked from end to end, and can be played any number of times."""

    def __init__(self, path: Path, is_known: atlas.IsKnown = bool, is_atlas: bool = False) -> None:
        if not path.is_file() and (path.exists() or path == Path("-")):
            raise InputError.at(path, None, "a recording is read twice, so it must be a plain file")
        self._path, self._is_known = path, is_known
        self._is_atlas = is_atlas or looks_like_atlas(path)
        self.rows, self._in_order, latest = 0, True, float("-inf")
        for measurement in self._read():
            self.rows += 1
            self._in_order &= _time(measurement) >= latest
            latest = _time(measurement)
        if not self.rows:
            raise InputError.at(path, None, "it holds no measurements")
        if not self._in_order and self.rows > MAX_ROWS_TO_SORT:
            cause = f"out of order and over {MAX_ROWS_TO_SORT:,} rows long; sort it by time"
            raise InputError.at(path, None, cause)

    def __iter__(self) -> Iterator[Measurement]:
        return self._read() if self._in_order else iter(sorted(self._read(), key=_time))

    def rounds(self, interval: float) -> Iterator[Round]:
        start = None

        def round_number(measurement: Measurement) -> int:
            nonlocal start
            start = _time(measurement) if start is None else start
            return floor((_time(measurement) - start) / interval + 1e-3)

        for _, group in groupby(self, round_number):
            measurements = list(group)
            yield Round(_time(measurements[-1]), measurements)

    def _read(self) -> Iterator[Measurement]:
        return read_atlas(self._path, self._is_known) if self._is_atlas else read_trace(self._path)


def looks_like_atlas(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(ATLAS_SUFFIXES)


def read_trace(path: Path) -> Iterator[Measurement]:
    table = Table(path, COLUMNS, REQUIRED)
    cells, last_stamp, time = Cells(table), None, 0.0
    for line, row in table:
        column = "time"
        try:
            stamp = row["time"]
            if row.get("date") and re.match(r"\d\d?:", stamp):
                stamp = f"{row['date']} {stamp}"
            if stamp != last_stamp:
                last_stamp, time = stamp, cells.time(stamp, line)
            column = "delay_ms"
            delay_ms = _delay_ms(row[column], cells, line)
            column = "loss"
            loss = _loss(row.get(column, ""), cells, line)
            column = "sent"
            sent = _sent(row[column], cells, line) if column in row else None
            column = "jitter_ms"
            jitter_ms = _delay_ms(row[column], cells, line) if column in row else None
        except InputError:
            raise
        except ValueError as error:
            raise table.error(line, f"{column} is {row[column][:80]!r}: {error}") from None
        if not row["src"] or not row["dst"]:
            raise table.error(line, "a measurement needs both src and dst")
        src, dst, link, probe = (_as_typed(row.get(name, "")) for name in NAME_COLUMNS)
        yield Measurement(
            src, dst, delay_ms, loss, link or None, time, sent, jitter_ms, probe or None
        )


def read_atlas(path: Path, is_known: atlas.IsKnown) -> Iterator[Measurement]:
    """Results one to a line, or as one array."""
    for line, result in _atlas_results(path):
        try:
            measurement = atlas.from_result(result, is_known)
        except ValueError as error:
            raise InputError.at(path, line, f"not a RIPE Atlas result: {error}") from None
        if measurement:
            if measurement.time is None:
                raise InputError.at(path, line, "a result has no timestamp")
            yield measurement


def _atlas_results(path: Path) -> Iterator[tuple[int | None, object]]:
    with file_errors(path):
        if path.suffix.lower() != ".gz" and _starts_an_array(path):
            yield from ((None, result) for result in _parsed(path, 0, read_bytes(path)))
            return
        for line, text in enumerate(read_lines(path), 1):
            if text.strip():
                yield from ((line, result) for result in _parsed(path, line - 1, text))


def _starts_an_array(path: Path) -> bool:
    with path.open(encoding="utf-8-sig") as file:
        return file.read(4096).lstrip().startswith("[")


def _parsed(path: Path, lines_before: int, text: str | bytes) -> list[object]:
    try:
        value = json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line = lines_before + error.lineno
        raise InputError.at(path, line, f"not valid JSON: {error.msg}") from None
    return value if isinstance(value, list) else [value]


def _delay_ms(cell: str, cells: Cells, line: int) -> float | None:
    if (cell := cell.lower()) in BLANKS:
        return None
    unit = cell[-1].isalpha() and _UNIT.search(cell)
    if (delay := cells.number(cell[: unit.start()].strip() if unit else cell, line)) < 0:
        raise ValueError("a delay cannot be negative; leave it empty for no reply")
    return delay * MILLISECONDS_IN[unit[0] if unit else "ms"]


def _loss(cell: str, cells: Cells, line: int) -> float | None:
    if cell.lower() in BLANKS:
        return None
    loss = cells.number(cell.removesuffix("%").strip(), line) / (100 if cell.endswith("%") else 1)
    if not 0 <= loss <= 1:
        raise ValueError("loss must be from 0 to 1, or carry a % sign")
    return loss


def _sent(cell: str, cells: Cells, line: int) -> int | None:
    if cell.lower() in BLANKS:
        return None
    if not (sent := cells.number(cell, line)).is_integer() or sent < 1:
        raise ValueError("it must be a whole number of packets, from 1 up")
    return int(sent)


def _time(measurement: Measurement) -> float:
    return measurement.time or 0.0


def _as_text(name: str | None) -> str | None:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{name}" if name and _FORMULA.match(name) else name


def _as_typed(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


@contextmanager
def writing_trace(path: Path) -> Iterator[Callable[[Iterable[Measurement]], None]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "wt", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(
            ["time", "src", "dst", "link", "delay_ms", "loss", "sent", "jitter_ms", "probe"]
        )

        def write(measurements: Iterable[Measurement]) -> None:
            for m in measurements:
                *names, probe = map(_as_text, (m.src, m.dst, m.link, m.probe))
                writer.writerow([m.time, *names, m.delay_ms, m.loss, m.sent, m.jitter_ms, probe])

        yield write
