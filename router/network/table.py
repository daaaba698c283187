"""CSV as spreadsheets and people write it: find the header, then read columns by name."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from router.errors import InputError
from router.network.files import read_lines

SEPARATORS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 100
LOOK_AHEAD_ROWS = 50_000

LINK_COLUMNS = {
    "src": ("src", "source", "from"),
    "dst": ("dst", "destination", "dest", "target", "to"),
    "link": ("link", "linkid"),
}


class Row(NamedTuple):
    line: int
    cells: dict[str, str]


class Header(NamedTuple):
    line: int
    separator: str
    headings: list[str]
    positions: dict[str, int]


Columns = Mapping[str, tuple[str, ...]]
"""The headings that each column may have, the best first, in lower case with no punctuation."""


class Table:
    def __init__(self, path: Path, columns: Columns, required: Collection[str]) -> None:
        self.path = path
        lines = read_lines(path)
        header = self._find_header(lines, columns, required)
        self.separator = header.separator
        self._rows = self._read(lines, header, required)
        self._ahead: deque[Row] = deque()

    def error(self, line: int | None, cause: str) -> InputError:
        return InputError.at(self.path, line, cause)

    def __iter__(self) -> Iterator[Row]:
        while row := self._ahead.popleft() if self._ahead else next(self._rows, None):
            yield row

    def look_ahead(self) -> Iterator[Row]:
        """Rows still to come, for settling what the present one means."""
        yield from list(self._ahead)
        for row in islice(self._rows, LOOK_AHEAD_ROWS - len(self._ahead)):
            self._ahead.append(row)
            yield row

    def _find_header(
        self, lines: Iterator[str], columns: Columns, required: Collection[str]
    ) -> Header:
        nearest, nearest_line = list(required), None
        for number, line in enumerate(islice(lines, MAX_LINES_ABOVE_HEADER), 1):
            for separator in SEPARATORS:
                start = line[: csv.field_size_limit()]
                headings = next(csv.reader([start], delimiter=separator, skipinitialspace=True), [])
                bare = [re.sub(r"[\W_]", "", heading.casefold()) for heading in headings]
                found = {
                    column: present[0]
                    for column, spellings in columns.items()
                    if (present := [spelling for spelling in spellings if spelling in bare])
                }
                missing = [column for column in required if column not in found]
                if not missing:
                    for column, spelling in found.items():
                        if bare.count(spelling) > 1:
                            raise self.error(number, f"two columns are headed {column}")
                    positions = {column: bare.index(found[column]) for column in found}
                    return Header(number, separator, headings, positions)
                if len(missing) < len(nearest):
                    nearest, nearest_line = missing, number
        problem = f"no column {', '.join(nearest)}" if nearest_line else "no header"
        raise self.error(nearest_line, f"{problem}; the columns needed are {','.join(required)}")

    def _read(
        self, lines: Iterator[str], header: Header, required: Collection[str]
    ) -> Iterator[Row]:
        reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True)
        width, positions = len(header.headings), header.positions.items()
        needed = 1 + max(header.positions[column] for column in required)
        line = header.line + 1
        try:
            for cells in reader:
                filled = sum(1 for cell in cells if cell.strip())
                is_comment = filled and cells[0].startswith("#") and filled < len(required)
                if filled and not is_comment and cells != header.headings:
                    if len(cells) < needed or any(cell.strip() for cell in cells[width:]):
                        raise self.error(line, f"{len(cells)} cells, but the header has {width}")
                    cells += [""] * (width - len(cells))
                    row = Row(line, {column: _tidied(cells[at]) for column, at in positions})
                    if any("\n" in cell for cell in row.cells.values()):
                        raise self.error(line, "a quote is not closed")
                    yield row
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise self.error(line, f"not valid CSV: {error}") from None


def _tidied(cell: str) -> str:
    return cell.replace("\xa0", " ").strip()
