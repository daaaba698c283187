"""What becomes of a corrupt file in the state folder."""

import logging
from contextlib import suppress
from pathlib import Path
from time import time

SQLITE_COMPANIONS = ("-wal", "-shm")

log = logging.getLogger("router.state")


def set_aside(file: Path, damage: Exception) -> None:
    """Rename it, so that a new one can begin and nothing is destroyed. Raises `OSError`."""
    aside = file.with_name(f"{file.name}.corrupt-{int(time())}")
    for suffix in ("", *SQLITE_COMPANIONS):
        with suppress(FileNotFoundError):
            Path(f"{file}{suffix}").replace(f"{aside}{suffix}")
    log.error("%s is corrupt (%s); set aside as %s", file, damage, aside.name)
