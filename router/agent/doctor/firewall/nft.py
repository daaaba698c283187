"""Reading what `nft --json` prints."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from router.agent.doctor.firewall.rules import (
    PROTOCOLS,
    UNDECIDED,
    Action,
    BaseChain,
    Match,
    Rule,
    Span,
    Table,
    Value,
)

VERSIONS = {"ip": (4,), "ip6": (6,), "inet": (4, 6)}
FIELDS = {
    **dict.fromkeys(("meta iif", "meta iifname"), "iif"),
    **dict.fromkeys(("meta oif", "meta oifname"), "oif"),
    **dict.fromkeys(("meta l4proto", "ip protocol", "ip6 nexthdr"), "protocol"),
    **dict.fromkeys(("ip saddr", "ip6 saddr"), "saddr"),
    **dict.fromkeys(("ip daddr", "ip6 daddr"), "daddr"),
    **dict.fromkeys(("tcp sport", "udp sport", "th sport"), "sport"),
    **dict.fromkeys(("tcp dport", "udp dport", "th dport"), "dport"),
    "meta nfproto": "version",
    "meta mark": "mark",
    "meta pkttype": "pkttype",
    "ct state": "state",
    "ct status": "status",
    "fib daddr type": "daddr_type",
}
NUMBERS = {**PROTOCOLS, "ipv4": 4, "ipv6": 6}
HEADERS = {name: Match("protocol", [Span.of(number)]) for name, number in PROTOCOLS.items()}
HEADERS |= {"ip": Match("version", [Span.of(4)]), "ip6": Match("version", [Span.of(6)])}
"""A match on a field of a header implies that the packet has that header."""
ACTIONS = {
    **dict.fromkeys(("accept", "queue"), Action.ACCEPT),
    **dict.fromkeys(("drop", "reject"), Action.DROP),
    **dict.fromkeys(("masquerade", "snat"), Action.TRANSLATE),
    "return": Action.RETURN,
    "jump": Action.JUMP,
    "goto": Action.GOTO,
}
FILTERING, NAT = ("filter", "route"), ("nat",)
"""Types of base chain."""
HARMLESS = {"counter", "log", "set", "flow"}

Sets = Mapping[str, list[Any]]
"""The elements of those that have been read, by names such as `@peers`."""


def parse(
    entries: Iterable[dict[str, Any]], family: str, name: str, sets: Sets, types: Sequence[str]
) -> Table:
    """One table, with its base chains of those types."""
    bases = []
    chains: dict[str, list[Rule]] = defaultdict(list)
    for entry in entries:
        [(kind, it)] = entry.items()
        if kind == "table" and "dormant" in it.get("flags", ()):
            break
        if kind == "chain" and is_base(it, types):
            bases.append(BaseChain(it["name"], it["hook"], it["prio"], ACTIONS[it["policy"]]))
        elif kind == "rule":
            chains[it["chain"]] += _rules(it["expr"], sets)
    return Table("nft", f"{family} {name}", VERSIONS[family], bases, dict(chains))


def is_base(chain: Mapping[str, Any], types: Sequence[str]) -> bool:
    return chain["family"] in VERSIONS and chain.get("type") in types


def _rules(statements: Iterable[Any], sets: Sets) -> Iterator[Rule]:
    """A verdict map makes one for each of its entries."""
    matches: list[Match] = []
    for statement in statements:
        if isinstance(statement, str):  # An old nft prints what it has no JSON for as text.
            matches.append(UNDECIDED)
            continue
        [(kind, it)] = statement.items()
        if kind == "match":
            matches += _matches(it["left"], it["op"], it["right"], sets)
        elif kind in ACTIONS:
            yield _verdict(matches, statement)
        elif kind == "vmap":
            entries = _elements(it["data"], sets)
            if entries is None:
                yield Rule([*matches, UNDECIDED], Action.ACCEPT)
            for key, verdict in entries or ():
                yield _verdict([*matches, *_matches(it["key"], "==", key, sets)], verdict)
        elif kind == "mangle":
            if _name(it["key"]) == "meta mark":
                yield Rule(matches.copy(), Action.CHANGE, "mark", _mark(it["value"]))
        elif kind == "notrack":
            yield Rule(matches.copy(), Action.CHANGE, "state")
        elif kind not in HARMLESS:
            matches.append(UNDECIDED)


def _mark(value: Any) -> int | None:
    """Of `meta mark set 1`, or of `meta mark set meta mark & 0xff00 | 1`."""
    if isinstance(value, dict) and (operands := value.get("|") or value.get("^")):
        value = operands[-1]
    return value if isinstance(value, int) else None


def _verdict(matches: Sequence[Match], statement: Mapping[str, Any]) -> Rule:
    [(kind, it)] = statement.items()
    if kind == "continue":
        return Rule(matches, Action.JUMP, kind)  # No chain can have that name.
    return Rule(matches, ACTIONS[kind], it["target"] if kind in ("jump", "goto") else "")


def _matches(left: Any, operator: str, right: Any, sets: Sets) -> list[Match]:
    if "concat" in left:
        return _concatenation(left["concat"], operator, right, sets)
    if "&" in left and _name(left["&"][0]) == "meta mark":
        left = left["&"][0]  # A packet's mark is 0 or not known, so no mask makes a difference.
    name = _name(left)
    implied = [HEADERS[header]] if (header := name.partition(" ")[0]) in HEADERS else []
    elements = _elements(right, sets)
    if name not in FIELDS or elements is None or operator not in ("==", "!=", "in"):
        return [*implied, UNDECIDED]
    try:
        values = [_value(FIELDS[name], each) for each in elements]
    except (KeyError, TypeError, ValueError):
        return [*implied, UNDECIDED]
    return [*implied, Match(FIELDS[name], values, operator == "!=")]


def _concatenation(parts: list[Any], operator: str, right: Any, sets: Sets) -> list[Match]:
    """Each part must be in its column. With several rows, that is needed but not enough."""
    rows = [_bare(each).get("concat") for each in _elements(right, sets) or ()]
    if operator != "==" or not rows or not all(rows):
        return [UNDECIDED]
    matches = [UNDECIDED] if len(rows) > 1 else []
    for part, column in zip(parts, zip(*rows, strict=True), strict=True):
        matches += _matches(part, operator, list(column), sets)
    return matches


def _name(expression: Mapping[str, Any]) -> str:
    """As nft writes it."""
    [(kind, it)] = expression.items()
    if kind == "payload":
        return f"{it.get('protocol')} {it.get('field')}"
    if kind == "fib":
        flags = it.get("flags", [])
        return f"fib {flags if isinstance(flags, str) else ' . '.join(flags)} {it['result']}"
    return f"{kind} {it['key']}" if kind in ("meta", "ct") else ""


def _elements(right: Any, sets: Sets) -> list[Any] | None:
    """None for a set that has not been read."""
    if isinstance(right, str) and right.startswith("@"):
        return sets.get(right)
    if isinstance(right, dict) and "set" in right:
        right = right["set"]
    return right if isinstance(right, list) else [right]


def _bare(element: Any) -> Any:
    """Without its timeout, counter or comment."""
    return element["elem"]["val"] if isinstance(element, dict) and "elem" in element else element


def _value(field: str, element: Any) -> Value:
    element = _bare(element)
    if isinstance(element, int):
        return Span.of(element)
    if isinstance(element, dict):
        if "prefix" in element:
            return Span.of_prefix("{addr}/{len}".format(**element["prefix"]))
        first, last = (_value(field, each) for each in element["range"])
        if isinstance(first, str) or isinstance(last, str):
            raise ValueError("a range of names")
        return Span(first.first, last.last)
    if field in ("saddr", "daddr"):
        return Span.of_prefix(element)
    if field in ("protocol", "version"):
        return Span.of(NUMBERS[element])
    return "unicast" if (field, element) == ("pkttype", "host") else str(element)
