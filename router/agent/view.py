"""What an agent knows of every link, from the notices that their ends flood."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

from router.agent.site import Site, end_number, number_of
from router.protocol.frames import DOWN, LARGEST_SERIAL, Notice
from router.protocol.names import LinkKey

FIRST_HOLD_SECONDS, LONGEST_HOLD_SECONDS, FORGIVEN_AFTER_SECONDS = 2.0, 60.0, 300.0
"""A link that has come back is steady after a hold, which doubles if it goes again."""


@dataclass
class Liveness:
    is_up: bool
    since: float = -inf
    hold_seconds: float = 0.0


class View:
    """Both ends test the round trip, so either may speak for a link: the latest change stands.

    That way an end whose agent has stopped cannot keep a link down, or up.
    """

    def __init__(self, site: Site, earlier: "View | None" = None) -> None:
        keys = {*site.links, *(key.reversed() for key in site.links)}
        self._ends = {key: end_number(key) for key in keys}
        self._known = set(self._ends.values())
        self._own = {self._ends[key] for key in site.tunnels}
        self._notices: dict[int, Notice] = {}
        self._links: dict[int, Liveness] = {}
        self._spoken_for: set[int] = set()
        """The node's own links, once it has tested them."""
        self.digest = 0
        if earlier:
            for notice in earlier.notices():
                if notice.end in self._known:
                    self._store(notice)
            self._links = {k: link for k, link in earlier._links.items() if 2 * k in self._known}
            self._spoken_for = earlier._spoken_for & self._links.keys()

    def notices(self) -> list[Notice]:
        return list(self._notices.values())

    def hear(self, notices: Iterable[Notice], now: float) -> list[Notice]:
        """Returns what to pass on: those that are news, and corrections of any about this node."""
        news = []
        for notice in notices:
            known = self._notices.get(notice.end)
            if notice.end not in self._known or (known and notice <= known):
                continue
            link = notice.end // 2
            if notice.end in self._own and link in self._spoken_for and known:
                if notice.serial < LARGEST_SERIAL:  # It is from an earlier life of this agent.
                    news.append(self._store(known._replace(serial=notice.serial + 1)))
                continue
            news.append(self._store(notice))
            is_up = notice.delay_ms != DOWN
            has_changed = is_up != (known.delay_ms != DOWN if known else link in self._links)
            if link not in self._spoken_for and (has_changed or link not in self._links):
                self._set(link, is_up, now)
        return news

    def announce(
        self, key: LinkKey, label: int, delay_ms: int, mtu: int, now: float, serial: int
    ) -> Notice | None:
        """Speak for one of the node's own links. Returns a notice, unless it is no news."""
        end, is_up = self._ends[key], delay_ms != DOWN
        self._spoken_for.add(end // 2)
        self._set(end // 2, is_up, now)
        known = self._notices.get(end)
        if known and (known.label, known.mtu, known.delay_ms != DOWN) == (label, mtu, is_up):
            return None
        serial = min(max(serial, known.serial + 1 if known else 0), LARGEST_SERIAL)
        return self._store(Notice(end, serial, label, delay_ms, mtu))

    def is_up(self, key: LinkKey) -> bool:
        link = self._links.get(self._ends[key] // 2)
        return link is not None and link.is_up

    def up_since(self, key: LinkKey) -> float:
        return self._links[self._ends[key] // 2].since

    def steady_at(self, key: LinkKey) -> float:
        link = self._links[self._ends[key] // 2]
        return link.since + link.hold_seconds

    def said_of(self, key: LinkKey) -> Notice | None:
        """By the end that `key` leaves from."""
        return self._notices.get(self._ends[key])

    def least_mtu(self) -> int | None:
        return min((notice.mtu for notice in self._notices.values() if notice.mtu), default=None)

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
