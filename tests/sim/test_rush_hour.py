from itertools import islice

import networkx as nx
import numpy as np
import pytest
from msgspec.structs import replace
from scipy.optimize import linprog

from lab.client import Client
from lab.processes import ROUTER, Process, eventually
from router import Router, build_network, load_network
from router.cli import main
from router.flow.search import rows_of
from router.network.arcs import Arcs
from router.network.loader import bundled_networks
from router.protocol.names import NamedPath, WeightedPath
from router.sim.queues import Queues
from router.sim.recording import Recording
from router.sim.rows import TimedTraffic, measurements_in
from router.sim.rush_hour import RushHour
from router.sim.scenarios import SCENARIOS, Simulator

NONE_DOWN = np.array([], np.int64)
PEAK_ROUND = 60


def queues_of(*links, **rest):
    listed = [dict(zip(("src", "dst", "capacity_mbps"), link, strict=True)) for link in links]
    return Queues(Arcs(build_network({"directed": True, "links": listed, "flows": "all", **rest})))


@pytest.mark.parametrize(
    ("offered", "queue_ms", "loss"),
    [(0, 0, 0), (6, 1, 0), (10.8, 9, 0), (11.99, 100, 0), (12, 100, 0), (16, 100, 0.25)],
)
def test_a_link_is_an_mm1_queue_that_drops_the_excess(offered, queue_ms, loss):
    carried = queues_of(("a", "b", 12)).carry(rows_of([(0,)]), np.array([offered]), NONE_DOWN)
    assert np.concatenate(carried[:3]) == pytest.approx([queue_ms, loss, min(offered, 12)])


def test_what_is_dropped_does_not_load_the_next_link():
    queues = queues_of(("a", "b", 10), ("b", "c", 15))
    paths, rates = rows_of([(0, 1), (1,)]), np.array([40.0, 10.0])
    carried = queues.carry(paths, rates, NONE_DOWN)
    assert [*carried.loss, *carried.rate_mbps] == pytest.approx([0.75, 0.25, 10, 15])
    assert carried.delivered_mbps == pytest.approx(15)
    assert queues.carry(paths, rates, down=np.array([0])).rate_mbps == pytest.approx([0, 10])


def test_links_over_one_uplink_share_it_in_each_direction():
    nodes = {"a": {"uplinks": {"eth0": {"up_mbps": 10, "down_mbps": 80}}}}
    queues = queues_of(("a", "b", None), ("a", "c", None), ("b", "a", None), nodes=nodes)
    carried = queues.carry(rows_of([(0,), (1,), (2,)]), np.array([15.0, 5, 40]), NONE_DOWN)
    assert carried.rate_mbps == pytest.approx([7.5, 2.5, 40])


def allowed_paths(arcs, flow, idle_ms):
    """By NetworkX, the shortest first. Each arc is a node too, since links may be parallel."""
    graph = nx.DiGraph()
    for arc in np.flatnonzero(~arcs.is_last_resort).tolist():
        graph.add_edge(arcs.keys[arc].src, arc, weight=idle_ms[arc] + arcs.extra_ms[arc])
        graph.add_edge(arc, arcs.keys[arc].dst, weight=0)
    graph.add_edges_from(((name, "exit") for name in flow.exits), weight=0)
    walks = islice(nx.shortest_simple_paths(graph, flow.src, "exit", "weight"), 40)
    paths = (tuple(walk[1:-1:2]) for walk in walks)
    return [path for path in paths if not arcs.network.objection(flow, arcs.named(path))]


@pytest.mark.parametrize("name", bundled_networks())
@pytest.mark.parametrize("seed", range(3))
def test_shortest_paths_overflow_at_the_peak_and_a_good_routing_fits(name, seed):
    arcs, rng = Arcs(load_network(name)), np.random.default_rng(seed)
    idle_ms = rng.uniform(10, 40, len(arcs))
    rush = RushHour(arcs, idle_ms, rng)
    choices = [allowed_paths(arcs, flow, idle_ms) for flow in arcs.network.flows]
    shortest = rows_of([paths[0] for paths in choices])
    assert rush.queues.utilisation(shortest, rush.peaks_mbps).max() > 1.05
    assert rush.queues.utilisation(shortest, rush.rates_mbps(0)).max() < 0.5

    owners = np.array([flow for flow, paths in enumerate(choices) for _ in paths])
    paths = [path for paths in choices for path in paths]
    uses = np.array([rush.queues.utilisation(rows_of([path]), np.ones(1)) for path in paths]).T
    sums = owners == np.arange(len(choices))[:, None]
    fits = linprog(np.zeros(len(paths)), uses, np.full(len(uses), 0.97), sums, rush.peaks_mbps)
    assert fits.success


def test_a_network_with_no_alternative_is_given_room():
    arcs = Arcs(build_network({"links": [{"src": "a", "dst": "b"}], "flows": "all"}))
    rush = RushHour(arcs, np.ones(2), np.random.default_rng(0))
    assert rush.queues.utilisation(rows_of([(0,), (1,)]), rush.peaks_mbps).max() < 0.75


@pytest.mark.parametrize("spread", [False, True])
def test_traffic_is_divided_by_the_weights_only_if_the_route_is_spread(spread):
    links = [{"src": "a", "dst": "z", "id": id_, "capacity_mbps": 100} for id_ in "xy"]
    flows = [{"name": "f", "src": "a", "dst": "z"}]
    network = build_network({"directed": True, "links": links, "flows": flows})
    router, world = Router(network), Simulator(network, SCENARIOS["rush-hour"], seed=0)
    router.observe("a", "z", 1, link="x")
    [route] = router.step(1.0)
    assert NamedPath(route.path, route.links) == NamedPath(["a", "z"], ["x"])
    parts = [WeightedPath(["a", "z"], ["x"], 0.6), WeightedPath(["a", "z"], ["y"], 0.4)]
    world.follow([replace(route, paths=parts, spread=spread)])
    rounds = [world.measure(now) for now in range(200)]
    traffic, x, y = rounds[PEAK_ROUND]
    sent = traffic.rate_mbps
    assert sent == pytest.approx(125, rel=0.1)
    assert max(rounds[0][0].rate_mbps, rounds[-1][0].rate_mbps) < sent / 4
    expected = [0.6 * sent, 0.4 * sent, 0] if spread else [100, 0, 1 - 100 / sent]
    assert [x.rate_mbps, y.rate_mbps, x.loss] == pytest.approx(expected, abs=1e-4)
    assert (x.delay_ms > 100, world.rush_hour.lost_share > 0.05) == (not spread, not spread)


def test_simulate_writes_both_kinds_of_rate_and_says_what_was_lost(tmp_path, capsys):
    options = "--scenario=rush-hour", "--rounds=40", "--learner=auto", f"--trace={tmp_path}/t.csv"
    assert main(["simulate", "first", *options]) == 0
    assert "Traffic lost: auto " in capsys.readouterr().out
    rows = list(Recording(tmp_path / "t.csv"))
    assert [row.flow for row in rows if isinstance(row, TimedTraffic)] == ["voice", "bulk"] * 40
    assert max(each.rate_mbps for each in measurements_in(rows)) > 5


@pytest.mark.slow
def test_the_demo_publishes_traffic_that_swells(tmp_path, keep):
    demo = keep(Process([*ROUTER, "demo", "--listen", "127.0.0.1:0"], tmp_path / "log")).start()
    port = eventually(lambda: demo.log.partition(" -p ")[2].split(), 180)[0]
    client = keep(Client(int(port), "router/traffic/#", "router/measurements/#"))

    def totals_mbps(kind):
        batches = client.on(f"router/{kind}/demo")
        return [sum(each.get("rate_mbps", 0) for each in batch) for batch in batches]

    eventually(lambda: len(totals_mbps("measurements")) > 34, 240)
    assert totals_mbps("traffic")[33] > 4 * totals_mbps("traffic")[0]
    assert totals_mbps("measurements")[33] > totals_mbps("traffic")[33]
