"""The flows whose new routes are yet to be journalled and published.

A large change goes out a batch at a time, so that its first routes need not wait for its last, and
rounds go on meanwhile. Only names wait here. A route is read when its turn comes, so it is never
stale.
"""

from collections import OrderedDict
from collections.abc import Iterable

BATCH, FIRST_BATCH = 2000, 250
"""A change of up to one batch goes out whole. A larger one begins with a few, to be quick."""


class RouteBacklog:
    def __init__(self) -> None:
        # These are sets that keep their order.
        self._urgent: OrderedDict[str, None] = OrderedDict()
        self._ordinary: OrderedDict[str, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._urgent) + len(self._ordinary)

    @property
    def is_urgent(self) -> bool:
        """Whether the next batch is."""
        return bool(self._urgent)

    def has_urgent(self, flow: str) -> bool:
        return flow in self._urgent

    def add(self, flows: Iterable[str], *, is_urgent: bool) -> None:
        queue = self._urgent if is_urgent else self._ordinary
        queue.update(dict.fromkeys(flows))

    def take(self) -> list[str]:
        queue = self._urgent or self._ordinary
        return [queue.popitem(last=False)[0] for _ in range(min(BATCH, len(queue)))]
