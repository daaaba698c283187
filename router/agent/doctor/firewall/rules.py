"""A firewall's rules in one form, whichever program wrote them, and a packet's way through them.

A match may be undecided, because it is of a kind that is not understood or asks about something
that the packet leaves open. A packet counts as dropped only if it is whichever way those go.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from fnmatch import fnmatchcase
from socket import AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP, inet_pton
from typing import NamedTuple

from router.network.model import Prefix

PROTOCOLS = {"icmp": 1, "igmp": 2, "tcp": IPPROTO_TCP, "udp": IPPROTO_UDP, "gre": 47, "esp": 50}
PROTOCOLS |= {"ah": 51, "ipv6-icmp": 58, "icmpv6": 58, "ospf": 89, "vrrp": 112, "sctp": 132}


class Span(NamedTuple):
    """Of numbers, such as ports or addresses."""

    first: int
    last: int

    @classmethod
    def of(cls, number: int) -> "Span":
        return cls(number, number)

    @classmethod
    def of_prefix(cls, prefix: Prefix | str) -> "Span":
        """Raises `ValueError`. A block list has thousands, and `ipaddress` is slow."""
        address, _, length = str(prefix).partition("/")
        try:
            packed = inet_pton(AF_INET6 if ":" in address else AF_INET, address)
        except OSError:
            raise ValueError(f"{address!r} is no address") from None
        host_mask = (1 << len(packed) * 8 - int(length)) - 1 if length else 0
        return cls(int.from_bytes(packed) & ~host_mask, int.from_bytes(packed) | host_mask)


Value = Span | str
Packet = Mapping[str, Value]
"""By field: version, protocol, saddr, daddr, sport, dport, iif, oif, state, status, mark,
pkttype and daddr_type. One that is left out may be anything."""
ORDINARY: Packet = {"status": "none", "pkttype": "unicast"}


class Match(NamedTuple):
    field: str
    values: Sequence[Value] = ()
    """A name may end in `*`."""
    is_negated: bool = False

    def holds(self, packet: Packet) -> bool | None:
        if self.field not in packet:
            return None
        found: bool | None = False
        for value in self.values:
            if fits := _fits(packet[self.field], value):
                return not self.is_negated
            if fits is None:
                found = None
        return None if found is None else self.is_negated


UNDECIDED = Match("")


class Action(Enum):
    ACCEPT = auto()
    DROP = auto()
    RETURN = auto()
    JUMP = auto()
    GOTO = auto()
    CHANGE = auto()
    TRANSLATE = auto()
    """The source address."""


class Rule(NamedTuple):
    matches: Sequence[Match]
    action: Action
    target: str = ""
    """The chain that it goes to, or the field that it changes."""
    mark: int | None = None
    """The bits that it sets, if it names them."""


class BaseChain(NamedTuple):
    name: str
    hook: str
    priority: int
    policy: Action


class Table(NamedTuple):
    program: str
    """That edits it, such as `nft` or `ip6tables-legacy`."""
    name: str
    versions: tuple[int, ...]
    bases: Sequence[BaseChain]
    chains: Mapping[str, Sequence[Rule]]


class Drop(NamedTuple):
    table: Table
    base: BaseChain


def find_drop(tables: Iterable[Table], hooks: Sequence[str], packet: Packet) -> Drop | None:
    """An accept ends only its own base chain, so the packet must pass them all."""
    fields = {"mark": Span.of(0), **packet}
    for table, base in _bases(tables, hooks, packet):
        ends = _Walk(table, fields).ends_of(base.name)
        if {base.policy if end is Action.RETURN else end for end in ends} == {Action.DROP}:
            return Drop(table, base)
    return None


def find_marks(tables: Iterable[Table], hook: str, packet: Packet) -> list[tuple[int, bool]]:
    """Those that rules may give it, each with whether it certainly ends up with that one."""
    fields = {"mark": Span.of(0), **packet}
    changes = [
        change
        for table, base in _bases(tables, [hook], packet)
        for change in _Walk(table, fields).markings(base.name, set(), is_certain=True)
    ]
    return [(mark, is_certain and len(changes) == 1) for mark, is_certain in changes if mark]


def may_translate(tables: Iterable[Table], packet: Packet) -> bool:
    for table, base in _bases(tables, ["postrouting"], packet):
        is_opaque = table.program == "nft" and base.name.isupper()  # nft hides iptables' targets.
        if is_opaque or Action.TRANSLATE in _Walk(table, dict(packet)).ends_of(base.name):
            return True
    return False


def _bases(
    tables: Iterable[Table], hooks: Sequence[str], packet: Packet
) -> list[tuple[Table, BaseChain]]:
    """In the order that the packet meets them."""
    bases = [
        (table, base)
        for table in tables
        for base in table.bases
        if base.hook in hooks and packet["version"] in [Span.of(it) for it in table.versions]
    ]
    return sorted(bases, key=lambda each: (hooks.index(each[1].hook), each[1].priority))


class _Walk:
    def __init__(self, table: Table, packet: dict[str, Value]) -> None:
        self._chains, self._packet = table.chains, packet
        self._known: dict[tuple[str, int], set[Action]] = {}

    def ends_of(self, chain: str) -> set[Action]:
        """Which of ACCEPT, DROP, TRANSLATE and RETURN may become of the packet there."""
        key = chain, len(self._packet)  # Fields only ever go.
        if key not in self._known:
            self._known[key] = self._follow(chain)
        return self._known[key]

    def markings(
        self, chain: str, visited: set[str], *, is_certain: bool
    ) -> Iterator[tuple[int | None, bool]]:
        """The mark of each rule that may change it, and whether the packet must meet that rule."""
        visited.add(chain)
        for rule in self._chains.get(chain, ()):
            holds = self._holds(rule)
            if holds is False:
                continue
            is_met = is_certain and bool(holds)
            if rule.action is Action.CHANGE:
                self._packet.pop(rule.target, None)
                if rule.target == "mark":
                    yield rule.mark, is_met
                continue
            if rule.target and rule.target not in visited:
                yield from self.markings(rule.target, visited, is_certain=is_met)
            outcomes = self.ends_of(rule.target) if rule.action is Action.JUMP else set()
            if holds and Action.RETURN not in outcomes:
                return
            is_certain = is_certain and outcomes == {Action.RETURN}

    def _follow(self, chain: str) -> set[Action]:
        ends: set[Action] = set()
        for rule in self._chains.get(chain, ()):
            holds = self._holds(rule)
            if holds is False:
                continue
            if rule.action is Action.CHANGE:
                self._packet.pop(rule.target, None)
                continue
            outcomes = self.ends_of(rule.target) if rule.target else {rule.action}
            comes_back = rule.action is Action.JUMP and Action.RETURN in outcomes
            ends |= outcomes - {Action.RETURN} if comes_back else outcomes
            if holds and not comes_back:
                return ends
        return ends | {Action.RETURN}

    def _holds(self, rule: Rule) -> bool | None:
        verdict: bool | None = True
        for match in rule.matches:
            holds = match.holds(self._packet)
            if holds is False:
                return False
            verdict = verdict and holds
        return verdict


def _fits(own: Value, wanted: Value) -> bool | None:
    if isinstance(own, str) and isinstance(wanted, str):
        return fnmatchcase(own, wanted)
    if isinstance(own, str) or isinstance(wanted, str):
        return None
    if own.last < wanted.first or wanted.last < own.first:
        return False
    return True if wanted.first <= own.first and own.last <= wanted.last else None
