"""What an agent keeps on disk, so that it can start with no broker."""

import logging
from pathlib import Path

import msgspec
from msgspec import Struct

from router.agent.paths import Choice
from router.protocol.agents import PublishedNetwork, Restraint
from router.protocol.frames import Notice
from router.protocol.routes import Route
from router.runtime.files import check_format, replacing

FORMAT_VERSION = 1
FILE = "agent.json"

log = logging.getLogger("router.agent")


class Versioned(Struct):
    format: int = FORMAT_VERSION


class Memory(Versioned):
    network: PublishedNetwork | None = None
    network_heard_at: float = 0.0
    restraints: list[Restraint] = []
    routes: list[Route] = []
    choices: dict[str, Choice] = {}
    notices: list[Notice] = []
    labels: dict[int, int] = {}
    wireguards: dict[str, str] = {}


def recall(folder: Path) -> Memory:
    """A damaged file is no reason to leave a node dark."""
    try:
        content = (folder / FILE).read_bytes()
        version = msgspec.json.decode(content, type=Versioned).format
        check_format(folder / FILE, version, FORMAT_VERSION)
        return msgspec.json.decode(content, type=Memory)
    except FileNotFoundError:
        pass
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        log.error("cannot read %s (%s); starting without it", folder / FILE, error)
    return Memory()


def keep(folder: Path, memory: Memory) -> None:
    """Whole or not at all. Raises `OSError`."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(folder / FILE) as file:
        file.write(msgspec.json.encode(memory))
