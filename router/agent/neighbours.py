"""Probing the node's links, and flooding what it finds. Frames go inside the links' tunnels."""

import asyncio
import logging
import secrets
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, inf
from time import monotonic, time

from router.agent.kernel import device_counters, enlarge_buffer
from router.agent.rules import Device
from router.agent.site import Site
from router.agent.view import View
from router.agent.watch import BUSY_PERIOD, Figures, LinkWatch
from router.protocol import frames
from router.protocol.frames import Echo, Notice, Summary
from router.protocol.names import LinkKey

REPEATS = 2
"""News is sent again in this many ticks, since links lose frames."""
SUMMARY_SECONDS, COUNTERS_SECONDS = 1.0, 0.25
BUSY_PROBES_IN_A_TICK, MOST_TICKS_BETWEEN_BUSY_PROBES = 8, 4
"""A hub probes its many busy links less often. The first miss brings a link back to full speed."""
MOST_FRAMES_AT_ONCE = 5000
ETHERNET_BYTES = 14
_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("@ll")

log = logging.getLogger("router.agent")


@dataclass
class Neighbour:
    device: Device
    watch: LinkWatch
    said: tuple[bool | None, Device] | None = None
    """What was last announced of it."""
    counters: tuple[int, int, int, int] | None = None
    noisy_until: float = -inf
    """Until then its counters include notices, and cannot show whether it has traffic."""
    disagreement: tuple[int, int] | None = None
    sent_all_at: float = -inf


class Neighbours:
    def __init__(
        self,
        site: Site,
        view: View,
        on_change: Callable[[], None],
        on_reports: Callable[[dict[LinkKey, Figures]], None],
    ) -> None:
        self.site, self.view = site, view
        self._on_change, self._on_reports = on_change, on_reports
        self._by_device: dict[str, Neighbour] = {}
        self._echoes, self._notices = map(_packet_socket, (frames.PROBE_TYPE, frames.NOTICE_TYPE))
        self._echoes.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._repeats: deque[list[Notice]] = deque([[] for _ in range(REPEATS)], REPEATS)
        self._flooded_over: list[Neighbour] | None = None

    def links(self) -> dict[LinkKey, LinkWatch]:
        return {each.device.tunnel.key: each.watch for each in self._by_device.values()}

    def follow(self, site: Site, view: View, devices: Mapping[LinkKey, Device]) -> None:
        """Links that stay as they were keep what is known of them."""
        before, now = self._by_device, monotonic()
        self._by_device = {}
        for device in devices.values():
            known = before.get(device.name)
            watch = (
                known.watch if known else LinkWatch(now, secrets.randbits(32), is_last_resort=False)
            )
            watch.is_last_resort = device.tunnel.link.last_resort
            self._by_device[device.name] = Neighbour(device, watch, known.said if known else None)
        self.site, self.view, self._flooded_over = site, view, None
        for device in (each.device for each in before.values()):
            is_refused = device.tunnel.key in site.tunnels.keys() - devices.keys()
            if is_refused and (notice := self._say(device, frames.DOWN, now)):
                self._spread([notice], now)

    async def run(self) -> None:
        asyncio.get_running_loop().add_reader(self._notices, self._hear_notices)
        summaries_at = counters_at = tick_at = monotonic()
        while True:
            tick_at = max(tick_at + BUSY_PERIOD, monotonic() + BUSY_PERIOD / 2)
            await asyncio.sleep(tick_at - monotonic())
            now = monotonic()  # Taken first, so that every echo from before it is heard below.
            self._hear_echoes()
            self._tick(now)
            if now >= counters_at:
                counters_at = now + COUNTERS_SECONDS
                self._note_traffic(now)
            if now >= summaries_at:
                summaries_at = now + SUMMARY_SECONDS
                for neighbour in self._flooded():
                    self._send(neighbour, frames.summary_frame(self.view.digest))

    def _tick(self, now: float) -> None:
        news, reports, interval = [], {}, self.site.network.interval
        for neighbour in self._by_device.values():
            watch = neighbour.watch
            watch.judge(now)
            is_news = neighbour.said != (watch.is_up, neighbour.device)
            key = neighbour.device.tunnel.key
            if watch.is_up is not None and (is_news or self.view.is_overruled(key, now)):
                news += self._announce(neighbour, now)
            if (number := watch.next_probe(monotonic())) is not None:
                with suppress(OSError):  # A link that cannot send is found dead like any other.
                    address = neighbour.device.name, frames.PROBE_TYPE, 0, 0, bytes(6)
                    self._echoes.sendto(frames.probe_frame(number), address)
            if figures := watch.report(now, interval):
                reports[key] = figures
        self._flood([notice for earlier in self._repeats for notice in earlier], now)
        self._repeats.append([])
        if news:
            self._spread(news, now)
        if reports:
            self._on_reports(reports)

    def _announce(self, neighbour: Neighbour, now: float) -> list[Notice]:
        watch, device = neighbour.watch, neighbour.device
        if not neighbour.said or neighbour.said[0] != watch.is_up:
            level, state = (logging.INFO, "up") if watch.is_up else (logging.WARNING, "down")
            log.log(level, "%s is %s", device.tunnel.key, state)
            neighbour.sent_all_at, neighbour.disagreement = -inf, None
        for other in self._by_device.values() if not watch.is_up else ():
            other.watch.hurry()
        neighbour.said = watch.is_up, device
        delay_ms = (
            min(round(500 * watch.round_trip), frames.DOWN - 1) if watch.is_up else frames.DOWN
        )
        notice = self._say(device, delay_ms, now)
        return [notice] if notice else []

    def _say(self, device: Device, delay_ms: int, now: float) -> Notice | None:
        self._flooded_over = None
        self._on_change()
        key, serial = device.tunnel.key, int(time() * 1000)
        return self.view.announce(key, device.label, delay_ms, device.mtu, now, serial)

    def _hear_echoes(self) -> None:
        """They wait for the tick, since the kernel has noted when each came."""
        offset = monotonic() - time()
        for neighbour, frame, ancillary in self._received(self._echoes):
            if isinstance(echo := frames.parse(frame), Echo) and ancillary:
                seconds, nanoseconds = _TIMESPEC.unpack_from(ancillary[0][2])
                neighbour.watch.hear(echo, min(seconds + nanoseconds / 1e9 + offset, monotonic()))

    def _hear_notices(self) -> None:
        now, news = monotonic(), []
        for neighbour, frame, _ in self._received(self._notices):
            message = frames.parse(frame)
            if isinstance(message, Summary):
                self._compare(neighbour, message, now)
            elif isinstance(message, list):
                neighbour.noisy_until = now + COUNTERS_SECONDS
                news += self.view.hear(message, now)
        if news:
            self._spread(news, now)

    def _compare(self, neighbour: Neighbour, summary: Summary, now: float) -> None:
        """Views differ whenever news is on its way, so only a lasting difference is mended."""
        pair = (summary.digest, self.view.digest) if summary.digest != self.view.digest else None
        is_lasting = pair == neighbour.disagreement or neighbour.sent_all_at == -inf
        if pair and is_lasting and now - neighbour.sent_all_at >= SUMMARY_SECONDS:
            neighbour.sent_all_at, neighbour.noisy_until = now, now + 2 * COUNTERS_SECONDS
            for frame in frames.notice_frames(self.view.notices()):
                self._send(neighbour, frame)
        neighbour.disagreement = pair

    def _spread(self, news: list[Notice], now: float) -> None:
        self._flooded_over = None
        self._on_change()
        self._flood(news, now)
        self._repeats[-1] += news

    def _flood(self, notices: Sequence[Notice], now: float) -> None:
        for frame in frames.notice_frames(notices):
            for neighbour in self._flooded():
                neighbour.noisy_until = now + 2 * COUNTERS_SECONDS
                self._send(neighbour, frame)

    def _flooded(self) -> list[Neighbour]:
        """A last resort carries news only to where no ordinary link does."""
        if self._flooded_over is None:
            alive = [each for each in self._by_device.values() if each.watch.is_up is not False]
            reached = (
                self._reached_ordinarily() if any(n.watch.is_last_resort for n in alive) else ()
            )
            self._flooded_over = [
                each
                for each in alive
                if not each.watch.is_last_resort or each.device.tunnel.key.dst not in reached
            ]
        return self._flooded_over

    def _reached_ordinarily(self) -> set[str]:
        reached, queue = {self.site.node.name}, [self.site.node.name]
        for name in queue:
            for hop in self.site.leaving[name]:
                if (
                    hop.dst not in reached
                    and not self.site.links[hop].last_resort
                    and self.view.is_up(hop)
                ):
                    reached.add(hop.dst)
                    queue.append(hop.dst)
        return reached

    def _note_traffic(self, now: float) -> None:
        """Probes and summaries are all of one size, so any other size is data."""
        counters = device_counters()
        for name, neighbour in self._by_device.items():
            before, neighbour.counters = neighbour.counters, counters.get(name)
            if before and neighbour.counters and now > neighbour.noisy_until:
                rises = [new - old for new, old in zip(neighbour.counters, before, strict=True)]
                sizes = frames.PROBE_BYTES, frames.PROBE_BYTES + ETHERNET_BYTES
                if any(rises[k] not in (size * rises[k + 1] for size in sizes) for k in (0, 2)):
                    neighbour.watch.note_traffic(now)
        watches = [neighbour.watch for neighbour in self._by_device.values()]
        ticks = ceil(sum(watch.is_busy(now) for watch in watches) / BUSY_PROBES_IN_A_TICK)
        for watch in watches:
            watch.busy_period = BUSY_PERIOD * min(max(ticks, 1), MOST_TICKS_BETWEEN_BUSY_PROBES)

    def _send(self, neighbour: Neighbour, frame: bytes) -> None:
        with suppress(OSError):
            self._notices.sendto(frame, (neighbour.device.name, frames.NOTICE_TYPE, 0, 0, bytes(6)))

    def _received(
        self, source: socket.socket
    ) -> Iterator[tuple[Neighbour, bytes, list[tuple[int, int, bytes]]]]:
        """Only from the tunnels, whose senders the kernel has checked."""
        for _ in range(MOST_FRAMES_AT_ONCE):
            try:
                frame, ancillary, _, (device, *_) = source.recvmsg(2048, 64)
            except OSError:
                return
            if neighbour := self._by_device.get(device):
                yield neighbour, frame, ancillary


def _packet_socket(ether_type: int) -> socket.socket:
    kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
    opened = socket.socket(socket.AF_PACKET, kind, socket.htons(ether_type))
    enlarge_buffer(opened)
    return opened
