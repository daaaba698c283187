"""`make lab`: a call and a backup across four sites, and the status page, while links fail."""

import argparse
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep

from lab.namespaces import can_make_namespaces
from lab.overlay import FLOWS_WITH_CALLS, Overlay, describe
from lab.traffic import Bulk, Call, open_socket

DELAYS_MS = {"hub-shop": 5, "dc-hub": 10, "depot-shop": 12, "dc-depot": 13, "dc-shop:lte": 35}
RATES_MBPS = {"hub-shop": 20, "depot-shop": 10, "dc-shop:lte": 5}
"""The shop's modems, each with 400 kB of buffer. The agents are not told of them."""
LOST_AFTER_SECONDS = 0.5
COLUMNS = "{:>9}  {:>8}  {:<20}  {:>11}  {}"


class Show:
    """A call from the shop to dc, and at times a backup beside it."""

    def __init__(self, lab: Overlay, call: Call) -> None:
        self._lab, self._call = lab, call
        self._backup: Bulk | None = None
        self._running = lab.keep(ExitStack())

    def scenes(self) -> dict[str, Callable[[], object]]:
        wires, fibre = self._lab.wires, self._lab.wires["hub-shop"]
        return {
            "a call from the shop to dc; all is well": self._mend_all,
            "a backup starts, and fills the shop's modems of 20 and 10 Mbit/s": self._start_backup,
            "the backup goes on": lambda: None,
            "the link from hub to dc is cut, silently": wires["dc-hub"].cut,
            "so is the one from shop to depot, which leaves only LTE": wires["depot-shop"].cut,
            "both are mended": self._mend_all,
            "the backup ends": self._end_backup,
            "the link from shop to hub gets 40 ms slower": lambda: fibre.set(delay_ms=45),
            "it recovers": self._mend_all,
            "it starts to lose 15% of packets": lambda: fibre.set(loss=0.15),
        }

    def line(self, now: float) -> str:
        """The call's figures lag, so that a packet that is on its way does not count as lost."""
        span = now - 1 - LOST_AFTER_SECONDS, now - LOST_AFTER_SECONDS
        round_trip_ms, loss = self._call.percentile_ms(95, *span), self._call.loss(*span)
        flows = self._lab.report("shop")["flows"]
        return COLUMNS.format(
            f"{round_trip_ms:.0f} ms" if loss < 1 else "silent",
            f"{loss:.0%}" if loss else "none",
            ways(flows["calls-shop-dc"]),
            f"{self._backup.mbps(now - 1):.1f} Mbit/s" if self._backup else "",
            ways(flows["shop-dc"]) if self._backup else "",
        ).rstrip()

    def _mend_all(self) -> None:
        for word, wire in self._lab.wires.items():
            wire.set(loss=0, delay_ms=DELAYS_MS[word])

    def _start_backup(self) -> None:
        self._backup = self._running.enter_context(self._lab.bulk("shop", "dc", connections=8))

    def _end_backup(self) -> None:
        self._backup = None
        self._running.close()


def ways(installed: dict) -> str:
    """As in `hub 67%, depot 33%`, or `hub, copy by depot`."""

    def name(way: dict) -> str:
        return " ".join(way["path"][1:-1]) or "LTE"

    paths = installed["paths"]
    words = [f"{name(p)} {p['weight']:.0%}" if len(paths) > 1 else name(p) for p in paths]
    if copy := installed.get("copy"):
        words.append(f"copy by {name(copy)}")
    return ", ".join(words)


def share_page(lab: Overlay, listener: socket.socket) -> None:
    """The daemon's loopback is not the machine's, so connections are passed across."""

    def pass_on(outer: socket.socket) -> None:
        inner = open_socket(lab.home, "127.0.0.1", socket.SOCK_STREAM)
        with outer, inner, suppress(OSError):
            inner.connect(("127.0.0.1", lab.daemon.port))
            while chunk := (ready := select.select([outer, inner], [], [])[0][0]).recv(65536):
                (inner if ready is outer else outer).sendall(chunk)

    while True:
        threading.Thread(target=pass_on, args=[listener.accept()[0]], daemon=True).start()


def play(lab: Overlay, scene_seconds: int, until: float) -> None:
    with lab.call("shop", "dc") as call:
        show = Show(lab, call)
        sleep(LOST_AFTER_SECONDS)
        for title, act in cycle(show.scenes().items()):
            print(f"\n== {title}")
            print(COLUMNS.format("call, p95", "lost", "by way of", "backup", "by way of"))
            act()
            started_at = monotonic()
            for second in range(1, scene_seconds + 1):
                sleep(max(0.0, started_at + second - monotonic()))
                if monotonic() > until:
                    return
                print(show.line(monotonic()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("make lab", description=__doc__)
    parser.add_argument("--duration", type=float, default=float("inf"), help="in seconds")
    parser.add_argument("--scene", type=int, default=8, help="the seconds that each one lasts")
    parser.add_argument("--port", type=int, default=9477, help="of the status page")
    options = parser.parse_args()
    if not can_make_namespaces():
        sys.exit("the lab makes network namespaces, which takes root, iproute2 and /dev/net/tun")
    try:
        listener = socket.create_server(("127.0.0.1", options.port))
    except OSError as error:
        sys.exit(f"cannot serve the status page: {error.strerror}; choose another --port")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    description = describe(" ".join(DELAYS_MS), flows=FLOWS_WITH_CALLS)
    description["links"][-1]["last_resort"] = True
    print("starting four sites; the first start compiles for half a minute", flush=True)
    with (
        suppress(KeyboardInterrupt),
        TemporaryDirectory() as folder,
        Overlay(Path(folder), description) as lab,
    ):
        for word, wire in lab.connect().wires.items():
            wire.set(delay_ms=DELAYS_MS[word], rate_mbps=RATES_MBPS.get(word))
        threading.Thread(target=share_page, args=[lab.start(), listener], daemon=True).start()
        print(f"status page: http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
        play(lab, max(1, options.scene), monotonic() + options.duration)


if __name__ == "__main__":
    main()
