"""A chunk of a replayed recording: a header length, a JSON header and READING records."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from pydantic import Field, FiniteFloat, ValidationError

from probetrack.analytics.aggregation.uptime import MAX_RECORDED_GAP_S
from probetrack.common.errors import InputError
from probetrack.common.identifiers import Labels
from probetrack.common.records import READING, ReadingArray
from probetrack.site.strict_model import FailFastModel, Name, Text
from probetrack.track.validation import FILE_FUTURE_TOLERANCE_S

CHUNK_FIELD = b"chunk"
MAX_SPANS = 1_000
_HEADER_LENGTH = struct.Struct("<I")


class ChunkHeader(FailFastModel):
    index: int = Field(ge=0, le=2**31)
    # No earlier reading follows. None marks the last chunk, which closes all bursts and visits.
    watermark: FiniteFloat | None
    sniffers: list[Name]
    labels: dict[int, Text]


class Chunk(NamedTuple):
    header: ChunkHeader
    readings: ReadingArray


def pack_chunk(
    index: int, readings: ReadingArray, watermark: float, sniffers: list[str], labels: Labels
) -> bytes:
    header = ChunkHeader.model_construct(
        index=index,
        watermark=watermark if np.isfinite(watermark) else None,
        sniffers=sniffers,
        labels=labels,
    )
    header_json = header.model_dump_json().encode()
    return _HEADER_LENGTH.pack(len(header_json)) + header_json + readings.tobytes()


def unpack_chunk(data: bytes) -> Chunk:
    try:
        header_end = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(data)[0]
        header = ChunkHeader.model_validate_json(data[_HEADER_LENGTH.size : header_end])
        return Chunk(header, np.frombuffer(bytearray(data[header_end:]), READING))
    except struct.error, ValidationError, ValueError:
        raise InputError("the replay chunk is damaged") from None


def list_time_spans(segments: Iterable[ReadingArray], now: float) -> list[tuple[float, float]]:
    """Return the first and last valid time of each stretch of readings that has no outage.

    `segments` are in time order. Above MAX_SPANS, the shortest outages are included in spans.
    """
    bounds = [np.zeros(0)]
    for readings in segments:
        times = np.sort(readings["time"])
        times = times[(times >= 0) & (times <= now + FILE_FUTURE_TOLERANCE_S)]
        is_first = np.diff(times, prepend=-np.inf) > MAX_RECORDED_GAP_S
        bounds.append(np.column_stack([times[is_first], times[np.roll(is_first, -1)]]).ravel())
    firsts, lasts = np.concatenate(bounds).reshape(-1, 2).T
    if not len(firsts):
        return []
    gaps_s = firsts[1:] - lasts[:-1]
    longest = np.argsort(-gaps_s)[: MAX_SPANS - 1]
    breaks = np.sort(longest[gaps_s[longest] > MAX_RECORDED_GAP_S])
    return list(zip(firsts[[0, *breaks + 1]].tolist(), lasts[[*breaks, -1]].tolist(), strict=True))
