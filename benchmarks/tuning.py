"""How much each tuned constant of `auto` matters: `tuning FOLDER`, with recordings as in `quality`.

A constant's weight is how much the excess rises, in geometric mean over the recordings, when it is
halved or doubled, whichever is worse.
"""

import sys
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

from benchmarks.quality import recordings
from benchmarks.rules import ratio_to_best_rule
from benchmarks.timing import header, row
from router.learners.auto import calm, forecast


def main() -> None:
    played = list(recordings(Path(sys.argv[1])))

    def excess() -> float:
        scores = (ratio_to_best_rule(network, delays, gains=()) for _, network, delays in played)
        return geometric_mean(score.ours.excess for score in scores)

    usual = excess()
    header("Constant", "Value", "Weight")
    for module in (forecast, calm):
        for name, value in module.TUNING._asdict().items():
            rises = []
            for factor in (0.5, 2):
                with patch.object(
                    module, "TUNING", module.TUNING._replace(**{name: factor * value})
                ):
                    rises.append(excess() / usual - 1)
            row(f"`{name}`", value, f"{max(rises):.0%}")


if __name__ == "__main__":
    main()
