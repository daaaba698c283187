"""Monitoring one link: when to probe it, whether it is alive, and what to report. In seconds."""

from collections import deque
from math import ceil, inf, log
from statistics import median
from typing import NamedTuple

from router.protocol.frames import Echo

BUSY_PERIOD, IDLE_PERIOD = 0.025, 0.2
BUSY_LAST_RESORT_PERIOD, IDLE_LAST_RESORT_PERIOD = 0.05, 13.0
"""Through WireGuard over IPv6, an idle one then costs about 150 MB a month."""
SLOWING = 0.7
"""An idle last resort waits this share of its idle time, so the daemon sees its period grow."""
BUSY_FOR = 5.0
"""How long a link stays busy after its last packet of data."""

LEAST_MISSES = 5
FALSE_DEATH_CHANCE = BUSY_PERIOD / (4 * 86_400)
"""For each probe. It makes a lossy link's false deaths rarer than one in four days."""
LOSS_MEMORY_PROBES = 2000
FALSE_WAIT_CHANCE, LEAST_LOSS, RECENT_GAIN = 0.0002, 0.01, 0.03
"""The chance that a run of lost probes passes for a queue."""
TIMEOUT_MARGIN, LONGEST_JITTER_ALLOWANCE, FIRST_TIMEOUT = 0.015, 0.1, 3.0
PROBES_KEPT_FOR = 5.0
ECHOES_TO_RECOVER = 3
MOST_REORDERED = 16
DEAD_BEFORE_TELLING = 0.5
"""A leap in delay looks like a cut until the late echoes come. The daemon waits for them."""

SHARP_IN_JITTERS, SHARP_IN_DELAYS, LEAST_SHARP = 5.0, 0.05, 0.002
"""Two round trips in a row that differ from the last report by all of these are a sharp change."""
LEAST_SHARP_IF_LOADED = 0.02
"""A shaper fills and drains a short queue all the time."""
SHARP_REPORTS, SHARP_GAP = 2, 0.06
"""The daemon believes a change that two rounds show."""


class LinkReading(NamedTuple):
    delay_ms: float | None
    loss: float | None = None
    """On the way out."""
    sent: int | None = None
    jitter_ms: float | None = None
    is_urgent: bool = False
    since: float = -inf
    """The start of the span that its delay was measured over."""


class LinkMonitor:
    def __init__(self, now: float, first_number: int, *, is_last_resort: bool) -> None:
        self.is_up: bool | None = None
        """None until there is evidence."""
        self.round_trip = 0.0
        self.delay_ms = 0.0
        """One way, as last reported."""
        self.is_last_resort = is_last_resort
        self.busy_period = BUSY_PERIOD
        """Between probes, while the link has traffic and all is well."""
        self.is_loaded = False
        self._number, self._sent_at = first_number, dict[int, float]()
        self._unanswered: deque[float] = deque()
        """When the probes since the last one answered were sent."""
        self._last_echo: Echo | None = None
        self._probed_at, self._busy_until, self._woken_at, self._died_at = -inf, -inf, now, now
        self._in_a_row, self._jitter, self._usual_round_trip = 0, 0.0, 0.0
        self._has_leapt, self._last_sample, self._least_round_trip = False, 0.0, inf
        self._missed = self._tried = self._recent_loss = 0.0
        self.probes = self.misses = 0
        """There and back, while it has been up."""
        self._samples: list[float] = []
        self._samples_since = self._last_sample_at = now
        self._sent = self._lost = self._sharp_reports_due = 0
        self._reported, self._reported_at = 0.0, -inf

    @property
    def lasting_loss(self) -> float:
        """There and back, over the probes that it remembers. One miss is put down to chance."""
        return max(self._missed - 1, 0) / max(self._tried, 1)

    def note_traffic(self, now: float) -> None:
        self._busy_until = self._woken_at = now + BUSY_FOR

    def is_busy(self, now: float) -> bool:
        return now < self._busy_until

    def hurry(self) -> None:
        """Probe at once, since the link may be about to be needed."""
        self._probed_at = -inf

    def next_probe(self, now: float) -> int | None:
        """The number of a probe to send now, if one is due."""
        if now - self._probed_at < self._period(now) - BUSY_PERIOD / 2:  # The nearest tick.
            return None
        self._number, self._probed_at = (self._number + 1) % 2**32, now
        self._sent_at[self._number] = now
        self._unanswered.append(now)
        while self._sent_at[oldest := next(iter(self._sent_at))] < now - PROBES_KEPT_FOR:
            del self._sent_at[oldest]
        if self.is_up is False and len(self._unanswered) > LOSS_MEMORY_PROBES:
            self._unanswered.popleft()
        return self._number

    @property
    def awaited_since(self) -> float | None:
        """When a probe that is still out was sent. Those before it may just be lost."""
        loss = min(max(self._recent_loss, self.lasting_loss, LEAST_LOSS), 0.7)
        passed_over = ceil(log(FALSE_WAIT_CHANCE) / log(loss)) - 1
        return self._unanswered[passed_over] if len(self._unanswered) > passed_over else None

    def hear(self, echo: Echo, at: float, back_queue: float = 0.0) -> float | None:
        """Returns when its probe was sent, unless it answers none.

        A queue on the way back is left out of the delay, or traffic this way would flee from it.
        """
        if (sent_at := self._sent_at.pop(echo.number, None)) is None or at < sent_at:
            return None
        gap = 0
        while self._unanswered and self._unanswered[0] <= sent_at:
            self._unanswered.popleft()
            gap += 1
        self._note_round_trip(sent_at, at - sent_at, back_queue)
        if self.is_up and self._last_echo:
            self._count(gap, echo.turned, self._last_echo.turned)
        if gap:
            self._last_echo = echo
            self._in_a_row = self._in_a_row + 1 if gap == 1 else 1
        if not self.is_up and (self.is_up is None or self._in_a_row >= ECHOES_TO_RECOVER):
            self.is_up, self.delay_ms = True, _one_way_ms(self.round_trip)
            self._samples, self._sent, self._lost = [self.round_trip], 1, 0
            self._samples_since = sent_at
            self._sharp_reports_due = max(1, self._sharp_reports_due)
            self._woken_at = max(self._woken_at, at)
        return sent_at

    def judge(self, now: float) -> None:
        """Call it once all echoes that have arrived are heard."""
        if self.is_up is False or len(self._unanswered) < LEAST_MISSES:
            return
        loss = min((self._missed + 1) / (self._tried + 10), 0.7)
        misses = max(LEAST_MISSES, ceil(log(FALSE_DEATH_CHANCE) / log(loss)))
        if len(self._unanswered) >= misses and self._is_overdue(self._unanswered[misses - 1], now):
            self.is_up, self._in_a_row = False, 0
            self._died_at, self._reported_at = now, -inf

    def has_figures(self, now: float, interval: float) -> bool:
        """Whether `report` would give a delay now."""
        if not (self.is_up and self._samples and self._sent):
            return False
        return self._is_due(now, interval) or self.is_urgent(now)

    def is_urgent(self, now: float) -> bool:
        return self._sharp_reports_due > 0 and now - self._reported_at >= SHARP_GAP

    def report(self, now: float, interval: float) -> LinkReading | None:
        """One for each interval in which there is news, and at once after a sharp change."""
        is_dead = self.is_up is False and now - self._died_at >= DEAD_BEFORE_TELLING
        if is_dead and self._is_due(now, interval):
            self._reported_at = now
            return LinkReading(None)
        if not self.has_figures(now, interval):
            return None
        is_urgent, since, self._samples_since = self.is_urgent(now), self._samples_since, now
        self._reported, self._reported_at = median(self._samples), now
        lost = min(max(self._lost, 0), self._sent - 1)  # A reordered probe is made up for later.
        self.delay_ms = _one_way_ms(self._reported)
        loss, jitter_ms = lost / self._sent, _one_way_ms(self._jitter)
        reading = LinkReading(self.delay_ms, loss, self._sent, jitter_ms, is_urgent, since)
        self._samples, self._sent, self._lost = [], 0, max(self._lost - lost, -MOST_REORDERED)
        self._sharp_reports_due = max(0, self._sharp_reports_due - 1)
        return reading

    def _is_due(self, now: float, interval: float) -> bool:
        return self._reported_at == -inf or now // interval != self._reported_at // interval

    def _period(self, now: float) -> float:
        is_in_doubt = self._unanswered and self._is_overdue(self._unanswered[0], now)
        if self.is_up is False:
            is_pressing = self._in_a_row > 0 and not is_in_doubt
        else:
            is_changing = self._has_leapt or self._sharp_reports_due > 1
            is_pressing = bool(is_in_doubt or is_changing)
            if not is_pressing and self.is_busy(now):
                return BUSY_LAST_RESORT_PERIOD if self.is_last_resort else self.busy_period
        if not self.is_last_resort:
            # A long link takes longer to confirm a cut, so it must start to doubt sooner.
            idle_period = max(IDLE_PERIOD - self.round_trip / 2, IDLE_PERIOD / 2)
            return BUSY_PERIOD if is_pressing else idle_period
        if self.is_up and is_in_doubt and not self.is_busy(now):
            # One at a time, or on a long link each lost probe would cost a burst of them.
            return max(self._timeout(), BUSY_LAST_RESORT_PERIOD)
        if is_pressing:
            return BUSY_LAST_RESORT_PERIOD
        idle = self._probed_at - (self._woken_at if self.is_up is not False else self._died_at)
        return min(max(SLOWING * idle, IDLE_PERIOD), IDLE_LAST_RESORT_PERIOD)

    def _is_overdue(self, sent_at: float, now: float) -> bool:
        return now - sent_at > self._timeout()

    def _timeout(self) -> float:
        """One echo that was lucky must not make the next ones look late."""
        expected = max(self.round_trip, self._usual_round_trip)
        allowance = min(4 * self._jitter, LONGEST_JITTER_ALLOWANCE) + TIMEOUT_MARGIN
        return expected + allowance if expected else FIRST_TIMEOUT

    def _note_round_trip(self, sent_at: float, whole: float, back_queue: float) -> None:
        step, self.round_trip = abs(whole - (self.round_trip or whole)), whole
        self._usual_round_trip += (whole - self._usual_round_trip) / 8
        self._least_round_trip = min(self._least_round_trip, whole)
        seconds = max(whole - back_queue, self._least_round_trip)
        before, self._last_sample = self._last_sample or seconds, seconds
        least = LEAST_SHARP_IF_LOADED if self.is_loaded else LEAST_SHARP
        sharp = max(SHARP_IN_JITTERS * self._jitter, SHARP_IN_DELAYS * self._reported, least)
        changes = before - self._reported, seconds - self._reported
        self._samples.append(seconds)
        self._has_leapt = abs(seconds - before) > sharp and not self.is_last_resort
        if (min(changes) > sharp or max(changes) < -sharp) and not self._sharp_reports_due:
            self._samples, self._sharp_reports_due = [before, seconds], SHARP_REPORTS
            self._samples_since = self._last_sample_at
        self._last_sample_at = sent_at
        del self._samples[:-LOSS_MEMORY_PROBES]
        # A step is one large difference among small ones, and must not pass for jitter.
        self._jitter += (min(step, 3 * self._jitter + 0.001) - self._jitter) / 16

    def _count(self, gap: int, turned: int, turned_before: int) -> None:
        """Of `gap` probes, the last was answered. The far kernel's count shows how many arrived."""
        kept = 1 - min(gap / LOSS_MEMORY_PROBES, 1)
        self._missed = max(0.0, kept * self._missed + gap - 1)
        self._tried = kept * self._tried + gap
        self.probes, self.misses = self.probes + gap, self.misses + gap - 1
        for _ in range(min(gap - 1, LEAST_MISSES)):
            self._recent_loss += RECENT_GAIN * (1 - self._recent_loss)
        self._recent_loss *= 1 - RECENT_GAIN
        self._sent += gap
        # Its count starts again when its rules are loaded, and then says nothing of this gap.
        # Otherwise it goes back only if probes were reordered, and that must cancel out.
        arrived = turned - turned_before
        least = -MOST_REORDERED if turned > MOST_REORDERED else 1
        if gap and least <= arrived <= gap + MOST_REORDERED:
            self._lost += gap - arrived


def _one_way_ms(round_trip: float) -> float:
    return round(round_trip * 1000 / 2, 3)
