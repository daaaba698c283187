"""`make lab`: a live ping across four sites, and the status page, while links fail."""

import argparse
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep

from lab.namespaces import can_make_namespaces
from lab.overlay import Overlay, describe
from lab.traffic import open_socket

DELAYS_MS = {"hub-shop": 5, "dc-hub": 10, "depot-shop": 12, "dc-depot": 13, "dc-shop:lte": 35}
SCENE_SECONDS = 8


def scenes(lab: Overlay) -> dict[str, Callable[[], object]]:
    wires = lab.wires

    def mend_all() -> None:
        for word, wire in wires.items():
            wire.set(loss=0, delay_ms=DELAYS_MS[word])

    return {
        "all is well": mend_all,
        "the link from hub to dc is cut, silently": wires["dc-hub"].cut,
        "so is the one from shop to depot, which leaves only LTE": wires["depot-shop"].cut,
        "both are mended": mend_all,
        "the link from shop to hub gets 40 ms slower": lambda: wires["hub-shop"].set(delay_ms=45),
        "it recovers": mend_all,
        "it starts to lose 15% of packets": lambda: wires["hub-shop"].set(loss=0.15),
    }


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


def play(lab: Overlay, until: float) -> None:
    ping = lab.sites["shop"].line("ping", "-n", "-O", "-i", 0.5, lab.address("dc"))
    with subprocess.Popen(ping) as pinging:
        try:
            path = None
            for title, act in cycle(scenes(lab).items()):
                print(f"\n== {title}", flush=True)
                act()
                scene_ends = monotonic() + SCENE_SECONDS
                while monotonic() < scene_ends:
                    if monotonic() > until:
                        return
                    if path != (path := lab.path("shop-dc")):
                        print(f"-> packets now take: {path}", flush=True)
                    sleep(0.1)
        finally:
            pinging.send_signal(signal.SIGINT)


def main() -> None:
    parser = argparse.ArgumentParser("make lab", description=__doc__)
    parser.add_argument("--duration", type=float, default=float("inf"), help="in seconds")
    parser.add_argument("--port", type=int, default=9477, help="of the status page")
    options = parser.parse_args()
    if not can_make_namespaces():
        sys.exit("the lab makes network namespaces, which takes root, iproute2 and /dev/net/tun")
    try:
        listener = socket.create_server(("127.0.0.1", options.port))
    except OSError as error:
        sys.exit(f"cannot serve the status page: {error.strerror}; choose another --port")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    description = describe(" ".join(DELAYS_MS))
    description["links"][-1]["last_resort"] = True
    print("starting four sites; the first start compiles for half a minute", flush=True)
    with (
        suppress(KeyboardInterrupt),
        TemporaryDirectory() as folder,
        Overlay(Path(folder), description) as lab,
    ):
        for word, wire in lab.connect().wires.items():
            wire.set(delay_ms=DELAYS_MS[word], jitter_ms=0.3)
        threading.Thread(target=share_page, args=[lab.start(), listener], daemon=True).start()
        print(f"status page: http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
        play(lab, monotonic() + options.duration)


if __name__ == "__main__":
    main()
