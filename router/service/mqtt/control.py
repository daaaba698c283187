"""Messages from operators, agents and other instances. They wait here until the router is free."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from time import time

import msgspec

from router.protocol.control import MAX_COMMAND_BYTES, Command, Sign
from router.runtime.logs import ThrottledLog
from router.runtime.validator import Validator
from router.service.agents.registry import AgentRegistry
from router.service.answers import outcome, refuse_if_idle
from router.service.instruments import Instruments
from router.service.mqtt.clocks import Clocks
from router.service.mqtt.session import Session
from router.service.state.durable import DurableRouter, Payloads
from router.service.turns import Turns

MAX_WAITING = 1000
PAUSE_SECONDS = 0.02

log = logging.getLogger("router.control")


class ControlHandler:
    def __init__(
        self,
        durable: DurableRouter,
        session: Session,
        turns: Turns,
        validator: Validator,
        instruments: Instruments,
        agents: AgentRegistry,
    ) -> None:
        self._durable, self._session, self._turns = durable, session, turns
        self._validator, self._instruments = validator, instruments
        self._agents = agents
        self._clocks = Clocks()
        self._predecessors_flows = b""
        self._commands: asyncio.Queue[bytes] = asyncio.Queue(MAX_WAITING)
        self._orders: dict[str, bytes] = {}
        """The latest message of each instance, which holds all that it knows."""
        self._has_orders = asyncio.Event()
        self._log = ThrottledLog(log)

    def receive(self, kind: str, name: str, payload: bytes, retained: bool) -> bool:
        """False if the topic is not one of these."""
        if (kind, name) == ("control", ""):
            self._queue_command(payload, retained)
        elif kind == "agents":
            self._agents.receive_report(name, payload)
        elif kind == "lease":
            if not retained and (sign := self._validator.sign(name, payload)):
                self.note_clock(name, sign)
        elif kind == "flows":
            if name == self._session.instance:
                self._predecessors_flows = payload
        elif kind == "orders":
            if name in self._orders or len(self._orders) < MAX_WAITING:
                self._orders[name] = payload
                self._has_orders.set()
        else:
            return False
        return True

    def note_clock(self, instance: str, sign: Sign) -> None:
        if sign.daemon != self._session.seat.daemon:
            name = instance if sign.stance == "holding" else sign.daemon
            self._clocks.hear(name, sign.daemon, sign.time - time())

    async def obey_commands(self) -> None:
        while True:
            payload = await self._commands.get()
            if self._session.role == "active":
                await self._obey(payload)
            else:  # The one that is active answers. If there is none, the silence is the truth.
                self._instruments.commands.labels("ignored").inc()
            self._commands.task_done()

    async def follow_orders(self) -> None:
        while await self._has_orders.wait():
            if self._session.role == "starting":  # It is not yet known whose clock they are by.
                await asyncio.sleep(PAUSE_SECONDS)
            else:  # Commands first, or one may be refused as done, because another shard did it.
                await self._commands.join()
                await self.take_up_orders()

    async def take_up_orders(self) -> None:
        """Each ends when its sender meant, by this daemon's clock."""
        messages, self._orders, instance = self._orders, {}, self._session.instance
        leads = {name: self._clocks.lead_seconds(name, instance) for name in messages}
        self._has_orders.clear()

        def adopt() -> tuple[Payloads | None, bool]:
            heard = {
                name: self._validator.orders(name, payload) for name, payload in messages.items()
            }
            orders = [o.ending_earlier(leads[name]) for name in heard for o in heard[name]]
            payloads, known = (
                self._durable.adopt_orders(orders, time()),
                self._durable.router.orders,
            )
            retained = {order.issued for order in heard.get(instance, known)}
            return payloads, any(order.issued not in retained for order in known)

        payloads, is_lacking = await self._turns.run(adopt) if messages else (None, False)
        if payloads is not None or is_lacking:
            self.share_orders()
        if payloads is not None:
            log.info("took up drains or pins that another daemon was given")
            self._session.send_routes(payloads, ahead=True)

    async def clear_predecessors_flows(self) -> None:
        """Those that only the last active daemon had would stay, with nobody to mend them."""
        payload = self._predecessors_flows

        def disown() -> Payloads:
            return self._durable.disown(
                self._validator.flows(self._session.instance, payload), time()
            )

        self._session.send_routes(await self._turns.run(disown))

    def share_flows(self) -> None:
        topic = self._session.topics.between_daemons(self._session.instance, "flows")
        self._session.send_retained(topic, list(self._session.mirror.table))

    def share_orders(self) -> None:
        """Retained orders are how a standby, or a shard that was down, learns of them."""
        self._session.send_orders(self._durable.router.orders)
        self._agents.publish_orders()

    def _queue_command(self, payload: bytes, retained: bool) -> None:
        if not payload:  # Somebody cleared a retained message.
            return
        if retained:
            self._ignore("it is a retained one, and may be of any age")
        elif len(payload) > MAX_COMMAND_BYTES:
            self._ignore(f"it is over {MAX_COMMAND_BYTES:,} bytes")
        elif self._commands.full():
            self._ignore(f"{MAX_WAITING:,} are waiting already")
        else:
            self._commands.put_nowait(payload)

    async def _obey(self, payload: bytes) -> None:
        def obey(command: Command) -> tuple[Payloads, tuple[str, list[str]]]:
            command.check()
            self._durable.show(now := time())
            refuse_if_idle(command, before := self._durable.shown.engine)
            payloads = self._durable.obey(command, now)
            return payloads, outcome(command, before, self._durable.shown.engine)

        try:
            command = msgspec.json.decode(payload, type=Command)
            if command.flow and not self._session.shard.owns(command.flow):
                return
            payloads, (sentence, stranded) = await self._turns.run(partial(obey, command))
        except (ValueError, RecursionError) as error:
            self._instruments.commands.labels("refused").inc()
            self._log.warn("refused", "refused a command: %.300r", str(error))
            self._durable.history.note("command", time(), f"refused a command: {error}", ok=False)
            self._session.send_ack(_id_of(payload), False, str(error))
        else:
            self._instruments.commands.labels("obeyed").inc()
            log.info("obeyed %r", sentence)
            self.share_orders()  # First, so that no standby has the routes without their cause.
            self._session.send_routes(payloads, ahead=True)
            # The answer follows the last of its routes. Only between turns is no batch in hand.
            while await self._turns.run(lambda: self._durable.backlog.is_urgent):
                await asyncio.sleep(PAUSE_SECONDS)
            self._session.send_ack(command.id, True, sentence, stranded)

    def _ignore(self, why: str) -> None:
        self._instruments.commands.labels("ignored").inc()
        self._log.warn("ignored", "ignored a command: %s", why)


class _Identified(msgspec.Struct):
    id: str | None = None


def _id_of(payload: bytes) -> str | None:
    """Even of a command that is malformed in some other way."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(payload, type=_Identified).id
    return None
