"""Flooded notices. Every agent must end with the same view, and the true one, in any order."""

from itertools import combinations, permutations
from random import Random

import pytest

from router.agent.site import Site, end_number
from router.agent.view import FIRST_HOLD_SECONDS, LONGEST_HOLD_SECONDS, View
from router.network.loader import build_network
from router.protocol.frames import DOWN, Notice
from router.protocol.names import LinkKey

AB, BA = LinkKey("a", "b"), LinkKey("b", "a")


def site_of(node, names="abcd", **settings):
    nodes = {name: {"address": f"192.168.0.{k + 1}"} for k, name in enumerate(names)}
    links = [{"src": a, "dst": b, **settings} for a, b in combinations(names, 2)]
    return Site(build_network({"nodes": nodes, "links": links, "flows": []}), node)


SITES = {name: site_of(name) for name in "abcd"}
LINKS = [LinkKey(*pair) for pair in combinations("abcd", 2)]


def say(view, key, is_up, now, skew=0):
    return view.announce(key, 1, 10 if is_up else DOWN, 1450, now, int(1000 * (now + skew)))


class Flood:
    """Agents whose notices are delayed, repeated and lost, and whose clocks disagree."""

    def __init__(self, seed):
        self.rng, self.now, self.on_the_way, self.said = Random(seed), 5000.0, [], {}
        self.truth, self.views, self.skews = dict.fromkeys(LINKS, True), {}, {}
        for name in SITES:
            self.start(name)

    def start(self, name, saved=()):
        self.views[name], self.skews[name] = View(SITES[name]), self.rng.uniform(-1000, 1000)
        self.views[name].hear(saved, self.now)
        self.said[name] = {}

    def send(self, notices):
        self.on_the_way += [(name, notice) for notice in notices for name in SITES]

    def look(self, name, key):
        view, is_up = self.views[name], self.truth[LinkKey(*sorted(key[:2]))]
        if self.said[name].get(key) != is_up or view.is_overruled(key, self.now):
            self.said[name][key] = is_up
            self.send(filter(None, [say(view, key, is_up, self.now, self.skews[name])]))

    def deliver(self, fate=0.5):
        name, notice = item = self.on_the_way.pop(self.rng.randrange(len(self.on_the_way)))
        if fate > 0.8:
            self.on_the_way.append(item)
        if fate > 0.1 and name in self.views:
            self.send(self.views[name].hear([notice], self.now))

    def stir(self):
        rng, name = self.rng, self.rng.choice(list(self.views))
        self.now += rng.random() / 10
        if (chance := rng.random()) < 0.1:
            self.truth[rng.choice(LINKS)] ^= True
        elif chance < 0.12:
            notices = self.views[name].notices()
            self.start(name, rng.sample(notices, rng.randint(0, len(notices))))
        elif chance < 0.5:
            self.look(name, rng.choice(list(SITES[name].tunnels)))
        while self.on_the_way and rng.random() < 0.7:
            self.deliver(rng.random())

    def settle(self):
        """Agents whose digests differ send each other all that they have."""
        for _ in range(8):
            self.now += 1
            for name in self.views:
                for key in SITES[name].tunnels:
                    self.look(name, key)
            if len({view.digest for view in self.views.values()}) > 1:
                self.send({notice: 0 for view in self.views.values() for notice in view.notices()})
            while self.on_the_way:
                self.deliver()


@pytest.mark.parametrize("one_stops", [False, True])
def test_views_converge_on_the_truth(one_stops):
    for seed in range(25):
        flood = Flood(seed)
        for step in range(300):
            flood.stir()
            if one_stops and step == 200:
                del flood.views["a"]
        flood.settle()
        digests = {view.digest for view in flood.views.values()}
        assert len(digests) == 1, seed
        for view in flood.views.values():
            assert {key: view.is_up(key) for key in LINKS} == flood.truth, seed
        flood.settle()
        assert {view.digest for view in flood.views.values()} == digests, seed


@pytest.mark.parametrize("is_up", [True, False])
def test_an_end_that_stopped_holds_nothing_even_if_its_clock_was_ahead(is_up):
    a, b = View(SITES["a"]), View(SITES["b"])
    notices = [say(a, AB, not is_up, 1, skew=3600), say(b, BA, not is_up, 1)]
    b.hear(notices, 1)
    notices.append(say(b, BA, is_up, 2))
    for order in permutations(notices):
        far = View(SITES["c"])
        for notice in order:
            far.hear([notice], 3)
        assert (far.is_up(AB), far.is_up(BA), far.digest) == (is_up, is_up, b.digest)


@pytest.mark.parametrize(("last_resort", "too_soon", "in_time"), [(False, 1, 6), (True, 20, 61)])
def test_an_end_takes_time_to_see_for_itself_before_it_contradicts_the_other(
    last_resort, too_soon, in_time
):
    a, b, far = (View(site_of(name, last_resort=last_resort)) for name in "abc")
    a.hear([say(b, BA, True, 0)], 0)
    last_word = say(a, AB, False, 0)
    for view in (b, far):
        view.hear([last_word], 0)
    assert not b.is_overruled(BA, too_soon) and not far.is_up(AB)
    assert b.is_overruled(BA, in_time)
    far.hear([say(b, BA, True, in_time)], in_time)
    assert far.is_up(AB) and not b.is_overruled(BA, 1000)


def test_an_agent_corrects_what_it_said_in_an_earlier_life():
    old, new, far = View(SITES["a"]), View(SITES["a"]), View(SITES["c"])
    stale = say(old, AB, False, 100)
    far.hear([stale, say(new, AB, True, 1)], 1)
    far.hear(new.hear([stale], 1), 1)
    assert new.is_up(AB) and far.is_up(AB) and far.digest == new.digest


def test_repeats_and_notices_of_unknown_links_are_not_passed_on():
    far, notice = View(SITES["c"]), say(View(SITES["a"]), AB, True, 1)
    stranger = Notice(end_number(LinkKey("a", "z")), 1, 1, 1, 1450)
    assert far.hear([notice, stranger, notice], 1) == [notice] == far.notices()


def test_the_hold_doubles_while_a_link_flaps_and_is_forgiven_later():
    a, far, holds = View(SITES["a"]), View(SITES["c"]), []
    for now in [*range(0, 80, 10), 1000]:
        far.hear([say(a, AB, False, now)], now)
        far.hear([say(a, AB, True, now + 1)], now + 1)
        holds.append(far.steady_at(AB) - now - 1)
    assert holds == [0, 2, 4, 8, 16, 32, *[LONGEST_HOLD_SECONDS] * 2, FIRST_HOLD_SECONDS]


def test_a_new_network_keeps_what_is_known_of_the_links_that_stay():
    a, d, before = View(SITES["a"]), View(SITES["d"]), View(SITES["c"])
    stays = say(a, AB, True, 1)
    before.hear([stays, say(d, LinkKey("d", "a"), True, 1)], 1)
    after = View(site_of("c", "abc"), before)
    assert after.is_up(AB) and after.notices() == [stays] and after.digest == a.digest
