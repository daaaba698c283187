"""What gives `auto` its regret bound: a flow whose regret passes an allowance is handed to OGD.

The allowance after t rounds, h of them guarded, is A = B (2.5 √(t + 100) + √h). B is the highest
that the flow's smoothed gap to the best path of the round has been, and at least a tenth of the
most that its best path has cost.

An unguarded round is played only with regret at most A. So after the last such round, regret is at
most A plus one round's gap, and from there on OGD adds at most its own bound. The constants change
how soon the guard steps in and how tight the bound is, and never whether it holds.

That OGD takes its step from its own moves, as AdaHedge does, and not from the gradient's norm,
which on a mesh is nearly all links that the flow would never use:

    x' = P(x − η g)        η = D² / 2M        M ← M + g·(x − x') − ‖x' − x‖² / 2η

For any path u, g·(x − u) is at most the rise in M plus (‖x − u‖² − ‖x' − u‖²) / 2η. Since η only
falls, the second terms add up to at most D² / 2η = M. So regret is at most 2M.
"""

import numpy as np

from router.arrays import Bools, Floats, Records
from router.columns import Columns
from router.flow.jit import lean_kernel
from router.learners.batch import LearnerBatch
from router.ranges import Amount

GAP_GAIN = 0.25
"""How fast the smoothed gap follows the gap. Higher, and one bad round widens the allowance."""
ALLOWANCE_IN_SCALES = 2.5
"""Regret against an adversary is about in proportion to this. Lower, and plain noise is guarded."""
HEAD_START_ROUNDS = 100
"""So that a new flow's first bad rounds do not get it guarded."""
LEAST_SCALE_IN_DELAYS = 0.1
"""So that a flow may hold a path that is a little slower for as long as `calm` wants to."""
HOSTILE_SHARE = 0.25
"""A flow stays guarded while its smoothed gap is above this share of B."""
CAUTION, ROUNDS_TO_CAUTION = 8.0, 20
"""For a flow that takes its delay with it, M is soon raised to this times B √(h + 100). Its steps
are then so small that its path seldom changes. Raising M never breaks the bound."""


class Guard(Columns):
    """For each flow."""

    rounds = 0
    guarded_rounds = 0
    smoothed_gap = 0.0
    scale: Amount = 0.0
    """B."""
    largest_gap: Amount = 0.0
    allowance: Amount = 0.0
    wanted = False


@lean_kernel
def watch(guards: Records, regrets: Floats, paid: Floats, best: Floats) -> None:
    """Set `wanted`, given what each flow paid, or inf, and the cost of its best path."""
    for flow in range(len(guards)):
        guard, gap = guards[flow], paid[flow] - best[flow]
        if not np.isfinite(gap):
            continue
        guard["rounds"] += 1
        guard["guarded_rounds"] += guard["wanted"]
        guard["smoothed_gap"] += GAP_GAIN * (gap - guard["smoothed_gap"])
        least_scale = LEAST_SCALE_IN_DELAYS * best[flow]
        guard["scale"] = max(guard["scale"], guard["smoothed_gap"], least_scale)
        guard["largest_gap"] = max(guard["largest_gap"], gap)
        roots = ALLOWANCE_IN_SCALES * np.sqrt(guard["rounds"] + HEAD_START_ROUNDS)
        guard["allowance"] = guard["scale"] * (roots + np.sqrt(guard["guarded_rounds"]))
        hostile = guard["wanted"] and guard["smoothed_gap"] > HOSTILE_SHARE * guard["scale"]
        guard["wanted"] = hostile or regrets[flow] > guard["allowance"]


def learn(batch: LearnerBatch, guards: Records, loads_links: Bools) -> None:
    """`loads_links` marks the flows whose own moves are known to change the delays."""
    memory = batch.memory
    # M starts at B √(h + 1), so a flow that was long guarded starts with small steps.
    at_first = guards["scale"] * np.sqrt(guards["guarded_rounds"] + 1)
    gaps = np.where(memory["mix_gap"] > 0, memory["mix_gap"], at_first)
    least = CAUTION * guards["scale"] * np.sqrt(guards["guarded_rounds"] + HEAD_START_ROUNDS)
    least *= np.minimum((guards["guarded_rounds"] + 1) / ROUNDS_TO_CAUTION, 1)
    gaps = np.maximum(gaps, least * loads_links)
    rates = batch.queries.hops / np.where(gaps > 0, gaps, np.inf)  # D² is at most twice the hops.
    memory["mix_gap"] = gaps + batch.project(rates)
    memory["bound"] = 2 * memory["mix_gap"]
