"""Dealing with the broker: the daemon catches up, listens, and once it has the seat, speaks."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import cycle
from typing import Protocol

import msgspec

from router.protocol.control import Ack, Order, Presence
from router.protocol.names import Shard
from router.protocol.topics import Topics
from router.runtime.mqtt.broker import Broker
from router.runtime.mqtt.connection import Connection, keep_trying
from router.runtime.mqtt.queues import Outbox, Outgoing
from router.runtime.tasks import to_the_end, together
from router.runtime.validator import Validator
from router.service.mqtt.listener import Listener, Subscriber
from router.service.mqtt.mirror import Mirror
from router.service.mqtt.problems import Problem, Problems
from router.service.mqtt.seat import Candidate, Seat
from router.service.status import Role

LONGEST_RETRY_SECONDS = 5.0
FLUSH_SECONDS = 2.0
ROUTES_RETURN_SECONDS = 5.0
ACKS_KEPT = 1000

log = logging.getLogger("router.mqtt")


class Host(Candidate, Subscriber, Protocol):
    def is_outdated(self, flow: str) -> bool:
        """Whether the route that it gave is unfit for use, and another is on its way."""

    async def take_over(self, *, was_standby: bool) -> None:
        """Take up what the broker holds, call `Session.begin_publishing`, and say all there is."""


class Session:
    """Whatever it is given to send while it does not have the seat, it drops."""

    def __init__(
        self, broker: Broker, topics: Topics, shard: Shard, host: Host, validator: Validator
    ) -> None:
        self.broker, self.topics, self.shard = broker, topics, shard
        self.instance = shard.instance
        self.outbox, self.mirror, self.problems = Outbox(), Mirror(), Problems(topics.prefix)
        self.seat = seat = Seat(broker, topics, shard, host, validator, self.problems)
        self.listener = Listener(topics, shard, seat.daemon, host, self.mirror, self.problems)
        self.presence = Presence("online", self.instance, str(shard), True, daemon=seat.daemon)
        self.is_connected = self.is_publishing = False
        self.connections = 0
        self._host = host
        self._asides = Outbox()
        """For the little that a standby has to say."""
        self._ack_keys = cycle(range(ACKS_KEPT))

    @property
    def role(self) -> Role:
        if self.is_publishing and self.seat.is_held:
            return "active"
        return "standby" if self.seat.is_standby and self.is_connected else "starting"

    async def stay_connected(self) -> None:
        await keep_trying(self._converse, LONGEST_RETRY_SECONDS, "trying again until there is")

    async def flush(self) -> None:
        if self.is_publishing:
            await together(self.outbox.emptied(), asyncio.sleep(FLUSH_SECONDS))

    def begin_publishing(self) -> None:
        self.is_publishing, self.seat.is_standby = True, False
        self.problems.note(Problem.OTHER_NETWORK, False)

    def send_routes(
        self,
        payloads: Mapping[str, bytes],
        on_last_sent: Callable[[], None] | None = None,
        *,
        ahead: bool = False,
    ) -> None:
        """These are the table's from now on. An empty payload clears the flow's retained route."""
        self.mirror.table.update(payloads)
        if self.is_publishing:
            self.resend_routes(payloads, on_last_sent, ahead=ahead)
        else:
            self.mirror.suspect(payloads)

    def resend_routes(
        self,
        flows: Collection[str],
        on_last_sent: Callable[[], None] | None = None,
        *,
        ahead: bool = False,
    ) -> None:
        last = list(flows)[-1:]

        def make(flow: str) -> Outgoing | None:
            if flow not in self.mirror.table or (not ahead and self._host.is_outdated(flow)):
                return None
            on_sent = on_last_sent if flow in last else None
            return Outgoing(
                self.topics.of("routes", flow), self.mirror.sending(flow), True, on_sent
            )

        if self.is_publishing:
            self.outbox.put_all(flows, make, ahead=ahead)

    def send_presence(self) -> None:
        """After the routes that are waiting, so that `online` means that they are current."""
        if self.is_publishing:
            topic = self.topics.of("status", self.instance)
            self.outbox.put_last(Outgoing(topic, msgspec.json.encode(self.presence)))

    def send_orders(self, orders: list[Order]) -> None:
        if orders:
            self.send_retained(self.topics.of("orders", self.instance), orders)

    def offer_orders(self, orders: list[Order]) -> None:
        """From a standby, which may know of some that the active daemon missed."""
        if orders:
            topic = self.topics.of("orders", self.seat.daemon)
            self._asides.put(Outgoing(topic, msgspec.json.encode(orders), retain=False))

    def send_retained(self, topic: str, message: object) -> None:
        if self.is_publishing:
            self.outbox.put(Outgoing(topic, msgspec.json.encode(message)), ahead=True)

    def send_ack(
        self, command_id: str | None, ok: bool, message: str, stranded: Iterable[str] = ()
    ) -> None:
        ack = Ack(command_id, self.instance, str(self.shard), ok, message, list(stranded))
        if self.is_publishing:
            outgoing = Outgoing(self.topics.acks, msgspec.json.encode(ack), retain=False)
            self.outbox.put(outgoing, next(self._ack_keys), ahead=True)

    async def _converse(self) -> None:
        """Either connection's end is the end of both."""
        try:
            async with self.broker.connect(self.listener.receive) as connection:
                self.problems.forget()
                await self.listener.catch_up(connection)
                self.is_connected = True
                self.connections += 1
                log.info("connected to %s as %s", self.broker, self.instance)
                await together(
                    self.listener.keep_up(
                        connection, lambda: self.seat.hears_holder, lambda: len(self.outbox)
                    ),
                    self.listener.notice_deafness(connection),
                    self._asides.send_for_ever(connection),
                    self._serve(connection),
                )
        finally:
            self.is_connected = False

    async def _serve(self, listening: Connection) -> None:
        async def publish(speaking: Connection) -> None:
            await self.listener.drain(listening)
            await to_the_end(self._host.take_over(was_standby=self.seat.is_standby))
            sending = self.outbox.send_for_ever(speaking, self.seat.until_held)
            await together(sending, self._expect_echoes())

        await self.seat.win()
        try:
            await self.seat.hold(publish, self.send_presence)
        finally:
            self.is_publishing, self.outbox = False, Outbox()

    async def _expect_echoes(self) -> None:
        """A publish that an ACL refuses looks like a success, but it never comes back."""
        heard_before = self.mirror.heard
        while True:
            was_awaited = self.mirror.awaits_echoes
            await asyncio.sleep(ROUTES_RETURN_SECONDS)
            self.problems.note(Problem.NO_ROUTES, was_awaited and self.mirror.heard == heard_before)
