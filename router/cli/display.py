"""Terminal output. Markup is off, so that no name is read as anything but text."""

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from math import isnan

from rich import box
from rich.console import Console
from rich.table import Table

from router.protocol.names import UNPRINTABLE
from router.protocol.wording import number_text

UNWRAPPED_WIDTH = 10_000


def console() -> Console:
    width = None if sys.stdout.isatty() else UNWRAPPED_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], figures: range) -> None:
    """`figures` are the columns to align on the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, heading in enumerate(headings):
        table.add_column(heading, justify="right" if column in figures else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console().print(table)


def figure(value: float | None) -> str:
    if value is None or isnan(value):
        return "-"
    return number_text(value)


def print_line(text: str) -> None:
    """For text that others wrote, which must not reach the terminal as a control code."""
    print(UNPRINTABLE.sub(" ", text))


def moment(time: float) -> str:
    """In the user's time zone, and in a form that `--since` takes."""
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"
