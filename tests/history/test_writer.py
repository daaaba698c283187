import time

from router.service.history.archive import Archive
from router.service.history.events import Note
from router.service.history.queue import EventQueue
from router.service.history.writer import REST_IN_SLICES, Writer


def test_time_spent_waiting_for_a_core_earns_no_rest(tmp_path):
    def held_up(at):
        time.sleep(0.02)
        yield Note(at, "command", "drain a")

    queue, rests = EventQueue(), []
    queue.rest, queue.settle = rests.append, lambda *_: None
    for at in range(10):
        queue.add("notes", held_up(time.time() + at), 1)
    queue.close()
    began = time.thread_time()
    Writer(Archive(tmp_path / "history.db"), queue).run()
    assert queue.is_done
    assert sum(rests) <= REST_IN_SLICES * (time.thread_time() - began)
