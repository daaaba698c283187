"""Shaping, with the queues that stock kernels have."""

import json
from time import monotonic, sleep

from lab.distros.guest.testbed import Testbed
from lab.processes import eventually
from lab.traffic import Bulk, Call
from router.agent.linux.names import BULK_CLASS, QDISC, VOICE_CLASS

RATE_MBPS = 2
AMPLE_MBPS = 1000


def a_full_link_gets_fq_codel_under_htb(lab: Testbed) -> None:
    def packets_in(number: int) -> int:
        queues = _queues(lab, lab.tunnel_to_hq())
        if queues.get(f"{QDISC:x}:", {}).get("kind") != "htb":
            return 0
        leaf = queues.get(f"{number:x}0:", {})
        return leaf["packets"] if leaf.get("kind") == "fq_codel" else 0

    for flow in ("shop-hq", "calls"):
        lab.route(flow, "shop hq")
    lab.direct.set(rate_mbps=(RATE_MBPS, None))
    try:
        with lab.call("shop", "hq") as call, lab.bulk("shop", "hq", connections=4) as bulk:
            eventually(lambda: packets_in(VOICE_CLASS) and packets_in(BULK_CLASS), 60)
            eventually(lambda: _shares_well(call, bulk), 30)
    finally:
        lab.direct.set(rate_mbps=(AMPLE_MBPS, None))
    assert not lab.report("shop")["problems"]


def an_uplink_keeps_its_cake(lab: Testbed) -> None:
    def cake() -> dict:
        [queue] = _queues(lab, device).values()
        assert queue["kind"] == "cake", queue
        return queue

    device = lab.wires["shop-dc"].device
    lab.route("shop-dc", "shop dc")
    lab.here.run(f"tc qdisc replace dev {device} root cake bandwidth {RATE_MBPS}mbit")
    try:
        with lab.call("shop", "dc") as call, lab.bulk("shop", "dc", connections=4) as bulk:
            eventually(lambda: cake()["bytes"] > 5e5, 60)
            assert call.flows()
            assert RATE_MBPS / 4 < bulk.mbps() < RATE_MBPS, bulk.mbps()
            assert lab.path("shop-dc") == "shop dc"
    finally:
        lab.here.run(f"tc qdisc delete dev {device} root")


def _shares_well(call: Call, bulk: Bulk) -> bool:
    """Over the next two seconds. The modem holds 1.6 s when it is full."""
    since = monotonic()
    sleep(2.3)
    is_prompt = call.loss(since, since + 2, late_ms=200) < 0.1
    return is_prompt and bulk.mbps(since) > RATE_MBPS / 4


def _queues(lab: Testbed, device: str) -> dict[str, dict]:
    listed = json.loads(lab.here.run(f"tc -json -statistics qdisc show dev {device}"))
    return {each["handle"]: each for each in listed}
