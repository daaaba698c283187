import asyncio
import threading

from router.agent import memory
from router.agent.agent import Agent
from router.protocol.topics import Topics
from router.runtime.mqtt.broker import Broker
from router.sim.embedded import free_port


def test_the_save_on_exit_waits_for_one_that_is_under_way(tmp_path, monkeypatch):
    """Both write one draft, so together they could leave a mixture of the two."""
    steps, has_begun, is_overtaken = [], threading.Event(), threading.Event()

    def keep(folder, state):
        steps.append("begin")
        if has_begun.is_set():
            is_overtaken.set()
        else:
            has_begun.set()
            is_overtaken.wait(0.3)
        steps.append("end")

    async def stop_while_saving():
        broker = Broker("127.0.0.1", free_port())
        agent = Agent("a", None, broker, Topics(), tmp_path, memory.Memory())
        monkeypatch.setattr(agent.installer, "keep_repaired", lambda *_: asyncio.sleep(0))
        running = asyncio.create_task(agent.run())
        agent.on_restraints([])
        await asyncio.to_thread(has_begun.wait)
        running.cancel()
        await asyncio.wait([running])

    monkeypatch.setattr(memory, "keep", keep)
    asyncio.run(stop_while_saving())
    assert steps == ["begin", "end"] * 2
