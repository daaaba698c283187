import asyncio
import threading

from router.protocol.topics import Topics
from router.service.daemon import Daemon
from router.service.http.server import serving
from router.service.mqtt.broker import Broker
from router.service.state.durable import RoutingOptions
from tests.rig import eventually, fetch


def test_a_round_that_will_not_end_holds_up_neither_the_socket_nor_the_metrics(
    tmp_path, network_file, broker, client
):
    daemon = Daemon(
        RoutingOptions(network_file), Broker.at(broker.url), Topics(), tmp_path / "state"
    )
    close_round, is_stuck, may_go_on = (
        daemon.durable.close_round,
        threading.Event(),
        threading.Event(),
    )

    def stuck_round(now):
        is_stuck.set()
        may_go_on.wait()
        return close_round(now)

    def watch(port):
        eventually(lambda: daemon.session.is_connected, 180)
        daemon.durable.close_round = stuck_round
        eventually(is_stuck.is_set)
        client.send({"src": "a", "dst": "z", "link": "x", "delay_ms": 9})
        eventually(lambda: 'router_queued_messages{queue="in"} 1.0' in fetch(port, "/metrics")[1])
        may_go_on.set()
        return eventually(lambda: client.route()["links"])

    async def main(port):
        running = asyncio.create_task(daemon.run())
        try:
            return await asyncio.to_thread(watch, port)
        finally:
            may_go_on.set()
            daemon.stopping.set()
            await running

    with serving(daemon.status, daemon.instruments.registry, "127.0.0.1", 0) as url:
        assert asyncio.run(main(int(url.rpartition(":")[2]))) == ["x"]
