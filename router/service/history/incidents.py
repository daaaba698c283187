"""Groups events by their cause, so that one failure reads as one incident.

Events join an incident if they are of its kind and follow closely. Those about links must also all
touch one node, which joins the links of a failed site and keeps unrelated failures apart. Whatever
happens at the very instant of a note, such as a command, is that note's doing.
"""

from dataclasses import dataclass, field
from itertools import count

from router.protocol.names import LinkKey
from router.protocol.routes import Reason, RouteChange
from router.service.history.events import Event, Incident, LinkChange, Note
from router.service.wording import link_text

LONGEST_LULL_SECONDS, LONGEST_INCIDENT_SECONDS = 5.0, 60.0
MOST_OPEN = 50
"""Each event is tried against these, so a flood of commands must not make them many."""
MOST_AT_ONCE = 5
"""Past this many of one kind, the trouble is widespread, and the newest takes the rest."""

KIND_OF_STATE = {
    "down": "failure",
    "silent": "failure",
    "held_back": "recovery",
    "up": "recovery",
    "lossy": "loss",
    "drained": "command",
}
KIND_OF_REASON = {
    Reason.LINK_DOWN: "failure",
    Reason.LINK_SILENT: "failure",
    Reason.RESTORED: "recovery",
    Reason.LINK_LOSSY: "loss",
    Reason.DRAINED: "command",
    Reason.PINNED: "command",
    Reason.UNPINNED: "command",
    Reason.RELOADED: "reload",
}
TITLES = {Reason.FIRST: "the first measurements came", Reason.FASTER: "other paths became faster"}
"""For the reasons whose own sentence fits only one flow."""
LINKS_NAMED = 2
INSTANT_KINDS = ("command", "reload")
RETURNS = (Reason.FASTER, Reason.LEFT_LAST_RESORT)
"""A move for one of these, onto a link that has just come back, is part of its recovery."""


@dataclass(eq=False)
class OpenIncident:
    id: int
    kind: str
    time: float
    until: float
    note: Note | None = None
    first_move: RouteChange | None = None
    links: dict[LinkKey, str] = field(default_factory=dict)
    """What happened to each."""
    common_nodes: set[str] | None = None
    flows: set[str] = field(default_factory=set)
    stranded: set[str] = field(default_factory=set)
    restored: set[str] = field(default_factory=set)

    def is_over(self, time: float) -> bool:
        is_recent = abs(time - self.until) <= LONGEST_LULL_SECONDS
        return not is_recent or time - self.time > LONGEST_INCIDENT_SECONDS

    def takes(self, event: RouteChange | LinkChange, kind: str) -> bool:
        if self.note or self.kind in INSTANT_KINDS:
            return event.time == self.time
        if self.kind == "recovery" and isinstance(event, RouteChange) and kind in RETURNS:
            return not self.links.keys().isdisjoint(event.after.hops() if event.after else ())
        if event.link and self.common_nodes:
            return kind == self.kind and not self.common_nodes.isdisjoint(event.link.key[:2])
        return kind == self.kind

    def add(self, event: Event) -> None:
        self.time, self.until = min(self.time, event.time), max(self.until, event.time)
        if isinstance(event, Note):
            self.note, self.kind = event, event.kind
            return
        if event.link:
            ends = {event.link.src, event.link.dst}
            self.common_nodes = ends if self.common_nodes is None else self.common_nodes & ends
        if isinstance(event, LinkChange):
            self.links[event.link.key] = event.news
            return
        self.first_move = self.first_move or event
        self.flows.add(event.flow)
        if event.after is None:
            self.stranded.add(event.flow)
        elif event.before is None:
            self.restored.add(event.flow)

    def summary(self) -> Incident:
        counts = len(self.flows), len(self.stranded), len(self.restored)
        is_ok = self.note.ok if self.note else True
        return Incident(self.id, self.time, self.until, self.kind, self._text(), *counts, is_ok)

    def _text(self) -> str:
        if self.note:
            return self.note.text
        if not self.links:
            assert self.first_move
            return TITLES.get(self.first_move.reason, self.first_move.cause)
        news = " or ".join(dict.fromkeys(self.links.values()))
        links = [
            key for key in self.links if key < key.reversed() or key.reversed() not in self.links
        ]
        if len(links) <= LINKS_NAMED:
            names = (link_text(key, key.reversed() in self.links) for key in links)
            return f"{' and '.join(names)} {news}"
        nodes = sorted(self.common_nodes or ())
        place = f" {'at' if len(nodes) == 1 else 'between'} {' and '.join(nodes)}" if nodes else ""
        return f"{len(links):,} links{place} {news}"


class Grouper:
    def __init__(self, first_id: int) -> None:
        self._ids = count(first_id)
        self._open: list[OpenIncident] = []
        """The newest first."""
        self._time = 0.0

    def place(self, event: Event) -> OpenIncident:
        if event.time != self._time:
            self._time = event.time
            self._open = [i for i in self._open[:MOST_OPEN] if not i.is_over(event.time)]
        kind = _kind_of(event)
        if isinstance(event, Note):
            fitting = (each for each in self._open if each.time == event.time and not each.note)
        else:
            if isinstance(event, LinkChange):  # Its return ends its failure, and the reverse.
                link = event.link.key
                self._open = [i for i in self._open if i.kind == kind or link not in i.links]
            fitting = (each for each in self._open if each.takes(event, kind))
        incident = next(fitting, None) or self._another(kind, event)
        incident.add(event)
        return incident

    def _another(self, kind: str, event: Event) -> OpenIncident:
        alike = [each for each in self._open if each.kind == kind and each.common_nodes]
        if len(alike) >= MOST_AT_ONCE and kind not in INSTANT_KINDS:
            return alike[0]
        self._open.insert(0, OpenIncident(next(self._ids), kind, event.time, event.time))
        return self._open[0]


def _kind_of(event: Event) -> str:
    if isinstance(event, Note):
        return event.kind
    if isinstance(event, LinkChange):
        return KIND_OF_STATE[event.state]
    return KIND_OF_REASON.get(event.reason, event.reason.value)
