"""Once in each interval, carrying the flows' counters to the core, and its reports onward."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

from router.agent.core.agent import AgentCore
from router.agent.core.flow_rates import NO_COUNTERS, FlowCounters
from router.agent.core.monitor import BUSY_PERIOD
from router.agent.linux.counters import flow_counters
from router.agent.linux.names import OUTER_DEVICE
from router.agent.linux.sockets import device_counters
from router.protocol.measurements import Traffic

LONGEST_WAIT_SECONDS = 1.0
"""A new network may have a shorter interval."""

log = logging.getLogger("router.agent")


async def meter_flows(core: AgentCore, on_traffic: Callable[[list[Traffic]], None]) -> None:
    meter, host_side = core.flow_meter, None
    while True:
        now, wait_seconds = monotonic(), LONGEST_WAIT_SECONDS
        if core.site:
            interval = core.site.interval
            if meter.is_due(now, interval):
                before, host_side = host_side, _sent_by_host()
                if host_side == before and meter.has_every_counter():
                    on_traffic(meter.report(meter.counters, now))
                else:
                    on_traffic(meter.report(await _read(), monotonic()))
            wait_seconds = min(interval - monotonic() % interval, wait_seconds)
        await asyncio.sleep(max(wait_seconds, BUSY_PERIOD))


def _sent_by_host() -> int | None:
    """In bytes. Every packet that a flow counts has come this way."""
    counters = device_counters().get(OUTER_DEVICE)
    return counters.bytes_out if counters else None


async def _read() -> FlowCounters:
    try:
        return await flow_counters()
    except OSError as error:  # The installer puts back a table that has gone, or says why not.
        log.debug("cannot read the flows' counters: %s", error)
        return NO_COUNTERS
