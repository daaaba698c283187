"""The connection to the MQTT broker. This is the only file that knows aiomqtt."""

import asyncio
import logging
import math
import secrets
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

import aiomqtt

from router.errors import InputError

KEEPALIVE_SECONDS = 15
GOODBYE_SECONDS = 2
PUBLISHES_IN_FLIGHT = 20
DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}

OnMessage = Callable[[str, bytes, bool], None]
"""Takes the topic, the payload, and whether the broker had retained the message."""

# Failures reach us as exceptions. The library's own log would repeat them, once per message.
_LIBRARY_LOG = logging.Logger("aiomqtt", logging.CRITICAL)


class BrokerError(Exception):
    """The broker could not be reached, refused us, or went away."""


@dataclass(frozen=True)
class Broker:
    host: str
    port: int
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None

    @classmethod
    def at(
        cls,
        url: str,
        username: str | None = None,
        password: str | None = None,
        ca_file: Path | None = None,
        cert_file: Path | None = None,
        key_file: Path | None = None,
    ) -> "Broker":
        """No error repeats the URL, in case there is a password in it."""
        try:
            parts = urlsplit(url if "://" in url else f"mqtt://{url}")
            default_port = DEFAULT_PORTS[parts.scheme]
            port = parts.port or default_port
            if not parts.hostname or parts.path.strip("/") or parts.query or parts.fragment:
                raise ValueError
            parts.hostname.encode("idna")
        except (ValueError, KeyError):
            raise InputError(
                "the broker must be mqtt://HOST[:PORT] or mqtts://HOST[:PORT]"
            ) from None
        if parts.password is not None:
            raise InputError(
                "other users can read a password in the broker's URL; give it by"
                " ROUTER_MQTT_PASSWORD or --password-file"
            )
        username = unquote(parts.username) if parts.username else username
        if password and not username:
            raise InputError("a password needs a user name: --username or ROUTER_MQTT_USERNAME")
        if parts.scheme == "mqtt" and (ca_file or cert_file or key_file):
            raise InputError("certificates need a broker URL that starts with mqtts://")
        tls = _tls_context(ca_file, cert_file, key_file) if parts.scheme == "mqtts" else None
        return cls(parts.hostname, port, username, password, tls)

    def __str__(self) -> str:
        return f"{'mqtts' if self.tls else 'mqtt'}://{self.host}:{self.port}"

    @asynccontextmanager
    async def connect(
        self, on_message: OnMessage | None = None, will: tuple[str, bytes] | None = None
    ) -> AsyncIterator["Connection"]:
        """Raises `BrokerError`, and interrupts the block if the connection is lost."""

        class Handover(asyncio.Queue[aiomqtt.Message]):
            """Skips aiomqtt's queue, which is unbounded and costs more than a measurement does."""

            def put_nowait(self, message: aiomqtt.Message) -> None:
                if on_message:
                    on_message(message.topic.value, message.payload, message.retain)

        client = aiomqtt.Client(
            self.host,
            self.port,
            username=self.username,
            password=self.password,
            identifier=f"router-{secrets.token_hex(8)}",
            tls_context=self.tls,
            keepalive=KEEPALIVE_SECONDS,
            will=will and aiomqtt.Will(*will, qos=1, retain=True),
            queue_type=Handover,
            logger=_LIBRARY_LOG,
            max_inflight_messages=PUBLISHES_IN_FLIGHT,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        )
        try:
            async with client, asyncio.TaskGroup() as tasks:
                watcher = tasks.create_task(_until_lost(client))
                try:
                    yield Connection(client)
                finally:
                    watcher.cancel()
                    if will:  # A clean disconnection discards the will, so say it first.
                        with suppress(aiomqtt.MqttError):
                            await client.publish(*will, qos=1, retain=True, timeout=GOODBYE_SECONDS)
        except aiomqtt.MqttError as error:
            raise BrokerError(f"{self}: {error}") from None
        except ExceptionGroup as group:
            error_of_note: BaseException = group.split(aiomqtt.MqttError)[1] or group
            while isinstance(error_of_note, ExceptionGroup):
                error_of_note = error_of_note.exceptions[0]
            if isinstance(error_of_note, aiomqtt.MqttError):
                raise BrokerError(f"{self}: {error_of_note}") from None
            raise error_of_note from None


class Connection:
    def __init__(self, client: aiomqtt.Client) -> None:
        self._client = client

    async def subscribe(self, topic_filters: Iterable[str], qos: int) -> list[str]:
        """Returns the filters that the broker refused."""
        filters = list(topic_filters)
        codes = await self._client.subscribe([(each, qos) for each in filters], timeout=math.inf)
        return [each for each, code in zip(filters, codes, strict=True) if code not in (0, 1)]

    async def unsubscribe(self, topic_filters: Iterable[str]) -> None:
        await self._client.unsubscribe(list(topic_filters), timeout=math.inf)

    async def publish(self, topic: str, payload: bytes, *, retain: bool = False) -> None:
        """Returns once the broker has it. The keep-alive is what notices a broker that hangs."""
        await self._client.publish(topic, payload, qos=1, retain=retain, timeout=math.inf)


async def _until_lost(client: aiomqtt.Client) -> None:
    with suppress(aiomqtt.MqttError):
        await anext(client.messages)  # Nothing is ever queued, so this ends only by raising.
    raise aiomqtt.MqttError("the connection was lost")


def _tls_context(ca_file: Path | None, cert: Path | None, key: Path | None) -> ssl.SSLContext:
    if key and not cert:
        raise InputError("--key-file needs --cert-file")
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"{ca_file}: not a usable CA file: {error.strerror}") from None
    if cert:
        try:
            context.load_cert_chain(cert, key, password="")
        except OSError as error:
            raise InputError(
                f"{cert}: not a usable certificate and key: {error.strerror}"
            ) from None
    return context
