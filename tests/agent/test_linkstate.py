"""Flooded notices. Every agent must end with the same database, and the true one, in any order."""

from functools import reduce
from itertools import combinations, permutations
from operator import xor
from random import Random

import pytest

from router.agent.core import linkstate
from router.agent.core.desired import Mtus
from router.agent.core.linkstate import FIRST_HOLD_SECONDS, LONGEST_HOLD_SECONDS, LinkStateDatabase
from router.agent.core.neighbours import DOUBT_SECONDS
from router.agent.core.numbers import end_number, number_of
from router.agent.core.site import Site
from router.network.compile import compile_node
from router.network.loader import build_network
from router.protocol.frames import DOWN, Notice
from router.protocol.names import LinkKey

AB, BA = LinkKey("a", "b"), LinkKey("b", "a")


def site_of(node, names="abcd", **settings):
    nodes = {name: {"address": f"192.168.0.{k + 1}"} for k, name in enumerate(names)}
    links = [{"src": a, "dst": b, **settings} for a, b in combinations(names, 2)]
    return Site(compile_node(build_network({"nodes": nodes, "links": links, "flows": []}), node))


SITES = {name: site_of(name) for name in "abcd"}
LINKS = [LinkKey(*pair) for pair in combinations("abcd", 2)]


def database_at(site, saved=()):
    database = LinkStateDatabase(saved, 0)
    database.follow(site)
    return database


def say(database, key, is_up, now):
    return database.announce(key, 1, 10 if is_up else DOWN, Mtus(1450), now)


class Flood:
    """Agents whose notices are delayed, repeated and lost."""

    def __init__(self, seed):
        self.rng, self.now, self.on_the_way, self.said = Random(seed), 5000.0, [], {}
        self.truth, self.databases = dict.fromkeys(LINKS, True), {}
        for name in SITES:
            self.start(name)

    def start(self, name, saved=()):
        self.databases[name] = database_at(SITES[name], saved)
        self.said[name] = {}

    def send(self, notices):
        self.on_the_way += [(name, notice) for notice in notices for name in SITES]

    def look(self, name, key):
        database, is_up = self.databases[name], self.truth[LinkKey(*sorted(key[:2]))]
        if (
            self.said[name].get(key) != is_up
            or self.now - database.link(key).overruled_at >= DOUBT_SECONDS
        ):
            self.said[name][key] = is_up
            self.send([say(database, key, is_up, self.now)])

    def deliver(self, fate=0.5):
        name, notice = item = self.on_the_way.pop(self.rng.randrange(len(self.on_the_way)))
        if fate > 0.8:
            self.on_the_way.append(item)
        if fate > 0.1 and name in self.databases:
            self.send(self.databases[name].hear([notice], self.now))

    def stir(self):
        rng, name = self.rng, self.rng.choice(list(self.databases))
        self.now += rng.random() / 10
        if (chance := rng.random()) < 0.1:
            self.truth[rng.choice(LINKS)] ^= True
        elif chance < 0.12:
            notices = self.databases[name].notices()
            self.start(name, rng.sample(notices, rng.randint(0, len(notices))))
        elif chance < 0.5:
            self.look(name, rng.choice(list(SITES[name].tunnels)))
        while self.on_the_way and rng.random() < 0.7:
            self.deliver(rng.random())

    def settle(self):
        """Agents whose digests differ send each other all that they have."""
        for _ in range(14):
            self.now += 1
            for name in self.databases:
                for key in SITES[name].tunnels:
                    self.look(name, key)
            if len({database.digest for database in self.databases.values()}) > 1:
                self.send(
                    {
                        notice: 0
                        for database in self.databases.values()
                        for notice in database.notices()
                    }
                )
            while self.on_the_way:
                self.deliver()


@pytest.mark.parametrize("one_stops", [False, True])
def test_databases_converge_on_the_truth(one_stops):
    for seed in range(25):
        flood = Flood(seed)
        for step in range(300):
            flood.stir()
            if one_stops and step == 200:
                del flood.databases["a"]
        flood.settle()
        digests = {database.digest for database in flood.databases.values()}
        assert len(digests) == 1, seed
        for database in flood.databases.values():
            assert {key: database.is_up(key) for key in LINKS} == flood.truth, seed
        flood.settle()
        assert {database.digest for database in flood.databases.values()} == digests, seed


@pytest.mark.parametrize("is_up", [True, False])
def test_an_end_that_stopped_holds_nothing_however_high_its_serial(is_up):
    a, b = database_at(SITES["a"]), database_at(SITES["b"])
    notices = [say(a, AB, not is_up, 1)._replace(serial=10**12), say(b, BA, not is_up, 1)]
    b.hear(notices, 1)
    notices.append(say(b, BA, is_up, 2))
    for order in permutations(notices):
        far = database_at(SITES["c"])
        for notice in order:
            far.hear([notice], 3)
        assert (far.is_up(AB), far.is_up(BA), far.digest) == (is_up, is_up, b.digest)


def test_an_agent_corrects_what_it_said_in_an_earlier_life():
    old, new, far = (database_at(SITES[name]) for name in "aac")
    stale = [say(old, AB, False, now) for now in range(9)][-1]
    far.hear([stale, say(new, AB, True, 1)], 1)
    far.hear(new.hear([stale], 1), 1)
    assert new.is_up(AB) and far.is_up(AB) and far.digest == new.digest


def test_a_stray_link_is_passed_on_once():
    far, notice = database_at(SITES["c"]), say(database_at(SITES["a"]), AB, True, 1)
    stray = Notice(end_number(LinkKey("a", "z")), 1, 1, 1, 1450)
    assert far.hear([notice, stray, notice, stray], 1) == [notice, stray] == far.notices()


def test_stray_links_are_limited_and_dead_ones_make_room(monkeypatch):
    monkeypatch.setattr(linkstate, "MOST_STRAY_LINKS", 10)
    database = database_at(SITES["c"])
    database.hear([Notice(2 * k, 1, 1, 5 if k < 5 else DOWN, 1450) for k in range(100)], 0)
    assert len(database.notices()) == 10
    assert {notice.end for notice in database.notices()} >= {0, 2, 4, 6, 8}
    assert max(notice.end for notice in database.notices()) > 150
    assert database.hear([say(database_at(SITES["a"]), AB, True, 1)], 1)


def test_the_bare_digest_is_that_of_release_0_2_0():
    database = database_at(SITES["c"])
    known = [say(database_at(SITES["a"]), AB, True, 1), say(database_at(SITES["b"]), BA, False, 1)]
    database.hear([*known, Notice(2, 1, 1, 1, 1450)], 1)
    assert database.bare_digest == reduce(xor, (number_of(*notice[:5]) for notice in known))
    assert end_number(AB) == 13923911269542082292


def test_the_hold_doubles_while_a_link_flaps_and_is_forgiven_later():
    a, far, holds = database_at(SITES["a"]), database_at(SITES["c"]), []
    for now in [*range(0, 80, 10), 1000]:
        far.hear([say(a, AB, False, now)], now)
        far.hear([say(a, AB, True, now + 1)], now + 1)
        holds.append(far.link(AB).steady_at - now - 1)
    assert holds == [0, 2, 4, 8, 16, 32, *[LONGEST_HOLD_SECONDS] * 2, FIRST_HOLD_SECONDS]


@pytest.mark.parametrize("has_lost_state", [False, True])
def test_a_node_withdraws_a_link_that_it_no_longer_has(has_lost_state):
    ad, a, stale = LinkKey("a", "d"), database_at(SITES["a"]), database_at(SITES["c"])
    stale.hear([say(a, AB, True, 1), say(a, ad, True, 1)], 1)
    if has_lost_state:
        a = database_at(site_of("a", "abc"))
        a.hear(stale.notices(), 2)
    else:
        a.follow(site_of("a", "abc"))
    stale.hear(a.withdraw_lost([], [], 2), 2)
    assert stale.is_up(AB) and not stale.is_up(ad)
    assert a.withdraw_lost([], [], 3) == [] and a.digest == stale.digest
