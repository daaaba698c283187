"""Keeping the neighbours' link-state databases the same as this node's."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf

from router.agent.core.linkstate import LinkStateDatabase
from router.agent.core.neighbours import Frame, Neighbour, Neighbours
from router.agent.core.site import Site
from router.protocol import frames
from router.protocol.features import Feature
from router.protocol.frames import Notice, Summary

REPEATS = 2
"""News is sent again in this many ticks, since links lose frames."""
SUMMARY_SECONDS = 1.0
MOST_MISMATCHES = 5
"""In a row. In a large network there is always news on its way, and no two are alike."""


@dataclass
class _Comparison:
    """Of a neighbour's summaries with this node's database."""

    mismatch: tuple[int, int] | None = None
    in_a_row: int = 0
    sent_all_at: float = -inf


class Flooder:
    """News goes to every neighbour at once. Summaries then show who has missed some."""

    def __init__(self, database: LinkStateDatabase, neighbours: Neighbours) -> None:
        self._database, self._neighbours = database, neighbours
        self._recent: deque[list[Notice]] = deque([[] for _ in range(REPEATS)], REPEATS)
        self._comparisons: dict[str, _Comparison] = {}
        self._summaries_at = -inf

    def spread(self, site: Site, news: Sequence[Notice]) -> list[Frame]:
        self._recent[-1] += news
        return _frames(news, self._audience(site)) if news else []

    def tick(self, site: Site, now: float) -> list[Frame]:
        repeated = [notice for news in self._recent for notice in news]
        self._recent.append([])
        sent = _frames(repeated, self._audience(site)) if repeated else []
        if now >= self._summaries_at:
            self._summaries_at = now + SUMMARY_SECONDS
            audience = {each.device.name: each for each in self._audience(site)}
            # A neighbour that returns is sent everything at its first mismatch.
            self._comparisons = {k: v for k, v in self._comparisons.items() if k in audience}
            for name, neighbour in audience.items():
                summary = frames.summary_frame(self._digest_for(neighbour))
                sent.append(Frame(name, frames.NOTICE_TYPE, summary))
        return sent

    def compare(self, neighbour: Neighbour, summary: Summary, now: float) -> list[Frame]:
        """Databases differ whenever news is on its way, so only a lasting difference is mended."""
        neighbour.features = summary.features
        comparison = self._comparisons.setdefault(neighbour.device.name, _Comparison())
        digest, earlier = self._digest_for(neighbour), comparison.mismatch
        if summary.digest == digest:
            comparison.mismatch, comparison.in_a_row = None, 0
            return []
        comparison.mismatch = summary.digest, digest
        comparison.in_a_row += 1
        is_lasting = comparison.mismatch == earlier or comparison.in_a_row >= MOST_MISMATCHES
        is_first = comparison.sent_all_at == -inf
        if not (is_lasting or is_first) or now - comparison.sent_all_at < SUMMARY_SECONDS:
            return []
        comparison.sent_all_at, comparison.in_a_row = now, 0
        return _frames(self._database.notices(), [neighbour])

    def _digest_for(self, neighbour: Neighbour) -> int:
        if neighbour.features and Feature.NOTICE_FIELDS in neighbour.features:
            return self._database.digest
        return self._database.bare_digest

    def _audience(self, site: Site) -> list[Neighbour]:
        """A last resort carries news only to where no ordinary link does."""
        alive = [
            each for each in self._neighbours.by_device.values() if each.monitor.is_up is not False
        ]
        if not any(each.monitor.is_last_resort for each in alive):
            return alive
        reached = self._reached_ordinarily(site)
        return [
            each
            for each in alive
            if not each.monitor.is_last_resort or each.device.tunnel.key.dst not in reached
        ]

    def _reached_ordinarily(self, site: Site) -> set[str]:
        reached, queue = {site.node}, [site.node]
        for name in queue:
            for hop in site.graph.leaving[name]:
                is_ordinary = not site.graph.links[hop].last_resort
                if hop.dst not in reached and is_ordinary and self._database.is_up(hop):
                    reached.add(hop.dst)
                    queue.append(hop.dst)
        return reached


def _frames(notices: Sequence[Notice], audience: Iterable[Neighbour]) -> list[Frame]:
    whole = list(frames.notice_frames(notices, with_fields=True))
    bare = list(frames.notice_frames(notices, with_fields=False))
    sent = []
    for neighbour in audience:
        if neighbour.features is None:
            contents = whole + bare  # It will skip a kind that it does not know.
        elif Feature.NOTICE_FIELDS in neighbour.features:
            contents = whole
        else:
            contents = bare
        neighbour.notice_bytes += sum(map(len, contents))
        sent += [Frame(neighbour.device.name, frames.NOTICE_TYPE, each) for each in contents]
    return sent
