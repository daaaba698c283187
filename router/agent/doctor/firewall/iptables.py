"""Reading what `iptables-save` prints."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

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

PRIORITIES = {"raw": -300, "mangle": -150, "filter": 0, "security": 50, "nat": 100}
FIELDS = {
    **dict.fromkeys(("--dport", "--dports"), "dport"),
    **dict.fromkeys(("--sport", "--sports"), "sport"),
    **dict.fromkeys(("--state", "--ctstate"), "state"),
    "-s": "saddr",
    "-d": "daddr",
    "-i": "iif",
    "-o": "oif",
    "-p": "protocol",
    "--mark": "mark",
    "--dst-type": "daddr_type",
    "--pkt-type": "pkttype",
}
PLAIN_MODULES = {"tcp", "udp", "multiport", "comment", "state", "conntrack", "mark"}
PLAIN_MODULES |= {"addrtype", "pkttype"}
"""Their options say all that they do."""
ACTIONS = {
    **dict.fromkeys(("ACCEPT", "NFQUEUE", "QUEUE"), Action.ACCEPT),
    **dict.fromkeys(("DROP", "REJECT"), Action.DROP),
    **dict.fromkeys(("MASQUERADE", "SNAT", "NETMAP"), Action.TRANSLATE),
    "RETURN": Action.RETURN,
}
CHANGED_FIELDS = {"MARK": "mark", "CONNMARK": "mark", "NOTRACK": "state"}
_WORD = re.compile(r'"(?:\\.|[^"\\])*"|\S+')


def parse(lines: Iterable[str], program: str, name: str, version: int) -> Table:
    """One table."""
    bases, declared, chains = [], set(), defaultdict(list)
    for line in lines:
        words = _WORD.findall(line) if '"' in line else line.split()
        if line.startswith(":"):
            chain, policy = words[0][1:], words[1]
            declared.add(chain)
            if policy in ACTIONS:
                bases.append(BaseChain(chain, chain.lower(), PRIORITIES[name], ACTIONS[policy]))
        elif line.startswith("-A ") and (rule := _rule(words[2:], declared)):
            chains[words[1]].append(rule)
    return Table(program, name, (version,), bases, dict(chains))


def _rule(words: Sequence[str], chains: Container[str]) -> Rule | None:
    """None if it only counts, logs or the like."""
    matches, module = list[Match](), ""
    for option, argument, is_negated in _options(words):
        if option in ("-j", "-g"):
            if argument in chains:
                return Rule(matches, Action.JUMP if option == "-j" else Action.GOTO, argument)
            if field := CHANGED_FIELDS.get("NOTRACK" if "--notrack" in words else argument):
                return Rule(
                    matches, Action.CHANGE, field, _mark(words) if argument == "MARK" else None
                )
            return Rule(matches, ACTIONS[argument]) if argument in ACTIONS else None
        if option == "-m":
            module = argument
            if module not in PLAIN_MODULES:
                matches.append(UNDECIDED)
        elif option != "--comment" and (not module or module in PLAIN_MODULES):
            matches.append(_match(option, argument, is_negated))
    return None


def _mark(words: Sequence[str]) -> int | None:
    """However a mark was set, it is saved as `--set-xmark`."""
    given = (argument for option, argument, _ in _options(words) if option == "--set-xmark")
    return next((int(each.partition("/")[0], 0) for each in given), None)


def _options(words: Sequence[str]) -> Iterator[tuple[str, str, bool]]:
    """Each with the word after it, and whether `!` comes before it."""
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        if word.startswith("-") and before != "--comment":
            yield word, after, before == "!"


def _match(option: str, argument: str, is_negated: bool) -> Match:
    try:
        field = FIELDS[option]
        return Match(field, [_value(field, each) for each in argument.split(",")], is_negated)
    except (KeyError, ValueError):
        return UNDECIDED


def _value(field: str, text: str) -> Value:
    if field in ("saddr", "daddr"):
        return Span.of_prefix(text)
    if field in ("iif", "oif"):
        return re.sub(r"\+$", "*", text)
    if field in ("sport", "dport"):
        first, _, last = text.partition(":")
        return Span(int(first), int(last or first))
    if field == "protocol":
        return Span.of(PROTOCOLS.get(text) or int(text))
    if field == "mark":  # A packet's mark is 0 or not known, so no mask makes a difference.
        return Span.of(int(text.partition("/")[0], 0))
    return text.lower()
