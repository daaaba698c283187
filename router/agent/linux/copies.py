"""The rules that send a packet along two paths, and deliver only the first to arrive.

Both copies carry one random id. So there is no counter to restart, and sources need not agree.
"""

from router.agent.core.desired import Copy
from router.agent.linux.nftables import Chain
from router.protocol.config import FlowConfig
from router.protocol.frames import ID_BYTES, TAG_BYTES

MOST_KBYTES_A_SECOND = 750
"""Of a flow with `copies: auto`. It holds a flood back until the daemon ends the copies."""
_ID_BITS = 8 * ID_BYTES

SETS = {"seen": "type ether_addr; size 65535; flags dynamic, timeout; timeout 2s;"}
FIRST_COPY = Chain(
    (
        # The key ends with the packet's IPv4 identification, or its IPv6 length.
        f"@ll,0,{_ID_BITS} set @ll,{8 + 8 * TAG_BYTES},{_ID_BITS} @ll,{_ID_BITS},16 set @nh,32,16",
        # One atomic step, as the copies may be on two cores. With the set full, both are delivered.
        "add @seen { ether daddr limit rate over 1/hour burst 1 packets } drop",
        f"@ll,0,{_ID_BITS} set 0 goto deliver",  # Or the id could pass for a check's tag.
    )
)


def send(flow: FlowConfig, copy: Copy, index: str, copy_index: str) -> str:
    """Past the limit it leaves the packet as it was, for a rule that sends it once."""
    limit = "" if flow.is_always_copied else f"limit rate {MOST_KBYTES_A_SECOND} kbytes/second "
    first, second = 8 * len(copy.first_header), 8 * len(copy.second_header)
    return (
        f"{limit}@ll,{first},{_ID_BITS} set numgen random mod {2**_ID_BITS - 1}"
        f" @ll,0,{first} set 0x{copy.first_header.hex()} dup to {index}"
        f" @ll,{second},{_ID_BITS} set @ll,{first},{_ID_BITS}"
        f" @ll,0,{second} set 0x{copy.second_header.hex()} fwd to {copy_index}"
    )
