"""A flow keeps a way to each exit that a connection of its own may have begun at."""

from lab.overlay import describe
from router.protocol.agents import Constraint
from router.protocol.names import WeightedPath
from router.protocol.routes import Reason, Route, RouteState
from tests.agent.test_core import Bench

OUT = {"name": "out", "src": "a", "dst": ["b", "c"], "prefixes": ["203.0.113.0/24"]}


def bench_with(*flows):
    bench = Bench(describe("a-b a-c", flows=list(flows)))
    bench.run(1)
    return bench


def publish(bench, flow, **weights):
    paths = [WeightedPath(["a", end], [None], weight) for end, weight in weights.items()]
    route = Route(
        flow=flow,
        state=RouteState.OK,
        path=paths[0].path,
        links=[None],
        delay_ms=20,
        paths=paths,
        backup=None,
        revision=1,
        as_of=0,
        reason=Reason.FIRST,
    )
    bench.core.on_route(route, bench.now, was_retained=True)


def buckets_by_exit(bench, flow):
    return {branch.exit: len(branch.buckets) for branch in bench.plan().flows[flow]}


def test_a_split_flow_keeps_an_exit_that_has_lost_its_weight_until_that_is_drained():
    bench = bench_with(OUT | {"mode": "split"})
    publish(bench, "out", b=0.5, c=0.5)
    assert buckets_by_exit(bench, "out") == {"b": 128, "c": 128}
    publish(bench, "out", c=1.0)
    assert buckets_by_exit(bench, "out") == {"c": 256, "b": 0}
    bench.core.on_constraints([Constraint(node="b")], bench.now)
    assert buckets_by_exit(bench, "out").keys() == {"c"}


def test_a_flow_on_one_path_changes_exit_as_a_whole():
    bench = bench_with(OUT)
    for end in "bc":
        publish(bench, "out", **{end: 1.0})
        assert buckets_by_exit(bench, "out").keys() == {end}


def test_a_flow_finds_its_own_way_to_the_exit_of_a_sibling_whose_path_it_avoids():
    marked = OUT | {"name": "ef", "dscp": ["ef"], "avoid_links": ["lte"]}
    bench = Bench(describe("a-b:lte a-b a-c", flows=[OUT, marked]))
    for key, device in bench.plan().setup.devices.items():
        bench.devices[key.id or key.dst] = device.name
    bench.delays_ms["lte"] = 1
    bench.run(1)
    publish(bench, "ef", c=1.0)
    assert bench.plan().described["out"].paths[0].links == ["lte"]
    assert buckets_by_exit(bench, "ef") == {"c": 256, "b": 0}
