"""What marks the things in the kernel that are the agent's."""

from collections.abc import Mapping
from typing import Any

TABLE = "hindsight"
"""In the netdev and inet families of nftables."""
ALIAS = "hindsight-router"
"""Of its devices."""
PROTOCOL = 147
"""Of its routes, and of the policy rules that an earlier release has left."""
RULE_PROTOCOL = 2
"""The kernel's own. When systemd-networkd starts, it deletes every rule that has another."""
FIRST_PRIORITY, LAST_PRIORITY = 32700, 32706
METRIC = 947
PORT = 9479
OUTER_DEVICE, INNER_DEVICE = "hindsight0", "hindsight1"
"""A veth pair. The node's routes lead into the outer end, and deliveries come out of it."""
OUTER_MAC = "02:48:52:00:00:01"
QDISC = 0x947
"""The handle of a tunnel's shaper. A packet's priority names its class there, or it goes round."""
VOICE_CLASS, CONTROL_CLASS, BULK_CLASS = 0x16, 0x26, 0x30
"""The last digit is what an uplink's own pfifo_fast goes by: 6 is interactive, and 0 ordinary."""


def is_own_rule(listed: Mapping[str, Any]) -> bool:
    """Of a policy rule as `ip -details -json -Numeric` lists it."""
    if listed.get("protocol") == str(RULE_PROTOCOL):
        return bool(FIRST_PRIORITY <= listed["priority"] <= LAST_PRIORITY)
    return listed.get("protocol") == str(PROTOCOL)
