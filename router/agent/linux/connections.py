"""The rules that find which connection a packet from the host belongs to.

Later fragments have no ports, and an ICMP error has them only in the packet that it quotes. So that
all of a connection's packets are treated alike, its ports, protocol and source are first written
into the frame's address bytes, which are free until the path is. Later rules read them there.
"""

from router.agent.core.desired import BUCKETS
from router.agent.linux.nftables import Chain, one_of

IP = {4: "ip", 6: "ip6"}
SOURCE_PORT, DESTINATION_PORT, PROTOCOL = "@ll,0,16", "@ll,16,16", "@ll,32,8"
_PORTS, _SOURCE = "@ll,0,32", "@ll,48,32"
"""Of an IPv6 source, the last four bytes."""
PROTOCOL_NUMBERS = {"tcp": 6, "udp": 17, "dccp": 33, "sctp": 132, "udplite": 136}
"""Of those that begin with two ports. Any other is written as 0."""
_WITH_PORTS = one_of(PROTOCOL_NUMBERS.values())
_AS_NUMBERS = one_of(f"{number} : {number}" for number in PROTOCOL_NUMBERS.values())
_BLANK = "00:00:00:00:00:00"


def key(version: int) -> str:
    return f"{IP[version]} daddr . ether daddr . ether saddr"


def key_type(version: int) -> str:
    return f"ipv{version}_addr . ether_addr . ether_addr"


def bucket(version: int) -> str:
    return _hash(key(version), BUCKETS)


def _hash(fields: str, count: int = 2**32 - 1) -> str:
    """With a fixed seed, since each rule would otherwise draw its own."""
    return f"jhash {fields} mod {count} seed 0x947"


def _fragments(version: int, is_first: str, is_later: str, identification: str) -> list[str]:
    """A first fragment leaves its ports for the others, under a hash of what they share."""
    datagram = f"{IP[version]} saddr . {IP[version]} daddr . meta l4proto . ether saddr"
    hashing = f"{_SOURCE} set {_hash(identification)} {_SOURCE} set {_hash(datagram)}"
    return [
        f"{is_first} {hashing} add @fragments {{ ether saddr : ether daddr }}",
        f"{is_later} {hashing} {_PORTS} set 0 ether daddr set ether saddr map @fragments",
    ]


def _quoted(is_error: str, protocol_at: int, destination_at: int, ports_at: int) -> str:
    """The packet that an error quotes went the other way. Offsets are in its own bytes."""

    def field(offset: int, length: int) -> str:
        return f"@th,{8 * (8 + offset)},{8 * length}"

    return (
        f"{is_error} {field(protocol_at, 1)} {_WITH_PORTS}"
        f" {SOURCE_PORT} set {field(ports_at + 2, 2)} {DESTINATION_PORT} set {field(ports_at, 2)}"
        f" {PROTOCOL} set {field(protocol_at, 1)} {_SOURCE} set {field(destination_at, 4)}"
    )


def _whole_tcp(match: str, source: str) -> str:
    """Most packets are, so they have a rule that needs no lookup."""
    blank = f"@ll,32,64 set {PROTOCOL_NUMBERS['tcp'] << 56:#x}"
    return f"{match} {blank} {_PORTS} set @th,0,32 {_SOURCE} set {source} return"


CHAINS = {
    "identify": Chain(
        (
            _whole_tcp("ip protocol tcp ip frag-off & 0x3fff == 0", "@nh,96,32"),
            _whole_tcp("ip6 nexthdr tcp", "@nh,160,32"),
            f"ether daddr set {_BLANK} ether saddr set {_BLANK}",
            f"{PROTOCOL} set meta l4proto map {_AS_NUMBERS} {_PORTS} set @th,0,32",
            "meta protocol vmap { ip : goto identify_v4, ip6 : goto identify_v6 }",
        )
    ),
    "identify_v4": Chain(
        (
            *_fragments(4, "ip frag-off & 0x3fff == 0x2000", "ip frag-off & 0x1fff != 0", "ip id"),
            f"{_SOURCE} set @nh,96,32",
            _quoted("ip frag-off & 0x1fff == 0 icmp type { 3, 11, 12 } @th,64,8 0x45", 9, 16, 20),
        )
    ),
    "identify_v6": Chain(
        (
            *_fragments(6, "frag frag-off 0", "frag frag-off != 0", "frag id"),
            f"{_SOURCE} set @nh,160,32",
            _quoted("ip6 nexthdr icmpv6 icmpv6 type { 1, 2, 3, 4 }", 6, 36, 40),
        )
    ),
}
SETS = {
    "fragments": "type ether_addr : ether_addr; size 16384; flags dynamic, timeout; timeout 1s;"
}
