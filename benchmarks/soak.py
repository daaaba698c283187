"""Load, garbage, broker kills and daemon kills together: `soak [SECONDS]`.

Every route that a subscriber receives is checked. A link counts as known to be down once the daemon
has shown that it read the report, by acknowledging a command that was sent after it.
"""

import random
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from benchmarks.timing import header, row
from router import load_network
from router.network import Network
from router.protocol.names import LinkKey
from router.protocol.routes import Route
from tests.networks import assert_valid, hops_of, keys_of
from tests.rig import Broker, Client, Daemon, eventually, mesh_file

NODES, INTERVAL = 12, 0.1
GARBAGE = (b"\xff\xfe", b"[" * 5000, b'{"src": "n0", "dst": "n1", "delay_ms": NaN}', b"null", b"{}")


class Judge:
    def __init__(self, network: Network) -> None:
        self.counts: Counter[str] = Counter(invalid=0, over_a_dead_link=0, revision_reused=0)
        self.routes: dict[str, Route] = {}
        self._flows = {flow.name: flow for flow in network.flows}
        self._links = set(keys_of(network))

    def see(self, client: Client, dead: set[LinkKey]) -> None:
        """Check what has come since the last call, and then every route that is in force."""
        for _ in range(len(client.messages)):
            topic, payload = client.messages.pop(0)
            if topic.startswith("router/routes/"):
                self._check(msgspec.convert(payload, Route), dead)
        self.counts["over_a_dead_link"] += sum(
            bool(hops_of(r) & dead) for r in self.routes.values()
        )

    def _check(self, route: Route, dead: set[LinkKey]) -> None:
        self.counts["routes_checked"] += 1
        try:
            assert_valid(route, self._flows[route.flow], self._links)
        except AssertionError:
            self.counts["invalid"] += 1
        before = self.routes.get(route.flow, route)
        self.counts["revision_reused"] += route != before and route.revision <= before.revision
        self.counts["over_a_dead_link"] += bool(hops_of(route) & dead)
        self.routes[route.flow] = route


def soak(folder: Path, seconds: float, stack: ExitStack) -> Counter[str]:
    rng, file = random.Random(0), folder / "mesh.yaml"
    kinds = [{}] * 6 + [{"mode": "split"}, {"learner": "ogd"}, {"learner": "ofw", "max_hops": 3}]
    pairs = [(f"n{a}", f"n{b}") for a in range(NODES) for b in range(NODES) if a != b]
    flows = [{"name": f"{a}-{b}", "src": a, "dst": b, **rng.choice(kinds)} for a, b in pairs]
    delays = {
        LinkKey(**link): rng.uniform(5, 80) for link in mesh_file(file, NODES, INTERVAL, flows)
    }
    broker = stack.enter_context(Broker(folder)).start()
    daemon = stack.enter_context(Daemon(file, broker.url)).start().ready()
    judge, down = Judge(load_network(file)), set[LinkKey]()
    counts, end = judge.counts, time.monotonic() + seconds

    def known() -> set[LinkKey]:
        return down | {link.reversed() for link in down}

    def caught_up(client: Client) -> None:
        """Two commands, since commands overtake the measurements that wait with them."""
        for _ in range(2):
            mark = str(rng.random())
            client.send({"action": "undrain", "node": "n0", "id": mark}, "router/control")
            eventually(lambda mark=mark: client.latest.get("router/acks", {}).get("id") == mark)

    while time.monotonic() < end:
        with Client(broker.port, "router/routes/#", "router/acks") as client:
            for _ in range(rng.randrange(20, 80)):
                down -= {link for link in down if rng.random() < 0.1}
                for link in rng.sample(list(delays), 10):
                    delays[link] = rng.uniform(5, 80)
                failing = {link for link in delays if rng.random() < 0.01} - down
                for link, delay in delays.items():
                    reply = None if link in down | failing else delay
                    client.send({"src": link.src, "dst": link.dst, "delay_ms": reply})
                client.send(rng.choice(GARBAGE))
                caught_up(client)
                judge.see(client, known())
                down |= failing
                judge.see(client, known())
                counts.update(measurements=len(delays), garbage=1, link_failures=len(failing))
                time.sleep(INTERVAL / 2)
            victim = rng.choice([broker, daemon])
            connections = daemon.metric("router_broker_connections_total")
            victim.stop()
            judge.see(client, known())
        counts["broker_kills" if victim is broker else "daemon_kills"] += 1
        victim.start()
        if victim is broker:
            eventually(lambda n=connections: daemon.metric("router_broker_connections_total") > n)
        daemon.ready()
    counts["tracebacks"] = daemon.log.count("Traceback")
    return counts


def main() -> None:
    with TemporaryDirectory() as folder, ExitStack() as stack:
        counts = soak(Path(folder), float(sys.argv[1]) if len(sys.argv) > 1 else 120, stack)
    header("Soak", "Count")
    for name, count in sorted(counts.items(), key=lambda item: -item[1]):
        row(name.replace("_", " "), f"{count:,}")
    faults = ("invalid", "over_a_dead_link", "revision_reused", "tracebacks")
    sys.exit(any(counts[name] for name in faults))


if __name__ == "__main__":
    main()
