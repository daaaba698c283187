"""Delay that a link's own traffic does not cause. Times are in seconds.

A step, as when the path has become longer, is taken off what is measured. If more keeps coming,
others are filling the line. Yielding would only give it to them, so for a while all is excused.

An excuse must end, in case the delay has become our own queue. It ends at a round number of Unix
time. So tunnels that share a line all test it together, and do not take each other for strangers.
"""

from math import inf

REPEAT_WITHIN, CONTENDED_FROM = 5.0, 0.02
"""So much more delay, so soon after the last, is other traffic."""
LEVEL_GAIN = 0.2
OVERFLOWING_BELOW, SETTLED_AFTER = 0.85, 2.0
"""The share of what is sent that arrives, once the test is that long past."""
LEFT_FROM = 1.15
"""If we get this many times what we did, the others may have left."""
FIRST_PAUSE, LONGEST_PAUSE = 4.0, 16.0
FIRST_EXCUSE, LONGEST_EXCUSE = 16.0, 4096.0
"""Each is a multiple of the shorter ones, and longer than a test takes."""


class ForeignDelay:
    def __init__(self) -> None:
        self._level = self._last_level = 0.0
        """The measured queue, smoothed: now, and when it was last excused."""
        self._excused = self._first_excused = self._pause = 0.0
        self._period, self._is_presumed = FIRST_EXCUSE, False
        self._share_mbps = self._last_share_mbps = 0.0
        """The most that we got in this pause, and in those before."""
        self._excused_at = self._paused_until = -inf

    @property
    def is_excusing(self) -> bool:
        return self._excused > 0

    @property
    def is_contended(self) -> bool:
        return self._excused == inf

    @property
    def own_level(self) -> float:
        return self._level - self._excused

    def presume(self, rise: float) -> None:
        """On a link with no load. How much of its round trip's rise is outward is not yet known."""
        self._excused, self._is_presumed = rise, True

    def excuse(self, target: float, tested_for: float, unix_time: float) -> None:
        """The delay as it is now. A longer path is the same at each test, and strangers are not."""
        began_at, level = unix_time - tested_for, self._level
        if not self._excused or began_at - self._excused_at > REPEAT_WITHIN:
            self._first_excused = level
        has_grown = level - self._first_excused >= CONTENDED_FROM + 2 * target
        is_retest = began_at - self._paused_until < REPEAT_WITHIN and level >= CONTENDED_FROM
        has_changed = is_retest and abs(level - self._last_level) > target
        self._excused, self._excused_at, self._last_level = level, unix_time, level
        if has_grown or has_changed:
            self._pause_longer(unix_time)

    def doubt(self) -> None:
        self._period = FIRST_EXCUSE

    def note_delivery(self, sent_mbps: float, delivered_mbps: float, unix_time: float) -> None:
        """A longer path loses nothing. A buffer that others keep full does, and looks as flat."""
        if self.is_contended:
            self._share_mbps = max(self._share_mbps, delivered_mbps)
        elif (
            self._excused >= CONTENDED_FROM
            and delivered_mbps < OVERFLOWING_BELOW * sent_mbps
            and unix_time - self._excused_at > SETTLED_AFTER
        ):
            self._pause_longer(unix_time)

    def own_part(self, queue: float, target: float, unix_time: float) -> float:
        self._level += LEVEL_GAIN * (queue - self._level)
        if self._is_presumed:
            self._level, self._is_presumed = queue, False
            self._excused, self._excused_at = min(self._excused, queue), unix_time
            self._first_excused = self._excused
        elif self.is_contended:
            have_left = self._share_mbps > LEFT_FROM * self._last_share_mbps > 0
            if self._has_run_out(FIRST_PAUSE if have_left else self._pause, unix_time):
                self._excused, self._paused_until = 0.0, unix_time
        elif self.own_level < -target:  # What is left of it may be our own.
            self._excused, self._period = 0.0, FIRST_EXCUSE
        elif self._excused and self._has_run_out(self._period, unix_time):
            self._excused, self._period = 0.0, min(4 * self._period, LONGEST_EXCUSE)
        return max(queue - self._excused, 0.0)

    def _pause_longer(self, unix_time: float) -> None:
        if unix_time - self._paused_until > LONGEST_PAUSE:  # These are other strangers.
            self._pause = self._share_mbps = self._last_share_mbps = 0.0
        self._excused, self._excused_at = inf, unix_time
        self._pause = min(max(2 * self._pause, FIRST_PAUSE), LONGEST_PAUSE)
        self._share_mbps, self._last_share_mbps = 0.0, max(self._share_mbps, self._last_share_mbps)

    def _has_run_out(self, period: float, unix_time: float) -> bool:
        return unix_time // period != self._excused_at // period
