"""An error in a flow's learner costs that flow its learning, and no other flow anything."""

import logging
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from router.arrays import Ints

Result = TypeVar("Result")

log = logging.getLogger("router.learners")


class Faults:
    def __init__(self, flow_names: list[str]) -> None:
        self._flow_names = flow_names
        self.count = 0

    def apart(self, flows: Ints, job: Callable[[Ints], Result]) -> tuple[list[Result], Ints]:
        """Do a job for all these flows or, if it fails, for each half, down to single flows.

        Returns its results, and the flows that it fails for. A job that fails must change nothing.
        """
        if not len(flows):
            return [], flows
        try:
            return [job(flows)], flows[:0]
        except Exception:
            if len(flows) == 1:
                self.note(int(flows[0]))
                return [], flows
        results, failed = zip(
            *(self.apart(half, job) for half in np.array_split(flows, 2)), strict=True
        )
        return results[0] + results[1], np.concatenate(failed)

    def note(self, flow: int) -> None:
        """Count the error that is being handled. The log has the 1st, 2nd, 4th, 8th and so on."""
        self.count += 1
        if self.count.bit_count() == 1:
            name = self._flow_names[flow]
            log.exception(
                "the learner of %r failed, and starts afresh (fault %d)", name, self.count
            )
