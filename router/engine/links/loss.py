"""One probe's loss rate, from its counts of packets.

The rate is lost ÷ sent over a long memory, so chance barely moves it. Beside it run four of Page's
cumulative-sum tests, each for the rate having become some times higher or lower. When one finds the
recent counts implausible under the old rate, the memory is cut back to where it saw them change.

The same counts say whether a run of unanswered packets is bad luck or an outage.
"""

from math import lgamma, log, sqrt
from typing import NamedTuple

import numpy as np

from router.columns import Columns
from router.flow.jit import lean_kernel

ODDS_RATIOS = (40.0, 4.0, 1 / 4, 1 / 40)
"""The changes that are tested for. Others are caught by the nearest test, a little later."""
MOST_PACKETS_IN_A_ROUND = 200.0
"""A round counts for no more than this, so that no one report can outweigh the rest."""
ASSUMED_PACKETS = 4.0
"""What a report with no `sent` counts for, until its losses show that it rests on more."""
MOST_LOSS = 0.95
PRIOR_LOST, LEAST_PACKETS = 0.25, 50.0
"""Chances are worked out as if this had been lost too, and at least this many sent. So a new link
is down after three unanswered packets."""
SECONDS_BETWEEN_FALSE_OUTAGES = 86_400.0
LARGEST_FALSE_OUTAGE_CHANCE = 1e-3


class Tuning(NamedTuple):
    """The tuned constants. Each ends with its weight, as `make bench-tuning` measures it."""

    surprise_to_forget: float = 8.0
    """The log of how much likelier the counts must be under a new rate."""
    remembered_packets: float = 5000.0
    """The memory of a rate that does not change, and at least 100 rounds."""
    clean_packets: float = 4.0
    """Added to those sent, so that the very first counts are not taken at their word."""


TUNING = Tuning()


class Loss(Columns):
    """For each probe."""

    lost = 0.0
    sent = 0.0
    lost_before = 0.0
    """As they were before the latest round, which may hold the start of an outage."""
    sent_before = 0.0
    assumed_packets = ASSUMED_PACKETS
    is_testing = False
    surprise = np.zeros(len(ODDS_RATIOS))
    lost_since = np.zeros(len(ODDS_RATIOS))
    """Since each test's surprise was last 0."""
    sent_since = np.zeros(len(ODDS_RATIOS))


@lean_kernel
def count(loss: np.void, lost: float, sent: float, tuning: Tuning) -> None:
    """Enter a round's packets."""
    if sent > MOST_PACKETS_IN_A_ROUND:
        lost, sent = lost * MOST_PACKETS_IN_A_ROUND / sent, MOST_PACKETS_IN_A_ROUND
    loss["lost_before"], loss["sent_before"] = loss["lost"], loss["sent"]
    kept = 1 - min(sent / tuning.remembered_packets, 0.01)
    loss["lost"], loss["sent"] = kept * loss["lost"] + lost, kept * loss["sent"] + sent
    loss["is_testing"] |= lost > 0
    if not loss["is_testing"]:  # Most links have never lost a packet.
        return
    rate = (loss["lost_before"] + PRIOR_LOST) / (loss["sent_before"] + tuning.clean_packets)
    strongest, surprises = 0, loss["surprise"]
    for test in range(len(ODDS_RATIOS)):
        ratio = ODDS_RATIOS[test]
        surprises[test] += lost * log(ratio) - sent * log(1 + rate * (ratio - 1))
        loss["lost_since"][test] += lost
        loss["sent_since"][test] += sent
        if surprises[test] <= 0:
            surprises[test] = loss["lost_since"][test] = loss["sent_since"][test] = 0.0
        if surprises[test] > surprises[strongest]:
            strongest = test
    if surprises[strongest] > tuning.surprise_to_forget:
        loss["lost"], loss["sent"] = loss["lost_since"][strongest], loss["sent_since"][strongest]
        for test in range(len(ODDS_RATIOS)):
            surprises[test] = loss["lost_since"][test] = loss["sent_since"][test] = 0.0


@lean_kernel
def packets_behind(loss: np.void, share_lost: float) -> float:
    """How many packets a report with no count stands for. A loss of 1/n takes at least n."""
    if share_lost > 0:
        least = min(1 / min(share_lost, 1 - share_lost), MOST_PACKETS_IN_A_ROUND)
        loss["assumed_packets"] = max(loss["assumed_packets"], least)
    return float(loss["assumed_packets"])


@lean_kernel
def is_outage(loss: np.void, unanswered: float, period_seconds: float) -> bool:
    """Whether a live link would lose so many packets in a row less than once a day."""
    if unanswered < 2 or unanswered == np.inf:
        return unanswered >= 2
    lost, sent = loss["lost_before"] + PRIOR_LOST, max(loss["sent_before"] + 1, LEAST_PACKETS)
    # The beta-binomial chance, which allows for the rate itself being uncertain.
    chance = lgamma(lost + unanswered) - lgamma(lost) + lgamma(sent) - lgamma(sent + unanswered)
    return chance < log(
        min(period_seconds / SECONDS_BETWEEN_FALSE_OUTAGES, LARGEST_FALSE_OUTAGE_CHANCE)
    )


@lean_kernel
def blame_on_outage(loss: np.void) -> None:
    """What the round before an outage lost was the outage's start, and says nothing of the rate."""
    loss["lost"], loss["sent"] = loss["lost_before"], loss["sent_before"]


@lean_kernel
def rate_and_doubt(lost: float, sent: float, tuning: Tuning) -> tuple[float, float]:
    """The rate, and its standard error on the low side, where two never pass the rate itself."""
    rate = min(lost / (sent + tuning.clean_packets), MOST_LOSS)
    return rate, rate * (0.5 if lost <= 1 else (sqrt(lost) - 0.5) / lost)


@lean_kernel
def highest_plausible_rate(loss: np.void) -> float:
    return float((loss["lost"] + 3 * sqrt(loss["lost"]) + 4) / (loss["sent"] + 1))
