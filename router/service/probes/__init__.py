"""What probes send, as measurements. A decoder raises `RejectedError` only for a whole message."""

from collections.abc import Callable, Iterable, Sequence

from router.network import Input
from router.protocol.measurements import Measurement, RejectedError, check
from router.protocol.topics import Topics, matches
from router.service.probes import atlas, native, telegraf
from router.service.probes.entries import Decoded

Decoder = Callable[[bytes], Sequence[Decoded]]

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
    return next((DECODERS[each.format] for each in everything if matches(each.topic, topic)), None)


def sifted(decode: Decoder, payload: bytes) -> tuple[list[Measurement], list[RejectedError]]:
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
            good.append(check(entry))
        except RejectedError as error:
            problems.append(error)
    return good, problems
