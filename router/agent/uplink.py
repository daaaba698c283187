"""The agent's connection to the broker. Forwarding never waits for it."""

import asyncio
import logging
from collections.abc import Iterable
from itertools import cycle
from typing import Protocol

import msgspec

from router.protocol.agents import AgentReport, PublishedNetwork, Restraint
from router.protocol.measurements import Measurement
from router.protocol.names import instances
from router.protocol.routes import Route
from router.protocol.topics import Topics
from router.runtime.mqtt.broker import Broker
from router.runtime.mqtt.connection import Connection, keep_trying
from router.runtime.mqtt.outbox import Outbox, Outgoing
from router.runtime.tasks import together
from router.runtime.validator import Validator

LONGEST_RETRY_SECONDS = 2.0
SHARDS_NAMED = 4
"""An agent is not told how many there are, and any one will do as a sign of a daemon."""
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
        self._flows: set[str] = set()
        self._topics_changed = asyncio.Event()
        self._daemons: dict[str, bool] = {}
        self._validator = Validator()

    @property
    def has_daemon(self) -> bool:
        return self.is_connected and any(self._daemons.values())

    def follow(self, flows: Iterable[str]) -> None:
        self._flows = set(flows)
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
        await keep_trying(self._converse, LONGEST_RETRY_SECONDS, "forwarding goes on")

    async def _converse(self) -> None:
        gone = msgspec.json.encode(AgentReport(self._node, "offline"))
        will = self._topics.of("agents", self._node), gone
        try:
            async with self._broker.connect(self._receive, will) as connection:
                log.info("connected to %s", self._broker)
                self._outbox, self.is_connected = Outbox(), True
                if self._report:
                    self._outbox.put(self._report)
                await together(self._outbox.send_for_ever(connection), self._listen(connection))
        finally:
            self.is_connected, self._daemons = False, {}
            self._listener.on_contact()

    async def _listen(self, connection: Connection) -> None:
        topics, subscribed = self._topics, set[str]()
        # By name as well, since some brokers send a wildcard nothing that they have retained.
        named = (topics.of("status", each) for each in instances(SHARDS_NAMED))
        statuses = [topics.every("status"), *named]
        lasting = {topics.network, topics.restraints, topics.of("agents", self._node), *statuses}
        while True:
            self._topics_changed.clear()
            wanted = lasting | {topics.of("routes", flow) for flow in self._flows}
            for refused in await connection.subscribe(sorted(wanted - subscribed), qos=1):
                log.error("the broker refused the subscription to %s; check its ACL", refused)
            await connection.unsubscribe(subscribed - wanted)
            subscribed = wanted
            await self._topics_changed.wait()

    def _receive(self, topic: str, payload: bytes, retained: bool) -> None:
        (kind, name), validator, listener = (
            self._topics.parse(topic),
            self._validator,
            self._listener,
        )
        if kind == "network" and (network := validator.network(payload)):
            listener.on_network(network)
        elif kind == "restraints" and (restraints := validator.restraints(payload)) is not None:
            listener.on_restraints(restraints)
        elif kind == "routes" and name in self._flows and (route := validator.route(name, payload)):
            listener.on_route(route, was_retained=retained)
        elif kind == "status" and (presence := validator.presence(name, payload)):
            self._daemons[name] = presence.state == "online"
            listener.on_contact()
        elif kind == "agents" and (report := validator.report(name, payload)):
            is_late_will = report.state == "offline"
            if is_late_will and self._report:
                self._outbox.put(self._report)
