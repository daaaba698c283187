"""RIPE Atlas ping results: one, an array, or one to a line."""

from collections.abc import Callable
from functools import partial

import msgspec

from router.protocol.measurements import Measurement, RejectedError
from router.service.probes.entries import Entry, each, json_entries, ping, spread_from_range

IsKnown = Callable[[str], object]


class Result(msgspec.Struct, rename={"public_address": "from"}):
    type: str = "ping"
    prb_id: int | str | None = None
    public_address: str | None = None
    src_addr: str | None = None
    dst_addr: str | None = None
    dst_name: str | None = None
    avg: float | None = None
    """-1 when no reply came."""
    min: float = -1.0
    max: float = -1.0
    sent: int | None = None
    rcvd: int | None = None
    timestamp: float | None = None


def decode(payload: bytes, is_known: IsKnown = bool) -> list[Entry]:
    """A result names each end in several ways; the first that `is_known` is used."""
    convert = partial(from_result, is_known=is_known)
    try:
        return each(json_entries(payload), convert)
    except RejectedError:
        lines = [line for line in payload.splitlines() if line.strip()]
        if len(lines) < 2 or not payload.lstrip().startswith(b"{"):
            raise
        return each(lines, lambda line: convert(msgspec.json.decode(line)))


def from_result(raw: object, is_known: IsKnown) -> Measurement | None:
    result = msgspec.convert(raw, Result)
    if result.type != "ping":
        return None
    if result.avg is None and result.rcvd is None:
        raise ValueError("not a ping result: it has neither avg nor rcvd")

    def named(*names: object) -> str:
        given = [str(name) for name in names if name]
        if not given:
            raise ValueError("the result does not name both of its ends")
        return next(filter(is_known, given), given[0])

    replied = result.avg is not None and not result.avg < 0 and result.rcvd != 0
    loss = max(0.0, 1 - result.rcvd / result.sent) if result.sent and result.rcvd else 0.0
    src = named(result.prb_id, result.public_address, result.src_addr)
    dst = named(result.dst_addr, result.dst_name)
    return ping(
        src,
        dst,
        result.avg if replied else None,
        loss,
        sent=result.sent,
        spread_ms=spread_from_range(result.min, result.max, result.rcvd or 0),
        probe=f"{result.prb_id or src} {result.dst_addr or dst}",
        time=result.timestamp,
    )
