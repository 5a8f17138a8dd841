import numpy as np

from probetrack.common.records import allocate_readings
from probetrack.stream.chunks import MAX_SPANS, list_time_spans


def make_readings(times):
    readings = allocate_readings(len(times))
    readings["time"] = times
    return readings


def test_spans_end_at_outages_and_omit_impossible_times():
    segments = [make_readings(t) for t in ([20, -5, 10], [], [300, 1_000], [np.nan, 1e12])]

    assert list_time_spans(segments, now=2_000) == [(10, 300), (1_000, 1_000)]
    assert list_time_spans(segments[3:], now=2_000) == []


def test_the_shortest_outages_are_bridged_above_the_limit():
    times = np.cumsum(np.arange(MAX_SPANS + 2) + 400.0)

    spans = list_time_spans([make_readings(times)], now=1e9)

    assert (len(spans), spans[0], spans[-1][1]) == (MAX_SPANS, (times[0], times[2]), times[-1])
