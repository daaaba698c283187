"""Lengths of time as people type them, and which times a message may carry."""

import re

from router.errors import InputError

CENTURY_SECONDS = 100 * 365 * 86_400
UNIT_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86_400),
}

# The comma in `1,500s` could mark decimals or thousands, so that is no amount.
_AMOUNT = rf"(\d+,\d\d?|\d*\.\d+|\d+|an?\b) ?({'|'.join(UNIT_SECONDS)})(?![a-z]) ?"


def span_seconds(typed: str) -> float | None:
    """None unless all of the text is amounts with their units.

    >>> [span_seconds(each) for each in ("90s", "1h30m", "An hour", "1,5 min", "1,500s", "90")]
    [90.0, 5400.0, 3600.0, 90.0, None, None]
    """
    text = " ".join(typed.lower().split())
    if not re.fullmatch(f"(?:{_AMOUNT})+", text):
        return None
    return sum(
        (1.0 if amount.isalpha() else float(amount.replace(",", "."))) * UNIT_SECONDS[unit]
        for amount, unit in re.findall(_AMOUNT, text)
    )


def check_time(field: str, value: float, now: float, per_second: int = 1) -> None:
    """Raises `InputError` for a Unix time that no clock could give, such as one in the wrong unit.

    The limit moves with the clock, so there is always room for a later time than one let in. It is
    a century ahead because a machine with no clock of its own starts in 1970.
    """
    if not 0 <= value <= (now + CENTURY_SECONDS) * per_second:
        unit = "seconds" if per_second == 1 else "milliseconds"
        raise InputError(f"{field} is not a time in {unit} since 1970")
