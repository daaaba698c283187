"""The agent's connection to the broker. Forwarding never waits for it."""

import asyncio
import logging
import random
from collections.abc import Iterable
from itertools import cycle
from typing import Protocol

import msgspec

from router.protocol.agents import AgentReport, PublishedNetwork, Restraint
from router.protocol.control import Presence
from router.protocol.measurements import Measurement
from router.protocol.routes import Route
from router.protocol.topics import Topics
from router.service.logs import ThrottledLog
from router.service.mqtt.broker import Broker, BrokerError, Connection
from router.service.mqtt.queues import Outbox, Outgoing

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.1, 2.0
BATCHES_KEPT = 50

log = logging.getLogger("router.mqtt")


class Listener(Protocol):
    def on_network(self, network: PublishedNetwork) -> None: ...
    def on_restraints(self, restraints: list[Restraint]) -> None: ...
    def on_route(self, route: Route, *, was_retained: bool) -> None: ...
    def on_contact(self) -> None:
        """The broker or a daemon has come or gone."""


class Uplink:
    def __init__(self, broker: Broker, topics: Topics, node: str, listener: Listener) -> None:
        self.is_connected = False
        self._broker, self._topics, self._node, self._listener = broker, topics, node, listener
        self._outbox, self._batch_keys = Outbox(), cycle(range(BATCHES_KEPT))
        self._report: Outgoing | None = None
        self._route_topics: dict[str, str] = {}
        self._topics_changed = asyncio.Event()
        self._daemons: dict[str, bool] = {}
        self._log = ThrottledLog(log)

    @property
    def has_daemon(self) -> bool:
        return self.is_connected and any(self._daemons.values())

    def follow(self, flows: Iterable[str]) -> None:
        self._route_topics = {self._topics.of("routes", flow): flow for flow in flows}
        self._topics_changed.set()

    def send_measurements(self, batch: list[Measurement], *, is_urgent: bool) -> None:
        """With no broker they are dropped, since they would be stale by the time it is back."""
        if self.is_connected:
            topic = self._topics.measurements_of(self._node, is_urgent=is_urgent)
            self._outbox.put(
                Outgoing(topic, msgspec.json.encode(batch), False), next(self._batch_keys)
            )

    def send_report(self, report: AgentReport) -> None:
        message = Outgoing(self._topics.of("agents", self._node), msgspec.json.encode(report))
        if message != self._report:
            self._report = message
            self._outbox.put(message)

    async def stay_connected(self) -> None:
        will = (
            self._topics.of("agents", self._node),
            msgspec.json.encode(AgentReport(self._node, "offline")),
        )
        pause, last_failure = FIRST_RETRY_SECONDS, ""
        while True:
            try:
                async with self._broker.connect(self._receive, will) as connection:
                    log.info("connected to %s", self._broker)
                    pause, last_failure = FIRST_RETRY_SECONDS, ""
                    await self._converse(connection)
            except BrokerError as error:
                if str(error) != last_failure:
                    log.warning("no connection to %s; forwarding goes on", error)
                last_failure = str(error)
            finally:
                self.is_connected, self._daemons = False, {}
                self._listener.on_contact()
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)

    async def _converse(self, connection: Connection) -> None:
        topics, subscribed = self._topics, set[str]()
        self._outbox, self.is_connected = Outbox(), True
        if self._report:
            self._outbox.put(self._report)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._outbox.send_for_ever(connection))
            while True:
                self._topics_changed.clear()
                own_report = topics.of("agents", self._node)
                wanted = {
                    topics.network,
                    topics.restraints,
                    topics.every("status"),
                    own_report,
                    *self._route_topics,
                }
                if wanted - subscribed:
                    for refused in await connection.subscribe(sorted(wanted - subscribed), qos=1):
                        log.error(
                            "the broker refused the subscription to %s; check its ACL", refused
                        )
                if subscribed - wanted:
                    await connection.unsubscribe(subscribed - wanted)
                subscribed = wanted
                await self._topics_changed.wait()

    def _receive(self, topic: str, payload: bytes, retained: bool) -> None:
        topics, listener, decode = self._topics, self._listener, msgspec.json.decode
        if not payload:  # Somebody cleared a retained message.
            return
        try:
            if topic == topics.network:
                listener.on_network(decode(payload, type=PublishedNetwork))
            elif topic == topics.restraints:
                listener.on_restraints(decode(payload, type=list[Restraint]))
            elif topic in self._route_topics:
                if (route := decode(payload, type=Route)).flow == self._route_topics[topic]:
                    listener.on_route(route, was_retained=retained)
            elif topic.startswith(topics.of("status", "")):
                self._daemons[topic] = decode(payload, type=Presence).state == "online"
                listener.on_contact()
            elif topic == topics.of("agents", self._node):
                is_late_will = decode(payload, type=AgentReport).state == "offline"
                if is_late_will and self._report:
                    self._outbox.put(self._report)
        except (ValueError, RecursionError) as error:
            self._log.warn(topic, "ignored a message on %.100r: %.300s", topic, error)
