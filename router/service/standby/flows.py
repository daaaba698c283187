"""The active daemon retains a list of its flows, for its successor.

A flow that is not in the successor's network file would otherwise keep its route on the broker,
with nobody to mend it.
"""

from time import time

from router.runtime.validator import Validator
from router.service.lock import RouterLock
from router.service.publishing.publisher import Publisher
from router.service.state.durable import DurableRouter, Payloads


class FlowList:
    def __init__(
        self, durable: DurableRouter, lock: RouterLock, publisher: Publisher, validator: Validator
    ) -> None:
        self._durable, self._lock = durable, lock
        self._publisher, self._validator = publisher, validator
        self._instance = publisher.shard.instance
        self._latest_payload = b""

    def receive(self, instance: str, payload: bytes) -> None:
        if instance == self._instance:
            self._latest_payload = payload

    def publish(self) -> None:
        topic = self._publisher.topics.between_daemons(self._instance, "flows")
        self._publisher.send_retained(topic, list(self._publisher.routes.own))

    async def clear_predecessors_flows(self) -> None:
        payload = self._latest_payload

        def remove() -> Payloads:
            flows = self._validator.flows(self._instance, payload)
            return self._durable.remove_unknown(flows, time())

        self._publisher.send_routes(await self._lock.run(remove))
