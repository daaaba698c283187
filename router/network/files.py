"""Opening users' files, within the limits that all of them share."""

import gzip
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from router.errors import InputError

MAX_FILE_BYTES = 32 * 2**20
MAX_LINE_CHARACTERS = 2**20
MAX_NESTING = 64
STANDARD_INPUT = Path("-")


class CutShortError(InputError):
    """All that came before the cut has been read."""


@contextmanager
def file_errors(path: Path) -> Iterator[None]:
    """Turn the ways that reading or writing can fail into messages about the file."""
    try:
        yield
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            raise CutShortError.at(path, None, "it ends within a UTF-8 character") from None
        raise InputError.at(path, None, "not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise InputError.at(path, None, f"nested more than {MAX_NESTING} deep") from None
    except EOFError:
        raise CutShortError.at(path, None, "the gzip data is cut short") from None
    except zlib.error:
        raise InputError.at(path, None, "the gzip data is damaged") from None
    except OSError as error:
        if str(error).endswith(r"(b'\x1f')"):  # So gzip reports a member cut after its first byte.
            raise CutShortError.at(path, None, "the gzip data is cut short") from None
        raise InputError.at(path, None, error.strerror or str(error)) from None


def read_bytes(path: Path) -> bytes:
    with file_errors(path), path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InputError.at(path, None, f"larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return content


def read_lines(path: Path, longest_line: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """The lines of a text file of any length, gzipped if named so, or of standard input."""
    with file_errors(path):
        if path == STANDARD_INPUT:
            # Not sys.stdin itself, whose lock a blocked reading thread would hold at exit.
            file = open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False)  # noqa: SIM115
        elif path.suffix.lower() == ".gz":
            file = gzip.open(path, "rt", encoding="utf-8-sig")  # noqa: SIM115
        else:
            file = path.open(encoding="utf-8-sig")
        with file:
            for number in count(1):
                line = file.readline(longest_line + 1)
                if len(line) > longest_line:
                    cause = f"longer than the limit of {longest_line:,} characters"
                    raise InputError.at(path, number, cause)
                if not line:
                    return
                yield line
