"""The daemon's HTTP paths. They read a `Status`, so no round can hold up a scrape."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus
from importlib import resources
from urllib.parse import parse_qsl

import msgspec
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from router.errors import InputError
from router.service.http.base import JSON, PROMETHEUS, Reply, error, serve, verdict
from router.service.http.metrics import StatusCollector
from router.service.http.views import VIEWS
from router.service.status import Status

PAGE_FILES = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/style.css": ("style.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("app", "dom", "map", "chart")},
}


def serving(
    status: Callable[[], Status], registry: CollectorRegistry, host: str, port: int
) -> AbstractContextManager[str]:
    """Serves for the length of the block, and gives the URL."""
    registry.register(StatusCollector(status))
    ProcessCollector(registry=registry)
    return serve(lambda path, query: _reply(status(), registry, path, query), host, port)


def _reply(status: Status, registry: CollectorRegistry, path: str, query: str) -> Reply:
    if path == "/metrics":
        return HTTPStatus.OK, PROMETHEUS, generate_latest(registry)
    if path == "/healthz":
        return verdict(status.is_alive, "rounds have stopped")
    if path == "/readyz":
        return verdict(
            status.is_ready, "starting, not connected to the broker, or closing no rounds"
        )
    if path in PAGE_FILES:
        name, content_type = PAGE_FILES[path]
        page = resources.files("router.service.http.page")
        return HTTPStatus.OK, content_type, page.joinpath(name).read_bytes()
    if path not in VIEWS:
        return error(HTTPStatus.NOT_FOUND, "no such page")
    if not status.has_started:
        return error(HTTPStatus.SERVICE_UNAVAILABLE, "the router is starting")
    try:
        return HTTPStatus.OK, JSON, msgspec.json.encode(VIEWS[path](status, dict(parse_qsl(query))))
    except InputError as problem:
        return error(HTTPStatus.BAD_REQUEST, str(problem))
