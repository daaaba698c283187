"""The connection that the daemon listens on, and how it finds out what the broker retains.

A wildcard cannot be relied on for that. RabbitMQ sends it nothing retained, and Mosquitto drops all
that overflows its queue. So whatever has not come is asked for by name, a few at a time.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse
from time import monotonic
from typing import Protocol

from router.protocol.names import Shard, instances
from router.protocol.topics import Topics
from router.runtime.mqtt.connection import FILTERS_PER_REQUEST, Connection
from router.runtime.tasks import batches, together, until_set
from router.service.mqtt.election import SIGN_SECONDS, VACANT_AFTER_SECONDS
from router.service.mqtt.mirror import NOTHING, Mirror
from router.service.mqtt.problems import Problem, Problems

MARKER_SECONDS = 3.0
DRAIN_SECONDS = 0.5
LEAST_AUDIT_REST_SECONDS, REST_IN_AUDITS = 30.0, 100
"""Every route is read back this often, in case a change was dropped on its way here."""
BURST_SECONDS = 3.0
"""A standby that hears more than a queueful in this time audits when it is over."""

log = logging.getLogger("router.mqtt")


class Subscriber(Protocol):
    def topic_filters(self) -> set[str]:
        """For measurements and agents' reports. They may change with a reload."""

    def retained_topics(self) -> list[str]: ...
    def receive(self, kind: str, name: str, topic: str, payload: bytes, retained: bool) -> None:
        """The kind and the name are as `Topics.parse` gives them."""


class Listener:
    def __init__(
        self,
        topics: Topics,
        shard: Shard,
        daemon: str,
        subscriber: Subscriber,
        mirror: Mirror,
        problems: Problems,
    ) -> None:
        self.reloaded = asyncio.Event()
        self._topics, self._shard, self._daemon = topics, shard, daemon
        self._marker = topics.between_daemons(daemon, "marker")
        self._heard_anything = self._has_heard_signs = False
        self._subscriber, self._mirror, self._problems = subscriber, mirror, problems
        self._subscribed: set[str] = set()
        self._unanswered: set[str] = set()
        self._marker_came = asyncio.Event()
        self._strays, self._a_stray = 0, ""
        self._is_used = False
        """The broker retains something of a daemon's. If not, there is no need to ask for more."""

    def receive(self, topic: str, payload: bytes, retained: bool) -> None:
        kind, name = self._topics.parse(topic)
        self._heard_anything = True
        self._has_heard_signs |= kind == "lease" and not retained
        self._is_used |= retained and kind in ("routes", "status")
        if kind == "routes":
            self._hear_route(name, payload, retained)
        elif kind == "marker":
            if retained and name == self._daemon:
                self._marker_came.set()
        elif kind != "status":  # That is for the seat to act on.
            self._subscriber.receive(kind, name, topic, payload, retained)

    async def catch_up(self, connection: Connection) -> None:
        """Returns once all that the broker retains for this daemon has come."""
        topics, mirror = self._topics, self._mirror
        mirror.begin()
        self._strays, self._subscribed, self._is_used = 0, set(), False
        await self._subscribe(connection, [topics.control, topics.every("orders")], qos=1)
        await self._subscribe(connection, [topics.every("routes")], qos=0)
        await self._round_trip(connection)
        unheard = list(filterfalse(mirror.held.__contains__, mirror.table))
        first, rest = unheard[:FILTERS_PER_REQUEST], unheard[FILTERS_PER_REQUEST:]
        others = [*self._instance_topics(), *self._subscriber.retained_topics()]
        await self._fetch_whole(connection, [*self._route_topics(first), *others])
        if rest and self._is_used:
            await self._fetch_whole(connection, self._route_topics(rest))
        await self._follow_filters(connection)
        if self._strays:
            message = "%d retained routes, such as %r, are for no flow here, and are left alone"
            log.warning(message, self._strays, self._a_stray)

    async def keep_up(
        self, connection: Connection, is_following: Callable[[], bool], unsent: Callable[[], int]
    ) -> None:
        audited_at, audit_seconds, heard, was_burst = monotonic(), 0.0, self._mirror.heard, False
        while True:
            is_reloaded = await until_set(self.reloaded, BURST_SECONDS)
            self.reloaded.clear()
            if is_reloaded:
                await self._follow_filters(connection)
                await self._fetch(connection, self._subscriber.retained_topics())
            is_burst = self._mirror.heard - heard > 2 * FILTERS_PER_REQUEST
            may_have_missed = is_following() and (is_reloaded or was_burst > is_burst)
            heard, was_burst = self._mirror.heard, is_burst
            rest = max(LEAST_AUDIT_REST_SECONDS, REST_IN_AUDITS * audit_seconds)
            if may_have_missed or (monotonic() > audited_at + rest and not unsent()):
                began_at = monotonic()
                await self._audit(connection)
                audit_seconds = (audited_at := monotonic()) - began_at

    async def notice_deafness(self, connection: Connection) -> None:
        """A sign comes every second. This counts its own sleeps, so that a freeze is but one."""
        self._has_heard_signs, quiet_sleeps = False, 0
        while quiet_sleeps * SIGN_SECONDS < VACANT_AFTER_SECONDS:
            self._heard_anything = False
            await asyncio.sleep(SIGN_SECONDS)
            is_quiet = self._has_heard_signs and not self._heard_anything
            quiet_sleeps = quiet_sleeps + 1 if is_quiet else 0
        raise connection.error(f"nothing has come for {VACANT_AFTER_SECONDS:g} s")

    async def drain(self, connection: Connection) -> None:
        """Give what is already on its way a moment to come."""
        await together(self._round_trip(connection), asyncio.sleep(DRAIN_SECONDS))

    def _hear_route(self, flow: str, payload: bytes, retained: bool) -> None:
        if flow in self._mirror.table:
            self._unanswered.discard(flow)
            self._mirror.hear(flow, payload, retained)
        elif retained and payload != NOTHING and self._shard.owns(flow):
            self._strays, self._a_stray = self._strays + 1, flow

    async def _audit(self, connection: Connection) -> None:
        self._unanswered = set(self._mirror.table)
        await self._fetch(connection, self._route_topics(list(self._mirror.table)))
        if self._unanswered and await self._await_marker(connection):
            self._mirror.hear_nothing(self._unanswered)

    async def _fetch_whole(self, connection: Connection, topics: Iterable[str]) -> None:
        await self._fetch(connection, topics)
        await self._await_marker(connection)

    async def _fetch(self, connection: Connection, topics: Iterable[str]) -> None:
        for batch in batches(topics, FILTERS_PER_REQUEST):
            await connection.subscribe(batch, qos=0)
            await connection.unsubscribe(batch)

    async def _await_marker(self, connection: Connection) -> bool:
        """A broker may send retained messages long after its answer. This one is asked for last."""
        await connection.publish(self._marker, b"{}", retain=True)
        self._marker_came.clear()
        await connection.subscribe([self._marker], qos=0)
        has_come = await until_set(self._marker_came, MARKER_SECONDS)
        self._problems.note(Problem.NOT_RETAINED, not has_come)
        await connection.unsubscribe([self._marker])
        await connection.publish(self._marker, NOTHING, retain=True)
        return has_come

    async def _round_trip(self, connection: Connection) -> None:
        await connection.unsubscribe([self._topics.acks])

    async def _follow_filters(self, connection: Connection) -> None:
        before, self._subscribed = self._subscribed, self._subscriber.topic_filters()
        await self._subscribe(connection, self._subscribed - before, qos=0)
        await connection.unsubscribe(before - self._subscribed)

    async def _subscribe(self, connection: Connection, filters: Iterable[str], qos: int) -> None:
        self._problems.note_refused(await connection.subscribe(filters, qos))

    def _route_topics(self, flows: Iterable[str]) -> Iterator[str]:
        return (self._topics.of("routes", flow) for flow in flows)

    def _instance_topics(self) -> list[str]:
        """Each instance passes on all orders, so these do after a change of shards too."""
        topics, names = self._topics, instances(max(2, self._shard.total))
        flows = topics.between_daemons(self._shard.instance, "flows")
        return [flows, *(topics.of(kind, name) for kind in ("orders", "status") for name in names)]
