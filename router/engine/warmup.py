"""Compile every kernel, so that no real round has to."""

from itertools import permutations

from router.engine.links.batch import SMALLEST_QUICK_BATCH
from router.engine.router import Router
from router.network import Flow, Link, Network
from router.network.model import nodes_of
from router.protocol.measurements import Measurement

_SQUARE = tuple(Link(*ends) for ends in ("ab", "bc", "cd", "ac", "bd"))
"""Dense, and with cycles."""


def compile_kernels() -> None:
    compile_for_auto()
    compile_the_rest()


def compile_for_auto() -> None:
    """What plain `auto` flows need, which is all that most networks need at first."""
    router = _played(
        _SQUARE, [Flow(f"{src}-{dst}", src, dst) for src, dst in permutations("abcd", 2)]
    )
    router.observe_all([Measurement("a", "c", None)] * SMALLEST_QUICK_BATCH, received=6.0)
    router.react()
    router.apply(router.network)


def compile_the_rest() -> None:
    """Learners with a point of their own, flows with few hops, and paths of a rank above 0."""
    links = (*_SQUARE, Link("d", "e", last_resort=True))
    flows = [
        Flow(name, "a", "d", learner=name, max_hops=3) for name in ("ogd", "ogd-lazy", "hedge")
    ]
    _played(links, [*flows, Flow("last", "a", "e", max_hops=3)]).explain("last")


def _played(links: tuple[Link, ...], flows: list[Flow]) -> Router:
    router = Router(Network(nodes_of(links), links, tuple(flows)))
    for now in range(6):
        for position, link in enumerate(links):
            router.observe(link.src, link.dst, 1.0 + 90 * (position == now // 3 + 3))
        router.step(now)
    return router
