"""fping's output, a line at a time: summaries (-Q, -c), lists (-C) and single replies (-l)."""

import re
from statistics import fmean

from router.errors import InputError
from router.protocol.measurements import Measurement
from router.service.probes.entries import ping, spread_from_range

_NUMBER = r"\d+(?:\.\d+)?"
_TARGET = r"(?:\[[^\]]*\] +)?(?P<dst>\S+)(?: \(\S+\))? +"  # Time with -D, address with -A -n.
_SUMMARY = re.compile(
    rf"{_TARGET}: xmt/rcv/%(?:loss|return) = (?P<sent>\d+)/(?P<got>\d+)/\d+%"
    rf"(?:.*min/avg/max = (?P<least>{_NUMBER})/(?P<ms>{_NUMBER})/(?P<most>{_NUMBER}))?"
)
_LIST = re.compile(rf"{_TARGET}:(?P<replies>(?: +(?:-|{_NUMBER}))++) *$")
_REPLY = re.compile(rf"{_TARGET}: \[\d+\], (?:\d+ bytes, (?P<ms>{_NUMBER}) ms|timed out)")
_VERDICT = re.compile(rf"{_TARGET}is (?:alive \((?P<ms>{_NUMBER}) ms\)|unreachable)")
_UNTIMED = re.compile(rf"{_TARGET}is alive(?! \({_NUMBER} ms)")


def from_line(line: str, src: str) -> Measurement | None:
    """None for a line with no result, such as a time or a notice of an ICMP error."""
    if _UNTIMED.match(line):  # Its failures alone would be read, and no link would come back.
        raise InputError("fping says `is alive` with no time; run it with -e, or with -l -Q 1")
    if found := _SUMMARY.match(line):
        sent, got = int(found["sent"]), int(found["got"])
        if not (found["ms"] and got):
            return ping(src, found["dst"], None, 1.0, sent=sent) if sent else None
        spread_ms = spread_from_range(float(found["least"]), float(found["most"]), got)
        sent = max(sent, got)  # A late reply can be counted in the period after its request.
        loss = 1 - got / sent
        return ping(src, found["dst"], float(found["ms"]), loss, sent=sent, spread_ms=spread_ms)
    if found := _LIST.match(line):
        tries = found["replies"].split()
        replies = [float(reply) for reply in tries if reply != "-"]
        mean_ms, loss = fmean(replies) if replies else None, 1 - len(replies) / len(tries)
        spread_ms = spread_from_range(min(replies), max(replies), len(replies)) if replies else None
        return ping(src, found["dst"], mean_ms, loss, sent=len(tries), spread_ms=spread_ms)
    if found := _REPLY.match(line) or _VERDICT.match(line):
        # "Unreachable" is fping's verdict on several tries, and comes with no count.
        count = None if found.re is _VERDICT and not found["ms"] else 1
        return ping(src, found["dst"], float(found["ms"]) if found["ms"] else None, 0.0, sent=count)
    return None
