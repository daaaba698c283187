"""JSON values one after another, however they are laid out, with a bad one spoiling no other."""

import json
import re
from collections.abc import Iterable, Iterator

from router.network.files import MAX_FILE_BYTES
from router.protocol.measurements import RejectedError, Rejection

# An array is opened and read an item at a time, unless it is a message that starts with its type.
_BETWEEN_VALUES = re.compile(r'(?:[\s,\]]|\[(?!\s*"))*+')
_decode = json.JSONDecoder().raw_decode


def values(lines: Iterable[str]) -> Iterator[tuple[int, object]]:
    """Each with its line. Where the JSON breaks, the value is a `RejectedError`."""
    for line, text in _blocks(lines):
        counted = end = 0
        while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
            line, counted = line + text.count("\n", counted, gap.end()), gap.end()
            try:
                value, end = _decode(text, gap.end())
            except (ValueError, RecursionError) as error:
                cause = f"not valid JSON: {getattr(error, 'msg', 'too deep or too long')}"
                if lost := text.rstrip().count("\n", counted):
                    cause += f", so nothing is read up to line {line + lost}"
                value, end = RejectedError(Rejection.MALFORMED, cause), len(text)
            yield line, value


def _blocks(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """A line that starts with a bracket starts a value, so reading can resume there."""
    first, block, length = 1, list[str](), 0
    for number, line in enumerate(lines, 1):
        if line.startswith(("{", "[")):
            yield first, "".join(block)
            first, block, length = number, [], 0
        block.append(line)
        if (length := length + len(line)) > MAX_FILE_BYTES:
            limit = f"an array is limited to {MAX_FILE_BYTES // 2**20} MiB"
            raise RejectedError(Rejection.TOO_LARGE, f"{limit}; write one result to a line")
    yield first, "".join(block)
