"""The daemon through Mosquitto: intake, failover, and the time to start."""

import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from compileall import compile_dir
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from benchmarks.released import ROOT, checkout
from benchmarks.timing import duration, header, row, timed
from lab.brokers import Broker
from lab.client import Client
from lab.daemon import Daemon, fetch, mesh_file
from lab.processes import Process, command, eventually

TOPIC = b"router/measurements/bench"
COMPILE = "from router.engine.warmup import compile_kernels; compile_kernels()"
REPEATS, FAILURES = 5, 1000
SETTLING_SECONDS, COUNTING_SECONDS = 30, 10


def packet(kind: int, body: bytes) -> bytes:
    length, size = bytearray(), len(body)
    while size >= 128:
        length.append(size % 128 + 128)
        size //= 128
    return bytes([kind, *length, size]) + body


def text(value: bytes) -> bytes:
    return len(value).to_bytes(2) + value


class Wire:
    """Just enough MQTT on a blocking socket that the measuring side costs next to nothing."""

    def __init__(self, port: int, topic_filter: str) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port), timeout=120)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file = self._socket.makefile("rb")
        self.send(packet(0x10, text(b"MQTT") + b"\x04\x02\x0f\xff" + text(b"")))
        self.send(packet(0x82, b"\x00\x01" + text(topic_filter.encode()) + b"\x00"))

    def send(self, packets: bytes) -> None:
        self._socket.sendall(packets)

    def skip_pending(self) -> None:
        """Read past all that has been sent so far, by way of a message to ourselves."""
        self.send(packet(0x30, text(b"router/routes/mark") + b"mark"))
        self.wait_for(b"mark")

    def wait_for(self, *wanted: bytes) -> bytes:
        """The next message that is not a retained one and holds all of these."""
        while True:
            kind, size, shift = self._file.read(1)[0], 0, 0
            while (digit := self._file.read(1)[0]) >= 128:
                size, shift = size + ((digit - 128) << shift), shift + 7
            body = self._file.read(size + (digit << shift))
            if kind == 0x30 and all(each in body for each in wanted):
                return body[2 + int.from_bytes(body[:2]) :]


def measurement(payload: object) -> bytes:
    return packet(0x30, text(TOPIC) + json.dumps(payload).encode())


@contextmanager
def peer(mode: str, broker: Broker, folder: Path) -> Iterator[Wire]:
    wire, line = Wire(broker.port, "peer"), [sys.executable, "-m", "benchmarks.peer", mode]
    with Process([*line, broker.port], folder / "peer.log").start():
        wire.wait_for()
        yield wire


def intake(
    folder: Path, broker: Broker, released: Path, label: str, batch: int, messages: int
) -> None:
    """A burst ends with a link going down, and is timed until the answer to that."""
    flow = {"name": "f", "src": "n0", "dst": "n1", "max_hops": 1}
    last, *links = mesh_file(folder / "mesh.yaml", 47, flows=[flow])
    stamps = iter(range(10**9))

    def burst() -> bytes:
        def entry(k: int) -> dict:
            stamp = time.time() + next(stamps) * 1e-6
            return {**links[k % len(links)], "delay_ms": 10 + k % 7 / 8, "time": stamp}

        payloads = (
            entry(k) if batch == 1 else list(map(entry, range(batch))) for k in range(messages)
        )
        return b"".join(map(measurement, payloads)) + measurement({**last, "delay_ms": None})

    def rate(wire: Wire, wanted: bytes) -> float:
        packets = burst()
        return batch * messages / timed(lambda: (wire.send(packets), wire.wait_for(wanted)))[0]

    with peer("discard" if batch == 1 else "decode", broker, folder) as wire:
        theirs = median(rate(wire, b"null") for _ in range(REPEATS))

    def rates(source: Path) -> Iterator[float]:
        with Broker(folder).start() as own:
            daemon = Daemon(folder / "mesh.yaml", own.url, name=f"{source.name}{batch}", cwd=source)
            with daemon.start().ready():
                wire = Wire(own.port, "router/routes/f")
                for _ in range(2 * REPEATS):
                    wire.send(measurement({**last, "delay_ms": 1}))
                    wire.wait_for(b'"ok"')
                    yield rate(wire, b"no_route")
                assert daemon.metric("router_measurements_rejected_total") == 0

    ours, old = map(median, zip(*zip(rates(ROOT), rates(released), strict=True), strict=True))
    peers = f"{theirs:,.0f}/s", f"{ours / theirs:.2f}×", f"{old:,.0f}/s", f"{ours / old:.2f}×"
    row(label, f"{ours:,.0f}/s", *peers)


def failover(folder: Path, broker: Broker, released: Path) -> None:
    """Each trial fails a link on some flow's path, and waits for that flow's new route."""
    rng, file = random.Random(0), folder / "failover.yaml"
    pairs = rng.sample([(f"n{a}", f"n{b}") for a in range(30) for b in range(30) if a != b], 100)
    flows = [{"name": f"{a}-{b}", "src": a, "dst": b} for a, b in pairs]
    links = [{**link, "delay_ms": rng.uniform(10, 30)} for link in mesh_file(file, 30, flows=flows)]

    def trial(wire: Wire, src: str, dst: str, *wanted: bytes) -> float:
        down = measurement({"src": src, "dst": dst, "delay_ms": None})
        time.sleep(rng.uniform(0.002, 0.006))
        return timed(lambda: (wire.send(down), wire.wait_for(*wanted)))[0]

    with peer("echo", broker, folder) as wire:
        theirs = [trial(wire, "n0", "n1") for _ in range(FAILURES)]

    def trials(source: Path, name: str) -> Iterator[float]:
        """A fresh daemon each time, as failures use up the links."""
        with (
            Broker(folder).start() as fresh,
            Daemon(file, fresh.url, name=name, cwd=source) as daemon,
        ):
            daemon.start().ready()
            wire = Wire(fresh.port, "router/routes/#")
            wire.send(measurement(links))
            daemon.rounds_pass(3)
            for flow in 2 * [each["name"] for each in flows]:
                time.sleep(0.01)  # The page shows a change a moment after its routes go out.
                story = json.loads(fetch(daemon.port, f"/api/flow?name={flow}")[1])["explanation"]
                src, dst, *_ = story["route"]["path"]
                wire.skip_pending()
                yield trial(wire, src, dst, f'"{flow}"'.encode())

    both: list[tuple[float, float]] = []
    while len(both) < FAILURES:  # By turns, so that a slow spell of the machine hits both alike.
        new, old = trials(ROOT, f"new{len(both)}"), trials(released, f"old{len(both)}")
        both += zip(new, old, strict=True)
    ours, before = zip(*both, strict=True)
    header("Link down to new route", "Ours", "Bare aiomqtt", "Ratio", "Release 0.1.0", "Ratio")
    for label, position in (("median", 49), ("p99", 98)):
        mine, bare, was = (quantiles(each, n=100)[position] for each in (ours, theirs, before))
        peers = duration(bare), f"{mine / bare:.2f}×", duration(was), f"{mine / was:.2f}×"
        row(label, duration(mine), *peers)


def hub_failure(folder: Path, nodes: int = 500) -> None:
    """Every flow of a mesh goes by way of a hub, which fails.

    Every link is probed each round, and the daemon is still busy sending its first routes.
    """
    rng, file, flows = random.Random(0), folder / "hub.yaml", nodes * (nodes - 1)
    links = mesh_file(file, nodes)
    spokes = links[: nodes - 1]
    others = [{**link, "delay_ms": rng.uniform(20, 60)} for link in links[nodes - 1 :]]
    rest = b"".join(measurement(others[k : k + 1000]) for k in range(0, len(others), 1000))
    up, down = (measurement([{**link, "delay_ms": ms} for link in spokes]) for ms in (1, None))
    has_failed, is_over = threading.Event(), threading.Event()

    def probe(wire: Wire) -> None:
        while not is_over.wait(1):
            wire.send((down if has_failed.is_set() else up) + rest)

    def read_for(wire: Wire, seconds: float, wanted: bytes) -> int:
        until, count = time.perf_counter() + seconds, 0
        while time.perf_counter() < until:
            count += wanted in wire.wait_for()
        return count

    with Broker(folder).start() as broker, Daemon(file, broker.url, name="hub") as daemon:
        wire = Wire(broker.port, "router/routes/#")
        threading.Thread(target=probe, args=[Wire(broker.port, "nothing")], daemon=True).start()
        daemon.start()
        wire.wait_for(b'"ok"')
        read_for(wire, SETTLING_SECONDS, b"")
        has_failed.set()
        first, _ = timed(lambda: (wire.send(down), wire.wait_for(b"link_down")))
        rate = read_for(wire, COUNTING_SECONDS, b"link_down") / COUNTING_SECONDS
        is_over.set()
        assert daemon.metric("router_broker_connections_total") == 1
    header("A hub fails, in rounds of 1 s", "To the first new route", "The rest follow at")
    row(f"{nodes} nodes, {flows:,} flows", duration(first), f"{rate:,.0f}/s")


def start_up(folder: Path, broker: Broker, released: Path) -> None:
    mesh_file(folder / "small.yaml", 3, interval=0.1)

    def to_first_route(source: Path, name: str) -> float:
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(folder / f"kernels-{source.name}")}
        daemon = Daemon(
            folder / "small.yaml",
            broker.url,
            "--prefix",
            name,
            name=name,
            env=environment,
            cwd=source,
        )
        with daemon, Client(broker.port, f"{name}/routes/n0-n1") as client:

            def is_routed() -> bool:
                client.send({"src": "n0", "dst": "n1", "delay_ms": 1}, f"{name}/measurements/x")
                return any(route["state"] == "ok" for _, route in client.messages)

            daemon.start()
            return timed(eventually, is_routed, 180)[0]

    header("Start-up", "Ours", "Release 0.1.0", "Speed-up")
    for cache in ("cold", "warm"):
        pairs = [
            (to_first_route(ROOT, f"{cache}{k}"), to_first_route(released, f"old-{cache}{k}"))
            for k in range(1 if cache == "cold" else REPEATS)
        ]
        ours, theirs = map(median, zip(*pairs, strict=True))
        label = f"to the first route, {cache} cache"
        row(label, duration(ours), duration(theirs), f"{theirs / ours:.1f}×")
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(folder / f"kernels-{ROOT.name}")}
        subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)
    for arguments in (["--help"], ["check", "backbone"]):
        ours, theirs = (
            median(timed(partial(command, *arguments, cwd=source))[0] for _ in range(REPEATS))
            for source in (ROOT, released)
        )
        row(
            f"`router {' '.join(arguments)}`",
            duration(ours),
            duration(theirs),
            f"{theirs / ours:.1f}×",
        )


def main() -> None:
    with TemporaryDirectory() as name, Broker(folder := Path(name)).start() as broker:
        with checkout() as released:
            for source in (ROOT, released):  # As an install would.
                compile_dir(source / "router", quiet=1)
            header("Through Mosquitto", "Ours", "Bare aiomqtt", "Ratio", "Release 0.1.0", "Ratio")
            intake(folder, broker, released, "single measurements", 1, 30_000)
            intake(folder, broker, released, "batches of 1,000", 1000, 300)
            start_up(folder, broker, released)
            failover(folder, broker, released)
        hub_failure(folder)


if __name__ == "__main__":
    main()
