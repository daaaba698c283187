"""The bare aiomqtt clients that the daemon is measured against: `peer MODE PORT`.

Each answers on the topic `peer`: an echo at once, and the others when told that a burst is over.
"""

import asyncio
import socket
import sys

import aiomqtt
import msgspec

from router.protocol.measurements import Measurement


async def serve(mode: str, port: int) -> None:
    decoder = msgspec.json.Decoder(list[Measurement])
    no_delay = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
    async with aiomqtt.Client("127.0.0.1", port, socket_options=no_delay) as client:
        await client.subscribe("router/measurements/#")
        await client.publish("peer", "0", qos=1)
        async for message in client.messages:
            if mode == "echo" or b"null" in message.payload[:80]:
                await client.publish("peer", message.payload, qos=1, retain=mode == "echo")
            elif mode == "decode":
                decoder.decode(message.payload)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], int(sys.argv[2])))
