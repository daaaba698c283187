"""The shapers on the tunnels: an HTB with a class each for calls, control traffic and the rest.

A tunnel gets one when it first needs it. It is then opened wide, and never removed, because
changing a device's root queue drops packets.
"""

import asyncio
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf
from time import monotonic

from router.agent.core.link_rates import ETHERNET_BYTES
from router.agent.core.shaping.pacer import Shape
from router.agent.linux.names import BULK_CLASS, CONTROL_CLASS, QDISC, VOICE_CLASS
from router.agent.linux.programs import KernelError, Programs, path_of
from router.protocol.measurements import BYTES_PER_MEGABIT
from router.runtime.tasks import together

OPEN = Shape(100_000.0, 40_000.0, 2**24, ETHERNET_BYTES)
PACKET_BYTES = 1600
BURST_SECONDS = 0.001
LEAST_CHANGE, RESIZE_BELOW, RESIZE_ABOVE = 0.005, 0.8, 1.4
"""The classes are sized for a rate, and again once it has left this range."""
RESTART_SECONDS, RETRY_SECONDS = 0.2, 5.0

log = logging.getLogger("router.agent")


CONTROL_SHARE, BULK_SHARE = 0.05, 0.35
"""What each is sure of, beside calls. The rest goes to the first class that asks for it."""
CLASSES = VOICE_CLASS, CONTROL_CLASS, BULK_CLASS


@dataclass
class _Shaped:
    rate_mbps: float
    sized_for: Shape
    has_fq_codel: bool


class Queues:
    """Rates change many times a second, so they go down a pipe to one `tc` that stays running."""

    def __init__(self, programs: Programs) -> None:
        self._failure, self._failed_at, self._retry_at = "", -inf, dict[str, float]()
        self._programs, self._has_news = programs, asyncio.Event()
        self._wanted: Mapping[str, Shape] = {}
        self._shaped: dict[str, _Shaped] = {}

    @property
    def problem(self) -> str:
        """For as long as it keeps happening."""
        return self._failure if monotonic() < self._failed_at + 2 * RETRY_SECONDS else ""

    def want(self, shapes: Mapping[str, Shape]) -> None:
        self._wanted = shapes
        if shapes or self._shaped:
            self._has_news.set()

    async def run(self) -> None:
        while True:
            try:
                await asyncio.to_thread(self._open_all)
                await self._has_news.wait()
                await self._follow()
                await asyncio.sleep(RESTART_SECONDS)
            except (KernelError, OSError) as error:
                self._note_failure(error)
                await asyncio.sleep(RETRY_SECONDS)

    async def _follow(self) -> None:
        """Until tc complains, as when a device has been made again."""
        pipe = asyncio.subprocess.PIPE
        tc = await asyncio.create_subprocess_exec(
            path_of("tc"), "-batch", "-", stdin=pipe, stderr=pipe
        )
        assert tc.stdin
        assert tc.stderr
        try:
            await together(self._keep_rates(tc.stdin), tc.stderr.read())
        except ConnectionError as error:
            log.debug("tc has stopped: %s", error)
        finally:
            tc.stdin.close()
            await tc.wait()

    async def _keep_rates(self, tc: asyncio.StreamWriter) -> None:
        while True:
            self._has_news.clear()
            for device in self._wanted.keys() - self._shaped.keys():
                if monotonic() >= self._retry_at.get(device, 0.0):
                    await asyncio.to_thread(self._try_to_install, device)
            commands = [line for device in list(self._shaped) for line in self._changes(device)]
            tc.write("".join(f"{line}\n" for line in commands).encode())
            await tc.drain()
            await self._has_news.wait()

    def _changes(self, device: str) -> Iterator[str]:
        shape, shaped = self._wanted.get(device, OPEN), self._shaped[device]
        if abs(shape.rate_mbps / shaped.rate_mbps - 1) > LEAST_CHANGE:
            shaped.rate_mbps = shape.rate_mbps
            yield _whole_rate(device, shape)
        ratios = (new / old for new, old in zip(shape, shaped.sized_for, strict=True))
        if not all(RESIZE_BELOW <= each <= RESIZE_ABOVE for each in ratios):
            shaped.sized_for = shape
            yield from _classes(device, shape)
            if shaped.has_fq_codel:
                yield from _fair_queues(device, shape)

    def _try_to_install(self, device: str) -> None:
        """A tunnel that has gone must not hold up the others."""
        try:
            self._install(device, self._wanted.get(device, OPEN))
        except KernelError as error:
            self._retry_at[device] = monotonic() + RETRY_SECONDS
            self._note_failure(error)
        else:
            self._retry_at.pop(device, None)

    def _note_failure(self, error: Exception) -> None:
        self._failure = f"cannot shape traffic, so calls may wait in full queues: {error}"
        self._failed_at = monotonic()

    def _install(self, device: str, shape: Shape) -> None:
        root = f"qdisc replace dev {device} root handle {QDISC:x}: htb"
        commands = [_whole_rate(device, shape), *_classes(device, shape)]
        try:
            self._programs.change_tc(commands)
        except KernelError:  # It has no HTB yet. One that is there cannot be replaced.
            self._programs.change_tc([root, *commands])
        shaped = _Shaped(shape.rate_mbps, shape, has_fq_codel=True)
        try:
            self._programs.change_tc(list(_fair_queues(device, shape)))
        except KernelError:  # The plain queues stay.
            shaped.has_fq_codel = False
        self._shaped[device] = shaped

    def _open_all(self) -> None:
        """Those of an earlier agent too, whose rates are out of date."""
        self._shaped = {}
        listed = self._programs.read("tc", "qdisc", "show")
        for device in re.findall(rf"^qdisc htb {QDISC:x}: dev (\S+)", listed, re.MULTILINE):
            self._try_to_install(device)


def _whole_rate(device: str, shape: Shape) -> str:
    rate = _rate(shape, shape.rate_mbps)
    place = f"dev {device} parent {QDISC:x}: classid {QDISC:x}:1"
    return f"class replace {place} htb {rate} cburst {_burst_bytes(shape)}"


def _classes(device: str, shape: Shape) -> Iterator[str]:
    """Each holds a TBF that never waits. It is there to cut large packets into segments, each of
    which would otherwise reach the modem as one long burst."""
    sure_mbps = shape.voice_mbps, CONTROL_SHARE * shape.rate_mbps, BULK_SHARE * shape.rate_mbps
    for priority, number in enumerate(CLASSES):
        name, borrowing = f"{QDISC:x}:{number:x}", f"ceil 1tbit cburst 100mb prio {priority}"
        yield (
            f"class replace dev {device} parent {QDISC:x}:1 classid {name}"
            f" htb {_rate(shape, sure_mbps[priority])} {borrowing}"
        )
        yield (
            f"qdisc replace dev {device} parent {name} handle {number:x}:"
            f" tbf rate 100tbit burst {_burst_bytes(shape)} limit {shape.queue_bytes}"
        )


def _fair_queues(device: str, shape: Shape) -> Iterator[str]:
    """CoDel's target must be longer than a packet takes to send."""
    target_us = max(5000, round(1.5 * 8 * PACKET_BYTES / shape.rate_mbps))
    for number in CLASSES:
        yield (
            f"qdisc replace dev {device} parent {number:x}:1 handle {number:x}0:"
            f" fq_codel target {target_us}us interval {95_000 + target_us}us"
        )


def _rate(shape: Shape, rate_mbps: float) -> str:
    bits = round(rate_mbps * 1e6)
    overhead = shape.overhead_bytes - ETHERNET_BYTES
    return f"rate {bits}bit burst {_burst_bytes(shape)} overhead {overhead} quantum {PACKET_BYTES}"


def _burst_bytes(shape: Shape) -> int:
    return max(round(BURST_SECONDS * shape.rate_mbps * BYTES_PER_MEGABIT), PACKET_BYTES)
