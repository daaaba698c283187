"""`router agent`. Nothing that it imports needs NumPy."""

import asyncio
import logging
import signal
from argparse import Namespace
from contextlib import nullcontext, suppress
from hashlib import sha256

from router.agent import changes, memory
from router.agent.agent import Agent
from router.agent.http import serving
from router.agent.kernel import Kernel, KernelError, claim_namespace
from router.agent.memory import Memory
from router.agent.site import Site
from router.cli import CommandError
from router.cli.connect import broker_from, state_home
from router.cli.stopping import stop_on_signal
from router.errors import InputError
from router.network.loader import load_network, locate
from router.protocol.agents import PublishedNetwork
from router.protocol.topics import Topics
from router.runtime.logs import start_logging

log = logging.getLogger("router.agent")


def agent(options: Namespace) -> None:
    start_logging(logging.INFO)
    if not (options.node or options.remove):
        raise InputError("name this node with --node")
    try:
        _carry_out(options)
    except KernelError as error:
        raise CommandError(str(error)) from None


def _carry_out(options: Namespace) -> None:
    if options.remove:
        kernel = Kernel(is_dry_run=options.dry_run)
        with nullcontext() if options.dry_run else claim_namespace():
            return kernel.remove()
    topics, broker = Topics(options.prefix), broker_from(options)
    identity = sha256(f"{options.node}\n{topics.prefix}".encode()).hexdigest()[:8]
    state_dir = options.state_dir or state_home() / f"agent-{identity}"
    saved = memory.recall(state_dir)
    site = _take_up_file(options, saved) if options.network else None
    kernel = Kernel(is_dry_run=options.dry_run)
    if site:
        found = kernel.survey(site.tunnels.values())
        _, refused = changes.plan_devices(site, found, saved.wireguards, {})
        if refused:
            raise InputError.at(options.network, None, next(iter(refused.values())))
    node_agent = Agent(options.node, kernel, broker, topics, state_dir, saved)
    if options.dry_run:
        if not saved.network:
            raise InputError("a dry run needs the network file, since no copy has been kept yet")
        return asyncio.run(node_agent.install())
    with claim_namespace(), serving(node_agent, *options.listen) as url:
        log.info("metrics on %s/metrics; state in %s", url, state_dir)
        return asyncio.run(_run(node_agent))


def _take_up_file(options: Namespace, saved: Memory) -> Site | None:
    """Start from the file, unless the daemon has published a network since it was written."""
    network, path = load_network(options.network), locate(options.network)
    if saved.network and saved.network_heard_at > path.stat().st_mtime:
        return None
    try:
        site = Site(network, options.node)
    except InputError as error:
        raise InputError.at(path, None, str(error)) from None
    saved.network, saved.network_heard_at = PublishedNetwork.of(network.description), 0.0
    return site


async def _run(node_agent: Agent) -> None:
    await node_agent.install()
    running, loop = asyncio.create_task(node_agent.run()), asyncio.get_running_loop()
    stop_on_signal(running.cancel)
    loop.add_signal_handler(signal.SIGHUP, node_agent.installer.needs_repair.set)
    with suppress(asyncio.CancelledError):
        await running
    log.info("stopped; forwarding stays in place")
