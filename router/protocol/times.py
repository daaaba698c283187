"""Which times a message may carry."""

from router.errors import InputError

CENTURY_SECONDS = 100 * 365 * 86_400


def check_time(field: str, value: float, now: float, per_second: int = 1) -> None:
    """Raises `InputError` for a Unix time that no clock could give, such as one in the wrong unit.

    The limit moves with the clock, so there is always room for a later time than one let in. It is
    a century ahead because a machine with no clock of its own starts in 1970.
    """
    if not 0 <= value <= (now + CENTURY_SECONDS) * per_second:
        unit = "seconds" if per_second == 1 else "milliseconds"
        raise InputError(f"{field} is not a time in {unit} since 1970")
