"""One life of the daemon's two connections: it catches up, listens, and once elected, publishes."""

import asyncio
import logging
from typing import Protocol

from router.runtime.mqtt.broker import Broker
from router.runtime.mqtt.connection import Connection, keep_trying
from router.runtime.mqtt.outbox import Outbox
from router.runtime.tasks import to_the_end, together
from router.runtime.validator import Validator
from router.service.mqtt.problems import Problem, Problems
from router.service.mqtt.subscriptions import MessageHandler, Subscriptions
from router.service.publishing.publisher import Publisher
from router.service.standby.lease import Lease, LeaseHandler
from router.service.standby.role import RoleEvent, RoleMachine

LONGEST_RETRY_SECONDS = 5.0
ROUTES_RETURN_SECONDS = 5.0

log = logging.getLogger("router.mqtt")


class SessionHandler(LeaseHandler, MessageHandler, Protocol):
    async def take_over(self) -> None:
        """Adopt what the broker holds, become active, and publish all there is to say."""


class Session:
    def __init__(
        self,
        broker: Broker,
        machine: RoleMachine,
        publisher: Publisher,
        handler: SessionHandler,
        validator: Validator,
    ) -> None:
        self.broker = broker
        self.problems = Problems(publisher.topics.prefix)
        self.lease = Lease(broker, machine, publisher, handler, validator, self.problems)
        self.subscriptions = Subscriptions(machine, publisher, handler, self.problems)
        self.connections = 0
        self._machine, self._publisher, self._handler = machine, publisher, handler

    async def stay_connected(self) -> None:
        await keep_trying(self._run, LONGEST_RETRY_SECONDS, "trying again until there is")

    async def _run(self) -> None:
        """Either connection's end is the end of both."""
        async with self.broker.connect(self.subscriptions.receive) as connection:
            self.problems.forget()
            await self.subscriptions.catch_up(connection)
            self._machine.handle(RoleEvent.CONNECTED)
            self.connections += 1
            log.info("connected to %s as %s", self.broker, self._publisher.shard.instance)
            try:
                await together(
                    self.subscriptions.keep_up(connection),
                    self.subscriptions.fail_when_silent(connection),
                    self._publisher.standby_outbox.send_for_ever(connection),
                    self._publish_once_elected(connection),
                )
            finally:
                self._machine.handle(RoleEvent.DISCONNECTED)
                self._publisher.outbox = Outbox()

    async def _publish_once_elected(self, subscribed: Connection) -> None:
        async def publish(connection: Connection) -> None:
            await self.subscriptions.drain(subscribed)
            await to_the_end(self._handler.take_over())
            sending = self._publisher.outbox.send_for_ever(connection, self.lease.until_held)
            await together(sending, self._expect_echoes())

        await self.lease.until_elected()
        await self.lease.hold(publish)

    async def _expect_echoes(self) -> None:
        """A publish that an ACL refuses looks like a success, but it never comes back."""
        routes = self._publisher.routes
        count_before = routes.live_messages
        while True:
            was_awaited = routes.awaits_echoes
            await asyncio.sleep(ROUTES_RETURN_SECONDS)
            has_none_come = routes.live_messages == count_before
            self.problems.note(Problem.NO_ROUTES, was_awaited and has_none_come)
