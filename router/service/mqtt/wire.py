"""A socket for paho that reads and writes many packets in one system call.

paho makes three calls to read a packet, and one to write it. Each lets go of the GIL, and while a
round runs in another thread, getting it back takes a millisecond.
"""

import asyncio
import socket
import ssl
from contextlib import suppress
from io import BytesIO

BYTES_PER_TURN = 2**16
"""Reading then gives way to the rest of the event loop."""

_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Wire:
    """paho makes it in the thread that connects. From then on only the event loop uses it."""

    def __init__(self, connected: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.fileno, self.setblocking = connected.fileno, connected.setblocking
        self._socket, self._loop = connected, loop
        self._unread, self._unread_bytes, self._has_ended = BytesIO(), 0, False
        self._unsent, self._is_gathering, self._awaits_room = bytearray(), False, False
        self._call_soon = loop.call_soon_threadsafe

    @property
    def has_news(self) -> bool:
        """Whether `recv` has bytes to give, or the end of them."""
        return self._unread_bytes > 0 or self._has_ended

    def fill(self) -> None:
        """Read what has come. All that was read before must have been taken."""
        chunks, size = [], 0
        while size < BYTES_PER_TURN and not self._has_ended:
            try:
                chunk = self._socket.recv(BYTES_PER_TURN)
            except _NOT_NOW:
                break
            except OSError:
                chunk = b""
            chunks.append(chunk)
            size, self._has_ended = size + len(chunk), not chunk
        self._unread, self._unread_bytes = BytesIO(b"".join(chunks)), size

    def cut(self) -> None:
        """End the connection, which the reader then notices."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # TLS's own would unwrap it.

    # What paho asks of a socket

    def recv(self, size: int) -> bytes:
        taken = self._unread.read(size)
        if not (taken or self._has_ended):
            raise BlockingIOError
        self._unread_bytes -= len(taken)
        return taken

    def send(self, packet: bytes) -> int:
        """The first in a turn of the loop goes at once, and the rest together at its end."""
        self._unsent += packet
        if not (self._is_gathering or self._awaits_room):
            self._is_gathering = True
            self._write()
            # Only the connection's very first packet comes from another thread.
            call_soon, self._call_soon = self._call_soon, self._loop.call_soon
            call_soon(self._flush)
        return len(packet)

    def close(self) -> None:
        self._write()
        self._unsent.clear()
        self._await_room(False)
        self._socket.close()

    def _flush(self) -> None:
        self._is_gathering = False
        self._write()
        self._await_room(bool(self._unsent))

    def _write(self) -> None:
        try:
            if self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except _NOT_NOW:
            pass
        except OSError:
            self._unsent.clear()
            self.cut()

    def _await_room(self, is_needed: bool) -> None:
        if is_needed > self._awaits_room:
            self._loop.add_writer(self.fileno(), self._flush)
        elif is_needed < self._awaits_room:
            self._loop.remove_writer(self.fileno())
        self._awaits_room = is_needed
