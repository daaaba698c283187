"""Staying connected to the broker, and what is said to it."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from itertools import cycle

import msgspec

from router.protocol.control import Ack, Order, Presence
from router.protocol.names import Shard
from router.protocol.routes import Route
from router.protocol.topics import Topics
from router.service.mqtt.broker import Broker, BrokerError, Connection, OnMessage
from router.service.mqtt.queues import Outbox, Outgoing

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.1, 5.0
FLUSH_SECONDS = 2.0
ACKS_KEPT = 1000

log = logging.getLogger("router.mqtt")


class Session:
    def __init__(
        self,
        broker: Broker,
        topics: Topics,
        shard: Shard,
        on_message: OnMessage,
        on_connect: Callable[[list[Route]], Awaitable[None]],
    ) -> None:
        """`on_connect` must queue all there is to say. The first time, it gets retained routes."""
        self.broker, self.topics, self.shard = broker, topics, shard
        self.instance = shard.instance
        self.outbox = Outbox()
        self.is_connected = False
        self.connections = 0
        self.filters_changed = asyncio.Event()
        self.presence = Presence("online", self.instance, str(shard), blind=True)
        self._on_message, self._on_connect = on_message, on_connect
        self._route_prefix = topics.of("routes", "")
        self._retained_routes: list[Route] = []
        self._ack_keys = cycle(range(ACKS_KEPT))

    async def stay_connected(self, measurement_filters: Callable[[], set[str]]) -> None:
        offline = msgspec.json.encode(Presence("offline", self.instance, str(self.shard)))
        will = self.topics.of("status", self.instance), offline
        pause, last_failure = FIRST_RETRY_SECONDS, ""
        while True:
            try:
                async with self.broker.connect(self._receive, will) as connection:
                    subscribed = measurement_filters()
                    await self._start(connection, subscribed)
                    pause, last_failure = FIRST_RETRY_SECONDS, ""
                    async with asyncio.TaskGroup() as tasks:
                        tasks.create_task(self.outbox.send_for_ever(connection))
                        await self._follow_filters(connection, subscribed, measurement_filters)
            except BrokerError as error:
                if str(error) != last_failure:
                    log.warning("no connection to %s; trying again until there is", error)
                last_failure = str(error)
            finally:
                self.is_connected = False
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)

    async def flush(self) -> None:
        if self.is_connected:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.outbox.emptied(), FLUSH_SECONDS)

    def send_routes(
        self, payloads: Mapping[str, bytes], on_last_sent: Callable[[], None] | None = None
    ) -> None:
        """An empty payload clears the flow's retained route."""
        last = next(reversed(list(payloads)), None)
        for flow, payload in payloads.items():
            on_sent = on_last_sent if flow is last else None
            self.outbox.put(Outgoing(self.topics.of("routes", flow), payload, True, on_sent))

    def send_presence(self) -> None:
        self.send_retained(self.topics.of("status", self.instance), self.presence)

    def send_orders(self, orders: Iterable[Order]) -> None:
        if listed := list(orders):
            self.send_retained(self.topics.of("orders", self.instance), listed)

    def send_retained(self, topic: str, message: object) -> None:
        self.outbox.put(Outgoing(topic, msgspec.json.encode(message)))

    def send_ack(self, command_id: str | None, ok: bool, message: str) -> None:
        ack = msgspec.json.encode(Ack(command_id, self.instance, str(self.shard), ok, message))
        self.outbox.put(Outgoing(self.topics.acks, ack, retain=False), next(self._ack_keys))

    async def _start(self, connection: Connection, measurement_filters: set[str]) -> None:
        topics = self.topics
        await _subscribe(
            connection, [topics.control, topics.every("orders"), topics.every("status")], 1
        )
        if not self.connections:
            await connection.subscribe([topics.every("routes")], qos=0)
        # The broker answers in order, so by this answer the retained messages have come.
        await connection.unsubscribe([topics.every("routes")])
        await _subscribe(connection, measurement_filters, qos=0)
        retained, self._retained_routes = self._retained_routes, []
        await self._on_connect(retained)
        self.is_connected = True
        self.connections += 1
        log.info("connected to %s as %s; ready", self.broker, self.instance)

    async def _follow_filters(
        self, connection: Connection, subscribed: set[str], wanted: Callable[[], set[str]]
    ) -> None:
        while await self.filters_changed.wait():
            self.filters_changed.clear()
            before, subscribed = subscribed, wanted()
            if subscribed - before:
                await _subscribe(connection, subscribed - before, qos=0)
            if before - subscribed:
                await connection.unsubscribe(before - subscribed)

    def _receive(self, topic: str, payload: bytes, retained: bool) -> None:
        if not topic.startswith(self._route_prefix):
            self._on_message(topic, payload, retained)
        elif retained and not self.connections:
            with suppress(ValueError, RecursionError):
                self._retained_routes.append(msgspec.json.decode(payload, type=Route))


async def _subscribe(connection: Connection, filters: Iterable[str], qos: int) -> None:
    for refused in await connection.subscribe(filters, qos):
        log.error("the broker refused the subscription to %s; check its ACL", refused)
