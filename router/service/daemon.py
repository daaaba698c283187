"""The daemon: a clock and a broker around the router.

It closes rounds, saves and reloads alike whether it is active or a standby. The session drops what
a standby would have said, and the reconciler puts it back on the active daemon's routes.
"""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic, perf_counter, time

from msgspec.structs import replace

from router.engine.router import Router
from router.engine.warmup import warm_up
from router.errors import InputError
from router.network import Network
from router.protocol.control import Sign, Stance
from router.protocol.measurements import LEAST_ROUND_SECONDS
from router.protocol.topics import Topics
from router.ranges import BadStateError
from router.runtime.logs import ThrottledLog
from router.runtime.mqtt.broker import Broker
from router.runtime.tasks import (
    in_abandonable_thread,
    in_thread_to_the_end,
    together,
    until_set,
)
from router.runtime.validator import Validator
from router.service.agents.registry import AgentRegistry
from router.service.feeder import Feeder
from router.service.instruments import Instruments
from router.service.mqtt.control import ControlHandler
from router.service.mqtt.problems import Problem
from router.service.mqtt.session import Session
from router.service.reconciler import Reconciler
from router.service.state.durable import DurableRouter, Payloads, RoutingOptions
from router.service.state.store import Store
from router.service.status import Status

REST_IN_ROUNDS = 3
"""Urgent measurements end a round early, but not within this many times what one takes."""
LEAST_SAVE_PERIOD_SECONDS = 5.0
SAVED_BYTES_PER_SECOND = 100_000
"""Large states are saved less often, so that saving averages no more than this."""
UNREADY_AFTER_SECONDS, STUCK_AFTER_SECONDS = 20.0, 120.0
"""How overdue a round may be."""

log = logging.getLogger("router")


class Daemon:
    def __init__(
        self, options: RoutingOptions, broker: Broker, topics: Topics, state_dir: Path
    ) -> None:
        """Raises `InputError` for a bad network file or state folder."""
        self.store, self._validator = Store(state_dir), Validator()
        self.durable = durable = DurableRouter(options, self.store, self._validator)
        self.instruments = Instruments()
        self.session = session = Session(broker, topics, options.shard, self, self._validator)
        self.stopping, self.reload_wanted = asyncio.Event(), asyncio.Event()
        self._feeder = Feeder(durable, topics, self._publish)
        self._turns = turns = self._feeder.turns
        self._agents = AgentRegistry(durable, session, self._validator)
        self._control = ControlHandler(
            durable, session, turns, self._validator, self.instruments, self._agents
        )
        self._reconciler = Reconciler(durable, session, turns, self._validator)
        self._round_is_wanted, self._engine_is_usable = asyncio.Event(), asyncio.Event()
        self._save_lock = asyncio.Lock()
        self._last_round = inf
        self._last_round_at: float | None = None
        self._takeovers, self._refused_reload = 0, ""
        self._log = ThrottledLog(log)

    def status(self) -> Status:
        """Any thread may ask. It waits for nothing, since it copies only counters."""
        session, intake = self.session, self._feeder.intake
        return Status(
            *self.durable.shown,
            prefix=session.topics.prefix,
            shard=session.shard,
            has_started=self._last_round < inf,
            is_alive=self._overdue_seconds() < STUCK_AFTER_SECONDS,
            is_ready=self.is_fit() and session.role != "starting",
            last_round_at=self._last_round_at,
            is_connected=session.is_connected,
            connections=session.connections,
            role=session.role,
            standbys=session.seat.standbys,
            takeovers=self._takeovers,
            routes_corrected=self._reconciler.routes_corrected,
            broker_problems=session.problems.sentences,
            refused_reload=self._refused_reload,
            refused=self._validator.refused.copy(),
            queued={
                "in": len(self._feeder.inbox),
                "out": len(session.outbox) + len(self.durable.backlog),
            },
            accepted=intake.accepted,
            rejected=dict(intake.rejected),
            unknown=intake.unknown.copy(),
            storage=self.store.storage,
            history=self.durable.history,
            network_version=self._agents.network_version,
            agent_reports=self._agents.reports.copy(),
        )

    async def run(self) -> None:
        """Route until `stopping` is set."""

        async def until_stopped() -> None:
            await self.stopping.wait()
            await self.session.flush()

        try:
            await together(self._work(), until_stopped())
            if self._last_round < inf:
                await self._save()
                self.durable.history.note("stop", time(), "stopped")
        finally:
            self.durable.history.close()
            self.store.close()
        log.info("stopped")

    # What the session asks of its host

    def topic_filters(self) -> set[str]:
        return self._feeder.intake.topic_filters() | self._agents.topic_filters()

    def retained_topics(self) -> list[str]:
        return self._agents.retained_topics()

    def receive(self, kind: str, name: str, topic: str, payload: bytes, retained: bool) -> None:
        if self._control.receive(kind, name, payload, retained):
            return
        if self._feeder.receive(topic, payload, retained) and self.session.topics.is_urgent(topic):
            self._round_is_wanted.set()

    def is_outdated(self, flow: str) -> bool:
        return self.durable.backlog.has_urgent(flow)

    def is_fit(self) -> bool:
        return max(self._overdue_seconds(), self._turns.away_seconds) < UNREADY_AFTER_SECONDS

    def sign(self, daemon: str, stance: Stance, seat: str) -> Sign:
        durable, now = self.durable, time()
        return Sign(daemon, stance, seat, now, durable.least_revision(now), durable.fingerprint)

    def hear_holder(self, sign: Sign, *, is_new: bool) -> None:
        if not self.durable.is_following:
            self.durable.is_following = True
            self.durable.history.note("standby", time(), "stands by, for another daemon is active")
        if is_new:
            self.session.offer_orders(self.durable.router.orders)
        self.durable.keep_revisions_above(sign.revision, time())
        self._control.note_clock(self.session.instance, sign)
        self.session.problems.note(Problem.OTHER_NETWORK, sign.network != self.durable.fingerprint)

    async def take_over(self, *, was_standby: bool) -> None:
        await self._control.take_up_orders()
        await self._reconciler.take_over(was_standby=was_standby)
        if was_standby:
            await self._control.clear_predecessors_flows()
        self._control.share_flows()
        self._agents.publish_network()
        self._control.share_orders()
        self._update_presence()
        self.session.send_presence()
        self._takeovers += was_standby
        what = "took over from the active daemon" if was_standby else "ready"
        log.info("%s; publishing as %s", what, self.session.instance)

    # Its own work

    async def _work(self) -> None:
        log.info("loading kernels; the first start compiles them, which takes up to a minute")
        await together(self._warm_up(), self._route())

    async def _warm_up(self) -> None:
        engine, loop = self.durable.shown.engine, asyncio.get_running_loop()

        def on_usable() -> None:
            with suppress(RuntimeError):  # The loop has closed, since the daemon was stopped.
                loop.call_soon_threadsafe(self._engine_is_usable.set)

        await in_abandonable_thread(lambda: warm_up(engine, on_usable))
        await asyncio.Event().wait()  # The end of any job is the end of all.

    async def _route(self) -> None:
        await self._engine_is_usable.wait()
        self._reconciler.start(*await self._turns.run(lambda: self.durable.resume(time())))
        self._last_round = monotonic()
        self._agents.publish_network()
        self._describe_network()
        await together(
            self.session.stay_connected(),
            self._feeder.react_to_failures(),
            self._feeder.catch_up(lambda: len(self.session.outbox)),
            self._control.obey_commands(),
            self._control.follow_orders(),
            self._reconciler.keep_agreed(),
            self._close_rounds(),
            self._save_learning(),
            self._reload_on_request(),
        )

    def _overdue_seconds(self) -> float:
        return monotonic() - self._last_round - self.durable.whole_network.interval

    def _publish(self, payloads: Payloads, measured_at: float | None, ahead: bool) -> None:
        """Queue routes, and time them from the arrival of what caused them to the broker's ack."""
        queued_at = time()

        def on_last_sent() -> None:
            self.instruments.phase_seconds.labels("publishing").observe(time() - queued_at)
            if measured_at:
                self.instruments.latency_seconds.observe(time() - measured_at)

        self.session.send_routes(payloads, on_last_sent, ahead=ahead)

    async def _close_rounds(self) -> None:
        took = 0.0
        while True:
            # Rounds end on multiples of the interval, so that shards see the same rounds.
            interval = self.durable.whole_network.interval
            wait = interval * 1.01 - (time() + interval / 100) % interval
            rest = min(wait, max(LEAST_ROUND_SECONDS, REST_IN_ROUNDS * took))
            due_at = monotonic() + wait
            await asyncio.sleep(rest)
            await until_set(self._round_is_wanted, due_at - monotonic())
            self._round_is_wanted.clear()
            started = perf_counter()
            await self._close_round()
            took = perf_counter() - started
            self.instruments.phase_seconds.labels("round").observe(took)
            self.instruments.rounds.inc()
            self._last_round, self._last_round_at = monotonic(), time()
            if took > interval:
                self.instruments.overruns.inc()
                self._log.warn("overrun", "a round took %.3g s, of a %g s interval", took, interval)
            self._update_presence()

    async def _close_round(self) -> None:
        def close() -> tuple[bool, Payloads, dict[str, float]]:
            durable, has_failures = self.durable, self.durable.router.has_failures
            payloads = durable.close_round(time(), len(self.session.outbox))
            return has_failures, payloads, durable.stopwatch.take()

        has_failures, payloads, phases = await self._turns.run(close)
        self._publish(payloads, self._feeder.take_oldest_unrouted(), has_failures)
        self._reconciler.after_round()
        for phase, seconds in phases.items():
            self.instruments.phase_seconds.labels(phase).observe(seconds)

    def _update_presence(self) -> None:
        engine, before = self.durable.shown.engine, self.session.presence
        self.session.presence = replace(
            before, blind=engine.is_blind, flows=len(engine.network.flows)
        )
        if self.session.presence != before:
            self.session.send_presence()
        if engine.is_blind > before.blind:
            log.warning("blind: the probes are not getting through, so routes are held as they are")
        elif engine.is_blind < before.blind:
            log.info("measurements are coming in")

    async def _save_learning(self) -> None:
        period, saved_as_of = LEAST_SAVE_PERIOD_SECONDS, None
        while True:
            await asyncio.sleep(period)
            if self.durable.router.heard_at != saved_as_of or self.store.failing:
                saved_as_of = self.durable.router.heard_at
                period = max(LEAST_SAVE_PERIOD_SECONDS, await self._save() / SAVED_BYTES_PER_SECOND)

    async def _save(self) -> int:
        async with self._save_lock:
            learned = await self._turns.run(self.durable.save)
            return await in_thread_to_the_end(lambda: self.store.write_learned(learned))

    async def _reload_on_request(self) -> None:
        def reload(network: Network, successor: Router) -> Payloads:
            payloads = self.durable.reload(network, successor, time())
            self._feeder.intake.forget_old_network()
            return payloads

        while await self.reload_wanted.wait():
            self.reload_wanted.clear()
            try:
                prepared = await in_abandonable_thread(self.durable.prepare_reload)
                payloads = await self._turns.run(partial(reload, *prepared))
            except (InputError, BadStateError) as error:
                log.error("reload refused, and the old network runs on: %s", error)
                self._refused_reload = str(error)
                self.durable.history.note("reload", time(), f"refused a reload: {error}", ok=False)
                self.instruments.note_reload(succeeded=False)
                continue
            self._refused_reload, self._last_round = "", monotonic()
            self._agents.publish_network()
            self._control.share_orders()
            self.session.mirror.keep_only([*self.durable.router.routes, *self.durable.removed])
            self.session.send_routes(payloads)
            self._control.share_flows()
            self._round_is_wanted.set()  # The old interval may have been far longer.
            self.session.listener.reloaded.set()
            self.instruments.note_reload(succeeded=True)
            log.info("reloaded")
            self._describe_network()
            await self._save()  # Or a crash would bring back what the reload made it forget.

    def _describe_network(self) -> None:
        network = self.durable.router.network
        counts = len(network.flows), len(network.links), network.interval
        log.info("routing %d flows over %d links, in rounds of %g s", *counts)
