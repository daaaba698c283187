"""Calls and bulk TCP over modems with 400 kB of buffer, beside the agents' peers. It needs root.

Ours has nothing set in its file but a flow for the calls. A share is TCP's goodput over the sum of
the modems' rates, which count IP packets, so no contender can pass 96.5%.
"""

import argparse
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from time import monotonic, sleep

from benchmarks import capacities
from benchmarks.contenders import Contender, Ends, Link, Mptcp, Ours, OursForHosts, ToldShaper
from benchmarks.timing import header, row
from lab.namespaces import Namespace, can_make_namespaces
from lab.overlay import describe
from lab.processes import program
from lab.traffic import EF, Bulk, Call

IDLE_SECONDS, WARM_UP_SECONDS, RECOVERY_SECONDS = 2, 8, 5
LATE_MS = 100
OUT, BACK = ("a", "b"), ("b", "a")
ONE = (Link(20, 10),)
TWO = Link(10, 8), Link(20, 14)
FAR_APART = Link(10, 8), Link(20, 40)
THREE = Link(4, 8), Link(18, 14), Link(9, 20)


@dataclass(frozen=True)
class Outcome:
    text: str
    mbps: float | None = None


class Load:
    """A call, and bulk TCP that has joined it. Each `watch` is of the seconds that follow."""

    def __init__(self, contender: Contender, call: Call) -> None:
        self.contender, self.call, self.transfers = contender, call, []
        sleep(IDLE_SECONDS)
        self.idle_ms = call.percentile_ms(50)
        self._downs_before = contender.links_called_down()

    def watch(self, seconds: float) -> tuple[float, float]:
        since, changes_before = monotonic(), self.contender.route_changes()
        sleep(seconds)
        self._route_changes = self.contender.route_changes() - changes_before
        self._downs = self.contender.links_called_down() - self._downs_before
        return since, monotonic()

    def mbps(self, span: tuple[float, float]) -> float:
        return sum(each.mbps(*span) for each in self.transfers)

    def describe_call(self, span: tuple[float, float], step_ms: float = 0) -> str:
        base_ms = self.idle_ms + step_ms
        added_ms = self.call.percentile_ms(95, *span) - base_ms
        spoiled = self.call.loss(*span, late_ms=base_ms + LATE_MS)
        return f"call {added_ms:+.1f} ms, {spoiled:.1%} lost or late"

    def outcome(self, span: tuple[float, float], sum_mbps: float, step_ms: float = 0) -> Outcome:
        mbps = self.mbps(span)
        text = f"{mbps:.1f} Mbit/s, {mbps / sum_mbps:.0%}; {self.describe_call(span, step_ms)}"
        if isinstance(self.contender, Ours):
            text += f"; route changes {self._route_changes}, links down {self._downs}"
        return Outcome(text, mbps)


@contextmanager
def loaded(
    contender: Contender, *ways: Ends, warm_up_seconds: float = WARM_UP_SECONDS, **how: object
) -> Iterator[Load]:
    """Read its figures after the block, when the last of the call's packets have come back."""
    with contender.call(ways[0]) as call, ExitStack() as running:
        load = Load(contender, call)
        load.transfers = [running.enter_context(contender.bulk(ends, **how)) for ends in ways]
        sleep(warm_up_seconds)
        yield load


def fill(
    kind: type[Contender],
    seconds: int,
    links: tuple[Link, ...],
    ways: tuple[Ends, ...] = (OUT,),
    **how: object,
) -> Outcome:
    with kind.over(*links) as contender, loaded(contender, *ways, **how) as load:
        span = load.watch(seconds)
    return load.outcome(span, len(ways) * sum(link.mbps for link in links))


def changing(kind: type[Contender], _seconds: int, windows: list[list[float]]) -> Outcome:
    """The way back has a steady 20 Mbit/s. The first seconds of each window are the warm-up."""
    links = [Link(fmean(w), each.delay_ms, 20) for w, each in zip(windows, THREE, strict=True)]
    with (
        kind.over(*links) as contender,
        loaded(contender, OUT, connections=16, warm_up_seconds=0) as load,
        ExitStack() as playing,
    ):
        for (word, wire), window in zip(contender.lab.wires.items(), windows, strict=True):
            playing.enter_context(
                wire.play(
                    [(mbps, None) for mbps in window],
                    lambda rates, word=word: contender.tell(OUT, word, rates[0]),
                )
            )
        sleep(WARM_UP_SECONDS)
        span = load.watch(len(windows[0]) - WARM_UP_SECONDS)
    return load.outcome(span, sum(fmean(window[WARM_UP_SECONDS:]) for window in windows))


def cuts(kind: type[Contender], _seconds: int, connections: int) -> Outcome:
    """Each link in turn, so one of the cuts is of the call's first path."""
    with kind.over(*TWO) as contender, loaded(contender, OUT, connections=connections) as load:
        spans = []
        for wire in contender.lab.wires.values():
            sleep(RECOVERY_SECONDS * 2 if spans else 0)
            wire.cut()
            since, until = load.watch(3)
            spans.append((since - 0.5, until))
            wire.mend()
    lost = (load.call.round_trips_ms(*span).count(float("inf")) for span in spans)
    return Outcome("{} and {} packets lost".format(*lost))


def lossy(kind: type[Contender], seconds: int) -> Outcome:
    """Four calls at once, since one sends too few packets to show a loss of 0.2%."""
    with kind.over(*TWO) as contender, ExitStack() as running:
        for wire in contender.lab.wires.values():
            wire.set(loss=0.03)
        calls = [running.enter_context(contender.call(OUT)) for _ in range(4)]
        sleep(WARM_UP_SECONDS)
        since = monotonic()
        sleep(seconds)
        for call in calls:
            call.stop_sending()
    lost = fmean(call.loss(since) for call in calls)
    twice = sum(call.duplicates for call in calls) / sum(len(call.sent_at) for call in calls)
    return Outcome(f"{lost:.2%} lost, {twice:.2%} delivered twice")


def one_modem(kind: type[Contender], seconds: int, ways: tuple[Ends, ...]) -> Outcome:
    """The shop has one interface, with a default route to an internet that both hubs are on."""
    mbps, addresses = 20, {"shop": "172.16.0.1", "hub1": "172.16.1.1", "hub2": "172.16.2.1"}
    description = describe("hub1-shop hub2-shop")
    for link in description["links"]:
        link["addresses"] = [addresses[link["src"]], addresses[link["dst"]]]
    with kind.among(description) as contender:
        lab = contender.lab
        internet = lab.keep(Namespace("internet"))
        internet.sysctl({"net.ipv4.ip_forward": 1})
        for (name, address), delay_ms in zip(addresses.items(), (5, 3, 9), strict=True):
            ends, gateway = (lab.sites[name], internet), address.removesuffix("1") + "2"
            wire = lab.wires[name] = lab.relay.connect(ends, (address, gateway), is_open=True)
            wire.set(delay_ms=delay_ms)
            lab.sites[name].ip(f"route add default via {gateway} dev {wire.device}")
            internet.ip(f"route add {lab.address(name)} dev {wire.device}")
        lab.wires["shop"].set(rate_mbps=mbps)
        for hub in ("hub1", "hub2"):
            contender.tell(("shop", hub), "shop", mbps)
            contender.tell((hub, "shop"), hub, mbps / 2)
        contender.start()
        with loaded(contender, *ways, connections=8) as load:
            span = load.watch(seconds)
    return load.outcome(span, mbps)


def gigabit(kind: type[Contender], seconds: int) -> Outcome:
    """A veth pair that is held to 1 Gbit/s, with about 3 ms of buffer."""
    with kind.among(describe("a-b")) as contender:
        wire = contender.lab.connect(is_veth=True).wires["a-b"]
        for ends, site in zip((OUT, BACK), wire.ends, strict=True):
            site.run(f"tc qdisc add dev {wire.device} root tbf rate 1gbit burst 256k limit 400k")
            contender.tell(ends, "a-b", 1000)
        contender.start()
        with loaded(contender, OUT, connections=4, warm_up_seconds=2) as load:
            span = load.watch(seconds / 2)
    return load.outcome(span, 1000)


def delay_step(kind: type[Contender], seconds: int) -> Outcome:
    step_ms, [link] = 30, ONE
    with kind.over(link) as contender, loaded(contender, OUT, connections=16) as load:
        [wire] = contender.lab.wires.values()
        wire.set(delay_ms=(link.delay_ms + step_ms, None))
        span = load.watch(seconds)
    worst_mbps = min(load.mbps((span[0] + k, span[0] + k + 1)) for k in range(seconds))
    outcome = load.outcome(span, link.mbps, step_ms)
    return Outcome(f"{outcome.text}; worst second {worst_mbps / link.mbps:.0%}", outcome.mbps)


def other_traffic(kind: type[Contender], seconds: int) -> Outcome:
    """Four connections of each. The others come from another machine on the same modem."""
    with kind.over(*ONE) as contender:
        lab, [link], [wire] = contender.lab, ONE, contender.lab.wires.values()
        strangers = tuple(lab.keep(Namespace("stranger")) for _ in range(2))
        beside = lab.relay.connect(strangers, ("172.17.0.1", "172.17.0.2"))
        for each in (wire, beside):
            each.set(modem=("out", "back"), rate_mbps=link.mbps, delay_ms=link.delay_ms)
        with loaded(contender, OUT, connections=4) as load:
            with Bulk(*strangers, beside.addresses[1], connections=4):
                during = load.watch(seconds)
            sleep(RECOVERY_SECONDS)
            after = load.watch(seconds / 2)
    outcome = load.outcome(after, link.mbps)
    text = f"{load.mbps(during) / link.mbps:.0%} during it; after it, {outcome.text}"
    return Outcome(text, outcome.mbps)


def voice_flood(kind: type[Contender], seconds: int) -> Outcome:
    """The flood is half as much again as the link carries. Its echo has room on the way back."""
    link, size_bytes = Link(10, 10, 100), 1200
    period_seconds = size_bytes * 8 / (1.5 * link.mbps * 1e6)
    flood = {"period_seconds": period_seconds, "size_bytes": size_bytes, "dscp": EF}
    with (
        kind.over(link) as contender,
        loaded(contender, OUT, connections=4) as load,
        contender.lab.stream(*OUT, **flood),
    ):
        sleep(2)
        span = load.watch(seconds)
    return load.outcome(span, link.mbps)


@dataclass(frozen=True)
class Case:
    title: str
    run: Callable[[type[Contender], int], Outcome]
    peer: type[Contender] | None = ToldShaper
    ours: type[Contender] = Ours
    needs_whole_machine: bool = False


def cases(recordings: list[list[float]], seconds: int) -> dict[str, Case]:
    def many(links: tuple[Link, ...], connections: int = 16, **how: object) -> Callable:
        return partial(fill, links=links, connections=connections, **how)

    def on_recordings(*, is_rough: bool) -> Case:
        windows = capacities.windows(recordings, WARM_UP_SECONDS + 2 * seconds, is_rough=is_rough)
        change = fmean(map(capacities.roughness, windows))
        title = f"16 connections on three links that change by {change:.0%} a second"
        return Case(title, partial(changing, windows=windows))

    def lone(links: tuple[Link, ...], congestion: str) -> Case:
        delays = " and ".join(str(link.delay_ms) for link in links)
        title = f"one {congestion.upper()} connection on 10 + 20, {delays} ms away"
        return Case(title, many(links, 1, congestion=congestion), Mptcp)

    hubs, shop = (("hub1", "shop"), ("hub2", "shop")), (("shop", "hub1"), ("shop", "hub2"))
    return {
        "two": Case("16 connections on 10 + 20 Mbit/s", many(TWO)),
        "three": Case("16 connections on 4 + 18 + 9", many(THREE)),
        "few": Case("2 connections on 10 + 20", many(TWO, 2)),
        "many": Case("200 connections on 4 + 18 + 9", many(THREE, 200)),
        "bbr": Case("16 BBR connections on 4 + 18 + 9", many(THREE, congestion="bbr")),
        "both-ways": Case("16 connections each way on 10 + 20", many(TWO, ways=(OUT, BACK))),
        "hosts": Case("16 connections from a LAN on 10 + 20", many(TWO), ours=OursForHosts),
        "steady": on_recordings(is_rough=False),
        "rough": on_recordings(is_rough=True),
        "near-cubic": lone(TWO, "cubic"),
        "near-bbr": lone(TWO, "bbr"),
        "far-cubic": lone(FAR_APART, "cubic"),
        "far-bbr": lone(FAR_APART, "bbr"),
        "cut": Case("a call, as each link is cut", partial(cuts, connections=0), None),
        "cut-full": Case("the same beside 16 connections", partial(cuts, connections=16), None),
        "lossy": Case("calls, when both links lose 3% each way", lossy, Contender),
        "hubs": Case("two hubs send to one modem of 20", partial(one_modem, ways=hubs)),
        "shop": Case("one modem of 20 sends to two hubs", partial(one_modem, ways=shop)),
        "gigabit": Case("1 Gbit/s with no queue", gigabit, Contender, needs_whole_machine=True),
        "step": Case("a full link of 20 gets 30 ms longer", delay_step),
        "other": Case("other CUBIC traffic on a modem of 20", other_traffic),
        "flood": Case("TCP on 10, beside a flood that is marked as voice", voice_flood),
    }


PEERS = {ToldShaper: "told shaper", Mptcp: "MPTCP", Contender: "plain routing"}


def report(name: str, case: Case, seconds: int, *, has_peer: bool) -> None:
    """Ours and the peer run side by side, each in a process and namespaces of its own."""
    kinds = [case.ours, case.peer] if has_peer and case.peer else [case.ours]
    with ProcessPoolExecutor(1 if case.needs_whole_machine else len(kinds)) as pool:
        ours, *peers = pool.map(case.run, kinds, [seconds] * len(kinds))
    beside = ratio = ""
    for peer in peers:
        beside = f"{PEERS[case.peer]}: {peer.text}"
        ratio = f"{ours.mbps / peer.mbps:.0%}" if peer.mbps else ""
    row(f"`{name}`: {case.title}", ours.text, beside, ratio)


def main() -> None:
    names = ", ".join(cases(capacities.invented(), 1))
    parser = argparse.ArgumentParser("python -m benchmarks.uplinks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"by default all of: {names}")
    parser.add_argument("--duration", type=int, default=15, help="seconds to measure for")
    parser.add_argument("--ours", action="store_true", help="leave out the peers")
    parser.add_argument(
        "--capacities",
        type=Path,
        metavar="FOLDER",
        help="of recordings; by default it invents them",
    )
    options = parser.parse_args()
    if options.duration < 1:
        parser.error("--duration must be at least 1")
    folder = options.capacities
    try:
        known = cases(
            capacities.recorded(folder) if folder else capacities.invented(), options.duration
        )
    except ValueError as error:
        parser.error(str(error))
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no case {min(unknown)!r}; choose from {names}")
    if not (can_make_namespaces() and all(map(program, ("nft", "mosquitto")))):
        sys.exit("real packets need root, nftables and mosquitto")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    header("Uplinks", "Ours", "Peer", "Goodput ÷ the peer's")
    for name in options.names or known:
        report(name, known[name], options.duration, has_peer=not options.ours)


if __name__ == "__main__":
    main()
