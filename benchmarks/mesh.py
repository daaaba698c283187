"""A round of the engine on full meshes: beside a script, and as the work grows."""

import tracemalloc
from collections.abc import Iterator
from itertools import islice, permutations

import numpy as np
from scipy.sparse.csgraph import dijkstra

from benchmarks.rules import shortest_paths
from benchmarks.timing import duration, header, peak_mb, row, timed
from lab.synthetic.loaded import mm1
from router import Router
from router.arrays import Floats
from router.engine.warmup import compile_kernels
from router.network import Flow, Link, Network, Node
from router.protocol.measurements import Measurement

WARM_UP_ROUNDS, ROUNDS = 20, 60
SCRIPT_GAIN = 0.164


def mesh(nodes: int, flows: int | None = None, max_hops: int | None = None) -> Network:
    names = tuple(f"n{k}" for k in range(nodes))
    pairs = list(permutations(names, 2))
    chosen = pairs[:: len(pairs) // flows][:flows] if flows else pairs
    listed = tuple(Flow(f"{a}-{b}", a, b, max_hops=max_hops) for a, b in chosen)
    return Network(
        {name: Node(name) for name in names},
        tuple(Link(*pair) for pair in pairs),
        listed,
        directed=True,
    )


def wandering_delays(nodes: int) -> Iterator[Floats]:
    """Distance on a map, times a detour factor that wanders. One delay for each link of `mesh`."""
    rng = np.random.default_rng(0)
    places = rng.uniform(0, 100, (nodes, 2))
    distances = np.linalg.norm(places[:, None] - places, axis=2)[~np.eye(nodes, dtype=bool)]
    lasting, passing = rng.normal(0, 0.3, len(distances)), np.zeros(len(distances))
    while True:
        passing = 0.9 * passing + rng.normal(0, 0.045, len(distances))
        yield (5 + distances) * np.exp(lasting + passing)


class Script:
    """What an operator would write: EWMA, all-pairs Dijkstra, walk each path, keep the changed."""

    def __init__(self, nodes: int) -> None:
        self._is_link = ~np.eye(nodes, dtype=bool)
        self._smoothed = np.zeros((nodes, nodes))
        self._pairs = list(permutations(range(nodes), 2))
        self._paths: dict[tuple[int, int], list[int]] = {}

    def step(self, delays: Floats) -> list[list[int]]:
        gain = SCRIPT_GAIN if self._paths else 1
        self._smoothed[self._is_link] += gain * (delays - self._smoothed[self._is_link])
        previous = dijkstra(self._smoothed, return_predecessors=True)[1].tolist()
        changed = []
        for pair in self._pairs:
            src, node = pair
            path, before = [node], previous[src]
            while node != src:
                node = before[node]
                path.append(node)
            if self._paths.get(pair) != path:
                self._paths[pair] = path
                changed.append(path)
        return changed


def observe(router: Router, delays: Floats) -> None:
    for link, delay in zip(router.network.links, delays.tolist(), strict=True):
        router.observe(link.src, link.dst, delay)


def beside_the_script() -> None:
    router, script, samples = Router(mesh(99)), Script(99), []
    best, search = None, shortest_paths(router.network)
    for now, delays in enumerate(islice(wandering_delays(99), WARM_UP_ROUNDS + ROUNDS)):
        observing, _ = timed(observe, router, delays)
        (ours, routes), (theirs, paths) = timed(router.step, now), timed(script.step, delays)
        rendering, _ = timed(list, routes)
        before, best = best, np.full((9702, 99), -1)
        found = search(delays)
        best[:, : found.shape[1]] = found
        moving = np.any(best != before, axis=1).mean()
        samples.append((ours, theirs, observing, rendering, len(routes), len(paths), moving))
    ours, theirs, observing, rendering, routes, paths, moving = np.median(
        samples[WARM_UP_ROUNDS:], axis=0
    )
    header("9,702 flows", "Ours", "Script", "Ratio")
    row("`Router.step`", duration(ours), duration(theirs), f"{ours / theirs:.2f}×")
    both = ours + rendering
    row("with each changed route made into a message", duration(both), "", f"{both / theirs:.2f}×")
    row("routes changed in a round", f"{routes:,.0f}", f"{paths:,.0f}", f"{routes / paths:.2f}×")
    print(f"\n{moving:.0%} of the best paths change each round. The process peaks at", end=" ")
    print(f"{peak_mb():.0f} MB, and a round's 9,702 calls of `observe` take {duration(observing)}.")


def under_load() -> None:
    """Each link carries 100 Mbit/s. One flow in ten sends about 120, and the others about 0.5."""
    network, script, samples = mesh(99), Script(99), []
    router, rng, count = Router(network), np.random.default_rng(0), len(network.links)
    usual = np.where(np.arange(count) % 10 == 0, 120.0, 0.5)
    for now, idle in enumerate(islice(wandering_delays(99), 2 * ROUNDS)):
        rates, published = usual * rng.lognormal(0, 0.05, count), router.snapshot().published
        spread = {
            k: each for k, each in published.weights.items() if published.entries["spread"][k]
        }
        offered = np.zeros(count + 1)
        np.add.at(offered, published.rows, (rates * ~published.entries["spread"])[:, None])
        for flow, weights in spread.items():
            for path, weight in weights.items():
                offered[list(path)] += weight * rates[flow]
        use = offered[:-1] / 100
        delays, loss = idle + mm1(1.0)(use), 1 - 1 / np.maximum(use, 1)
        figures = network.links, delays.tolist(), loss.tolist(), (100 * use.clip(max=1)).tolist()
        batch = [
            Measurement(link.src, link.dst, delay, lost, rate_mbps=rate)
            for link, delay, lost, rate in zip(*figures, strict=True)
        ]
        reporting, _ = timed(report, router, batch, rates, now)
        ours, routes = timed(lambda now: list(router.step(now)), now)
        dropped = offered[:-1] @ loss / rates.sum()
        theirs, _ = timed(script.step, delays)
        samples.append((ours, theirs, reporting, len(spread), len(routes), dropped))
    ours, theirs, reporting, spread, routes, dropped = np.median(samples[ROUNDS:], axis=0)
    header("9,702 flows that report traffic", "Ours", "Script", "Ratio")
    row("a round, messages included", duration(ours), duration(theirs), f"{ours / theirs:.1f}×")
    both = ours + reporting
    row("with its 19,404 reports taken in", duration(both), "", f"{both / theirs:.1f}×")
    print(f"\n{spread:,.0f} flows are spread, {routes:,.0f} routes change in a round,", end=" ")
    print(f"{dropped:.2%} of the traffic is dropped, and the process peaks at {peak_mb():.0f} MB.")


def report(router: Router, batch: list[Measurement], rates_mbps: Floats, now: float) -> None:
    router.observe_all(batch, now)
    for flow, rate in zip(router.network.flows, rates_mbps.tolist(), strict=True):
        router.observe_traffic(flow.name, rate)


def round_seconds(network: Network, rounds: int, learner: str = "auto") -> float:
    """The median over the last `ROUNDS` of them."""
    router, seconds = Router(network, learner), []
    for now, delays in enumerate(islice(wandering_delays(len(network.nodes)), rounds)):
        observe(router, delays)
        seconds.append(timed(router.step, now)[0])
    return float(np.median(seconds[-ROUNDS:]))


def megabytes_held(network: Network, rounds: int) -> float:
    stream = wandering_delays(len(network.nodes))
    tracemalloc.start()
    router = Router(network)
    for now in range(rounds):
        observe(router, next(stream))
        router.step(now)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held_bytes / 1e6


def main() -> None:
    compile_kernels()
    beside_the_script()
    under_load()
    header("A round of `auto`", "Time", "Memory")
    for label, network, rounds in (
        ("552 links, 100 flows with `max_hops: 3`", mesh(24, 100, max_hops=3), 100),
        ("992 links, 900 flows, 100 rounds", mesh(32, 900), 100),
        ("ten times the uptime", mesh(32, 900), 1000),
        ("ten times the links", mesh(100, 900), 100),
        ("ten times the links and the flows", mesh(100, 9000), 100),
    ):
        seconds = round_seconds(network, rounds)
        row(label, duration(seconds), f"{megabytes_held(network, rounds):.1f} MB")


if __name__ == "__main__":
    main()
