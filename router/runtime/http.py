"""A small read-only HTTP server, with threads of its own. The daemon and the agent share it."""

import ipaddress
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import msgspec

from router.errors import InputError

TEXT, JSON = "text/plain; charset=utf-8", "application/json"
PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
CONTENT_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
FINISHING_SECONDS = 1.0

Reply = tuple[HTTPStatus, str, bytes]
Replier = Callable[[str, str], Reply]
"""Takes the path and the query."""


@contextmanager
def serve(reply: Replier, host: str, port: int) -> Iterator[str]:
    """Serve for the length of the block, and give the URL."""
    try:
        server = _Server(reply, host, port)
    except OSError as problem:
        raise InputError(
            f"cannot listen on {host}:{port}: {problem.strerror}; see --listen"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.25], daemon=True).start()
        host_in_url = f"[{host}]" if ":" in host else host
        try:
            yield f"http://{host_in_url}:{server.server_address[1]}"
        finally:
            server.shutdown()
            server.finish_replies()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, reply: Replier, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self._reply = reply
        self.is_loopback = ipaddress.ip_address(str(self.server_address[0])).is_loopback
        self._replying, self._is_stopping, self._change = 0, False, threading.Condition()

    def answer(self, path: str, query: str) -> Reply:
        with self._change:
            if self._is_stopping:
                return error(HTTPStatus.SERVICE_UNAVAILABLE, "the router is stopping")
            self._replying += 1
        try:
            return self._reply(path, query)
        finally:
            with self._change:
                self._replying -= 1
                self._change.notify_all()

    def finish_replies(self) -> None:
        """A browser holds connections open, and none may reach what is being taken down."""
        with self._change:
            self._is_stopping = True
            self._change.wait_for(lambda: not self._replying, FINISHING_SECONDS)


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
        path, _, query = self.path.partition("?")
        is_private = path.startswith("/api/") and self.server.is_loopback
        if is_private and not _names_this_machine(self.headers.get("Host", "localhost")):
            # A web site can point its own name at 127.0.0.1, and read the answer as its own.
            return error(HTTPStatus.FORBIDDEN, "use localhost or an IP address as the host")
        return self.server.answer(path, query)


def verdict(is_well: bool, trouble: str) -> Reply:
    if is_well:
        return HTTPStatus.OK, TEXT, b"ok\n"
    return HTTPStatus.SERVICE_UNAVAILABLE, TEXT, f"{trouble}\n".encode()


def error(status: HTTPStatus, message: str) -> Reply:
    return status, JSON, msgspec.json.encode({"error": message})


def _names_this_machine(host_header: str) -> bool:
    try:
        name = urlsplit(f"//{host_header}").hostname or ""
        if name not in ("localhost", socket.gethostname().lower()):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
