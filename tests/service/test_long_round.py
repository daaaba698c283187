"""A daemon in this process, whose round can be made to hang."""

import asyncio
import threading

import pytest

from lab.daemon import Daemon as DaemonProcess
from lab.daemon import fetch
from lab.processes import eventually
from router.protocol.topics import Topics
from router.runtime.mqtt.broker import Broker
from router.service.daemon import Daemon
from router.service.http.server import serving
from router.service.state.durable import RoutingOptions

REPORT = {"src": "a", "dst": "z", "link": "x", "delay_ms": 9}


@pytest.fixture
def with_hung_round(tmp_path, network_file, broker):
    """Calls `watch` with the daemon's port, and the event that lets its round go on."""
    daemon = Daemon(RoutingOptions(network_file), Broker.at(broker.url), Topics(), tmp_path / "own")
    close_round = daemon.durable.close_round
    is_stuck, may_go_on = threading.Event(), threading.Event()

    def stuck_round(*arguments):
        is_stuck.set()
        may_go_on.wait()
        return close_round(*arguments)

    def hang_and(watch, port):
        eventually(lambda: daemon.status().is_ready, 180)
        daemon.durable.close_round = stuck_round
        eventually(is_stuck.is_set)
        return watch(port, may_go_on)

    async def main(watch, port):
        running = asyncio.create_task(daemon.run())
        try:
            return await asyncio.to_thread(hang_and, watch, port)
        finally:
            may_go_on.set()
            daemon.stopping.set()
            await running

    with serving(daemon.status, daemon.instruments.registry, "127.0.0.1", 0) as url:
        yield lambda watch: asyncio.run(main(watch, int(url.rpartition(":")[2])))


def test_it_holds_up_neither_the_socket_nor_the_metrics(with_hung_round, client):
    def watch(port, may_go_on):
        client.send(REPORT)
        eventually(lambda: 'router_queued_messages{queue="in"} 1.0' in fetch(port, "/metrics")[1])
        may_go_on.set()
        return eventually(lambda: client.route()["links"])

    assert with_hung_round(watch) == ["x"]


def test_the_daemon_is_not_ready_and_gives_way_to_a_standby(
    with_hung_round, network_file, broker, client, keep, monkeypatch
):
    def watch(port, _):
        monkeypatch.setattr("router.service.daemon.UNREADY_AFTER_SECONDS", 0.5)
        eventually(lambda: fetch(port, "/readyz")[0] == 503)
        second = keep(DaemonProcess(network_file, broker.url)).start().ready()
        eventually(lambda: second.role == "active")
        return eventually(lambda: client.send(REPORT) or client.route()["links"])

    assert with_hung_round(watch) == ["x"]
