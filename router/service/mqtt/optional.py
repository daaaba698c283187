"""A subscription that can be done without, such as one that an older ACL does not grant."""

from router.runtime.mqtt.connection import Connection

HANG_UPS_TAKEN_AS_REFUSAL = 2


class OptionalSubscription:
    """Some brokers refuse by hanging up, so a connection that follows such answers does not ask."""

    def __init__(self, topic_filter: str) -> None:
        self._filters = [topic_filter]
        self._hang_ups = 0

    async def ask(self, connection: Connection) -> list[str]:
        """As `Connection.subscribe`, it returns what was refused."""
        if self._hang_ups == HANG_UPS_TAKEN_AS_REFUSAL:
            self._hang_ups = 0
            return self._filters
        self._hang_ups += 1  # Until the connection proves to have survived.
        refused = await connection.subscribe(self._filters, qos=0)
        await connection.unsubscribe(refused)  # A broker may answer first, and then hang up.
        self._hang_ups = 0
        return refused
