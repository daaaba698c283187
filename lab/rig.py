"""Real brokers, daemons and clients on loopback, for the tests and the benchmarks."""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

from paho.mqtt import client as mqtt
from prometheus_client.parser import text_string_to_metric_families

from router.sim.embedded import free_port

ROOT = Path(__file__).parent.parent
ROUTER = [sys.executable, "-m", "router"]
OTHER_BROKER = os.environ.get("ROUTER_TEST_BROKER", "")
"""The path of a `mosquitto` or a `rabbitmq-server` to test with, at its default limits."""
IS_RABBITMQ = "rabbitmq" in Path(OTHER_BROKER).name
SKEWED = """
import sys, time
true_time, lead = time.time, float(sys.argv.pop(1))
time.time = lambda: true_time() + lead
from router.cli import main
sys.exit(main())
"""
EMBEDDED = """
import asyncio, sys
from router.sim.embedded import embedded_broker

async def main():
    async with embedded_broker(int(sys.argv[1])):
        await asyncio.Event().wait()

asyncio.run(main())
"""


def program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/usr/local/sbin")


def eventually(condition, seconds=30):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def fetch(port, path, method="GET", headers=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request(method, path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


def command(*arguments, **options):
    line = [*ROUTER, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=180, check=False, **options)


class Process:
    def __init__(self, line, log, **options):
        self.line, self.log_file, self.options = list(map(str, line)), log, options
        self.process = None

    def start(self):
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(self.line, stdout=log, stderr=log, **self.options)
        return self

    def stop(self, how=signal.SIGKILL):
        if self.process:
            self.process.send_signal(how)
            return self.process.wait(30)
        return None

    @property
    def log(self):
        return self.log_file.read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Broker(Process):
    """Mosquitto where it is installed, and otherwise the embedded broker."""

    def __init__(self, folder, settings="allow_anonymous true", port=None):
        self.port = port or free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        config = folder / f"mosquitto-{self.port}.conf"
        listener = "" if "listener" in settings else f"listener {self.port} 127.0.0.1"
        is_tuned = listener and not OTHER_BROKER
        tuning = "set_tcp_nodelay true\nmax_queued_messages 50000" if is_tuned else ""
        config.write_text(f"user {getpass.getuser()}\n{tuning}\n{listener}\n{settings}\n")
        line = [sys.executable, "-c", EMBEDDED, self.port]
        if mosquitto := (not IS_RABBITMQ and OTHER_BROKER) or program("mosquitto"):
            line = [mosquitto, "-c", config]
        super().__init__(line, config.with_suffix(".log"))

    def start(self):
        super().start()
        eventually(lambda: is_listening(self.port))
        return self


class RabbitMQ(Process):
    """A node with the MQTT plugin alone, which forgets everything when it stops."""

    def __init__(self, folder):
        self.port, self.folder = free_port(), folder / "rabbitmq"
        self.url = f"mqtt://127.0.0.1:{self.port}"
        super().__init__([OTHER_BROKER], folder / "rabbitmq.log", start_new_session=True)

    def start(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        settings = f"listeners.tcp = none\nmqtt.listeners.tcp.1 = 127.0.0.1:{self.port}\n"
        (self.folder / "rabbitmq.conf").write_text(settings)
        (self.folder / "plugins").write_text("[rabbitmq_mqtt].")
        programs, names_port = Path(OTHER_BROKER).parent, str(free_port())
        self.options["env"] = {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": names_port,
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
        self.names = Process(line, self.log_file, env=self.options["env"]).start()
        super().start()
        eventually(lambda: is_listening(self.port), 120)
        return self

    def stop(self, how=signal.SIGKILL):
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, how)
            self.names.stop()
            eventually(lambda: not is_listening(self.port))
        return super().stop(how)


def some_broker(folder):
    return RabbitMQ(folder) if IS_RABBITMQ else Broker(folder)


class Daemon(Process):
    def __init__(self, network, url, *arguments, name="state", clock_lead_seconds=0, **options):
        self.network, self.port, self.state_dir = network, free_port(), network.parent / name
        self.listen = f"127.0.0.1:{self.port}"
        line = ["run", network, "--broker", url, "--listen", self.listen]
        line += ["--state-dir", self.state_dir, *arguments]
        skewed = [sys.executable, "-c", SKEWED, clock_lead_seconds]
        line = [*(skewed if clock_lead_seconds else ROUTER), *line]
        super().__init__(line, network.parent / f"{name}.log", **options)

    def ready(self):
        def is_ready():
            assert self.process.poll() is None, self.log
            return fetch(self.port, "/readyz")[0] == 200

        eventually(is_ready, 180)
        return self

    @property
    def role(self):
        status, body = fetch(self.port, "/api/status")
        return json.loads(body)["role"] if status == 200 else None

    def reload(self, text):
        reloads = self.metric("router_reloads_total")
        self.network.write_text(text)
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: self.metric("router_reloads_total") > reloads)

    def samples(self):
        families = text_string_to_metric_families(fetch(self.port, "/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        matching = (
            s for s in self.samples() if s.name == name and labels.items() <= s.labels.items()
        )
        return sum(sample.value for sample in matching)

    def rounds_pass(self, count):
        until = self.metric("router_rounds_total") + count
        eventually(lambda: self.metric("router_rounds_total") >= until)


class Client:
    """Keeps every message that it receives, as (topic, decoded payload)."""

    def __init__(self, port, *topics, login=None):
        self.messages, self.latest = [], {}
        self.paho = paho = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        subscribed = []
        paho.on_connect = lambda *_: paho.subscribe([(each, 1) for each in topics or ["nothing"]])
        paho.on_subscribe = lambda *_: subscribed.append(True)
        paho.on_message = self._receive
        paho.reconnect_delay_set(0.05, 0.2)
        if login:
            paho.username_pw_set(*login)
        paho.connect("127.0.0.1", port)
        paho.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        paho.loop_start()
        eventually(lambda: subscribed)

    def _receive(self, _client, _data, message):
        try:
            payload = json.loads(message.payload or "null")
        except (ValueError, RecursionError):
            payload = {"state": "unreadable", "path": [], "links": []}
        self.latest[message.topic] = payload
        self.messages.append((message.topic, payload))

    def send(self, payload, topic="router/measurements/test", retain=False):
        encoded = payload if isinstance(payload, bytes | str) else json.dumps(payload)
        self.paho.publish(topic, encoded, qos=1, retain=retain).wait_for_publish(20)

    def ask(self, **command):
        """Send a command, and return its acknowledgement."""
        command["id"] = name = str(len(self.messages)) + os.urandom(4).hex()
        self.send(command, "router/control")
        answers = eventually(lambda: [ack for ack in self.on("router/acks") if ack["id"] == name])
        return answers[0]

    def on(self, topic):
        return [payload for each, payload in self.messages if each == topic]

    def route(self, flow="f"):
        return self.latest.get(f"router/routes/{flow}") or {"state": None, "path": [], "links": []}

    def history(self, flow="f"):
        return self.on(f"router/routes/{flow}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.paho.disconnect()
        self.paho.loop_stop()


def mesh_file(path, nodes, interval=1, flows="all", first_name="n0"):
    """A full mesh. Returns its links."""
    names = [first_name, *(f"n{k}" for k in range(1, nodes))]
    links = [{"src": a, "dst": b} for k, a in enumerate(names) for b in names[k + 1 :]]
    path.write_text(json.dumps({"interval": interval, "links": links, "flows": flows}))
    return links
