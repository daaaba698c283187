"""Where busy connections go, on links that TCP fills."""

from collections import Counter
from math import inf
from random import Random

import pytest

from router.agent.core.bonding import Quality
from router.agent.core.choices import Choice, spread
from router.agent.core.placement import Bucket, Load, Placement
from router.protocol.names import LinkKey

SECONDS = 0.5
"""Between readings."""


class Links:
    """Named x, y and z. Connections share what a link can carry, up to what each wants."""

    def __init__(self, capacities, delays_ms=(10, 100, 200), weights=None, lossy=""):
        self.capacities = dict(zip("xyz", capacities, strict=False))
        self.qualities = {
            self.path(name): Quality(delay_ms, name in lossy, inf)
            for name, delay_ms in zip(self.capacities, delays_ms, strict=False)
        }
        self.placement, self.choice, self.now, self.moves = Placement(), Choice(), 0.0, 0
        self.wanted, self.loads, self.rates = {}, {}, {}
        self.weigh(weights or capacities)

    def path(self, name):
        return (LinkKey("a", "b", name),)

    def weigh(self, weights):
        self.weights = dict(zip("xyz", weights, strict=False))
        by_path = {self.path(name): each for name, each in self.weights.items() if each}
        self.choice = spread("route", by_path, self.choice)
        self.owners = [self.choice.paths[number] for number in self.choice.buckets]
        self.placement.follow(self.choice.weights, self.owners)

    def open(self, link, count=1, mbps=1e9, *, is_tcp=True):
        """Connections that hash to this link."""
        free = (Bucket(k, is_tcp) for k, path in enumerate(self.owners) if path == self.path(link))
        opened = [bucket for bucket in free if bucket not in self.wanted][:count]
        self.wanted |= dict.fromkeys(opened, mbps)
        return opened

    def lanes(self):
        return {bucket: "".join(sorted(self.shares(bucket))) for bucket in self.wanted}

    def shares(self, bucket):
        shares = self.placement.exceptions().get(bucket, [(self.owners[bucket.number], 1)])
        return {path[0].id: share for path, share in shares}

    def learn(self, name):
        path = self.path(name)
        self.qualities[path] = self.qualities[path]._replace(capacity_mbps=self.capacities[name])

    def run(self, seconds, packet_bytes=1400):
        """Returns how many connections are on each lane."""
        for _ in range(round(seconds / SECONDS)):
            before = self.lanes()
            for bucket, lane in before.items():
                room = min(self.capacities[k] / share for k, share in self.shares(bucket).items())
                share = room / sum(other == lane for other in before.values())
                self.rates[bucket] = min(self.wanted[bucket], share if bucket.is_tcp else 1e9)
                sent = self.loads.get(bucket, (0, 0))[0] + int(self.rates[bucket] * SECONDS * 125e3)
                self.loads[bucket] = Load(sent, sent // packet_bytes)
            self.now += SECONDS
            self.placement.place(dict(self.loads), self.qualities, self.now)
            self.moves += sum(lane != before[bucket] for bucket, lane in self.lanes().items())
        return Counter(self.lanes().values())


@pytest.mark.parametrize(
    ("capacities", "opened", "expected", "moves"),
    [
        ((10, 20), "x", {"y": 1}, 1),
        ((10, 20), "yy", {"x": 1, "y": 1}, 1),
        ((2, 98), "yyyy", {"x": 1, "y": 3}, 1),
        ((4, 18, 9), "xx", {"y": 1, "z": 1}, 2),
        ((4, 18, 9), "zzz", {"x": 1, "y": 1, "z": 1}, 2),
        ((10, 20), "xxxxyyyy", {"x": 4, "y": 4}, 0),
        ((10, 20), "xxxxxxxy", {"x": 4, "y": 4}, 3),
    ],
)
def test_every_link_gets_a_connection_and_then_nothing_moves(capacities, opened, expected, moves):
    links = Links(capacities)
    for name in opened:
        links.open(name)
    assert links.run(1) == expected
    assert links.run(15) == expected
    assert links.moves == moves


@pytest.mark.parametrize("count", [1, 2, 5, 16, 60])
def test_weights_that_wobble_move_no_connection_back(count):
    links, rng = Links((10, 11)), Random(count)
    links.open("y", count)
    links.run(12)
    settled = links.lanes()
    for _ in range(10):
        links.weigh((10 * rng.uniform(0.92, 1.08), 11 * rng.uniform(0.92, 1.08)))
        links.run(1)
    now = links.lanes()
    assert {(settled[each], now[each]) for each in now} <= {("x", "x"), ("y", "y"), ("y", "x")}
    assert sum(settled[each] != now[each] for each in now) <= max(count // 10, count > 2)


@pytest.mark.parametrize(
    ("delays_ms", "lossy", "count", "expected"),
    [
        ((8, 14, 12), "", 1, {"xyz": 1}),
        ((8, 14, 60), "", 1, {"xy": 1}),
        ((8, 40, 45), "", 1, {"yz": 1}),
        ((8, 40, 90), "", 1, {"y": 1}),
        ((8, 14, 12), "z", 1, {"xy": 1}),
        ((8, 14, 12), "", 2, {"y": 1, "xz": 1}),
        ((8, 14, 12), "", 3, {"x": 1, "y": 1, "z": 1}),
    ],
)
def test_spare_links_are_bonded_if_close_and_clean(delays_ms, lossy, count, expected):
    links = Links((4, 18, 9), delays_ms, lossy=lossy)
    links.open("y", count)
    assert links.run(2) == expected
    moves = links.moves
    assert (links.run(10), links.moves) == (expected, moves)


def test_a_bond_gives_way_to_a_second_connection_a_dead_link_and_a_rise_in_delay():
    links = Links((4, 18, 9), (8, 14, 12))
    links.open("x")
    assert links.run(2) == {"xyz": 1}
    [second] = links.open("y")
    assert links.run(2) == {"y": 1, "xz": 1}
    del links.wanted[second]
    assert links.run(4) == {"xyz": 1}
    links.weigh((4, 18, 0))
    assert links.run(0) == {"xy": 1}
    links.qualities[links.path("x")] = Quality(60)
    assert links.run(5) == {"y": 1}


def test_a_bond_that_is_slower_than_one_link_is_seldom_tried():
    links = Links((2, 20), (8, 14), weights=(45, 55))
    [bucket] = links.open("y")
    rates = []
    for _ in range(240):
        links.run(SECONDS)
        rates.append(links.rates[bucket])
    assert min(rates) < 5 and sum(rates) / len(rates) > 0.92 * 20


def test_a_bond_finds_the_links_capacities_when_the_weights_are_wrong():
    links = Links((2, 20), (8, 14), weights=(60, 40))
    [bucket] = links.open("x")
    links.learn("x")
    links.run(5)
    assert links.rates[bucket] > 20
    links.learn("y")
    links.run(1)
    assert links.rates[bucket] == pytest.approx(22)


def test_a_lone_connection_keeps_to_the_link_that_is_known_to_be_wider():
    links = Links((10, 20), weights=(70, 30))
    links.open("x")
    assert links.run(2) == {"x": 1}
    links.learn("x")
    links.learn("y")
    assert links.run(2) == {"y": 1}


def test_a_light_connection_does_not_keep_a_hungry_one_off_the_wide_link():
    links = Links((10, 20))
    [hungry], _ = links.open("x"), links.open("y", mbps=2)
    links.run(10)
    assert (links.lanes()[hungry], links.moves) == ("y", 1)


def test_acknowledgements_and_trickles_are_left_where_they_hash():
    for mbps, packet_bytes in ((1, 52), (0.01, 1400)):
        links = Links((10, 20), (8, 14))
        links.open("x", 2, mbps)
        assert links.run(3, packet_bytes) == {"x": 2}


@pytest.mark.parametrize(
    ("weights", "rates", "expected"),
    [
        ((2, 98), [5], {"y": 5}),
        ((48, 52), [5], {"x": 5}),
        ((25, 75), [1] * 8, {"x": 2, "y": 6}),
        ((50, 50), [6, 3, 2, 1], {"x": 6, "y": 6}),
    ],
)
def test_udp_follows_the_weights_by_rate_and_is_never_bonded(weights, rates, expected):
    links = Links(weights, (8, 14))
    for mbps in rates:
        links.open("x", mbps=mbps, is_tcp=False)
    links.run(5)
    carried = Counter()
    for bucket, lane in links.lanes().items():
        carried[lane] += links.wanted[bucket]
    assert carried == expected and links.moves <= len(rates)


@pytest.mark.parametrize("first", "xy")
@pytest.mark.parametrize(("capacities", "most_moves"), [((6, 20), 2), ((19, 20), 3)])
def test_a_lone_connection_does_not_chase_weights_that_flee_it(first, capacities, most_moves):
    """The paths' capacities are not known here, as when a later hop is the narrow one."""
    links = Links(capacities)
    links.qualities = {k: each._replace(capacity_mbps=None) for k, each in links.qualities.items()}
    [bucket] = links.open(first)
    for _ in range(30):
        links.weigh((30, 70) if links.lanes()[bucket] == "x" else (70, 30))
        links.run(3)
    assert links.moves <= most_moves
    assert links.rates[bucket] >= 19
