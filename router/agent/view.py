"""What an agent knows of every link, from the notices that their ends flood."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from router.agent.site import Site, end_number, number_of
from router.protocol.frames import DOWN, LARGEST_SERIAL, Notice
from router.protocol.names import LinkKey

FIRST_HOLD_SECONDS, LONGEST_HOLD_SECONDS, FORGIVEN_AFTER_SECONDS = 2.0, 60.0, 300.0
"""A link that has come back is steady after a hold, which doubles if it goes again."""
SURE_OVER_IPV6_BYTES = 1210
"""What fits in a tunnel over any IPv6 path, however narrow a hop in its middle is."""
DOUBT_SECONDS, LAST_RESORT_DOUBT_SECONDS = 5.0, 45.0
"""How long an end has to find out for itself what the other end says, before it contradicts it."""


@dataclass
class Liveness:
    is_up: bool
    since: float = -inf
    hold_seconds: float = 0.0


class Mtus(NamedTuple):
    """The largest packets that every link carries."""

    whole: int | None = None
    at_all: int | None = None
    """The kernel fragments a tunnel's packets over IPv4, but never over IPv6."""


class View:
    """Both ends test the round trip, so either may speak for a link: the later notice stands.

    The two ends' serials make one sequence, so the order of arrival does not matter. An end that is
    overruled and still disagrees speaks again, so a stopped one cannot keep a link down, or up.
    """

    def __init__(self, site: Site, earlier: "View | None" = None) -> None:
        keys = {*site.links, *(key.reversed() for key in site.links)}
        self._ends = {key: end_number(key) for key in keys}
        self._known = set(self._ends.values())
        self._over_ipv6 = {
            self._ends[key]
            for key, link in site.links.items()
            if any(each.version == 6 for each in site.network.ends_of(link) or ())
        }
        self._own = {self._ends[key]: tunnel.link for key, tunnel in site.tunnels.items()}
        self._notices: dict[int, Notice] = {}
        self._links: dict[int, Liveness] = {}
        self._spoken_for: set[int] = set()
        """The node's own links, once it has tested them."""
        self._overruled_at: dict[int, float] = {}
        """Of those links, the ones that the far end has contradicted, and since when."""
        self.digest = 0
        if earlier:
            for notice in earlier.notices():
                if notice.end in self._known:
                    self._store(notice)
            self._links = {k: link for k, link in earlier._links.items() if 2 * k in self._known}
            self._spoken_for = earlier._spoken_for & self._links.keys()
            self._overruled_at = {
                k: at for k, at in earlier._overruled_at.items() if k in self._spoken_for
            }

    def notices(self) -> list[Notice]:
        return list(self._notices.values())

    def hear(self, notices: Iterable[Notice], now: float) -> list[Notice]:
        """Returns what to pass on: those that are news, and corrections of any about this node."""
        news = []
        for notice in notices:
            known = self._notices.get(notice.end)
            if notice.end not in self._known or (known and notice <= known):
                continue
            if notice.end in self._own and notice.end // 2 in self._spoken_for and known:
                if notice.serial < LARGEST_SERIAL:  # It is from an earlier life of this agent.
                    news.append(self._store(known._replace(serial=notice.serial + 1)))
                continue
            news.append(self._store(notice))
        for link in {notice.end // 2 for notice in news}:
            is_up = self._last_word(link).delay_ms != DOWN
            if link not in self._spoken_for:
                self._set(link, is_up, now)
            elif is_up == self._links[link].is_up:
                self._overruled_at.pop(link, None)
            else:
                self._overruled_at.setdefault(link, now)
        return news

    def announce(
        self, key: LinkKey, label: int, delay_ms: int, mtu: int, now: float, serial: int
    ) -> Notice | None:
        """Speak for one of the node's own links. Returns a notice, unless it is no news."""
        end, is_up = self._ends[key], delay_ms != DOWN
        self._spoken_for.add(end // 2)
        self._set(end // 2, is_up, now)
        self._overruled_at.pop(end // 2, None)
        known = self._notices.get(end)
        if known or end ^ 1 in self._notices:
            last = self._last_word(end // 2)
            serial = max(serial, last.serial + 1)
            is_as_said = known and (known.label, known.mtu) == (label, mtu)
            if (
                known
                and is_as_said
                and (known.delay_ms != DOWN) == (last.delay_ms != DOWN) == is_up
            ):
                return None
        return self._store(Notice(end, min(serial, LARGEST_SERIAL), label, delay_ms, mtu))

    def is_overruled(self, key: LinkKey, now: float) -> bool:
        """Whether the far end has contradicted this node for so long that it must speak again."""
        if not self._overruled_at:
            return False
        end = self._ends[key]
        wait = LAST_RESORT_DOUBT_SECONDS if self._own[end].last_resort else DOUBT_SECONDS
        return now - self._overruled_at.get(end // 2, inf) >= wait

    def is_up(self, key: LinkKey) -> bool:
        link = self._links.get(self._ends[key] // 2)
        return link is not None and link.is_up

    def up_since(self, key: LinkKey) -> float:
        return self._links[self._ends[key] // 2].since

    def steady_at(self, key: LinkKey) -> float:
        link = self._links[self._ends[key] // 2]
        return link.since + link.hold_seconds

    def said_of(self, key: LinkKey) -> Notice | None:
        """The latest notice from the end that `key` leaves from."""
        return self._notices.get(self._ends[key])

    def mtus(self) -> Mtus:
        known = {end: notice.mtu for end, notice in self._notices.items() if notice.mtu}
        over_ipv6 = (known[end] for end in known.keys() & self._over_ipv6)
        sure = [*known.values(), *[SURE_OVER_IPV6_BYTES] * bool(self._over_ipv6)]
        return Mtus(min(sure, default=None), min(over_ipv6, default=None))

    def _last_word(self, link: int) -> Notice:
        """The later of its two ends' notices. In a tie, the one that says it is down."""
        both = filter(None, map(self._notices.get, (2 * link, 2 * link + 1)))
        return max(both, key=lambda notice: (notice.serial, notice.delay_ms))

    def _store(self, notice: Notice) -> Notice:
        if known := self._notices.get(notice.end):
            self.digest ^= number_of(*known)
        self._notices[notice.end], self.digest = notice, self.digest ^ number_of(*notice)
        return notice

    def _set(self, number: int, is_up: bool, now: float) -> None:
        link = self._links.setdefault(number, Liveness(is_up))
        if link.is_up != is_up:
            if not is_up:
                doubled = 2 * link.hold_seconds * (now - link.since < FORGIVEN_AFTER_SECONDS)
                link.hold_seconds = min(max(doubled, FIRST_HOLD_SECONDS), LONGEST_HOLD_SECONDS)
            link.is_up, link.since = is_up, now
