"""The router's own format: one measurement as JSON, or an array of them."""

from collections.abc import Sequence

import msgspec

from router.protocol.measurements import Measurement
from router.service.probes.entries import Decoded, check_length, each, json_entries

_DECODER = msgspec.json.Decoder(Measurement | list[Measurement])


def decode(payload: bytes) -> Sequence[Decoded]:
    try:
        decoded = _DECODER.decode(payload)
    except (ValueError, RecursionError):
        return each(json_entries(payload), lambda raw: msgspec.convert(raw, Measurement))
    batch: list[Measurement] = decoded if isinstance(decoded, list) else [decoded]
    check_length(batch)
    return batch
