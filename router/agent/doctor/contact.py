"""How `router doctor` finds the agent that runs in its network namespace, and what it is told."""

import re
import socket
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

import msgspec

from router.agent.doctor.findings import Finding
from router.agent.doctor.gather.reading import read
from router.protocol.config import Compiled

NAME, PATH = "hindsight-router-http", "/api/doctor"
PATIENCE_SECONDS = 5


class Account(msgspec.Struct):
    compiled: Compiled | None
    findings: list[Finding]
    other_problems: list[str]
    """Those in its report that are not findings."""


def advertise(url: str) -> socket.socket:
    """Any user can see an abstract socket's name, and it goes when its process does."""
    sign = socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        sign.bind(f"\0{NAME}={url}")
    return sign


def advertised_url() -> str | None:
    found = re.search(rf" @{NAME}=(\S+)$", read("/proc/self/net/unix"), re.MULTILINE)
    return found[1] if found else None


def ask_agent(url: str) -> Account | None:
    """None if it does not answer."""
    with suppress(OSError, HTTPException, ValueError, msgspec.DecodeError):
        parts = urlsplit(url)
        host = parts.hostname or ""
        # Any user can also make such a name, so the address must be one of the host's own.
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            trial.bind((host, 0))
        with closing(HTTPConnection(host, parts.port, timeout=PATIENCE_SECONDS)) as connection:
            connection.request("GET", PATH)
            response = connection.getresponse()
            if response.status == HTTPStatus.OK:
                return msgspec.json.decode(response.read(), type=Account)
    return None
