"""Compile every kernel, so that no real round has to."""

from router.engine.links.batch import SMALLEST_QUICK_BATCH
from router.engine.router import Router
from router.network import Flow, Link, Network
from router.network.model import nodes_of
from router.protocol.measurements import Measurement


def compile_kernels() -> None:
    # Dense, with cycles, and with a last resort that is the only way to e.
    links = (
        *(Link(*ends) for ends in ("ab", "bc", "cd", "ac", "bd")),
        Link("d", "e", last_resort=True),
    )
    flows = [Flow(name, "a", "d", learner=name) for name in ("auto", "ogd", "hedge")]
    flows += [Flow(f"{src}-e", src, "e") for src in "abcd"]
    router = Router(Network(nodes_of(links), links, tuple(flows)))
    for now in range(6):
        for position, link in enumerate(links):
            router.observe(link.src, link.dst, 1.0 + 90 * (position == now // 3 + 3))
        router.step(now)
    router.observe_all([Measurement("a", "c", None)] * SMALLEST_QUICK_BATCH, received=6.0)
    router.react()
    router.explain("auto")
    router.apply(router.network)
