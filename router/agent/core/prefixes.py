"""Who owns each prefix, and which of a node's flows takes a packet that is sent to it."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from ipaddress import ip_network
from typing import NamedTuple

from router.errors import InputError
from router.network.model import Address, Prefix
from router.protocol.config import Compiled, FlowConfig


class Selector(NamedTuple):
    """A flow, for those of its sources that have one length and IP version."""

    flow: FlowConfig
    sources: tuple[Prefix, ...]


class PrefixTable:
    def __init__(self, compiled: Compiled, flows: list[FlowConfig]) -> None:
        topology, node = compiled.topology, compiled.config.node
        self.lists = {
            digest: tuple(map(read_prefix, texts))
            for digest, texts in topology.prefix_lists.items()
        }
        self.owned = {
            each.name: self.lists[each.prefixes] for each in topology.nodes if each.prefixes
        }
        self.own = self.owned.get(node, ())
        self.carried: dict[Prefix, tuple[FlowConfig, ...]] = {}
        """In the order of the configuration."""
        for flow in flows:
            versions = {each.version for each in self.sources_of(flow)} or {4, 6}
            for prefix in self.lists[flow.prefixes]:
                if prefix.version in versions:
                    self.carried[prefix] = (*self.carried.get(prefix, ()), flow)
        for prefix in self.carried:
            if prefix.prefixlen == 0 and (lone := self._lone_picker(prefix)):
                some = "marked packets" if lone.dscp else "some ports"
                raise InputError(
                    f"the flow {lone.name!r} takes {prefix} for {some} only, which"
                    " would leave the others no way out; add a flow for them, or list its prefixes"
                )

    def sources_of(self, flow: FlowConfig) -> tuple[Prefix, ...]:
        return self.lists[flow.sources] if flow.sources else ()

    def selectors(self, flows: Iterable[FlowConfig], version: int) -> list[Selector]:
        """In the order in which to try them, which is the most specific first."""
        selectors = []
        for flow in flows:
            by_length = defaultdict(list)
            for source in self.sources_of(flow):
                if source.version == version:
                    by_length[source.prefixlen].append(source)
            selectors += [Selector(flow, tuple(each)) for each in by_length.values() or [[]]]
        return sorted(selectors, key=_specificity, reverse=True)

    def is_owned(self, address: Address) -> bool:
        """By any node, other than as part of a default route."""
        owned = (prefix for prefixes in self.owned.values() for prefix in prefixes)
        return any(prefix.prefixlen and address in prefix for prefix in owned)

    def cautions(self) -> Iterator[str]:
        """A route cannot take only some ports, so the rest lose the way that they had before."""
        owned = {each for prefixes in self.owned.values() for each in prefixes if each.prefixlen}
        named = set()
        for prefix, flows in self.carried.items():
            if any(flow.ports for flow in flows) and not _is_within(prefix, owned):
                flow = self._lone_picker(prefix)
                if flow and flow.ports and flow.name not in named:
                    named.add(flow.name)
                    yield (
                        f"the flow {flow.name!r} takes {prefix} for some ports only, and other"
                        " packets to it are dropped; add a flow for them"
                    )

    def _lone_picker(self, prefix: Prefix) -> FlowConfig | None:
        """A flow that draws in packets for this prefix which no flow then takes."""
        around = (self.carried.get(each, ()) for each in _supernets(prefix))
        plain = [flow for flows in around for flow in flows if not (flow.dscp or flow.ports)]
        if any(not flow.sources for flow in plain):
            return None
        served = {source for flow in plain for source in self.sources_of(flow)}
        for flow in self.carried[prefix]:
            sources = [each for each in self.sources_of(flow) if each.version == prefix.version]
            if not all(
                _is_within(each, served) for each in sources or [prefix.supernet(prefix.prefixlen)]
            ):
                return flow
        return None


def read_prefix(text: str) -> Prefix:
    if "%" in text:  # An IPv6 zone is free text, and addresses go into scripts.
        raise InputError(f"{text!r} has a zone")
    try:
        return ip_network(text)
    except ValueError as error:
        raise InputError(str(error)) from None


def _specificity(selector: Selector) -> tuple[int, ...]:
    flow, sources = selector
    kinds = bool(sources), bool(flow.ports), bool(flow.dscp)
    return sum(kinds), *kinds, sources[0].prefixlen if sources else 0


def _supernets(prefix: Prefix) -> Iterator[Prefix]:
    """With itself."""
    return (prefix.supernet(bits) for bits in range(prefix.prefixlen + 1))


def _is_within(prefix: Prefix, others: Container[Prefix]) -> bool:
    return any(each in others for each in _supernets(prefix))
