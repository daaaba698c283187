"""The daemon: a clock and a broker around the router.

The event loop reads the socket into the inbox. Whenever the router is free, the loop feeds it from
there, so a link that goes down is left at once. Rounds and other long jobs take the router to a
worker thread, which keeps the loop free for the keep-alive.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic, perf_counter, time
from typing import TypeVar

from msgspec.structs import replace

from router.engine.warmup import compile_for_auto, compile_the_rest
from router.errors import InputError
from router.protocol.measurements import MAX_MESSAGE_BYTES, Rejection
from router.protocol.routes import Route
from router.protocol.topics import Topics
from router.service.instruments import Instruments
from router.service.logs import ThrottledLog
from router.service.mqtt.broker import Broker
from router.service.mqtt.control import ControlHandler
from router.service.mqtt.intake import Intake
from router.service.mqtt.queues import Inbox
from router.service.mqtt.session import Session
from router.service.state.durable import DurableRouter, Payloads, RoutingOptions
from router.service.state.store import Store
from router.service.status import Status

SLICE_SECONDS = 0.02
"""The longest that reading the socket and feeding the router keep each other waiting."""
LEAST_ROUND_SECONDS, REST_IN_ROUNDS = 0.03, 3
"""Urgent measurements end a round early, but not within this, or this many times what one takes."""
SHOW_AFTER_SECONDS = 0.003
LEAST_SAVE_PERIOD_SECONDS = 5.0
SAVED_BYTES_PER_SECOND = 100_000
"""Large states are saved less often, so that saving averages no more than this."""
STUCK_AFTER_SECONDS = 120.0

log = logging.getLogger("router")
Result = TypeVar("Result")


class Daemon:
    def __init__(
        self, options: RoutingOptions, broker: Broker, topics: Topics, state_dir: Path
    ) -> None:
        """Raises `InputError` for a bad network file or state folder."""
        self.store = Store(state_dir)
        self.durable = DurableRouter(options, self.store)
        self.instruments = Instruments()
        self.intake = Intake(topics, self.durable.router)
        self.inbox = Inbox()
        self.session = Session(broker, topics, options.shard, self._receive, self._greet)
        self.stopping = asyncio.Event()
        self.reload_wanted = asyncio.Event()
        self._round_is_wanted = asyncio.Event()
        self._control = ControlHandler(self.durable, self.session, self.instruments)
        self._router_lock, self._save_lock = asyncio.Lock(), asyncio.Lock()
        self._last_round = inf
        self._refused_reload = ""
        self._oldest_unrouted: float | None = None
        self._feed_is_due = self._show_is_due = self._is_arriving = self._router_is_away = False
        self._log = ThrottledLog(log)

    def status(self) -> Status:
        """Any thread may ask. It waits for nothing, since it copies only counters."""
        shown, session = self.durable.shown, self.session
        patience = STUCK_AFTER_SECONDS + 2 * shown.whole_network.interval
        return Status(
            *shown,
            shard=session.shard,
            has_started=self._last_round < inf,
            is_alive=monotonic() - self._last_round < patience,
            is_ready=session.is_connected,
            last_round_at=time() - (monotonic() - self._last_round)
            if self._last_round < inf
            else None,
            is_connected=session.is_connected,
            connections=session.connections,
            role="active" if session.is_connected else "starting",
            standbys=0,
            takeovers=0,
            routes_corrected=0,
            broker_problems=(),
            refused_reload=self._refused_reload,
            refused={},
            queued={"in": len(self.inbox), "out": len(session.outbox)},
            accepted=self.intake.accepted,
            rejected=dict(self.intake.rejected),
            unknown=self.intake.unknown.copy(),
            storage=self.store.storage,
            network_version=self._control.network_version,
            agent_reports=self._control.agent_reports.copy(),
        )

    async def run(self) -> None:
        """Route until `stopping` is set."""
        self._loop = asyncio.get_running_loop()
        try:
            async with asyncio.TaskGroup() as tasks:
                work = tasks.create_task(self._work())
                await self.stopping.wait()
                await self.session.flush()
                work.cancel()
            if self._last_round < inf:
                await self._save()
        finally:
            self.store.close()
        log.info("stopped")

    async def _with_router(self, job: Callable[[], Result]) -> Result:
        """Run a job in a worker thread that has the router to itself."""
        async with self._router_lock:
            # Whatever has come is dealt with first, so that a queue of jobs cannot starve it.
            self._take_in(self.durable.whole_network.interval / 4)
            self._router_is_away = True
            try:
                return await _in_thread_to_the_end(job)
            finally:
                self._router_is_away = False
                self._feed_soon()

    async def _work(self) -> None:
        log.info("loading kernels; the first start compiles them, which takes up to a minute")
        await _in_abandonable_thread(compile_for_auto)
        if self.durable.shown.engine.played.weights:  # Some flows have learners of their own.
            await _in_abandonable_thread(compile_the_rest)
        await self._with_router(lambda: self.durable.resume(time()))
        self._last_round = monotonic()
        self._describe_network()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.session.stay_connected(self._topic_filters))
            tasks.create_task(self._close_rounds())
            tasks.create_task(_in_abandonable_thread(compile_the_rest))
            tasks.create_task(self._save_learning())
            tasks.create_task(self._reload_on_request())

    def _topic_filters(self) -> set[str]:
        return self.intake.topic_filters() | self._control.agent_filters()

    def _receive(self, topic: str, payload: bytes, retained: bool) -> None:
        if topic.startswith(self._control.topic_prefixes):
            self._control.receive(topic, payload, retained)
        elif retained:
            self.intake.reject(Rejection.RETAINED, topic, "a retained one may be of any age")
        elif len(payload) > MAX_MESSAGE_BYTES:
            self.intake.reject(Rejection.TOO_LARGE, topic, f"over {MAX_MESSAGE_BYTES:,} bytes")
        elif dropped := self.inbox.put(topic, payload, time()):
            self.intake.reject(Rejection.OVERFLOW, topic, "the oldest were dropped", dropped)
        elif self.session.topics.is_urgent(topic):
            self._round_is_wanted.set()
        self._is_arriving = True
        self._feed_soon()

    def _feed_soon(self) -> None:
        if not self._feed_is_due:
            self._feed_is_due = True
            self._loop.call_soon(self._feed, perf_counter() + SLICE_SECONDS)

    def _feed(self, at_the_latest: float) -> None:
        # Reading comes first while messages keep coming. A flood then overflows the inbox, which
        # drops the oldest, and not the broker's queue, which drops the newest.
        if self._is_arriving and perf_counter() < at_the_latest:
            self._is_arriving = False
            self._loop.call_soon(self._feed, at_the_latest)
            return
        self._feed_is_due = False
        if not self._router_is_away:
            self._take_in(SLICE_SECONDS)
            if self.inbox or self._control.waiting:
                self._feed_soon()

    def _take_in(self, seconds: float) -> None:
        self._control.serve(until=perf_counter() + seconds)
        until, received = perf_counter() + seconds, None
        while self.inbox and perf_counter() < until:
            topic, payload, received = self.inbox.take()
            self._oldest_unrouted = self._oldest_unrouted or received
            self.intake.take(topic, payload, received)
        if self.durable.router.has_failures:
            self._publish(self.durable.react(time()), received)
            self._show_soon()

    def _show_soon(self) -> None:
        """After the routes have gone out, and once for a burst of failures."""

        def show() -> None:
            self._show_is_due = False
            if self._router_is_away:
                self._show_soon()
            else:
                self.durable.show(time())

        if not self._show_is_due:
            self._show_is_due = True
            self._loop.call_later(SHOW_AFTER_SECONDS, show)

    def _publish(self, payloads: Payloads, measured_at: float | None) -> None:
        """Queue routes, and time them from the arrival of what caused them to the broker's ack."""
        queued_at = time()

        def on_last_sent() -> None:
            self.instruments.phase_seconds.labels("publishing").observe(time() - queued_at)
            if measured_at:
                self.instruments.latency_seconds.observe(time() - measured_at)

        self.session.send_routes(payloads, on_last_sent)

    async def _close_rounds(self) -> None:
        took = 0.0
        while True:
            # Rounds end on multiples of the interval, so that shards see the same rounds.
            interval = self.durable.whole_network.interval
            with suppress(TimeoutError):
                async with asyncio.timeout(interval * 1.01 - (time() + interval / 100) % interval):
                    await asyncio.sleep(max(LEAST_ROUND_SECONDS, REST_IN_ROUNDS * took))
                    await self._round_is_wanted.wait()
            self._round_is_wanted.clear()
            started = perf_counter()
            await self._close_round()
            took = perf_counter() - started
            self.instruments.phase_seconds.labels("round").observe(took)
            self.instruments.rounds.inc()
            self._last_round = monotonic()
            if took > interval:
                self.instruments.overruns.inc()
                self._log.warn("overrun", "a round took %.3g s, of a %g s interval", took, interval)
            self._update_presence()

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

    async def _close_round(self) -> None:
        def close() -> tuple[Payloads, dict[str, float]]:
            return self.durable.close_round(time()), self.durable.stopwatch.take()

        payloads, phases = await self._with_router(close)
        self._publish(payloads, self._oldest_unrouted)
        self._oldest_unrouted = None
        for phase, seconds in phases.items():
            self.instruments.phase_seconds.labels(phase).observe(seconds)

    async def _greet(self, retained: list[Route]) -> None:
        """Catch up with what the broker holds, then send it everything."""
        payloads = await self._with_router(lambda: self.durable.all_routes(time(), retained))
        self.session.send_routes(payloads)
        self._control.share_network()
        self._control.share_orders()
        self._control.clear_removed_routes()
        self._update_presence()
        self.session.send_presence()

    async def _save_learning(self) -> None:
        period, saved_as_of = LEAST_SAVE_PERIOD_SECONDS, None
        while True:
            await asyncio.sleep(period)
            if self.durable.router.heard_at != saved_as_of or self.store.failing:
                saved_as_of = self.durable.router.heard_at
                period = max(LEAST_SAVE_PERIOD_SECONDS, await self._save() / SAVED_BYTES_PER_SECOND)

    async def _save(self) -> int:
        async with self._save_lock:
            learned = await self._with_router(self.durable.router.save)
            return await _in_thread_to_the_end(lambda: self.store.write_learned(learned))

    async def _reload_on_request(self) -> None:
        def reload() -> Payloads:
            payloads = self.durable.reload(time())
            self.intake.forget_old_network()
            return payloads

        while await self.reload_wanted.wait():
            self.reload_wanted.clear()
            try:
                self.session.send_routes(await self._with_router(reload))
            except InputError as error:
                log.error("reload refused, and the old network runs on: %s", error)
                self.instruments.note_reload(succeeded=False)
                self._refused_reload = str(error)
                continue
            self._refused_reload = ""
            self._control.clear_removed_routes()
            self._control.share_network()
            self._control.share_orders()
            self._round_is_wanted.set()  # The old interval may have been far longer.
            self.session.filters_changed.set()
            self.instruments.note_reload(succeeded=True)
            log.info("reloaded")
            self._describe_network()
            await self._save()  # Or a crash would bring back what the reload made it forget.

    def _describe_network(self) -> None:
        network = self.durable.router.network
        counts = len(network.flows), len(network.links), network.interval
        log.info("routing %d flows over %d links, in rounds of %g s", *counts)


async def _in_thread_to_the_end(job: Callable[[], Result]) -> Result:
    """A thread cannot be cancelled, so a caller that is must still wait for it."""
    running = asyncio.get_running_loop().run_in_executor(None, job)
    try:
        return await asyncio.shield(running)
    finally:
        if not running.done():
            await asyncio.wait([running])


async def _in_abandonable_thread(job: Callable[[], None]) -> None:
    """Unlike `asyncio.to_thread`, this does not keep the process from exiting."""
    outcome: Future[None] = Future()

    def run() -> None:
        outcome.set_running_or_notify_cancel()
        try:
            job()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    await asyncio.wrap_future(outcome)
