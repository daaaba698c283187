"""The agent: it follows the network and its routes, and keeps live paths in the kernel."""

import asyncio
import logging
from functools import partial
from pathlib import Path
from time import monotonic, time

from router.agent import memory, rules
from router.agent.installer import Installer
from router.agent.kernel import Kernel
from router.agent.memory import Memory
from router.agent.neighbours import Neighbours
from router.agent.paths import Choice, Heard, Planner, header_of, named
from router.agent.rules import Share
from router.agent.site import Site
from router.agent.uplink import Uplink
from router.agent.view import Mtus, View
from router.agent.watch import Figures, LinkWatch
from router.errors import InputError
from router.network.loader import build_published
from router.protocol.agents import AgentReport, Installed, PublishedNetwork, Restraint
from router.protocol.measurements import Measurement
from router.protocol.names import LinkKey, WeightedPath, path_text
from router.protocol.routes import Route
from router.protocol.topics import Topics
from router.runtime.logs import ThrottledLog
from router.runtime.mqtt.broker import Broker
from router.runtime.tasks import in_thread_to_the_end, until_set

REVIEW_SECONDS = 1.0
"""Holds and drains end with no message, so paths are chosen again this often."""
STARTING_SECONDS = 10.0
REPORT_GAP_SECONDS, SAVE_GAP_SECONDS = 0.5, 2.0

log = logging.getLogger("router.agent")


class Agent:
    def __init__(
        self,
        node: str,
        kernel: Kernel,
        broker: Broker,
        topics: Topics,
        state_dir: Path,
        saved: Memory,
    ) -> None:
        """Raises `InputError` if `saved` has a network that this node cannot be part of."""
        self._state_dir = state_dir
        self._network, self._network_heard_at = saved.network, saved.network_heard_at
        self._site: Site | None = None
        if saved.network:
            self._site = Site(build_published(saved.network.description), node)
        self.node = self._site.node.name if self._site else node
        self._first_view = View(self._site) if self._site else None
        if self._first_view:
            self._first_view.hear(saved.notices, monotonic())
        mtus = self._first_view.mtus() if self._first_view else Mtus()
        self.installer = Installer(kernel, broker.host, saved, mtus)
        self._started_at = monotonic()
        self.uplink = Uplink(broker, topics, self.node, self)
        self.report = AgentReport(self.node, "online")
        self._neighbours: Neighbours | None = None
        self._restraints, self._choices = saved.restraints, saved.choices
        self._routes = {route.flow: Heard(route, -1e300) for route in saved.routes}
        self._installed_version, self._problems = "", dict[str, str]()
        self._needs_paths, self._needs_report, self._needs_saving = (
            asyncio.Event() for _ in range(3)
        )
        self._has_neighbours, self._log = asyncio.Event(), ThrottledLog(log)

    async def install(self) -> None:
        """The first time. Raises `KernelError`."""
        if self._site:
            await self.installer.install(self._site)

    async def run(self) -> None:
        """Until it is cancelled. It leaves the kernel forwarding."""
        if self._site:
            self._on_repair()
        else:
            log.info("waiting for the daemon to publish the network")
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.uplink.stay_connected())
                tasks.create_task(self.installer.keep_repaired(lambda: self._site, self._on_repair))
                tasks.create_task(self.installer.follow_broker())
                tasks.create_task(self._keep_paths())
                tasks.create_task(self._keep_reporting())
                tasks.create_task(self._keep_saving())
                await self._has_neighbours.wait()
                assert self._neighbours
                await self._neighbours.run()
        finally:
            self._save(self._memory())

    def links(self) -> dict[LinkKey, LinkWatch]:
        return self._neighbours.links() if self._neighbours else {}

    def on_network(self, network: PublishedNetwork) -> None:
        self._problems.pop("network", None)
        if not self._network or network.version != self._network.version:
            try:
                self._site = Site(build_published(network.description), self.node)
            except InputError as error:
                self._problems["network"] = f"refused the network {network.version[:40]!r}: {error}"
                log.error("%s; the last one stays", self._problems["network"])
            else:
                self._network, self._network_heard_at = network, time()
                self.installer.needs_repair.set()
                self._needs_saving.set()
        self._needs_report.set()

    def on_restraints(self, restraints: list[Restraint]) -> None:
        self._restraints = restraints
        self._needs_paths.set()
        self._needs_saving.set()

    def on_route(self, route: Route, *, was_retained: bool) -> None:
        """What the broker retains is the daemon's last word, whatever was saved here."""
        known = self._routes.get(route.flow)
        if (
            not known
            or route.revision > known.route.revision
            or (was_retained and route != known.route)
        ):
            self._routes[route.flow] = Heard(route, monotonic())
            self._needs_paths.set()
            self._needs_saving.set()

    def on_contact(self) -> None:
        self._needs_paths.set()

    def _on_repair(self) -> None:
        site, neighbours = self.installer.site, self._neighbours
        if site is None:
            return
        if neighbours and site is neighbours.site:
            view = neighbours.view
        else:
            view = View(site, neighbours.view if neighbours else self._first_view)
            self.uplink.follow(flow.name for flow in site.flows)
            counts = len(site.flows), len(site.tunnels)
            log.info("%s forwards %d flows over %d links; ready", self.node, *counts)
        if site is self._site and self._network:
            self._installed_version = self._network.version
        self._neighbours = neighbours or Neighbours(
            site, view, self._on_links_changed, self._on_figures
        )
        self._neighbours.follow(site, view, self.installer.devices)
        self._has_neighbours.set()
        self._needs_saving.set()
        self._needs_paths.set()

    def _on_links_changed(self) -> None:
        self._needs_paths.set()
        self._needs_saving.set()

    def _on_figures(self, reports: dict[LinkKey, Figures]) -> None:
        assert self._neighbours
        batch = [
            Measurement(
                key.src,
                key.dst,
                each.delay_ms,
                each.loss,
                key.id,
                time(),
                each.sent,
                each.jitter_ms,
                "agent",
            )
            for key, each in reports.items()
            if key in self._neighbours.site.links
        ]
        if batch:
            self.uplink.send_measurements(
                batch, is_urgent=any(e.is_urgent for e in reports.values())
            )

    async def _keep_paths(self) -> None:
        await self._has_neighbours.wait()
        while True:
            self._needs_paths.clear()
            await self._install_paths()
            await until_set(self._needs_paths, REVIEW_SECONDS)

    async def _install_paths(self) -> None:
        assert self._neighbours
        site, view, before = self._neighbours.site, self._neighbours.view, self._choices
        in_force = [each for each in self._restraints if each.until is None or time() < each.until]
        planner = Planner(site, view, in_force, monotonic(), is_alone=not self.uplink.has_daemon)
        self._routes = {f.name: self._routes[f.name] for f in site.flows if f.name in self._routes}
        routes, choices, chains = self._routes.copy(), {}, rules.Chains()
        is_starting = monotonic() < self._started_at + STARTING_SECONDS
        for flow in site.flows:
            last = before.get(flow.name, Choice())
            choice = choices[flow.name] = planner.choose(flow, routes.get(flow.name), last)
            # With no path yet, whatever an earlier agent installed is better than nothing.
            is_unknown = is_starting and not choice.paths and not last.paths
            chains[rules.flow_chain(flow.name)] = (
                None if is_unknown else self._rules_for(choice, view)
            )
        if not await self.installer.set_flows(chains, view.mtus()):
            await asyncio.sleep(REVIEW_SECONDS / 4)
            return
        self._choices = choices
        self._log_fallbacks(before)
        flows = {name: _installed(choice, routes.get(name)) for name, choice in choices.items()}
        self._update_report(flows)
        if choices != before:
            self._needs_saving.set()

    def _log_fallbacks(self, before: dict[str, Choice]) -> None:
        for name, choice in self._choices.items():
            was = before.get(name, Choice())
            if choice.source not in ("route", "none") and was.paths and choice != was:
                first = named(choice.paths[0])
                way = path_text(first.path, first.links)
                kind = f"{choice.source} {name}"
                self._log.warn(kind, "%s is on its %s path, %s", name, choice.source, way)

    def _rules_for(self, choice: Choice, view: View) -> list[str]:
        shares = []
        for number, path in enumerate(choice.paths):
            device, header = self.installer.devices.get(path[0]), header_of(path, view)
            buckets = [bucket for bucket, owner in enumerate(choice.buckets) if owner == number]
            if device and header:
                shares.append(Share(device.name, header, buckets))
        return rules.flow_rules(shares)

    def _update_report(self, flows: dict[str, Installed]) -> None:
        problems = [
            *self._problems.values(),
            *self.installer.refused.values(),
            *self.installer.cautions,
            self.installer.problem,
        ]
        report = AgentReport(
            self.node, "online", self._installed_version, flows, [*filter(None, problems)]
        )
        if report != self.report:
            self.report = report
            self._needs_report.set()

    async def _keep_reporting(self) -> None:
        while True:
            self._update_report(self.report.flows)
            self._needs_report.clear()
            self.uplink.send_report(self.report)
            await asyncio.sleep(REPORT_GAP_SECONDS)
            await self._needs_report.wait()

    async def _keep_saving(self) -> None:
        while await self._needs_saving.wait():
            self._needs_saving.clear()
            await in_thread_to_the_end(partial(self._save, self._memory()))
            await asyncio.sleep(SAVE_GAP_SECONDS)

    def _memory(self) -> Memory:
        view = self._neighbours.view if self._neighbours else self._first_view
        return Memory(
            network=self._network,
            network_heard_at=self._network_heard_at,
            restraints=self._restraints,
            routes=[heard.route for heard in self._routes.values()],
            choices=self._choices,
            notices=view.notices() if view else [],
            labels=self.installer.labels.copy(),
            wireguards=self.installer.wireguards.copy(),
        )

    def _save(self, state: Memory) -> None:
        try:
            memory.keep(self._state_dir, state)
            self._problems.pop("saving", None)
        except OSError as error:
            self._problems["saving"] = f"cannot save to {self._state_dir}: {error.strerror}"
            self._log.warn("saving", "%s; forwarding goes on", self._problems["saving"])


def _installed(choice: Choice, heard: Heard | None) -> Installed:
    ways = ((named(path), weight) for path, weight in choice.weights.items())
    paths = [WeightedPath(way.path, way.links, weight) for way, weight in ways]
    return Installed(choice.source, heard.route.revision if heard else 0, paths)
