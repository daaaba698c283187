"""`ofw` and `ogd`: on a whole mesh beside the script, and on 100 flows."""

from itertools import islice
from statistics import median

from benchmarks.mesh import Script, mesh, observe, round_seconds, wandering_delays
from benchmarks.timing import duration, header, peak_mb, row, timed
from router import Router

ROUNDS = 200


def on_the_whole_mesh() -> None:
    router, script, samples = Router(mesh(99), "ofw"), Script(99), []
    for now, delays in enumerate(islice(wandering_delays(99), ROUNDS)):
        observe(router, delays)
        ours, routes = timed(lambda now: list(router.step(now)), now)
        samples.append((ours, timed(script.step, delays)[0], len(routes)))
    ours, theirs, routes = map(median, zip(*samples[ROUNDS // 2 :], strict=True))
    header("9,702 flows, messages included", "Ours", "Script", "Ratio", "Routes a round", "Peak")
    figures = f"{ours / theirs:.0f}×", f"{routes:,.0f}", f"{peak_mb():.0f} MB"
    row("`ofw`", duration(ours), duration(theirs), *figures)


def on_a_hundred_flows() -> None:
    header("100 flows, 24-node mesh, `max_hops: 3`", "A round")
    for learner in ("ofw", "ogd"):
        row(f"`{learner}`", duration(round_seconds(mesh(24, 100, max_hops=3), 100, learner)))


if __name__ == "__main__":
    on_the_whole_mesh()
    on_a_hundred_flows()
