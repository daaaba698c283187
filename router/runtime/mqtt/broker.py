"""Where the MQTT broker is, and how to log in to it."""

import secrets
import ssl
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from router.errors import InputError
from router.runtime.mqtt.connection import Connection, OnMessage, Will
from router.runtime.mqtt.tls import tls_context

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}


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
        tls = tls_context(ca_file, cert_file, key_file) if parts.scheme == "mqtts" else None
        return cls(parts.hostname, port, username, password, tls)

    def __str__(self) -> str:
        return f"{'mqtts' if self.tls else 'mqtt'}://{self.host}:{self.port}"

    def connect(
        self, on_message: OnMessage | None = None, will: Will | None = None, client: str = ""
    ) -> AbstractAsyncContextManager[Connection]:
        """`client` is 16 characters of the client id, which are otherwise random."""
        return Connection(
            str(self),
            on_message,
            will,
            hostname=self.host,
            port=self.port,
            username=self.username,
            password=self.password,
            identifier=f"router-{client or secrets.token_hex(8)}",
            tls_context=self.tls,
        ).opened()
