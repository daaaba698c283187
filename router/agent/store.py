"""`agent.json`: what an agent keeps on disk, so that it can start with no broker."""

import logging
from pathlib import Path
from time import time

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from router.agent.core.saved import SavedState
from router.errors import InputError
from router.network.compile import compile_node
from router.network.loader import build_published, load_network
from router.protocol.agents import Constraint, PublishedNetwork
from router.protocol.config import digest_of
from router.runtime.files import check_format, replacing

FORMAT_VERSION = 2
FILE = "agent.json"

log = logging.getLogger("router.agent")


class Versioned(Struct):
    format: int = FORMAT_VERSION


class AgentFile(Versioned):
    node: str = ""
    """As it was given to `--node`."""
    file_version: str | None = None
    """Of the network file that the agent last started with. Only another one replaces `state`."""
    state: SavedState = msgspec.field(default_factory=SavedState)


class _FormatOne(Struct):
    """Its other fields are those of `SavedState`."""

    network: PublishedNetwork | None = None
    network_heard_at: float = 0.0
    restraints: list[Constraint] = []


def load(folder: Path, node: str, network_file: Path | None = None) -> AgentFile:
    """A damaged file is no reason to leave a node dark. Raises `InputError` for a newer format."""
    try:
        content = (folder / FILE).read_bytes()
        version = msgspec.json.decode(content, type=Versioned).format
        check_format(folder / FILE, version, FORMAT_VERSION)
        if version == 1:
            return _from_format_one(content, node, network_file)
        kept = msgspec.json.decode(content, type=AgentFile)
        if kept.node == node or (kept.state.compiled and kept.state.compiled.config.node == node):
            return replace(kept, node=node)
        log.warning("%s is the state of %r; starting without it", folder / FILE, kept.node)
    except FileNotFoundError:
        pass
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        log.error("cannot read %s (%s); starting without it", folder / FILE, error)
    return AgentFile(node=node)


def save(folder: Path, kept: AgentFile) -> None:
    """Whole or not at all. Raises `OSError`."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(folder / FILE) as file:
        file.write(msgspec.json.encode(kept))


def _from_format_one(content: bytes, node: str, network_file: Path | None) -> AgentFile:
    """It held the network as the file describes it, and its times were the host's."""
    old = msgspec.json.decode(content, type=_FormatOne)
    kept = AgentFile(node=node, state=msgspec.json.decode(content, type=SavedState))
    if old.network:
        try:
            kept.state.compiled = compile_node(build_published(old.network.description), node)
        except InputError as error:
            log.error("the saved network is of no use here (%s); starting without it", error)
    kept.state.constraints = [
        each if each.until is None else replace(each, expires_in=each.until - time())
        for each in old.restraints
    ]
    if network_file and old.network_heard_at > network_file.stat().st_mtime:
        kept.file_version = digest_of(load_network(network_file).description)
    return kept
