"""Follow one flow's route, and give each connection a path, by its weights if it is spread.

python examples/subscriber.py bulk --host localhost
"""

import argparse
import asyncio
import json
import math
import os
from hashlib import sha256
from urllib.parse import quote

import aiomqtt


def digest(text: str) -> int:
    return int.from_bytes(sha256(text.encode()).digest()[:8])


def route_topic(flow: str) -> str:
    """By name, since a broker may drop some of the thousands of routes that a wildcard asks for."""
    letters = (c if c.isprintable() and c not in "/+#%" else quote(c, safe="") for c in flow)
    return f"router/routes/{''.join(letters)}"


class Follower:
    def __init__(self, flow: str) -> None:
        self.flow = flow
        self.route = {"revision": -1, "state": "waiting", "paths": [], "spread": False}
        self._statuses: dict[str, dict] = {}

    def on_route(self, route: dict) -> None:
        """Routes are sent again on each connect, and may overtake one another between shards."""
        if route["revision"] > self.route["revision"]:
            self.route = route

    def on_status(self, status: dict) -> None:
        self._statuses[status["instance"]] = status

    @property
    def is_watched(self) -> bool:
        """If not, the route is still the best one known, but nothing will move it off a failure."""
        for status in self._statuses.values():
            shard, shards = map(int, status["shard"].split("/"))
            if digest(self.flow) % shards == shard and status["state"] == "online":
                return not status["blind"]
        return False

    def path_for(self, connection: str) -> dict | None:
        """Weighted rendezvous hashing: when weights shift, few connections change path."""
        if not self.route["spread"]:
            return self.route if self.route["state"] == "ok" else None

        def rank(path: dict) -> float:
            draw = (digest(json.dumps([connection, path["path"], path["links"]])) + 1) / 2**64
            return math.log(draw) / path["weight"]

        return max(self.route["paths"], key=rank, default=None)


async def follow(follower: Follower, host: str, port: int) -> None:
    login = {key: os.environ.get(f"ROUTER_MQTT_{key.upper()}") for key in ("username", "password")}
    shown = None
    async with aiomqtt.Client(host, port, **login) as client:
        await client.subscribe([(route_topic(follower.flow), 1), ("router/status/+", 1)])
        async for message in client.messages:
            if not message.payload:  # A retained message was cleared.
                continue
            is_route = message.topic.matches("router/routes/#")
            (follower.on_route if is_route else follower.on_status)(json.loads(message.payload))
            if shown != (shown := (follower.route["revision"], follower.is_watched)):
                print(follower.route["state"], "" if follower.is_watched else "(not watched)")
                for connection in ("192.0.2.1:40001", "192.0.2.1:40002", "192.0.2.9:51000"):
                    if path := follower.path_for(connection):
                        print(f"  {connection} takes {path['path']} {path['links']}", flush=True)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flow")
    parser.add_argument("--host", default="localhost")
    parser.add_argument("--port", type=int, default=1883)
    options = parser.parse_args()
    follower = Follower(options.flow)
    while True:
        try:
            await follow(follower, options.host, options.port)
        except aiomqtt.MqttError as error:
            print(f"no broker ({error}); keeping the last route", flush=True)
            await asyncio.sleep(2)


if __name__ == "__main__":
    asyncio.run(main())
