"""Delay that a link's own traffic does not cause. Times are in seconds.

A step, as when the path has become longer, is taken off what is measured. If more keeps coming,
others are filling the line. Yielding would only give it to them, so for a while all is excused.

An excuse must end, in case the delay has become our own queue. It ends at a round number of Unix
time. So tunnels that share a line all test it together, and do not take each other for strangers.
"""

from math import inf

REPEAT_WITHIN, CONTENDED_FROM = 5.0, 0.02
"""A second delay so soon, and of this much in all, is other traffic."""
OVERFLOWING_BELOW, SETTLED_AFTER = 0.85, 2.0
"""The share of what is sent that arrives, once the test is that long past."""
LEFT_FROM = 1.15
"""If we get this many times what we did, the others may have left."""
FIRST_PAUSE, LONGEST_PAUSE = 4.0, 16.0
FIRST_EXCUSE, LONGEST_EXCUSE = 16.0, 4096.0
"""Each is a multiple of the shorter ones, and longer than a test takes."""


class ForeignDelay:
    def __init__(self) -> None:
        self._excused = self._pause = 0.0
        self._period, self._is_presumed = FIRST_EXCUSE, False
        self._share_mbps = self._last_share_mbps = 0.0
        """The most that we got in this pause, and in those before."""
        self._excused_at = self._last_excused_at = -inf

    @property
    def is_excusing(self) -> bool:
        return self._excused > 0

    @property
    def is_contended(self) -> bool:
        return self._excused == inf

    def presume(self, rise: float) -> None:
        """On a link with no load. How much of its round trip's rise is outward is not yet known."""
        self._excused, self._is_presumed = rise, True

    def excuse(self, seconds: float, tested_for: float, unix_time: float) -> None:
        is_repeat = unix_time - tested_for - self._last_excused_at < REPEAT_WITHIN
        self._excused_at = self._last_excused_at = unix_time
        if is_repeat and seconds >= CONTENDED_FROM:
            self._pause_longer()
        else:
            self._excused = seconds
            self._pause = self._share_mbps = self._last_share_mbps = 0.0

    def note_delivery(self, sent_mbps: float, delivered_mbps: float, unix_time: float) -> None:
        """A longer path loses nothing. A buffer that others keep full does, and looks as flat."""
        if self.is_contended:
            self._share_mbps = max(self._share_mbps, delivered_mbps)
        elif (
            self._excused >= CONTENDED_FROM
            and delivered_mbps < OVERFLOWING_BELOW * sent_mbps
            and unix_time - self._excused_at > SETTLED_AFTER
        ):
            self._excused_at = unix_time
            self._pause_longer()

    def own_part(self, queue: float, target: float, unix_time: float) -> float:
        if self._is_presumed:
            self._excused, self._excused_at = min(self._excused, queue), unix_time
            self._is_presumed = False
        elif self.is_contended:
            have_left = self._share_mbps > LEFT_FROM * self._last_share_mbps > 0
            if self._has_run_out(FIRST_PAUSE if have_left else self._pause, unix_time):
                self._excused, self._last_excused_at = 0.0, unix_time
        elif queue < self._excused - target:  # What is left of it may be our own.
            self._excused, self._period = 0.0, FIRST_EXCUSE
        elif self._excused and self._has_run_out(self._period, unix_time):
            self._excused, self._period = 0.0, min(4 * self._period, LONGEST_EXCUSE)
            self._last_excused_at = -inf
        return max(queue - self._excused, 0.0)

    def _pause_longer(self) -> None:
        self._excused, self._pause = inf, min(max(2 * self._pause, FIRST_PAUSE), LONGEST_PAUSE)
        self._share_mbps, self._last_share_mbps = 0.0, max(self._share_mbps, self._last_share_mbps)

    def _has_run_out(self, period: float, unix_time: float) -> bool:
        return unix_time // period != self._excused_at // period
