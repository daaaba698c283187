"""What the broker cannot do that the daemon needs. It routes on as well as it can, and says so."""

import logging
from enum import Enum

from router.runtime.mqtt.refusals import Refusals

log = logging.getLogger("router.mqtt")


class Problem(Enum):
    NOT_RETAINED = (
        "the broker did not give back a retained message on {prefix}/orders/#. If it keeps none,"
        " a subscriber that connects later gets no routes, and a daemon no drains or pins."
        " Otherwise, let this user read and write there"
    )
    NO_LEASE = (
        "the broker does not pass on what is published to {prefix}/orders/#, so no second daemon"
        " can stand by. Let this user read and write there"
    )
    NO_ROUTES = (
        "routes that were published have not come back. Let this user read and write"
        " {prefix}/routes/#"
    )
    OTHER_NETWORK = (
        "the active daemon has another network file than this one, whose own would apply after a"
        " takeover"
    )


class Problems:
    def __init__(self, prefix: str) -> None:
        self.sentences: tuple[str, ...] = ()
        self.refusals = Refusals(self._describe)
        self._prefix = prefix
        self._present: set[Problem] = set()

    def note(self, problem: Problem, is_present: bool) -> None:
        if is_present != (problem in self._present):
            self._present ^= {problem}
            self._describe()

    def forget(self) -> None:
        """For a new connection, which finds out afresh."""
        self._present.clear()
        self._describe()

    def _describe(self) -> None:
        own = (each.value.format(prefix=self._prefix) for each in Problem if each in self._present)
        before, self.sentences = self.sentences, (*self.refusals.sentences, *own)
        for sentence in self.sentences:
            if sentence not in before:
                log.error("%s", sentence)
