"""Making the table and the broker agree. The active daemon's table wins, and a standby's yields."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain, filterfalse
from time import time
from typing import NamedTuple

import msgspec

from router.protocol.routes import Route
from router.runtime.logs import ThrottledLog
from router.runtime.tasks import in_slices
from router.runtime.validator import Validator
from router.service.mqtt.mirror import NOTHING, Difference
from router.service.mqtt.session import Session
from router.service.state.durable import DurableRouter, Payloads
from router.service.turns import Turns

FOLLOW_AFTER_SECONDS = 0.1
"""A standby mostly moves when the active daemon does. This lets the active one's word come."""
CORRECTION_REST_SECONDS = 1.0
"""So that a quarrel with another publisher stays slow."""


class Adoption(NamedTuple):
    taken: Payloads
    moved: Payloads
    """The routes that then had to change, such as one over a link that is known to be down."""


class Reconciler:
    def __init__(
        self, durable: DurableRouter, session: Session, turns: Turns, validator: Validator
    ) -> None:
        self.routes_corrected = 0
        self._durable, self._session, self._turns, self._validator = (
            durable,
            session,
            turns,
            validator,
        )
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
            if self._session.seat.hears_holder:
                await self._follow()

    def after_round(self) -> None:
        self._mirror.suspect(self._own_way)
        self._own_way = set()

    async def take_over(self, *, was_standby: bool) -> None:
        """Carry on from the routes that are out there. A standby publishes only what is not."""

        def is_news(own: Route, other: Route) -> bool:
            return other.revision >= self._least_news.get(own.flow, own.revision + 1)

        async with self._turns.turn():
            self.after_round()
            differences = await self._mirror.take_differences()
            taken, moved = await self._turns.in_thread(partial(self._adopt, differences, is_news))
            self._mirror.table.update(taken | moved)
            await self._turns.in_thread(lambda: self._durable.stop_following(time()))
        self._least_news = {}
        self._session.begin_publishing()
        if was_standby:
            await self._resend(chain(moved, filterfalse(taken.__contains__, differences)))
        else:
            table = self._mirror.table
            await self._resend(
                flow for flow in list(table) if table.get(flow) or flow in differences
            )

    async def _resend(self, flows: Iterable[str], *, ahead: bool = False) -> None:
        async for some in in_slices(flows):
            self._session.resend_routes(some, ahead=ahead)

    async def _follow(self) -> None:
        async with self._turns.turn():
            if not (differences := await self._mirror.take_differences()):
                return
            adopt = partial(self._adopt, differences, lambda own, other: True)
            taken, moved = await self._turns.in_thread(adopt)
        self._mirror.table.update(taken | moved)
        self._own_way.update(differences.keys() - taken.keys(), moved)

    async def _correct(self) -> None:
        async with self._turns.turn():
            if not (differences := await self._mirror.take_differences(even_overwritten=True)):
                return
            reissued = await self._turns.in_thread(partial(self._outbid, differences))
        self._mirror.table.update(reissued)
        await self._resend(differences, ahead=True)
        self.routes_corrected += len(differences)
        message = "put right %d retained routes that were not this daemon's, such as %.100r"
        self._log.warn("corrected", message, len(differences), min(differences))
        await asyncio.sleep(CORRECTION_REST_SECONDS)

    # In the worker's thread

    def _adopt(
        self, differences: Mapping[str, Difference], is_wanted: Callable[[Route, Route], bool]
    ) -> Adoption:
        pairs = [
            pair
            for flow, each in differences.items()
            for pair in self._pairs(flow, each.own, each.others[-1:])
            if is_wanted(*pair)
        ]
        self._least_news.update((other.flow, other.revision) for _, other in pairs)
        taken = {other.flow: differences[other.flow].others[-1] for _, other in pairs}
        witnessed = {flow for flow in taken if differences[flow].is_witnessed}
        return Adoption(taken, self._durable.adopt_routes(pairs, witnessed, time()))

    def _outbid(self, differences: Mapping[str, Difference]) -> Payloads:
        """A subscriber may have taken another's route, and then needs a higher revision."""
        highest: dict[str, int] = {}
        for flow, each in differences.items():
            for own, other in self._pairs(flow, each.own, each.others):
                if other.revision >= highest.get(flow, own.revision):
                    highest[flow] = other.revision
        return self._durable.reissue(highest, time())

    def _pairs(self, flow: str, own: bytes, others: Iterable[bytes]) -> list[tuple[Route, Route]]:
        """A flow's route beside each other one that is valid. None if it was removed."""
        routes = (self._validator.route(flow, each) for each in others if own != NOTHING)
        return [(msgspec.json.decode(own, type=Route), other) for other in routes if other]
