"""`router run` and `router demo`."""

import asyncio
import gc
import logging
import signal
import sys
from argparse import Namespace
from hashlib import sha256
from time import strftime

from router.cli.connect import broker_from, state_home
from router.cli.display import console, figure
from router.cli.parser import DAEMON_LISTEN, TWIN_PORT
from router.cli.stopping import stop_on_signal
from router.network.loader import locate
from router.protocol.names import path_text
from router.protocol.routes import Reason, Route
from router.protocol.topics import Topics
from router.service.daemon import Daemon
from router.service.http.server import serving
from router.service.mqtt.broker import Broker
from router.service.state.durable import RoutingOptions
from router.service.state.store import FolderInUseError
from router.sim.demo import run_demo

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
COLOURS = {Reason.LINK_DOWN: "red", Reason.FASTER: "green", Reason.REBALANCED: "cyan"}

log = logging.getLogger("router")


def run(options: Namespace) -> None:
    _prepare_process(logging.INFO)
    broker, topics = broker_from(options), Topics(options.prefix)
    if broker.password and not broker.tls and broker.host not in LOOPBACK_HOSTS:
        log.warning("the password will cross the network in clear; mqtts:// would hide it")
    routing = RoutingOptions(locate(options.network), options.learner, options.seed, options.shard)
    if options.state_dir:
        daemon, twins = Daemon(routing, broker, topics, options.state_dir), 0
    else:
        daemon, twins = _with_default_state(routing, broker, topics)
    gc.freeze()  # A large network holds millions more.
    host, port = options.listen
    if twins and f"{host}:{port}" == DAEMON_LISTEN:
        port = TWIN_PORT + twins - 1

    async def main() -> None:
        _handle_signals(daemon)
        await daemon.run()

    with serving(daemon.status, daemon.instruments.registry, host, port) as url:
        log.info("status page on %s; state in %s", url, daemon.store.folder)
        asyncio.run(main())


def demo(options: Namespace) -> None:
    _prepare_process(logging.WARNING)
    screen, paths = console(), dict[str, str]()

    def on_start(daemon: Daemon, url: str) -> None:
        _handle_signals(daemon)
        broker = daemon.session.broker
        screen.print(
            "Simulated probes, with drift, congestion and outages, are feeding the real daemon.\n\n"
            f"  Status page  {url}/\n"
            f"  Scrape       {url}/metrics\n"
            f"  Subscribe    mosquitto_sub -h {broker.host} -p {broker.port} -t 'router/routes/#'\n"
            f"  Drain        router drain NODE --for 30s --broker {broker}\n\n"
            "Ctrl-C stops.\n"
        )

    def on_route(route: Route) -> None:
        path = path_text(route.path, route.links) or route.state
        if route.state != "waiting" and paths.get(route.flow) != path:
            paths[route.flow] = path
            screen.print(f"{strftime('%X')}  {route.flow:<12}", end=" ")
            screen.print(f"{route.reason:<11}", style=COLOURS.get(route.reason), end=" ")
            screen.print(f"{figure(route.delay_ms):>6} ms  {path}", soft_wrap=True)

    network_file = locate(options.network)
    asyncio.run(run_demo(network_file, options.listen, options.duration, on_start, on_route))


def _prepare_process(level: int) -> None:
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.setswitchinterval(
        0.001
    )  # So that a round in its thread never keeps the socket waiting long.
    gc.freeze()  # The imports hold 200,000 objects, which would make each full collection a pause.


def _handle_signals(daemon: Daemon) -> None:
    stop_on_signal(daemon.stopping.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, daemon.reload_wanted.set)


def _with_default_state(
    routing: RoutingOptions, broker: Broker, topics: Topics
) -> tuple[Daemon, int]:
    """With how many daemons like it are running here already. Each has a folder of its own."""
    identity = sha256(f"{routing.network_file.absolute()}\n{topics.prefix}".encode()).hexdigest()
    name, twins = f"{routing.network_file.stem}-{identity[:8]}-{routing.shard.instance}", 0
    while True:
        folder = state_home() / (f"{name}.{twins + 1}" if twins else name)
        try:
            return Daemon(routing, broker, topics, folder), twins
        except FolderInUseError:
            twins += 1
