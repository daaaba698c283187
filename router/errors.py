"""The error for anything that a user gave us and can put right."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class InputError(ValueError):
    """Its message names the file, place and cause, and is shown as it is."""

    @classmethod
    def at(cls, file: Path | str, line: int | None, cause: str) -> "InputError":
        return cls(f"{file}, line {line}: {cause}" if line else f"{file}: {cause}")


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is not one of `known`, and which was probably meant."""
    by_folded = {each.casefold(): each for each in known}
    problem = f"unknown {kind} {name[:80]!r}"
    if nearest := get_close_matches(name[:80].casefold(), by_folded, n=1):
        return f"{problem}; did you mean {by_folded[nearest[0]]!r}?"
    if 0 < len(by_folded) <= 10:
        return f"{problem}; expected one of: {', '.join(by_folded.values())}"
    return problem
