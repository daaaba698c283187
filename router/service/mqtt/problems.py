"""What the broker cannot do that the daemon needs. It routes on as well as it can, and says so."""

import logging
from collections.abc import Iterable
from enum import Enum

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
        self._prefix = prefix

    def note(self, problem: Problem, is_present: bool) -> None:
        self._note(problem.value.format(prefix=self._prefix), is_present)

    def note_refused(self, topic_filters: Iterable[str]) -> None:
        for each in topic_filters:
            self._note(f"the broker refused the subscription to {each}; check its ACL", True)

    def forget(self) -> None:
        """For a new connection, which finds out afresh."""
        self.sentences = ()

    def _note(self, sentence: str, is_present: bool) -> None:
        if is_present and sentence not in self.sentences:
            log.error("%s", sentence)
            self.sentences += (sentence,)
        elif not is_present:
            self.sentences = tuple(each for each in self.sentences if each != sentence)
