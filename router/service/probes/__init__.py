"""What probes send, decoded. A decoder raises `RejectedError` only for a whole message."""

from collections.abc import Callable, Iterable, Sequence

from router.network import Input
from router.protocol.measurements import Measurement, RejectedError, Traffic, check, check_rate
from router.protocol.topics import Topics, matches
from router.service.probes import atlas, native, telegraf

Decoder = Callable[[bytes], Sequence[Measurement | Traffic | RejectedError]]

DECODERS: dict[str, Decoder] = {
    "json": native.decode,
    "telegraf-influx": telegraf.decode_lines,
    "telegraf-json": telegraf.decode_json,
    "ripe-atlas": atlas.decode,
}


def input_filters(topics: Topics, inputs: Iterable[Input]) -> set[str]:
    """What to subscribe to, for every measurement."""
    own = topics.every("measurements")
    return {own, *(each.topic for each in inputs if not matches(own, each.topic))}


def decoder_for(topic: str, topics: Topics, inputs: Iterable[Input]) -> Decoder | None:
    everything = *inputs, Input(topics.every("measurements"), "json")
    for each in everything:
        if matches(each.topic, topic):
            return DECODERS[each.format]
    return native.decode_traffic if matches(topics.every("traffic"), topic) else None


def sifted(
    decode: Decoder, payload: bytes
) -> tuple[list[Measurement | Traffic], list[RejectedError]]:
    """What is fit to pass on, and why the rest is not. In JSON, a NaN would become "no reply"."""
    good, problems = [], []
    try:
        entries = decode(payload)
    except RejectedError as error:
        entries = [error]
    for entry in entries:
        try:
            if isinstance(entry, RejectedError):
                raise entry
            if isinstance(entry, Traffic):
                check_rate(entry.rate_mbps)
            else:
                check(entry)
            good.append(entry)
        except RejectedError as error:
            problems.append(error)
    return good, problems
