"""One attempt to take a queue away by sending less. Times are in seconds.

If the queue is ours, holding back as much traffic as it holds must empty it. So no more than that,
with a margin, is held back before the answer is awaited.
"""

from collections import deque
from math import inf

DRAIN_TIME, DEEPEST_CUT = 0.1, 0.15
PRESSURE = 1.0
"""How fast the cut deepens while a short queue stays, as a share of the capacity in a second."""
HELD_BACK_IN_QUEUES, LEAST_HELD_BACK = 1.5, 0.04
GROWING_FROM, LEAST_KEPT = 0.15, 0.8
"""In seconds for each second; and the share of the capacity that is kept once it stops."""
ANSWER_LAG, LONGEST_DRAIN = 0.12, 1.0
"""Beyond the round trips that they take."""


class Drain:
    def __init__(self, capacity_mbps: float, queue: float, now: float) -> None:
        self.capacity_before_mbps, self.began_at, self.peak = capacity_mbps, now, queue
        self.first_queue, self.has_stalled = queue, False
        self._held_back, self._done_at, self._share, self._at = 0.0, inf, 1.0, now
        self._recent, self._least_mbps = deque([(now, queue)], maxlen=3), 0.0

    def bound(self, capacity_mbps: float, queue: float, now: float) -> float:
        """Less is delivered after our own cut too. Only a queue that grows shows less capacity."""
        at, queue_then = self._recent[0]
        self._recent.append((now, queue))
        if queue - queue_then >= GROWING_FROM * (now - at):
            self._least_mbps = LEAST_KEPT * capacity_mbps
            self._held_back, self._done_at = 0.0, inf
        return max(capacity_mbps, self._least_mbps)

    def share(self, queue: float, expected: float, round_trip: float, now: float) -> float:
        """Of the capacity, to send. `queue` was measured, and should by now be `expected`."""
        self._held_back += (1 - self._share) * (now - self._at)
        self.peak, self._at, self._share = max(self.peak, queue), now, 1.0
        if self._held_back >= HELD_BACK_IN_QUEUES * self.peak + LEAST_HELD_BACK:
            self._done_at = min(self._done_at, now)
        if self._done_at == inf:
            stalled = max(now - self.began_at - 2 * round_trip - ANSWER_LAG, 0.0)
            self._share = max(1 - expected / DRAIN_TIME - PRESSURE * stalled, DEEPEST_CUT)
        return self._share

    def is_over(self, round_trip: float, now: float) -> bool:
        has_answer = now > self._done_at + round_trip + ANSWER_LAG
        return has_answer or now > self.began_at + 3 * round_trip + LONGEST_DRAIN
