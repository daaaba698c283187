"""A standby's own moves. They are opinions, and enter the record only if they come into force."""

from collections.abc import Iterable

from msgspec.structs import replace

from router.protocol.names import NamedPath
from router.protocol.routes import Reason, Route, RouteChange


class Opinions:
    def __init__(self) -> None:
        self._by_flow: dict[str, RouteChange] = {}
        """Each flow's latest, but with the path that is in force as its `before`."""

    def add(self, moves: Iterable[RouteChange]) -> None:
        for move in moves:
            earlier = self._by_flow.get(move.flow)
            self._by_flow[move.flow] = replace(move, before=earlier.before) if earlier else move

    def settle(self, own: Route, followed: Route, now: float) -> RouteChange | None:
        """The move that another daemon made, with this one's figures if it saw things alike."""
        opinion, after = self._by_flow.pop(own.flow, None), _way(followed)
        before = opinion.before if opinion else _way(own)
        if before == after:
            return None
        if opinion and (opinion.after, opinion.reason) == (after, followed.reason):
            return replace(opinion, revision=followed.revision)
        is_known = followed.reason is not Reason.BACKUP  # Which has taken the place of the move's.
        reason = followed.reason if is_known else Reason.FOLLOWED
        return RouteChange(now, own.flow, followed.revision, reason, before, after)

    def enforce(self, now: float) -> list[RouteChange]:
        """At a takeover, those that are left become moves."""
        opinions, self._by_flow = self._by_flow.values(), {}
        return [replace(each, time=now) for each in opinions if each.before != each.after]


def _way(route: Route) -> NamedPath | None:
    return NamedPath(route.path, route.links) if route.path else None
