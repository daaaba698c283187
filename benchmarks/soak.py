"""A pair of daemons, agents and real packets, on a very bad day: `soak [SECONDS]`.

One mishap follows another as soon as the victim is back. One link at a time is cut, which never
parts the network, so no stream may be dark for long. Every route that a subscriber receives is
checked, and every datagram watched.
"""

import random
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from math import inf
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic, sleep

import msgspec

from benchmarks.timing import duration, header, row
from lab.client import Client
from lab.daemon import Daemon
from lab.overlay import Overlay, describe
from lab.processes import Process, eventually
from lab.synthetic.networks import assert_valid, hops_of, keys_of
from lab.wires import Wire
from lab.witness import Witness
from router.agent.linux.names import TABLE
from router.protocol.routes import Route

LINKS = "a-b a-c a-d:lte b-c b-d b-e c-d c-e d-e a-f e-f"
"""The node f is a short cut for the first stream, at times. No flow starts or ends there."""
STREAMS, DATAGRAM_BYTES = ("ae", "bd", "ca", "da"), 1400
MOST_DARK_SECONDS, SILENT_FAULT_SECONDS = 5.0, 8.0
KINDS = [{}] * 5 + [{"mode": "split"}, {"learner": "ogd"}, {"learner": "ofw", "max_hops": 3}]
GARBAGE = (b"\xff\xfe", b"[" * 5000, b'{"src": "a", "dst": "b", "delay_ms": NaN}', b"null", b"{}")
KNOWN_DEAD_AFTER_SECONDS, MENDING_SECONDS = 1.5, 0.5
FAULTS = ("invalid_routes", "routes_over_a_dead_link", "revisions_that_fell", "hangs", "tracebacks")
FAULTS += ("looped", "misdelivered", "streams_dark_too_long")


class Soak:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.rng = rng = random.Random(0)
        self.counts = Counter(dict.fromkeys(FAULTS, 0))
        self.takeover_seconds: dict[str, list[float]] = defaultdict(list)
        pairs = [(a, b) for a in "abcde" for b in "abcde" if a != b]
        flows = [{"name": f"{a}-{b}", "src": a, "dst": b, **rng.choice(KINDS)} for a, b in pairs]
        self.description = describe(LINKS, flows=flows, interval=0.2)
        self.description["nodes"]["f"]["transit"] = False
        self.lab = lab = stack.enter_context(Overlay(folder, self.description)).connect()
        for wire in lab.wires.values():
            wire.set(delay_ms=rng.uniform(2, 20), jitter_ms=1)
        lab.start()
        self.daemons = [lab.daemon, lab.another_daemon("second")]
        self.client: Client = lab.client("router/routes/#", "router/status/#")
        self.began: list[tuple[float, str]] = []
        """When each mishap did, and its name."""
        self._flows = {flow.name: flow for flow in lab.network.flows}
        self._routes: dict[str, Route] = {}

    def run(self, seconds: float) -> None:
        mishaps = [self.kill_active] * 6 + [
            self.kill_standby,
            self.kill_broker,
            self.kill_agent,
        ] * 2
        mishaps += [self.stop_active, self.freeze_active, self.reload]
        mishaps += [self.black_hole, self.stale_node, self.broken_relay, self.full_queues] * 2
        end, turns = monotonic() + seconds, []
        with self.lab.home.inside():
            while monotonic() < end:
                cut, *others = self.rng.sample(list(self.lab.wires.values()), len(self.lab.wires))
                for wire in others:
                    wire.set(loss=self.rng.choice([0, 0, 0, 0.01, 0.05]))
                others[0].set(delay_ms=self.rng.uniform(2, 20))
                cut.cut()
                self.client.send(self.rng.choice(GARBAGE))
                self.counts["link_cuts"] += 1
                try:
                    turns = turns or self.rng.sample(mishaps, len(mishaps))
                    self.began.append((monotonic(), turns[-1].__name__.replace("_", " ")))
                    turns.pop()()
                    self.await_the_pair()
                except (AssertionError, subprocess.TimeoutExpired) as error:
                    self.counts["hangs"] += 1
                    print(f"stuck: {error}", file=sys.stderr)
                    return
                sleep(KNOWN_DEAD_AFTER_SECONDS)
                self.check_routes(next(word for word, w in self.lab.wires.items() if w is cut))
                cut.mend()
                sleep(MENDING_SECONDS)

    def kill_active(self) -> None:
        self._replace_active("kill -9", signal.SIGKILL).stop()
        self._restart_the_dead("active_daemon_kills")

    def stop_active(self) -> None:
        assert self._replace_active("SIGTERM", signal.SIGTERM).process.wait(30) == 0
        self._restart_the_dead("clean_stops")

    def freeze_active(self) -> None:
        self._replace_active("freeze", signal.SIGSTOP).process.send_signal(signal.SIGCONT)
        self.counts["freezes"] += 1

    def kill_standby(self) -> None:
        self._with_role("standby").stop()
        self._restart_the_dead("standby_kills")

    def kill_broker(self) -> None:
        self._kill(self.lab.broker, "broker_kills")
        eventually(self.client.paho.is_connected)

    def kill_agent(self) -> None:
        self._kill(self.lab.agents[self.rng.choice("abcde")], "agent_kills")

    def reload(self) -> None:
        self.rng.choice(self.description["links"])["extra_ms"] = self.rng.choice([0, 30])
        self._reload()

    def black_hole(self) -> None:
        """In one direction of a link that a stream is on."""
        wire = self.rng.choice(self._wires_of(self.rng.choice(STREAMS)))
        wire.set(mtu=self.rng.sample([self.rng.randint(1200, 1450), inf], 2))
        sleep(SILENT_FAULT_SECONDS)
        wire.set(mtu=inf)
        self.counts["black_holes"] += 1

    def stale_node(self) -> None:
        """The file makes f a relay while its agent is stopped."""
        self.lab.agents["f"].stop()
        with self._short_cut():
            sleep(SILENT_FAULT_SECONDS)
        self.lab.agents["f"].start()
        self.counts["stale_nodes"] += 1

    def broken_relay(self) -> None:
        """While it carries a stream, f loses its agent and the rules that pass data on."""
        with self._short_cut():
            sleep(SILENT_FAULT_SECONDS / 2)
            self.counts["broken_relays_in_use"] += "f" in (self.lab.path("a-e") or "")
            self.lab.agents["f"].stop()
            self.lab.sites["f"].run(f"nft flush chain netdev {TABLE} data")
            sleep(SILENT_FAULT_SECONDS)
        self.lab.agents["f"].start()
        self.counts["broken_relays"] += 1

    def full_queues(self) -> None:
        """A stream's links become slow, with deep buffers, and TCP fills them."""
        src, dst = pair = self.rng.choice(STREAMS)
        wires = self._wires_of(pair)
        for wire in wires:
            wire.set(rate_mbps=self.rng.uniform(4, 10))
        with self.lab.bulk(src, dst, connections=4) as bulk:
            sleep(SILENT_FAULT_SECONDS)
        self.counts["megabits_through_full_queues"] += round(bulk.mbps() * SILENT_FAULT_SECONDS)
        for wire in wires:
            wire.set(rate_mbps=inf)
        self.counts["full_queues"] += 1

    def await_the_pair(self) -> None:
        eventually(lambda: {each.role for each in self.daemons} == {"active", "standby"}, 60)
        eventually(lambda: not self._with_role("active").metric("router_agents", state="missing"))

    def check_routes(self, cut: str) -> None:
        """Those that have come since the last call, and then those that are in force."""
        links = set(keys_of(self.lab.network))
        for _ in range(len(self.client.messages)):
            topic, payload = self.client.messages.pop(0)
            if not topic.startswith("router/routes/"):
                continue
            route = msgspec.convert(payload, Route)
            self.counts["routes_checked"] += 1
            try:
                assert_valid(route, self._flows[route.flow], links)
            except AssertionError:
                self.counts["invalid_routes"] += 1
            before, self._routes[route.flow] = self._routes.get(route.flow, route), route
            self.counts["revisions_that_fell"] += (
                route != before and route.revision <= before.revision
            )
        ends = set(cut.partition(":")[0].split("-"))
        self.counts["routes_over_a_dead_link"] += sum(
            any({hop.src, hop.dst} == ends for hop in hops_of(each))
            for each in self._routes.values()
        )

    def _reload(self) -> None:
        self.lab.write(self.description)
        for daemon in self.daemons:
            daemon.reload(self.lab.file.read_text())
        self.counts["reloads"] += 1

    @contextmanager
    def _short_cut(self) -> Iterator[None]:
        for word in ("a-f", "e-f"):
            self.lab.wires[word].set(delay_ms=0.5)
        self.description["nodes"]["f"]["transit"] = True
        self._reload()
        yield
        self.description["nodes"]["f"]["transit"] = False
        self._reload()

    def _wires_of(self, pair: str) -> list[Wire]:
        path = eventually(lambda: self.lab.path("-".join(pair)))
        hops = [{a[-1], b[-1]} for a, b in pairwise(path.split())]
        return [wire for word, wire in self.lab.wires.items() if set(word[:3:2]) in hops]

    def _with_role(self, role: str) -> Daemon:
        return eventually(lambda: next((each for each in self.daemons if each.role == role), None))

    def _replace_active(self, how: str, number: signal.Signals) -> Daemon:
        """Times it until the standby's presence comes, which follows any routes that it changes."""

        def online() -> str | None:
            presence = self.client.latest["router/status/main"]
            return presence["daemon"] if presence["state"] == "online" else None

        active, before, began_at = self._with_role("active"), eventually(online), monotonic()
        active.process.send_signal(number)
        eventually(lambda: online() not in (None, before))
        self.takeover_seconds[how].append(monotonic() - began_at)
        return active

    def _restart_the_dead(self, count: str) -> None:
        self.counts[count] += 1
        for daemon in self.daemons:
            if daemon.process.poll() is not None:
                daemon.start()

    def _kill(self, victim: Process, count: str) -> None:
        self.counts[count] += 1
        victim.stop()
        victim.start()


def main() -> None:
    with TemporaryDirectory() as folder, ExitStack() as stack:
        soak = Soak(Path(folder), stack)
        lab, counts = soak.lab, soak.counts
        witness = lab.keep(Witness(lab))
        how = {"period_seconds": 0.02, "size_bytes": DATAGRAM_BYTES}
        streams = [lab.keep(lab.stream(*pair, **how)) for pair in STREAMS]
        soak.run(float(sys.argv[1]) if len(sys.argv) > 1 else 180)
        dark_seconds: dict[str, float] = defaultdict(float)
        for (start, name), (end, _) in pairwise([*soak.began, (inf, "")]):
            longest = [stream.dark_seconds(start, end) for stream in streams]
            dark_seconds[name] = max(dark_seconds[name], *longest)
            counts["streams_dark_too_long"] += sum(each > MOST_DARK_SECONDS for each in longest)
        counts.update(witness.counts, datagrams_sent=sum(len(each.sent_at) for each in streams))
        counts["datagrams_lost"] = sum(each.lost for each in streams)
        logs = "".join(each.log for each in (*soak.daemons, *lab.agents.values()))
        counts["tracebacks"] = logs.count("Traceback")
        print(logs.partition("Traceback")[2][:3000], file=sys.stderr)
    header("Soak", "Count")
    for name, count in sorted(counts.items(), key=lambda item: -item[1]):
        row(name.replace("_", " "), f"{count:,}")
    for name, seconds in sorted(dark_seconds.items(), key=lambda item: -item[1]):
        row(f"longest time dark: {name}", duration(seconds))
    for how, seconds in soak.takeover_seconds.items():
        spread = f"{duration(median(seconds))}, {duration(max(seconds))}"
        row(f"takeover after {how}: median, worst", spread)
    sys.exit(any(counts[name] for name in FAULTS))


if __name__ == "__main__":
    main()
