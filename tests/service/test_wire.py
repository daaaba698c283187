import asyncio
import random

from router.service.mqtt.broker import Broker


def test_messages_of_any_size_come_back_whole_and_in_order(broker):
    """The large ones fill the socket both ways, and span many reads."""
    rng = random.Random(0)
    payloads = [
        rng.randbytes(size) for size in (0, 1, 127, 128, 2**16, 5, 6_000_000, 3, 70_000) * 2
    ]

    async def main():
        heard = asyncio.Queue()
        connecting = Broker.at(broker.url).connect(lambda _, payload, __: heard.put_nowait(payload))
        async with connecting as connection:
            await connection.subscribe(["wire"], qos=0)
            await asyncio.gather(*(connection.publish("wire", each) for each in payloads))
            return [await asyncio.wait_for(heard.get(), 20) for _ in payloads]

    assert asyncio.run(main()) == payloads
