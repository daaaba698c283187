"""A pair of daemons, agents and real packets, on a very bad day: `soak [SECONDS]`.

One mishap follows another as soon as the victim is back. One link at a time is cut, which never
parts the network. Every route that a subscriber receives is checked, and every datagram watched.
"""

import random
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack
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
from lab.witness import Witness
from router.protocol.routes import Route

LINKS = "a-b a-c a-d:lte b-c b-d b-e c-d c-e d-e"
STREAMS = ("ae", "bd", "ca", "da")
KINDS = [{}] * 5 + [{"mode": "split"}, {"learner": "ogd"}, {"learner": "ofw", "max_hops": 3}]
GARBAGE = (b"\xff\xfe", b"[" * 5000, b'{"src": "a", "dst": "b", "delay_ms": NaN}', b"null", b"{}")
KNOWN_DEAD_AFTER_SECONDS, MENDING_SECONDS = 1.5, 0.5
FAULTS = ("invalid_routes", "routes_over_a_dead_link", "revisions_that_fell", "hangs", "tracebacks")
FAULTS += ("looped", "misdelivered")


class Soak:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.rng = rng = random.Random(0)
        self.counts = Counter(dict.fromkeys(FAULTS, 0))
        self.takeover_seconds: dict[str, list[float]] = defaultdict(list)
        pairs = [(a, b) for a in "abcde" for b in "abcde" if a != b]
        flows = [{"name": f"{a}-{b}", "src": a, "dst": b, **rng.choice(KINDS)} for a, b in pairs]
        self.description = describe(LINKS, flows=flows, interval=0.2)
        self.lab = lab = stack.enter_context(Overlay(folder, self.description)).connect()
        for wire in lab.wires.values():
            wire.set(delay_ms=rng.uniform(2, 20), jitter_ms=1)
        lab.start()
        self.daemons = [lab.daemon, lab.another_daemon("second")]
        self.client: Client = lab.client("router/routes/#", "router/status/#")
        self._flows = {flow.name: flow for flow in lab.network.flows}
        self._routes: dict[str, Route] = {}

    def run(self, seconds: float) -> None:
        mishaps = [self.kill_active] * 6 + [
            self.kill_standby,
            self.kill_broker,
            self.kill_agent,
        ] * 2
        mishaps += [self.stop_active, self.freeze_active, self.reload]
        end = monotonic() + seconds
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
                    self.rng.choice(mishaps)()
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
        self.lab.write(self.description)
        for daemon in self.daemons:
            daemon.reload(self.lab.file.read_text())
        self.counts["reloads"] += 1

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
        streams = [lab.keep(lab.stream(*pair, period_seconds=0.02)) for pair in STREAMS]
        soak.run(float(sys.argv[1]) if len(sys.argv) > 1 else 120)
        dark_seconds = max(stream.dark_seconds() for stream in streams)
        counts.update(witness.counts, datagrams_sent=sum(len(each.sent_at) for each in streams))
        counts["datagrams_lost"] = sum(each.lost for each in streams)
        logs = "".join(each.log for each in (*soak.daemons, *lab.agents.values()))
        counts["tracebacks"] = logs.count("Traceback")
        print(logs.partition("Traceback")[2][:3000], file=sys.stderr)
    header("Soak", "Count")
    for name, count in sorted(counts.items(), key=lambda item: -item[1]):
        row(name.replace("_", " "), f"{count:,}")
    row("longest time dark", duration(dark_seconds))
    for how, seconds in soak.takeover_seconds.items():
        spread = f"{duration(median(seconds))}, {duration(max(seconds))}"
        row(f"takeover after {how}: median, worst", spread)
    sys.exit(any(counts[name] for name in FAULTS))


if __name__ == "__main__":
    main()
