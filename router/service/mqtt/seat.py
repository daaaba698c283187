"""The right to publish for an instance: how a daemon waits for it, takes it, and keeps it.

The seat is a connection under a client id that all the instance's daemons share. MQTT has the
broker close the older of two such connections, so a daemon that was frozen or cut off cannot get
another word in, even one that was already on its way. The election only keeps them from taking the
seat from one another. It runs apart from the measurements, so that no flood can drown it.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from math import inf
from time import monotonic
from typing import Any, Protocol

import msgspec

from router.protocol.control import Presence, Sign, Stance
from router.protocol.names import Shard
from router.protocol.topics import Topics
from router.runtime.mqtt.broker import Broker
from router.runtime.mqtt.connection import Connection
from router.runtime.tasks import together, until_set
from router.runtime.validator import Validator
from router.service.mqtt.election import LEASE_SECONDS, SIGN_SECONDS, VACANT_AFTER_SECONDS, Election
from router.service.mqtt.problems import Problem, Problems

OBJECTION_SECONDS = 0.1
"""A holder answers a claim at once. This is the wait for that, in case its presence was lost."""
CLAIM_RETURNS_SECONDS, SIGN_DEADLINE_SECONDS = 2.0, 10.0
LEAST_SIGN_SECONDS = 0.01

log = logging.getLogger("router.mqtt")


class Candidate(Protocol):
    def is_fit(self) -> bool:
        """Whether its rounds are closing."""

    def sign(self, daemon: str, stance: Stance, seat: str) -> Sign: ...
    def hear_holder(self, sign: Sign, *, is_new: bool) -> None: ...


class Seat:
    def __init__(
        self,
        broker: Broker,
        topics: Topics,
        shard: Shard,
        candidate: Candidate,
        validator: Validator,
        problems: Problems,
    ) -> None:
        self.daemon = secrets.token_hex(8)
        self.is_standby = False
        """It has heard another hold the seat since it last did."""
        self.hears_holder = False
        """And it has done so on this connection."""
        self._broker, self._shard, self._candidate = broker, shard, candidate
        self._validator, self._problems, self._topics = validator, problems, topics
        self._lease = topics.between_daemons(shard.instance, "lease")
        self._status = topics.of("status", shard.instance)
        self._election = Election(self.daemon)
        self._seat_id = secrets.token_hex(8)
        """Handed down in signs. If other clients could work it out, they could unseat a holder."""
        self._is_seated = False
        """It has the seat's connection, though its lease may have run out."""
        self._held_until = -inf
        self._is_first_claim, self._last_holder = False, ""
        self._on_wrong_presence: Callable[[], None] = lambda: None
        self._news, self._echoed = asyncio.Event(), asyncio.Event()
        self._renewed, self._displaced = asyncio.Event(), asyncio.Event()

    @property
    def is_held(self) -> bool:
        return monotonic() < self._held_until

    @property
    def standbys(self) -> int:
        return self._election.standbys(monotonic())

    async def win(self) -> None:
        """Stand by until the seat is this daemon's to take."""
        if self.is_standby:
            self._election.presume_holder(monotonic())
        try:
            async with self._broker.connect(self._receive) as connection:
                await self._listen(connection)
                while not await self._claim(connection):
                    self._news.clear()
                    if self._candidate.is_fit():  # Or a holder might give way to it.
                        await self._give_sign(connection, "standing_by")
                    until_vacant = self._election.vacant_at() - monotonic()
                    wait = until_vacant if 0 < until_vacant < SIGN_SECONDS else SIGN_SECONDS
                    await until_set(self._news, 0 if self._may_claim() else wait)
        finally:
            self.hears_holder = False

    async def hold(
        self,
        work: Callable[[Connection], Coroutine[Any, Any, None]],
        on_wrong_presence: Callable[[], None],
    ) -> None:
        """Work on the seat's connection until the seat is lost, which raises `BrokerError`."""
        shard, self._on_wrong_presence = self._shard, on_wrong_presence
        gone = Presence("offline", shard.instance, str(shard), daemon=self.daemon)
        will = self._status, msgspec.json.encode(gone)
        self._displaced.clear()
        async with self._broker.connect(self._receive, will, self._seat_id) as connection:
            try:
                self._is_seated = True
                await self._listen(connection)
                await self._renew(connection, "holding", retain=True)  # For the seat's id.
                await together(
                    self._keep(connection), self._yield_to_another(connection), work(connection)
                )
            finally:
                self._is_seated, self._held_until = False, -inf
                self._election = Election(self.daemon)

    async def until_held(self) -> None:
        """One that wakes from a freeze waits here, until it knows that the seat is still its."""
        while not self.is_held:
            self._renewed.clear()
            await self._renewed.wait()

    def _may_claim(self) -> bool:
        return monotonic() >= self._election.vacant_at() and self._candidate.is_fit()

    async def _claim(self, connection: Connection) -> bool:
        """It wins if nothing that the broker put before it shows a holder or an earlier claim."""
        if not self._may_claim():
            return False
        claimed_at = monotonic()
        self._echoed.clear()
        await self._give_sign(connection, "claiming")
        is_echoed = await until_set(self._echoed, CLAIM_RETURNS_SECONDS)
        self._problems.note(Problem.NO_LEASE, not is_echoed)
        await asyncio.sleep(OBJECTION_SECONDS)
        is_unopposed = not self._election.has_holder(now := monotonic())
        is_recent = now < claimed_at + VACANT_AFTER_SECONDS
        return (self._is_first_claim or not is_echoed) and is_unopposed and is_recent

    async def _keep(self, connection: Connection) -> None:
        while True:
            await asyncio.sleep(LEAST_SIGN_SECONDS)
            await until_set(self._news, SIGN_SECONDS)
            self._news.clear()
            if not self._candidate.is_fit() and self.standbys:
                raise connection.error("rounds have stopped, so the seat is left to a standby")
            await self._renew(connection, "holding" if self.is_held else "claiming")

    async def _yield_to_another(self, connection: Connection) -> None:
        """For when the other came by another client id, or through another node of a cluster."""
        await self._displaced.wait()
        raise connection.error("another daemon is publishing")

    async def _renew(self, connection: Connection, stance: Stance, *, retain: bool = False) -> None:
        """The broker answers on this connection only while nobody has taken the seat."""
        asked_at = monotonic()
        await self._give_sign(connection, stance, retain=retain)
        if not self._displaced.is_set():
            self._held_until = asked_at + LEASE_SECONDS
            self._renewed.set()

    async def _listen(self, connection: Connection) -> None:
        self._problems.note_refused(await connection.subscribe([self._status, self._lease], qos=1))

    async def _give_sign(
        self, connection: Connection, stance: Stance, *, retain: bool = False
    ) -> None:
        sign = msgspec.json.encode(self._candidate.sign(self.daemon, stance, self._seat_id))
        await connection.publish(self._lease, sign, retain=retain, seconds=SIGN_DEADLINE_SECONDS)

    def _receive(self, topic: str, payload: bytes, retained: bool) -> None:
        instance = self._shard.instance
        if self._topics.parse(topic)[0] == "status":
            self._hear_presence(self._validator.presence(instance, payload))
        elif sign := self._validator.sign(instance, payload):
            if sign.stance == "holding" and not self._is_seated:
                self._seat_id = sign.seat
            if not retained:
                self._hear_sign(sign)

    def _hear_presence(self, presence: Presence | None) -> None:
        if self._is_seated:
            if not (presence and presence.state == "online" and presence.daemon == self.daemon):
                self._on_wrong_presence()
        elif presence:
            self._election.hear_presence(presence, monotonic())
            if presence.state == "offline":
                self._news.set()

    def _hear_sign(self, sign: Sign) -> None:
        if sign.daemon == self.daemon:
            if sign.stance == "claiming":
                self._is_first_claim = monotonic() >= self._election.vacant_at()
                self._echoed.set()
            return
        is_new = not self.hears_holder or sign.daemon != self._last_holder
        if self._election.hear(sign, monotonic()) and self._is_seated:
            self._news.set()
        if sign.stance != "holding":
            return
        if self._is_seated:
            self._held_until = -inf
            self._displaced.set()
            return
        if not self.hears_holder:
            log.info("standby: another daemon publishes as %s", self._shard.instance)
        self.is_standby = self.hears_holder = True
        self._last_holder = sign.daemon
        self._candidate.hear_holder(sign, is_new=is_new)
