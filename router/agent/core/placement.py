"""Where a divided flow's busy connections go, among its paths to one exit.

Hashing alone leaves links empty when there are few connections. So the kernel counts what each
bucket sends, and the busy ones are placed one by one. TCP takes whatever it is given, so its
buckets are shared out by number, and then left alone. Others are shared out by their rates.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from router.agent.core.bonding import GROWTH, BondTrial, Lane, Quality, lanes_for, widths_of
from router.agent.core.link_rates import mbps
from router.agent.core.lone import LoneConnection
from router.agent.core.paths import Path

LEAST_BUSY_MBPS, BUSY_SHARE = 0.05, 0.1
"""A busy bucket sends this much, and this share of what is typical, or of its lane's due."""
LEAST_DATA_BYTES = 200
"""A TCP bucket whose packets are smaller on average carries acknowledgements, or keystrokes."""
BUSY_FOR_SECONDS, PLACED_FOR_SECONDS = 1.2, 10.0
GROSSLY_OFF, DWELL_SECONDS = 2.0, 10.0
"""A TCP bucket moves to a lane in use only for so many times its share, and only so often."""
SLACK_READINGS = 4
LUMP_MARGIN, TOTAL_MARGIN = 1.1, 0.03
"""Any other bucket moves if two paths differ by this many times its rate, and this of the total."""
DELAY_READINGS = 8
"""A path's delay is the least of so many, since a queue may be the connection's own."""
WIDTH_TOLERANCE = 0.03
"""A bond's shares are left as they are until one is this far out."""

Shares = tuple[tuple[Path, float], ...]
"""Of a bucket's packets."""


class Bucket(NamedTuple):
    number: int
    is_tcp: bool


class Load(NamedTuple):
    """What a bucket has sent so far."""

    sent_bytes: int
    packets: int


@dataclass(eq=False)
class _Placed:
    lane: Lane
    rate_mbps: float = 0.0
    busy_at: float = -inf
    moved_at: float = -inf
    content_mbps: float = 0.0
    """A rate at which it left its lane unfilled. It does not count until it sends far more."""


class Placement:
    def __init__(self) -> None:
        self._weights: Mapping[Path, float] = {}
        self._widths: Mapping[Path, float] = {}
        """What stands for the weights while there are fewer connections than paths."""
        self._owners: Sequence[Path] = ()
        self._placed: dict[Bucket, _Placed] = {}
        self._loads: Mapping[Bucket, Load] = {}
        self._read_at: float | None = None
        self._delays_ms: dict[Path, deque[float]] = {}
        self._trial, self._lone = BondTrial(), LoneConnection()
        self._elastic_count = self._slack_readings = 0

    @property
    def paths(self) -> list[Path]:
        return list(self._weights)

    def follow(self, weights: Mapping[Path, float], owners: Sequence[Path]) -> None:
        """`owners` has the path that each bucket takes unless it is placed."""
        total = sum(weights.values())
        self._weights = {path: weight / total for path, weight in weights.items()}
        if self._widths.keys() != weights.keys():
            self._widths = self._weights
        self._owners = owners
        for bucket, placed in self._placed.items():
            placed.lane = placed.lane.intersection(weights) or self._home(bucket)

    def exceptions(self) -> dict[Bucket, Shares]:
        """The buckets that do not take their owners."""
        lanes = ((bucket, placed.lane) for bucket, placed in sorted(self._placed.items()))
        return {bucket: self._shares(lane) for bucket, lane in lanes if lane != self._home(bucket)}

    def place(
        self, loads: Mapping[Bucket, Load], qualities: Mapping[Path, Quality], now: float
    ) -> None:
        if self._read_at is not None and now > self._read_at:
            self._note_busy(_rates(self._loads, loads, now - self._read_at), now)
            busy = [
                each for each in self._placed.items() if now - each[1].busy_at < BUSY_FOR_SECONDS
            ]
            tcp = [placed for bucket, placed in busy if bucket.is_tcp]
            self._place_tcp(self._elastic(tcp), self._at_rest(qualities), now)
            lumps = [placed for bucket, placed in busy if not bucket.is_tcp]
            if len(lumps) == len(busy) == 1:  # It may be QUIC, which also takes what it is given.
                [heaviest] = lanes_for(1, self._weights, {}, [lumps[0].lane])
                lumps[0].lane = self._lane_alone(lumps[0], heaviest, now)
            else:
                self._place_lumps(lumps)
        self._loads, self._read_at = loads, now

    def _home(self, bucket: Bucket) -> Lane:
        return frozenset([self._owners[bucket.number]])

    def _shares(self, lane: Lane) -> Shares:
        widths = [(path, width) for path, width in self._widths.items() if path in lane]
        total = sum(width for _, width in widths)
        return tuple((path, width / total) for path, width in widths)

    def _weight(self, lane: Lane) -> float:
        return sum(self._weights[path] for path in lane)

    def _note_busy(self, rates: Mapping[Bucket, float], now: float) -> None:
        tcp_rates = [rate for bucket, rate in rates.items() if bucket.is_tcp]
        total = sum(tcp_rates)
        typical = sum(rate**2 for rate in tcp_rates) / total if total else 0.0
        for bucket, placed in list(self._placed.items()):
            placed.rate_mbps = rates.get(bucket, 0.0)
            if now - placed.busy_at > PLACED_FOR_SECONDS:
                del self._placed[bucket]
        for bucket, rate in rates.items():
            placed = self._placed.get(bucket) or _Placed(self._home(bucket), rate)
            # A connection on a narrow path is slow, but it does fill that path.
            usual = min(typical, total * self._weight(placed.lane)) if bucket.is_tcp else 0.0
            if rate >= max(LEAST_BUSY_MBPS, BUSY_SHARE * usual):
                self._placed[bucket], placed.busy_at = placed, now

    def _at_rest(self, qualities: Mapping[Path, Quality]) -> dict[Path, Quality]:
        self._delays_ms = {
            path: self._delays_ms.get(path, deque(maxlen=DELAY_READINGS)) for path in qualities
        }
        for path, quality in qualities.items():
            self._delays_ms[path].append(quality.delay_ms)
        return {
            path: quality._replace(delay_ms=min(self._delays_ms[path]))
            for path, quality in qualities.items()
        }

    def _elastic(self, tcp: Sequence[_Placed]) -> list[_Placed]:
        """Without those that leave the heaviest path slack, and keep a hungrier one off it."""
        for placed in tcp:
            if placed.rate_mbps > GROSSLY_OFF * placed.content_mbps:
                placed.content_mbps = 0.0
        hungry = [placed for placed in tcp if not placed.content_mbps]
        heaviest = max(self._widths, key=self._widths.__getitem__)
        holders = [placed for placed in hungry if heaviest in placed.lane]
        fastest_mbps = max((placed.rate_mbps for placed in hungry), default=0.0)
        is_slack = 0 < GROSSLY_OFF * sum(placed.rate_mbps for placed in holders) < fastest_mbps
        self._slack_readings = self._slack_readings + 1 if is_slack else 0
        if self._slack_readings >= SLACK_READINGS:
            self._slack_readings = 0
            for placed in holders:
                placed.content_mbps = max(placed.rate_mbps, LEAST_BUSY_MBPS)
        return [placed for placed in hungry if not placed.content_mbps]

    def _place_tcp(
        self, elastic: Sequence[_Placed], qualities: Mapping[Path, Quality], now: float
    ) -> None:
        if len(elastic) != self._elastic_count:
            self._elastic_count = len(elastic)
            self._trial.restart()
        if not elastic:
            return
        rate_mbps = sum(placed.rate_mbps for placed in elastic)
        in_use = {placed.lane for placed in elastic}
        self._follow_widths(elastic, qualities)
        lanes = lanes_for(len(elastic), self._widths, {}, in_use)
        # A connection that has just ended says nothing of its lane.
        if all(placed.busy_at == now for placed in elastic):
            if any(len(lane) > 1 for lane in in_use):
                self._trial.note_bonded(rate_mbps, now)
            elif in_use == set(lanes):
                self._trial.note_unbonded(rate_mbps)
        if len(elastic) < len(self._weights) and self._trial.allows_bonds(now):
            lanes = lanes_for(len(elastic), self._widths, qualities, in_use)
        are_widths_known = all(each.capacity_mbps is not None for each in qualities.values())
        if len(elastic) == 1 and not are_widths_known:
            lanes = [self._lane_alone(elastic[0], lanes[0], now)]
        self._apportion(elastic, lanes, now)

    def _lane_alone(self, placed: _Placed, heaviest: Lane, now: float) -> Lane:
        """Bonds have a trial of their own."""
        if len(placed.lane) > 1 or len(heaviest) > 1:
            return heaviest
        if placed.busy_at != now:
            return placed.lane
        [path], [other] = placed.lane, heaviest
        return frozenset([self._lone.choose(path, placed.rate_mbps, other, self._weights, now)])

    def _follow_widths(self, elastic: Sequence[_Placed], qualities: Mapping[Path, Quality]) -> None:
        least_mbps = {
            path: share * placed.rate_mbps * (GROWTH if share < 1 else 1)
            for placed in elastic
            for path, share in self._shares(placed.lane)
        }
        widths = widths_of(self._weights, qualities, least_mbps)
        if any(abs(widths[path] / old - 1) > WIDTH_TOLERANCE for path, old in self._widths.items()):
            self._widths = widths

    def _apportion(self, elastic: Sequence[_Placed], lanes: Sequence[Lane], now: float) -> None:
        """Every lane gets a bucket, and as few move as can be."""
        members: dict[Lane, list[_Placed]] = {lane: [] for lane in lanes}
        weights = {lane: self._weight(lane) for lane in lanes}

        def share(lane: Lane) -> float:
            return weights[lane] / len(members[lane])

        def roomiest() -> Lane:
            return max(
                lanes, key=lambda it: (not members[it], weights[it] / (len(members[it]) + 1))
            )

        def move(placed: _Placed, lane: Lane) -> None:
            placed.lane, placed.moved_at = lane, now
            members[lane].append(placed)

        homeless = []
        for placed in elastic:
            if lane := next((lane for lane in lanes if lane & placed.lane), None):
                placed.lane = lane
                members[lane].append(placed)
            else:
                homeless.append(placed)
        for placed in homeless:
            move(placed, roomiest())
        while crowded := [lane for lane in lanes if len(members[lane]) > 1]:
            source, target = min(crowded, key=share), roomiest()
            placed = min(members[source], key=lambda each: (each.moved_at, each.rate_mbps))
            gain = weights[target] / (len(members[target]) + 1) / share(source)
            if members[target] and (gain < GROSSLY_OFF or now - placed.moved_at < DWELL_SECONDS):
                break
            members[source].remove(placed)
            move(placed, target)

    def _place_lumps(self, lumps: Sequence[_Placed]) -> None:
        """Each move brings the paths nearer to their weights, by more than noise could undo."""
        total = sum(placed.rate_mbps for placed in lumps)
        excess = {frozenset([path]): -weight * total for path, weight in self._weights.items()}
        for placed in lumps:
            excess[placed.lane] += placed.rate_mbps
        for _ in lumps:
            target = min(excess, key=excess.__getitem__)
            gains = {}
            for placed in lumps:
                gap = excess[placed.lane] - excess[target]
                if 0 < LUMP_MARGIN * placed.rate_mbps < gap - TOTAL_MARGIN * total:
                    gains[placed] = placed.rate_mbps * (gap - placed.rate_mbps)
            if not gains:
                return
            placed = max(gains, key=gains.__getitem__)
            excess[placed.lane] -= placed.rate_mbps
            excess[target] += placed.rate_mbps
            placed.lane = target


def _rates(
    before: Mapping[Bucket, Load], after: Mapping[Bucket, Load], seconds: float
) -> dict[Bucket, float]:
    rates = {}
    for bucket, new in after.items():
        old = before.get(bucket)
        if old is None or old.sent_bytes > new.sent_bytes:  # Its counter has been made afresh.
            old = Load(0, 0)
        sent_bytes, packets = new.sent_bytes - old.sent_bytes, new.packets - old.packets
        if not bucket.is_tcp or sent_bytes >= LEAST_DATA_BYTES * packets:
            rates[bucket] = mbps(sent_bytes, seconds)
    return rates
