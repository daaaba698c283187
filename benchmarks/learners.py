"""`ofw` and `ogd`: on a whole mesh beside the script, and on 100 flows beside release 0.1.0."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen

from benchmarks.mesh import Script, mesh, observe, wandering_delays
from benchmarks.released import ROOT, checkout
from benchmarks.timing import duration, header, peak_mb, row, timed
from router import Router

ROUNDS, TURNS = 200, 15
HUNDRED_FLOWS = """
import time
from benchmarks.mesh import Router, mesh, observe, wandering_delays
while learner := input():
    router, times = Router(mesh(24, 100, max_hops=3), learner), []
    for now, delays in zip(range(60), wandering_delays(24)):
        observe(router, delays)
        started = time.process_time()
        router.step(now)
        times.append(time.process_time() - started)
    print(sorted(times[30:])[15], flush=True)
"""
"""It runs in either checkout, and answers a learner's name with the median seconds of a round."""


def on_the_whole_mesh() -> None:
    router, script, samples = Router(mesh(99), "ofw"), Script(99), []
    for now, delays in enumerate(islice(wandering_delays(99), ROUNDS)):
        observe(router, delays)
        ours, routes = timed(lambda now: list(router.step(now)), now)
        samples.append((ours, timed(script.step, delays)[0], len(routes)))
    ours, theirs, routes = map(median, zip(*samples[ROUNDS // 2 :], strict=True))
    header("9,702 flows, messages included", "Ours", "Script", "Ratio", "Routes a round", "Peak")
    figures = f"{ours / theirs:.0f}×", f"{routes:,.0f}", f"{peak_mb():.0f} MB"
    row("`ofw`", duration(ours), duration(theirs), *figures)


@contextmanager
def timer(folder: Path) -> Iterator[Callable[[str], float]]:
    command = [sys.executable, "-c", HUNDRED_FLOWS]
    with Popen(command, cwd=folder, stdin=PIPE, stdout=PIPE, text=True) as process:

        def seconds(learner: str) -> float:
            print(learner, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield seconds
        process.communicate("\n")


def beside_the_release() -> None:
    header("100 flows, 24-node mesh, `max_hops: 3`", "Ours", "0.1.0", "Speed-up")
    with checkout() as folder, timer(ROOT) as current, timer(folder) as released:
        for learner in ("ofw", "ogd"):
            turns = [(current(learner), released(learner)) for _ in range(TURNS)]
            ours, theirs = map(median, zip(*turns, strict=True))
            row(f"`{learner}`", duration(ours), duration(theirs), f"{theirs / ours:.1f}×")


if __name__ == "__main__":
    on_the_whole_mesh()
    beside_the_release()
