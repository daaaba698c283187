"""Keeping the kernel as the site needs it, whoever else changes it."""

import asyncio
import logging
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from ipaddress import ip_address

from router.agent import changes, rules
from router.agent.changes import Found
from router.agent.kernel import Kernel, KernelError, drain, event_sockets, is_forwarding
from router.agent.memory import Memory
from router.agent.rules import Chains, Device
from router.agent.site import Site
from router.agent.view import Mtus
from router.network.model import Address
from router.protocol.names import LinkKey

SETTLE_SECONDS, LEAST_GAP_SECONDS, RETRY_SECONDS = 0.05, 0.5, 2.0
RELOAD_EVERY_SECONDS = 60.0
"""In case the kernel dropped the event of a change."""

log = logging.getLogger("router.agent")


class Installer:
    def __init__(self, kernel: Kernel, broker_host: str, saved: Memory, mtus: Mtus) -> None:
        self.devices: dict[LinkKey, Device] = {}
        self.refused: dict[LinkKey, str] = {}
        self.labels = saved.labels.copy()
        """By VNI."""
        self.wireguards = saved.wireguards.copy()
        """The interface that each tunnel must keep to, by its ends."""
        self.cautions: list[str] = []
        self.site: Site | None = None
        """The one that is in the kernel."""
        self.problem: str | None = None
        self.needs_repair = asyncio.Event()
        self._kernel, self._broker_host = kernel, broker_host
        self._flows: Chains = {}
        self._filter = ""
        self._mtus = mtus
        self._brokers: list[Address] = []
        with suppress(ValueError):
            self._brokers = [ip_address(broker_host)]
        self._rules_are_whole, self._rules_lock = False, asyncio.Lock()
        self._rule_events: socket.socket | None = None
        self._own_commits = 0
        """How many of the next commits that the kernel tells of are the agent's."""
        self._indexes: set[int] = set()

    async def keep_repaired(
        self, wanted: Callable[[], Site | None], on_repair: Callable[[], None]
    ) -> None:
        self._link_events, self._rule_events = event_sockets()
        loop = asyncio.get_running_loop()
        loop.add_reader(self._link_events, self._on_link_events)
        loop.add_reader(self._rule_events, self._on_rule_events)
        self.needs_repair.set()
        while True:
            try:
                async with asyncio.timeout(RETRY_SECONDS if self.problem else RELOAD_EVERY_SECONDS):
                    await self.needs_repair.wait()
                await asyncio.sleep(SETTLE_SECONDS)
            except TimeoutError:
                self._rules_are_whole = False
            self.needs_repair.clear()
            if site := wanted():
                try:
                    await self.install(site)
                    self.problem = None
                except KernelError as error:
                    self._note(error)
                on_repair()
                await asyncio.sleep(LEAST_GAP_SECONDS)

    async def install(self, site: Site) -> None:
        """The filter comes before the tunnels that it guards, and the routes after their rules."""
        found = await asyncio.to_thread(self._kernel.survey, site.tunnels.values())
        devices, refused = changes.plan_devices(site, found, self.wireguards, self.labels)
        commands = changes.device_commands(devices.values(), found)
        indexes = {link["ifindex"] for link in found.own_links().values()}
        is_whole = self._rules_are_whole and site is self.site and indexes == self._indexes
        self._rules_are_whole = True
        try:
            script = rules.filter_script(list(devices.values()), self._mtus.whole)
            if not is_whole or script != self._filter:
                await self._load(lambda: script)
                self._filter = script
            if commands:
                found, failed = await asyncio.to_thread(self._make_devices, site, devices, commands)
                devices = {key: each for key, each in devices.items() if key not in failed}
                refused |= failed
            if commands or not is_whole:
                await self._load(lambda: self._forwarding_script(site, devices))
        except KernelError:
            self._rules_are_whole = False
            raise
        self._take_note(site, devices, refused, found)
        await self._install_routes(site, found)

    async def follow_broker(self) -> None:
        """A default route must not swallow its addresses. No repair waits for a resolver."""
        while True:
            with suppress(OSError):
                found = await asyncio.get_running_loop().getaddrinfo(self._broker_host, None)
                hosts = sorted({str(each[4][0]).partition("%")[0] for each in found})
                if (brokers := list(map(ip_address, hosts))) != self._brokers:
                    self._brokers = brokers
                    self.needs_repair.set()
            await asyncio.sleep(RELOAD_EVERY_SECONDS if self._brokers else RETRY_SECONDS)

    async def set_flows(self, flows: Chains, mtus: Mtus) -> bool:
        """Load the chains that differ. False if the kernel refused, and a repair is on its way."""
        if mtus != self._mtus:
            self._mtus = mtus
            self.needs_repair.set()
        differing = {name: each for name, each in flows.items() if each != self._flows.get(name)}
        try:
            if differing:
                await self._load(lambda: rules.flows_script(differing), flows)
        except KernelError as error:
            self._note(error)
            self._flows, self._rules_are_whole = {}, False
            self.needs_repair.set()
            return False
        return True

    def _take_note(
        self, site: Site, devices: dict[LinkKey, Device], refused: dict[LinkKey, str], found: Found
    ) -> None:
        if site is not self.site:
            _mention_forwarding(site)
        cautions = list(changes.cautions(site, devices.values(), found))
        for news in {*refused.values(), *cautions} - {*self.refused.values(), *self.cautions}:
            log.error("%s", news)
        self.site, self.devices, self.refused, self.cautions = site, devices, refused, cautions
        self._indexes = {link["ifindex"] for link in found.own_links().values()}
        self.labels |= {each.tunnel.vni: each.label for each in devices.values()}
        self.wireguards |= {d.tunnel.ends: d.wireguard for d in devices.values() if d.wireguard}

    async def _install_routes(self, site: Site, found: Found) -> None:
        brokers = [each for each in self._brokers if not each.is_loopback]
        for version in (4, 6) if found.has_ipv6 else (4,):
            commands = changes.route_commands(site, found, version, brokers, self._mtus.at_all)
            await asyncio.to_thread(self._kernel.ip, commands, version)

    def _forwarding_script(self, site: Site, devices: Mapping[LinkKey, Device]) -> str:
        """A flow's rules are left alone until there are new ones that fit these devices."""
        names = {f'"{device.name}"' for device in devices.values()}
        flows: Chains = {}
        for chain in (rules.flow_chain(flow.name) for flow in site.flows):
            known = self._flows.get(chain)
            fits = known and all(rule.split()[-1] in names for rule in known[:-1])
            flows[chain] = known if fits else None
        self._flows = flows
        return rules.forwarding_script(site, list(devices.values()), flows, self._kernel.chains())

    async def _load(self, script: Callable[[], str], flows: Chains | None = None) -> None:
        """The script is made once it is this load's turn, so that it is not out of date."""
        async with self._rules_lock:
            self._own_commits = 1
            try:
                await asyncio.to_thread(lambda: self._kernel.nft(script()))
                self._flows = self._flows if flows is None else flows
            finally:
                self._on_rule_events()
                self._own_commits = 0

    def _on_link_events(self) -> None:
        drain(self._link_events)
        self.needs_repair.set()

    def _on_rule_events(self) -> None:
        commits = drain(self._rule_events) if self._rule_events else 0
        if commits > self._own_commits:
            self._rules_are_whole = False
            self.needs_repair.set()
        self._own_commits = max(0, self._own_commits - commits)

    def _make_devices(
        self, site: Site, devices: Mapping[LinkKey, Device], commands: list[str]
    ) -> tuple[Found, dict[LinkKey, str]]:
        """The kernel afterwards, and the tunnels that it refused, which hold up no others."""
        try:
            self._kernel.ip(commands)
        except KernelError as error:
            found = self._kernel.survey(site.tunnels.values())
            made = found.own_links()
            failed = {k: f"{k}: {error}" for k, each in devices.items() if each.name not in made}
            if rules.OUTER_DEVICE not in made or len(failed) in (0, len(devices)):
                raise
            return found, failed
        return self._kernel.survey(site.tunnels.values()), {}

    def _note(self, error: KernelError) -> None:
        if str(error) != self.problem:
            log.error("%s; trying again", error)
        self.problem = str(error)


def _mention_forwarding(site: Site) -> None:
    for version in {each.version for each in site.delivered if each.num_addresses > 1}:
        if not is_forwarding(version):
            log.info(
                "to serve hosts behind this node, set net.ipv%d.conf.all.forwarding=1", version
            )
