"""Messages from operators, agents and other instances. They wait here until the router is free."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter, time

import msgspec

from router.protocol.agents import MAX_REPORT_BYTES, AgentReport, PublishedNetwork
from router.protocol.control import MAX_COMMAND_BYTES, Command, Order, Presence
from router.service.agents import Reported, restraints_of
from router.service.instruments import Instruments
from router.service.logs import ThrottledLog
from router.service.mqtt.session import Session
from router.service.state.durable import DurableRouter

MAX_WAITING = 1000

log = logging.getLogger("router.control")


class ControlHandler:
    def __init__(self, durable: DurableRouter, session: Session, instruments: Instruments) -> None:
        self._durable, self._session, self._instruments = durable, session, instruments
        topics = session.topics
        self._control, self._orders = topics.control, topics.of("orders", "")
        self._agents = topics.of("agents", "")
        self.topic_prefixes = self._control, self._orders, self._agents, topics.of("status", "")
        self.agent_reports: dict[str, Reported] = {}
        self.network_version = ""
        self.waiting: deque[Callable[[], None]] = deque()
        self._log = ThrottledLog(log)

    def receive(self, topic: str, payload: bytes, retained: bool) -> None:
        if not payload:  # Somebody cleared a retained message.
            return
        if topic.startswith(self._agents):
            self._note_agent(topic, payload)
        elif topic.startswith(self._orders):
            self.waiting.append(partial(self._adopt_orders, payload))
        elif topic != self._control:
            self.waiting.append(partial(self._note_presence, payload, retained))
        elif retained:
            self._ignore("it is a retained one, and may be of any age")
        elif len(payload) > MAX_COMMAND_BYTES:
            self._ignore(f"it is over {MAX_COMMAND_BYTES:,} bytes")
        elif len(self.waiting) >= MAX_WAITING:
            self._ignore(f"{MAX_WAITING:,} are waiting already")
        else:
            self.waiting.append(partial(self._obey, payload))

    def serve(self, until: float) -> None:
        while self.waiting and perf_counter() < until:
            self.waiting.popleft()()

    def share_orders(self) -> None:
        """Retained orders are how a shard that was down learns what it missed."""
        self._session.send_orders(self._durable.router.orders)
        if self._durable.whole_network.agent_nodes:
            restraints = restraints_of(self._durable.shown.engine)
            self._session.send_retained(self._session.topics.restraints, restraints)

    def share_network(self) -> None:
        """For the agents, if it has any."""
        network = self._durable.whole_network
        self.agent_reports = {
            k: v for k, v in self.agent_reports.items() if k in network.agent_nodes
        }
        if network.agent_nodes:
            published = PublishedNetwork.of(network.description)
            self.network_version = published.version
            self._session.send_retained(self._session.topics.network, published)

    def agent_filters(self) -> set[str]:
        has_agents = self._durable.whole_network.agent_nodes
        return {self._session.topics.every("agents")} if has_agents else set()

    def clear_removed_routes(self) -> None:
        for flow in self._durable.removed:
            forget = partial(self._durable.forget_route, flow)
            self._session.send_routes({flow: b""}, partial(self.waiting.append, forget))

    def _obey(self, payload: bytes) -> None:
        command = None
        try:
            command = msgspec.json.decode(payload, type=Command)
            if command.flow and not self._session.shard.owns(command.flow):
                return
            self._session.send_routes(self._durable.obey(command, time()))
        except (ValueError, RecursionError) as error:
            self._instruments.commands.labels("refused").inc()
            self._log.warn("refused", "refused a command: %.300r", str(error))
            self._session.send_ack(command.id if command else None, False, str(error))
        else:
            self._instruments.commands.labels("obeyed").inc()
            log.info("obeyed %r", str(command))
            self.share_orders()
            self._session.send_ack(command.id, True, str(command))

    def _note_agent(self, topic: str, payload: bytes) -> None:
        with suppress(ValueError, RecursionError):
            report = msgspec.json.decode(payload[:MAX_REPORT_BYTES], type=AgentReport)
            is_its_own = topic == self._session.topics.of("agents", report.node)
            network = self._durable.whole_network
            if is_its_own and (node := network.node(report.node)):
                self.agent_reports[node] = Reported(report, time())

    def _ignore(self, why: str) -> None:
        self._instruments.commands.labels("ignored").inc()
        self._log.warn("ignored", "ignored a command: %s", why)

    def _adopt_orders(self, payload: bytes) -> None:
        with suppress(ValueError, RecursionError):
            orders = msgspec.json.decode(payload, type=list[Order])
            if (payloads := self._durable.adopt_orders(orders, time())) is not None:
                log.info("took up drains or pins that another instance was given")
                self._session.send_routes(payloads)
                self.share_orders()

    def _note_presence(self, payload: bytes, retained: bool) -> None:
        session = self._session
        with suppress(ValueError, RecursionError):
            other = msgspec.json.decode(payload, type=Presence)
            if other.state == "online" or retained:
                return
            if other.instance == session.instance:
                session.send_presence()  # It is the late will of an earlier connection.
            if other.shard.partition("/")[2] != str(session.shard.total):
                # Under the old number of shards, it may have had the last word on our flows.
                session.send_routes(self._durable.all_routes(time(), renew=True))
