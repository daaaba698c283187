"""A few TCP connections use every path of a spread route."""

import pytest

from lab.overlay import describe
from lab.processes import eventually


@pytest.mark.parametrize("connections", [1, 2])
def test_a_path_with_a_small_weight_carries_its_part_of_one_or_two_connections(lay, connections):
    lab = lay(describe("a-b:x a-b:y"), 15, 15)
    for wire in lab.wires.values():
        wire.set(rate_mbps=4, buffer_bytes=10**6)
    publish = lab.start().take_over()
    weights = {"x": 0.02, "y": 0.98}
    paths = [{"path": ["a", "b"], "links": [k], "weight": weights[k]} for k in weights]
    publish("a-b", paths=paths, links=["y"], spread=True)
    lab.sites["b"].sysctl({"net.ipv4.tcp_rmem": "4096 30000 30000"})  # So that no queue builds.

    def carried():
        return min(wire.counts()["large"][0] for wire in lab.wires.values())

    with lab.bulk("a", "b", connections=connections):
        eventually(lambda: carried() > 8)
