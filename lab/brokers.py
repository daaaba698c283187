"""Real MQTT brokers on loopback."""

import getpass
import os
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import Self

from lab.processes import Process, eventually, program
from router.sim.embedded import free_port

OTHER_BROKER = os.environ.get("ROUTER_TEST_BROKER", "")
"""The path of a `mosquitto` or a `rabbitmq-server` to test with, at its default limits."""
IS_RABBITMQ = "rabbitmq" in Path(OTHER_BROKER).name
RUN_EMBEDDED_BROKER = """
import asyncio, sys
from router.sim.embedded import embedded_broker

async def main():
    async with embedded_broker(int(sys.argv[1])):
        await asyncio.Event().wait()

asyncio.run(main())
"""


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Broker(Process):
    """Mosquitto where it is installed, and otherwise the embedded broker."""

    def __init__(
        self, folder: Path, settings: str = "allow_anonymous true", port: int | None = None
    ) -> None:
        self.port = port or free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        config = folder / f"mosquitto-{self.port}.conf"
        lines = [f"user {getpass.getuser()}"]
        if "listener" not in settings:
            if not OTHER_BROKER:
                lines += ["set_tcp_nodelay true", "max_queued_messages 50000"]
            lines.append(f"listener {self.port} 127.0.0.1")
        config.write_text("\n".join([*lines, settings, ""]))

        mosquitto = OTHER_BROKER if OTHER_BROKER and not IS_RABBITMQ else program("mosquitto")
        if mosquitto:
            line = [mosquitto, "-c", config]
        else:
            line = [sys.executable, "-c", RUN_EMBEDDED_BROKER, self.port]
        super().__init__(line, config.with_suffix(".log"))

    def start(self) -> Self:
        super().start()
        eventually(lambda: is_listening(self.port))
        return self


class RabbitMQ(Process):
    """A node with the MQTT plugin alone, which forgets everything when it stops."""

    def __init__(self, folder: Path) -> None:
        self.port = free_port()
        self.folder = folder / "rabbitmq"
        self.url = f"mqtt://127.0.0.1:{self.port}"
        super().__init__([OTHER_BROKER], folder / "rabbitmq.log", start_new_session=True)

    def start(self) -> Self:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        settings = f"listeners.tcp = none\nmqtt.listeners.tcp.1 = 127.0.0.1:{self.port}\n"
        (self.folder / "rabbitmq.conf").write_text(settings)
        (self.folder / "plugins").write_text("[rabbitmq_mqtt].")
        programs = Path(OTHER_BROKER).parent
        self.options["env"] = {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(free_port()),
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
        }
        # Erlang would otherwise start a name server that outlives it.
        line = [programs / "epmd"]
        self.epmd = Process(line, self.log_file, env=self.options["env"]).start()
        super().start()
        eventually(lambda: is_listening(self.port), 120)
        return self

    def stop(self, how: signal.Signals = signal.SIGKILL) -> int | None:
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, how)
            self.epmd.stop()
            eventually(lambda: not is_listening(self.port))
        return super().stop(how)


def some_broker(folder: Path) -> Broker | RabbitMQ:
    """The broker that `ROUTER_TEST_BROKER` names, or else the usual one."""
    return RabbitMQ(folder) if IS_RABBITMQ else Broker(folder)
