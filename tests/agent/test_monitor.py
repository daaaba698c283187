"""A link's monitor, on a simulated link. It must see a cut quickly, and not be fooled by chance."""

from copy import deepcopy
from heapq import heappop, heappush
from itertools import pairwise
from math import inf
from random import Random
from statistics import mean

import pytest

from router.agent.core.monitor import BUSY_PERIOD, LinkMonitor
from router.protocol.frames import PROBE_BYTES, Echo

DAY, MONTH = 86_400, 31 * 86_400
# Ethernet, VXLAN, UDP and IPv6, padded to 16 by WireGuard, which adds 80.
WIRE_BYTES = -(-(PROBE_BYTES + 14 + 8 + 8 + 40) // 16) * 16 + 80


class Wire:
    """A link, its far kernel, and the ticks of the agent at its near end."""

    def __init__(self, round_trip, *, busy=True, last_resort=False, loss=(0, 0), jitter=0, seed=0):
        self.round_trip, self.busy, self.loss, self.jitter = round_trip, busy, loss, jitter
        self.rng, self.now, self.cut_at, self.turned = Random(seed), 1000.0, inf, 0
        self.monitor = LinkMonitor(self.now, 2**32 - 50, is_last_resort=last_resort)
        self.outward, self.homeward, self.reports = [], [], []
        self.probes = self.echoes = self.deaths = self.detour = 0

    def carry(self, queue, loss, at, item):
        """A cut is at the far end, which is the worst case: echoes on their way still come."""
        if self.rng.random() >= loss:
            heappush(queue, (at + self.round_trip / 2 + self.rng.uniform(0, self.jitter), item))

    def tick(self):
        self.now += BUSY_PERIOD
        monitor, now, was_up = self.monitor, self.now, self.monitor.is_up
        while self.outward and self.outward[0][0] <= now:
            at, number = heappop(self.outward)
            if at < self.cut_at:
                self.carry(self.homeward, self.loss[1], at, Echo(number, self.turned))
                self.turned, self.echoes = self.turned + 1, self.echoes + 1
        while self.homeward and self.homeward[0][0] <= now:
            at, echo = heappop(self.homeward)
            monitor.hear(echo, at)
        monitor.judge(now)
        self.deaths += monitor.is_up is False and was_up is not False
        if (number := monitor.next_probe(now)) is not None:
            self.probes += 1
            self.carry(self.outward, self.loss[0], now + self.detour, number)
        if figures := monitor.report(now, 1.0):
            self.reports.append((now, figures))
        if self.busy:
            monitor.note_traffic(now)

    def run(self, seconds):
        """Returns the reports of this stretch."""
        self.reports = []
        for _ in range(round(seconds / BUSY_PERIOD)):
            self.tick()
        return [figures for _, figures in self.reports]

    def seconds_until(self, is_up):
        start = self.now
        while self.monitor.is_up is not is_up:
            assert self.now < start + 60
            self.tick()
        return self.now - start

    def seconds_to_notice_cut(self, after=0.0):
        self.cut_at = self.now + after
        return self.seconds_until(False) - after


def slowest_notice(wire):
    wire.run(40)
    assert wire.monitor.is_up and not wire.deaths
    return max(deepcopy(wire).seconds_to_notice_cut(k * 0.0071) for k in range(30))


def share_lost(reports):
    return sum(each.loss * each.sent for each in reports) / sum(each.sent for each in reports)


@pytest.mark.parametrize("ms", [1, 20, 100, 200])
def test_a_cut_of_a_busy_link_is_noticed_quickly(ms):
    assert slowest_notice(Wire(ms / 1000)) <= 0.17 + ms / 2000


@pytest.mark.parametrize("ms", [1, 200])
def test_a_cut_of_a_busy_link_that_is_lossy_and_jittery_is_noticed_in_time(ms):
    assert slowest_notice(Wire(ms / 1000, loss=(0.05, 0.05), jitter=0.01)) <= 0.42


@pytest.mark.parametrize("ms", [1, 20, 60, 100, 130, 170, 200])
def test_a_cut_of_an_idle_link_is_noticed_in_time_for_a_second_failover(ms):
    assert slowest_notice(Wire(ms / 1000, busy=False)) < 0.5


@pytest.mark.parametrize("seed", range(3))
def test_five_percent_loss_each_way_kills_a_link_less_than_once_a_day(seed):
    """Too rare to simulate, so find how many misses in a row kill it, and work out their chance."""
    wire, miss, chances = Wire(0.0002, loss=(0.05, 0.05), seed=seed), 1 - 0.95**2, []
    wire.run(10)
    for _ in range(40):
        wire.run(5)
        trial = deepcopy(wire)
        trial.loss = 0, 0
        trial.run(2 * BUSY_PERIOD)
        answered, trial.cut_at = trial.probes - len(trial.outward), trial.now
        while trial.monitor.is_up:
            misses = trial.probes - answered
            trial.tick()
        chances.append((1 - miss) * miss**misses)
    assert not wire.deaths
    assert mean(chances) * DAY / BUSY_PERIOD < 1


@pytest.mark.parametrize("busy", [True, False])
@pytest.mark.parametrize("last_resort", [True, False])
def test_a_link_with_a_round_trip_of_two_seconds_works(busy, last_resort):
    wire = Wire(2.0, busy=busy, last_resort=last_resort)
    assert {(each.delay_ms, each.loss) for each in wire.run(60)} == {(1000, 0)}
    assert not wire.deaths
    assert wire.seconds_to_notice_cut() < (30 if last_resort and not busy else 4)
    wire.run(20)
    wire.cut_at = inf
    assert wire.seconds_until(True) < (20 if last_resort else 5)
    wire.run(30)
    assert wire.deaths == 1


def test_a_link_that_never_answers_is_reported_dead_once_a_round():
    wire = Wire(0.02, busy=False, loss=(1, 0))
    assert wire.monitor.is_up is None
    assert wire.seconds_until(False) < 5
    wire.run(1)
    assert [each.delay_ms for each in wire.run(10)] == [None] * 10


@pytest.mark.parametrize("busy", [True, False])
@pytest.mark.parametrize("jitter", [0.005, 0.04, 0.15, 0.3])
def test_jitter_and_reordering_are_neither_death_nor_loss_nor_urgent(jitter, busy):
    wire = Wire(0.04, busy=busy, jitter=jitter)
    wire.run(20)
    wire.deaths = 0
    reports = wire.run(300)
    assert not wire.deaths
    assert share_lost(reports) < 0.002
    assert not any(each.is_urgent for each in reports)
    assert mean(each.delay_ms for each in reports) == pytest.approx(20 + 500 * jitter, rel=0.05)


@pytest.mark.parametrize("jitter", [0, 0.06])
@pytest.mark.parametrize(("out", "back"), [(0.1, 0), (0, 0.1), (0.03, 0.15)])
def test_only_loss_on_the_way_out_is_reported(out, back, jitter):
    wire = Wire(0.03, loss=(out, back), jitter=jitter)
    wire.run(5)
    before, reports = wire.probes, wire.run(200)
    assert share_lost(reports) == pytest.approx(out, abs=0.01 if out else 0.002)
    assert sum(each.sent for each in reports) == pytest.approx(wire.probes - before, abs=45)


def test_a_spell_of_reordering_does_not_hide_later_loss():
    wire = Wire(0.03, jitter=0.1)
    wire.run(100)
    wire.jitter, wire.loss = 0, (0.1, 0)
    assert share_lost(wire.run(30)) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("seconds", [0.1, 0.2, 10])
def test_a_far_count_that_starts_again_is_not_loss(seconds):
    wire = Wire(0.01)
    wire.run(seconds)
    wire.turned = 0
    assert share_lost(wire.run(5)) == 0


@pytest.mark.parametrize("busy", [True, False])
@pytest.mark.parametrize(("before", "after"), [(20, 40), (60, 40), (20, 120), (200, 230)])
def test_a_step_in_delay_is_reported_twice_without_waiting_for_the_round(before, after, busy):
    wire = Wire(before / 1000, busy=busy, jitter=0.001)
    wire.run(20.3)
    wire.detour, stepped_at = (after - before) / 1000, wire.now
    wire.run(5)
    urgent = [(at, each.delay_ms) for at, each in wire.reports if each.is_urgent]
    assert [delay_ms for _, delay_ms in urgent] == pytest.approx([after / 2] * 2, abs=1.01)
    assert urgent[1][0] - stepped_at <= after / 1000 + (0.16 if busy else 0.7)
    assert not wire.deaths


def test_a_leap_in_delay_is_not_told_to_the_daemon_as_a_cut():
    wire = Wire(0.02)
    wire.run(20)
    wire.round_trip = 0.4
    reports = wire.run(5)
    assert None not in [each.delay_ms for each in reports]
    assert wire.monitor.is_up and reports[-1].delay_ms == 200


@pytest.mark.parametrize(
    ("round_trip", "loss"),
    [(0.05, (0, 0)), (2, (0, 0)), (0.6, (0.05, 0.05)), (0.05, (1, 0)), (0.05, (0, 1))],
)
def test_an_idle_last_resort_costs_under_200_megabytes_a_month(round_trip, loss):
    wire = Wire(round_trip, busy=False, last_resort=True, loss=loss)
    wire.run(100)
    wire.probes = wire.echoes = 0
    wire.run(3000)
    assert wire.monitor.is_up == (1 not in loss)
    assert 0 < 2 * (wire.probes + wire.echoes) * WIRE_BYTES * MONTH / 3000 < 200e6


def test_a_last_resort_that_comes_back_slows_its_reports_by_degrees():
    """Or the daemon, which has had a report each round, would take it for silent."""
    wire = Wire(0.05, busy=False, last_resort=True)
    wire.run(100)
    wire.seconds_to_notice_cut()
    wire.run(100)
    wire.cut_at = inf
    wire.seconds_until(True)
    times = [wire.now - 1, wire.now]
    wire.run(100)
    gaps = [b - a for a, b in pairwise(times + [at for at, _ in wire.reports])]
    assert gaps[-1] > 5
    assert all(later <= 2 * max(gap, 1) for gap, later in pairwise(gaps))
