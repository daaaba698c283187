"""The read-only HTTP server. It has threads of its own, so no round can hold up a scrape."""

import ipaddress
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from urllib.parse import parse_qsl, urlsplit

import msgspec
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from router.errors import InputError
from router.service.http.metrics import StatusCollector
from router.service.http.views import VIEWS
from router.service.status import Status

TEXT, JSON = "text/plain; charset=utf-8", "application/json"
PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
PAGE_FILES = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/style.css": ("style.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("app", "dom", "map", "chart")},
}
CONTENT_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"

Reply = tuple[HTTPStatus, str, bytes]


@contextmanager
def serving(
    status: Callable[[], Status], registry: CollectorRegistry, host: str, port: int
) -> Iterator[str]:
    """Serve for the length of the block, and give the URL."""
    registry.register(StatusCollector(status))
    ProcessCollector(registry=registry)
    try:
        server = _Server(status, registry, host, port)
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}:{port}: {error.strerror}; see --listen"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}"
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(
        self, status: Callable[[], Status], registry: CollectorRegistry, host: str, port: int
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.status, self.registry = status, registry
        self.is_loopback = ipaddress.ip_address(str(self.server_address[0])).is_loopback


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        status, content_type, body = self._reply()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", CONTENT_POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _refuse_method(self) -> None:
        self.send_error(HTTPStatus.METHOD_NOT_ALLOWED, "This server is read-only")

    do_POST = do_PUT = do_PATCH = do_DELETE = _refuse_method

    def log_message(self, format: str, *args: object) -> None:
        """Scrapes and page polls are not news."""

    def _reply(self) -> Reply:
        status, (path, _, query) = self.server.status(), self.path.partition("?")
        if path == "/metrics":
            return HTTPStatus.OK, PROMETHEUS, generate_latest(self.server.registry)
        if path == "/healthz":
            return _verdict(status.is_alive, "rounds have stopped")
        if path == "/readyz":
            return _verdict(status.is_connected, "starting, or not connected to the broker")
        if path in PAGE_FILES:
            name, content_type = PAGE_FILES[path]
            page = resources.files("router.service.http.page")
            return HTTPStatus.OK, content_type, page.joinpath(name).read_bytes()
        if path not in VIEWS:
            return _error(HTTPStatus.NOT_FOUND, "no such page")
        if self.server.is_loopback and not _names_this_machine(
            self.headers.get("Host", "localhost")
        ):
            # A web site can point its own name at 127.0.0.1, and read the answer as its own.
            return _error(HTTPStatus.FORBIDDEN, "use localhost or an IP address as the host")
        if not status.has_started:
            return _error(HTTPStatus.SERVICE_UNAVAILABLE, "the router is starting")
        try:
            view = VIEWS[path](status, dict(parse_qsl(query)))
        except InputError as error:
            return _error(HTTPStatus.BAD_REQUEST, str(error))
        return HTTPStatus.OK, JSON, msgspec.json.encode(view)


def _verdict(is_well: bool, trouble: str) -> Reply:
    if is_well:
        return HTTPStatus.OK, TEXT, b"ok\n"
    return HTTPStatus.SERVICE_UNAVAILABLE, TEXT, f"{trouble}\n".encode()


def _error(status: HTTPStatus, message: str) -> Reply:
    return status, JSON, msgspec.json.encode({"error": message})


def _names_this_machine(host_header: str) -> bool:
    try:
        name = urlsplit(f"//{host_header}").hostname or ""
        return name in ("localhost", socket.gethostname().lower()) or bool(
            ipaddress.ip_address(name)
        )
    except ValueError:
        return False
