"""Making the table and the broker agree. The active daemon's table wins, and a standby's yields."""

import asyncio
import logging
from collections.abc import Mapping
from time import time

import msgspec

from router.protocol.routes import Route
from router.service.door import Door
from router.service.logs import ThrottledLog
from router.service.mqtt.mirror import NOTHING
from router.service.mqtt.session import Session
from router.service.state.durable import DurableRouter, Payloads
from router.service.turns import Turns

FOLLOW_AFTER_SECONDS = 0.1
"""A standby mostly moves when the active daemon does. This lets the active one's word come."""
CORRECTION_REST_SECONDS = 1.0
"""So that a quarrel with another publisher stays slow."""


class Reconciler:
    def __init__(self, durable: DurableRouter, session: Session, turns: Turns, door: Door) -> None:
        self.routes_corrected = 0
        self._durable, self._session, self._turns, self._door = durable, session, turns, door
        self._mirror = session.mirror
        self._least_news: dict[str, int] = {}
        """The revision from which a retained route is news, where the table's does not tell."""
        self._own_way: set[str] = set()
        """The flows that a standby could not put on the active daemon's route."""
        self._log = ThrottledLog(logging.getLogger("router"))

    def start(self, table: Payloads, stored_revisions: Mapping[str, int]) -> None:
        self._session.send_routes(table)
        self._least_news = {flow: stored_revisions.get(flow, 0) + 1 for flow in table}

    async def keep_agreed(self) -> None:
        while await self._mirror.differs.wait():
            if self._session.is_publishing:
                await self._correct()
                continue
            await asyncio.sleep(FOLLOW_AFTER_SECONDS)
            if self._session.seat.is_following:
                await self._follow()

    def after_round(self) -> None:
        self._mirror.suspect(self._own_way)
        self._own_way = set()

    async def take_over(self, *, was_standby: bool) -> None:
        """Carry on from the routes that are out there. A standby publishes only what is not."""
        mirror, least_news = self._mirror, self._least_news
        async with self._turns.turn():
            self.after_round()
            differences, own = self._take_differences()

            def is_news(mine: Route, theirs: Route) -> bool:
                return theirs.revision >= least_news.get(mine.flow, mine.revision + 1)

            def adopt() -> tuple[Payloads, Payloads]:
                news = [pair for pair in self._pairs(own, differences) if is_news(*pair)]
                outcome = self._adopt(news, differences)
                self._durable.stop_following(time())
                return outcome

            adopted, moved = await self._turns.in_thread(adopt)
        self._least_news = {}
        mirror.table.update(adopted | moved)
        self._session.begin_publishing()
        if was_standby:
            self._session.resend_routes([*moved, *(differences.keys() - adopted.keys())])
        else:
            routed = (flow for flow, payload in mirror.table.items() if payload != NOTHING)
            self._session.resend_routes([*routed, *differences])

    async def _follow(self) -> None:
        def adopt() -> tuple[Payloads, Payloads]:
            pairs = self._pairs(own, differences)
            self._least_news.update((theirs.flow, theirs.revision) for _, theirs in pairs)
            return self._adopt(pairs, differences)

        async with self._turns.turn():
            differences, own = self._take_differences()
            adopted, moved = await self._turns.in_thread(adopt) if differences else ({}, {})
        self._mirror.table.update(adopted | moved)
        self._own_way.update(differences.keys() - adopted.keys(), moved)

    async def _correct(self) -> None:
        def outbid() -> Payloads:
            """A subscriber may have taken the other route, and then needs a higher revision."""
            pairs = self._pairs(own, differences)
            higher = (theirs for mine, theirs in pairs if theirs.revision >= mine.revision)
            return self._durable.reissue({each.flow: each.revision for each in higher}, time())

        async with self._turns.turn():
            differences, own = self._take_differences()
            if not differences:
                return
            self._mirror.table.update(await self._turns.in_thread(outbid))
        self._session.resend_routes(differences, ahead=True)
        self.routes_corrected += len(differences)
        message = "put right %d retained routes that were not this daemon's, such as %.100r"
        self._log.warn("corrected", message, len(differences), min(differences))
        await asyncio.sleep(CORRECTION_REST_SECONDS)

    def _take_differences(self) -> tuple[Payloads, Payloads]:
        """The broker's messages, and the table's."""
        differences = self._mirror.take_differences()
        return differences, {flow: self._mirror.table[flow] for flow in differences}

    def _pairs(self, own: Payloads, others: Payloads) -> list[tuple[Route, Route]]:
        """Each flow's two routes, if it still exists and the other's passes the door."""
        return [
            (msgspec.json.decode(own[flow], type=Route), theirs)
            for flow, payload in others.items()
            if own[flow] != NOTHING and (theirs := self._door.route(flow, payload))
        ]

    def _adopt(
        self, pairs: list[tuple[Route, Route]], payloads: Payloads
    ) -> tuple[Payloads, Payloads]:
        """The messages that were taken as they are, and those of routes that then had to move."""
        adopted = {theirs.flow: payloads[theirs.flow] for _, theirs in pairs}
        return adopted, self._durable.adopt_routes(pairs, time())
