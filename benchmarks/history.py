"""What the history costs a round while it writes, and how quickly a million events are searched."""

import gc
import json
import logging
import random
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import time

import msgspec

from benchmarks.timing import duration, header, median_seconds, row, timed
from lab.brokers import Broker
from lab.daemon import Daemon, fetch, mesh_file
from lab.processes import command
from router import Router, load_network
from router.engine.routes.changes import RouteChanges
from router.protocol.names import NamedLink, NamedPath
from router.protocol.routes import Figures, Reason, RouteChange
from router.service.history.archive import Archive
from router.service.history.incidents import Grouper
from router.service.history.recorder import History
from router.service.history.tables import EVENTS_IN_A_BATCH, FILE_NAME, pack

NODES, DAYS = 101, 29
ROUNDS, MOVES_IN_A_ROUND, ROUNDS_TO_A_FAILURE = 100_000, 5, 2000
SEARCHES = {
    "The latest incidents, as the page asks": "incidents?limit=30",
    "The same, without faster paths": "incidents?limit=30&notable=true",
    "A flow's latest 50 moves": "history?flow=n7-n8&limit=50",
    "A flow's path at a moment": "history?flow=n7-n8&until=10d&limit=1",
    "A link's latest 50 incidents": "incidents?src=n7&dst=n8&limit=50",
    "A flow and a link, over all time": "history?flow=n7-n8&src=n7&dst=n8&limit=1000",
    "Every event of one hour": "history?since=49h&until=48h&limit=100000",
}


def invented_moves(rng: random.Random) -> Iterator[list[RouteChange]]:
    """Half are a few in each round, and half come when a hub fails and every flow moves."""
    names, start = [f"n{k}" for k in range(NODES)], time() - DAYS * 86_400

    def move(at: float, src: str, dst: str, hub: str | None) -> RouteChange:
        relays = hub or rng.choice(names), rng.choice(names)
        before, after = (NamedPath([src, relay, dst], [None, None]) for relay in relays)
        reason, link = (Reason.LINK_DOWN, NamedLink(src, hub)) if hub else (Reason.FASTER, None)
        figures = Figures(*(round(rng.uniform(10, 200), 6) for _ in range(2 if hub else 3)))
        return RouteChange(
            at, f"{src}-{dst}", int(at * 1000), reason, before, after, link, None, figures
        )

    for number in range(ROUNDS):
        at = start + number * DAYS * 86_400 / ROUNDS
        yield [move(at, *rng.sample(names, 2), None) for _ in range(MOVES_IN_A_ROUND)]
        if number % ROUNDS_TO_A_FAILURE == 0:
            hub = rng.choice(names)
            yield [move(at + 1, a, b, hub) for a in names for b in names if a != b]


def fill(folder: Path, lines: Path) -> int:
    """Writes the same events as a history, without the recorder's rests, and as JSON lines."""
    grouper, batches, incidents, count = Grouper(1), [], [], 0
    with closing(Archive(folder / FILE_NAME)) as archive, lines.open("wb") as file:
        for moves in invented_moves(random.Random(0)):
            [incident] = set(map(grouper.place, moves))
            for first in range(0, len(moves), EVENTS_IN_A_BATCH):
                batches.append(pack(moves[first : first + EVENTS_IN_A_BATCH], incident.id))
            incidents.append(incident.summary())
            count += len(moves)
            file.write(msgspec.json.Encoder().encode_lines(moves))
        archive.write(batches, incidents, None)
    return count


def searching(folder: Path) -> None:
    mesh_file(folder / "mesh.yaml", NODES)
    count = fill(folder / "state", lines := folder / "events.jsonl")
    size = (folder / "state" / FILE_NAME).stat().st_size
    print(f"\n{count:,} events take {size / 2**20:.0f} MiB, or {size / count:.0f} bytes each.")

    def scan(_: object) -> list[object]:
        with lines.open("rb") as file:
            return [json.loads(line) for line in file if b'"n7-n8"' in line]

    peer = median_seconds(scan, range(4))
    header("Search", "Found", "Time", f"Against a scan of JSON lines, {duration(peer)}")
    with Broker(folder) as broker, Daemon(folder / "mesh.yaml", broker.start().url) as daemon:
        daemon.start().ready()
        for name, query in SEARCHES.items():
            reply = json.loads(fetch(daemon.port, path := f"/api/{query}")[1])
            seconds = median_seconds(lambda path: fetch(daemon.port, path), [path] * 6)
            found = len(reply.get("events") or reply["incidents"])
            row(name, f"{found:,}", duration(seconds), f"{seconds / peer:.3f}×")
        line = "history", "--flow", "n7-n8", "--since", "yesterday", "--listen", daemon.listen
        seconds = median_seconds(lambda _: command(*line).check_returncode(), range(4))
        row("`router history`, from start to exit", "", duration(seconds), f"{seconds / peer:.3f}×")


def writing(folder: Path) -> None:
    links = mesh_file(folder / "mesh.yaml", NODES)
    router, clock = Router(load_network(folder / "mesh.yaml")), iter(range(int(time()), 2**32))

    def play(hub_delay_ms: float | None) -> RouteChanges:
        for link in links:
            router.observe(link["src"], link["dst"], hub_delay_ms if link["src"] == "n0" else 50.0)
        return router.step(next(clock))

    play(1.0)
    failure = play(None)
    gc.freeze()  # As the daemon does.
    noting, written, busy, idle = [], [], [], []
    with closing(History(folder / "writing")) as history:
        for _ in range(7):
            started = time()
            noting.append(timed(history.note_routes, failure)[0])
            rounds = []
            while history.is_writing:
                rounds.append(timed(play, None)[0])
            written.append(time() - started)
            busy.append(sum(rounds) / len(rounds))
            idle.append(sum(timed(play, None)[0] for _ in rounds) / len(rounds))
    header(f"A hub fails, and {len(failure.moves):,} flows move", "Time")
    row("Taking note, before the routes go out", duration(median(noting)))
    row("Until it is on disk, with rounds running back to back", duration(median(written)))
    ratio = median(each / peer for each, peer in zip(busy, idle, strict=True))
    row("A round meanwhile", f"{duration(median(busy))}, or {ratio:.2f}× one with no writing")


if __name__ == "__main__":
    logging.disable()
    sys.setswitchinterval(0.001)  # As the daemon does.
    with TemporaryDirectory() as scratch:
        writing(Path(scratch))
        searching(Path(scratch))
