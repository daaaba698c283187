"""One node's part in a network, built from its compiled configuration."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from ipaddress import ip_network

from router.agent.core.numbers import exit_tag, vni_of
from router.errors import InputError
from router.network.model import Address, Prefix
from router.protocol.config import Compiled, FlowConfig, LinkSettings, Topology, TunnelConfig
from router.protocol.features import FEATURE_NAMES
from router.protocol.frames import MOST_LINKS_AT_A_NODE
from router.protocol.names import LinkKey


@dataclass(frozen=True)
class Graph:
    links: Mapping[LinkKey, LinkSettings]
    """Each direction that can carry packets."""
    no_transit: frozenset[str]

    @cached_property
    def leaving(self) -> Mapping[str, list[LinkKey]]:
        leaving = defaultdict(list)
        for key in self.links:
            leaving[key.src].append(key)
        return leaving


@dataclass(frozen=True)
class Tunnel:
    """One of the node's own links."""

    key: LinkKey
    """From this node."""
    near: Address
    far: Address
    is_trusted: bool
    is_last_resort: bool

    @cached_property
    def vni(self) -> int:
        return vni_of(self.key)

    @cached_property
    def ends(self) -> str:
        return f"{self.near} {self.far}"


@dataclass(frozen=True)
class Exit:
    """Where packets leave the overlay."""

    prefixes: frozenset[Prefix]
    """Packets for any other address are dropped."""
    tag: int


class PrefixTable:
    """Who owns each prefix, and which of this node's flows carry it."""

    def __init__(self, compiled: Compiled, flows: list[FlowConfig]) -> None:
        topology, node = compiled.topology, compiled.config.node
        self.lists = {
            digest: tuple(map(_prefix, texts)) for digest, texts in topology.prefix_lists.items()
        }
        self.owned = {
            each.name: self.lists[each.prefixes] for each in topology.nodes if each.prefixes
        }
        self.own = self.owned.get(node, ())
        self.carried: dict[Prefix, tuple[FlowConfig, ...]] = {}
        """Flows with marks come first, since they are the more specific."""
        for flow in sorted(flows, key=lambda flow: not flow.dscp):
            for prefix in self.lists[flow.prefixes]:
                self.carried[prefix] = (*self.carried.get(prefix, ()), flow)
        for prefix, carriers in self.carried.items():
            if prefix.prefixlen == 0 and carriers[-1].dscp:
                raise InputError(
                    f"the flow {carriers[-1].name!r} takes {prefix} for marked packets only, which"
                    " would leave the others no way out; add a flow for them, or list its prefixes"
                )

    def is_owned(self, address: Address) -> bool:
        """By any node, other than as part of a default route."""
        owned = (prefix for prefixes in self.owned.values() for prefix in prefixes)
        return any(prefix.prefixlen and address in prefix for prefix in owned)


class Site:
    def __init__(self, compiled: Compiled) -> None:
        """Raises `InputError` if an agent cannot run on it."""
        topology, config = compiled.topology, compiled.config
        self.compiled = compiled
        self.node, self.version, self.interval = config.node, topology.version, topology.interval
        self.link_count = sum(len(far) for group in topology.links for far in group.ends.values())
        self.flows: list[FlowConfig] = []
        self.problems: list[str] = []
        for flow in config.flows:
            if lacking := sorted(set(flow.needs).difference(FEATURE_NAMES)):
                self.problems.append(
                    f"the flow {flow.name!r} needs {' and '.join(lacking)}; upgrade this agent"
                )
            else:
                self.flows.append(flow)
        if not self.interval > 0:
            raise InputError("the interval must be above 0")
        if not all(0 <= mark < 64 for flow in self.flows for mark in flow.dscp):
            raise InputError("a DSCP is from 0 to 63")
        try:
            self.graph = _graph(topology)
            self.tunnels = _tunnels(self.node, config.tunnels)
            self.prefixes = PrefixTable(compiled, self.flows)
            brought = (self.prefixes.lists[digest] for digest in config.exit_for)
            self.exit = Exit(frozenset(self.prefixes.own).union(*brought), exit_tag(self.node))
        except LookupError as error:
            raise InputError(
                f"it refers to a node or a prefix list that it lacks: {error}"
            ) from None

    @property
    def carries_transit(self) -> bool:
        return self.node not in self.graph.no_transit


def _graph(topology: Topology) -> Graph:
    names = [node.name for node in topology.nodes]
    links = {}
    for group in topology.links:
        for src, others in group.ends.items():
            for dst in others:
                key = LinkKey(names[src], names[dst], group.id)
                links[key] = group.settings
                if not topology.directed:
                    links[key.reversed()] = group.settings
    return Graph(links, frozenset(node.name for node in topology.nodes if not node.transit))


def _tunnels(node: str, configs: list[TunnelConfig]) -> dict[LinkKey, Tunnel]:
    if len(configs) > MOST_LINKS_AT_A_NODE:
        raise InputError(f"{node!r} has more than the limit of {MOST_LINKS_AT_A_NODE:,} links")
    by_vni: dict[int, Tunnel] = {}
    for each in configs:
        key = LinkKey(node, each.peer, each.id)
        tunnel = Tunnel(
            key, _address(each.near), _address(each.far), each.trusted, each.last_resort
        )
        if tunnel.near.version != tunnel.far.version:
            raise InputError(f"the ends of {key} have different IP versions")
        if other := by_vni.get(tunnel.vni):
            raise InputError(f"{key} and {other.key} have the same tunnel number; change an id")
        by_vni[tunnel.vni] = tunnel
    return {tunnel.key: tunnel for tunnel in by_vni.values()}


def _address(text: str) -> Address:
    return _prefix(text).network_address


def _prefix(text: str) -> Prefix:
    if "%" in text:  # An IPv6 zone is free text, and addresses go into scripts.
        raise InputError(f"{text!r} has a zone")
    try:
        return ip_network(text)
    except ValueError as error:
        raise InputError(str(error)) from None
