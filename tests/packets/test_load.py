"""Real TCP fills real queues, with no capacity in the file."""

from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from lab.overlay import describe
from lab.processes import eventually
from lab.traffic import transfer

CAPACITIES_MBPS = {"fibre": 10, "dsl": 6}
CONNECTIONS, PAYLOAD = 16, bytes(1_000_000)


def test_tcp_is_spread_over_two_full_links_without_a_stampede_and_comes_back(lay):
    lab = lay(describe("a-b:fibre a-b:dsl"), 5, 15)
    for link, mbps in CAPACITIES_MBPS.items():
        shaper = f"tbf rate {mbps}mbit burst 6k latency 200ms"
        lab.sites["a"].run(f"tc qdisc add dev {lab.wires[f'a-b:{link}'].device} root {shaper}")
    client = lab.start().client("router/routes/a-b")

    def metric(name, **labels):
        with lab.home.inside():
            return lab.daemon.metric(name, **labels)

    eventually(lambda: metric("router_rounds_total") > 12)

    ends = lab.sites["a"], lab.sites["b"], lab.address("b")
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        transfers = [pool.submit(transfer, *ends, PAYLOAD) for _ in range(CONNECTIONS)]
        eventually(lambda: metric("router_links_full") and client.route("a-b")["spread"])
        assert all(each.result() == PAYLOAD for each in transfers)

    eventually(lambda: not client.route("a-b")["spread"] and lab.path("a-b") == "a fibre:b", 30)
    assert len(list(groupby(route["links"] for route in client.history("a-b")))) <= 12
    for link, mbps in CAPACITIES_MBPS.items():
        learned = metric("router_link_capacity_bits_per_second", src="a", link=link)
        assert learned == pytest.approx(mbps * 1e6, rel=0.35)
