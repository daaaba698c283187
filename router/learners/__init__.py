"""The algorithms, one to a file.

- `auto` is what the daemon uses unless told otherwise.
- `LEARNERS` are those that a flow may name in its place: the papers' learners and two baselines.
  Each keeps one flow's point in a set.
- `batch` lets many flows learn at once, which is how the daemon runs `ofw` and `ogd`.
- `papers` has the rest of the papers, which no network file can ask for.
"""

from collections.abc import Callable

from router.flow import LinearSet, Polytope
from router.learners.baselines import Ewma, Leader
from router.learners.hedge import Hedge
from router.learners.learner import Learner, Memory
from router.learners.ofw import FrankWolfe
from router.learners.ofw_stochastic import StochasticFrankWolfe
from router.learners.ogd import GreedyProjection
from router.learners.ogd_lazy import LazyProjection

MakeLearner = Callable[[Polytope, Memory, float | None], Learner[LinearSet]]

LEARNERS: dict[str, MakeLearner] = {
    "ofw": FrankWolfe,
    "ofw-stochastic": StochasticFrankWolfe,
    "ogd": GreedyProjection,
    "ogd-lazy": LazyProjection,
    "hedge": Hedge,
    "leader": Leader,
    "ewma": Ewma,
}

__all__ = ["LEARNERS", "Learner", "Memory"]
