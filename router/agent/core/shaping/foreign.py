"""Delay that a link's own traffic does not cause. Times are in seconds.

A step, as when the path has become longer, is taken off what is measured. If more keeps coming,
others are filling the line. Yielding would only give it to them, so for a while all is excused.

An excuse must end, in case the delay has become our own queue. It ends at a round number of Unix
time. So tunnels that share a line all test it together, and do not take each other for strangers.
"""

from math import inf

REPEAT_WITHIN, CONTENDED_FROM = 5.0, 0.02
"""A second delay so soon, and of this much in all, is other traffic."""
LEFT_FROM = 1.15
"""If we get this many times what we did, the others may have left."""
FIRST_PAUSE, LONGEST_PAUSE = 2.0, 16.0
FIRST_EXCUSE, LONGEST_EXCUSE = 16.0, 4096.0
"""Each is a multiple of the shorter ones."""


class ForeignDelay:
    def __init__(self) -> None:
        self._excused = self._pause = 0.0
        self._period = FIRST_EXCUSE
        self._share_mbps = self._last_share_mbps = 0.0
        """The most that we got in this pause, and in those before."""
        self._excused_at = self._last_excused_at = -inf

    @property
    def is_contended(self) -> bool:
        return self._excused == inf

    def presume(self, seconds: float) -> None:
        """On a link with no load."""
        self._excused, self._excused_at = seconds, -inf

    def excuse(self, seconds: float, tested_for: float, unix_time: float) -> None:
        is_repeat = unix_time - tested_for - self._last_excused_at < REPEAT_WITHIN
        self._excused_at = self._last_excused_at = unix_time
        if is_repeat and seconds >= CONTENDED_FROM:
            self._excused, self._pause = inf, min(max(2 * self._pause, FIRST_PAUSE), LONGEST_PAUSE)
            self._share_mbps, self._last_share_mbps = (
                0.0,
                max(self._share_mbps, self._last_share_mbps),
            )
        else:
            self._excused = seconds
            self._pause = self._share_mbps = self._last_share_mbps = 0.0

    def note_share(self, delivered_mbps: float) -> None:
        self._share_mbps = max(self._share_mbps, delivered_mbps)

    def own_part(self, queue: float, target: float, unix_time: float, *, is_shaping: bool) -> float:
        if self.is_contended:
            have_left = self._share_mbps > LEFT_FROM * self._last_share_mbps > 0
            if self._has_run_out(FIRST_PAUSE if have_left else self._pause, unix_time):
                self._excused, self._last_excused_at = 0.0, unix_time
        elif not is_shaping:  # A link that has never had a queue is not slowed to look for one.
            self._excused, self._excused_at = min(self._excused, queue), unix_time
        elif queue < self._excused - target:  # What is left of it may be our own.
            self._excused, self._period = 0.0, FIRST_EXCUSE
        elif self._excused and self._has_run_out(self._period, unix_time):
            self._excused, self._period = 0.0, min(4 * self._period, LONGEST_EXCUSE)
            self._last_excused_at = -inf
        return max(queue - self._excused, 0.0)

    def _has_run_out(self, period: float, unix_time: float) -> bool:
        if self._excused_at == -inf:
            self._excused_at = unix_time
        return unix_time // period != self._excused_at // period
