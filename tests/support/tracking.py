"""Helpers that drive a pipeline, and a tracker that reports which bursts it received."""

import io

import numpy as np

from probetrack.common.records import METHODS, POSITION
from probetrack.track import pipeline as pipeline_module
from probetrack.track.pipeline import Pipeline
from probetrack.track.tracker import AssignedBursts


class CountingTracker:
    """Counts each track's bursts, and outputs the count as `x`. See `get_burst_counts`."""

    def __init__(self, padding_bytes):
        self.state_dtype = np.dtype([("burst_count", "i8"), ("padding", "u1", (padding_bytes,))])

    def update(self, states, assigned: AssignedBursts, positions):
        counts_by_slot, counts = states["burst_count"], []
        for slot, is_new in zip(
            assigned.state_indexes.tolist(), assigned.is_new_track.tolist(), strict=True
        ):
            counts_by_slot[slot] = 1 if is_new else counts_by_slot[slot] + 1
            counts.append(counts_by_slot[slot])
        positions["x"], positions["method"] = counts, METHODS.index("ukf")


def get_burst_counts(positions):
    """Return the counts that CountingTracker wrote."""
    return positions["x"].astype(int)


def use_counting_tracker(monkeypatch, padding_bytes=1):
    monkeypatch.setattr(pipeline_module, "make_tracker", lambda *_: CountingTracker(padding_bytes))


def override_tracking_settings(site, **settings):
    return site.model_copy(update={"tracking": site.tracking.model_copy(update=settings)})


def restart_pipeline(pipeline: Pipeline, tracking_context=None, method=None) -> Pipeline:
    """Return a new pipeline restored from the serialised checkpoint of `pipeline`."""
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **pipeline.create_checkpoint())
    restored = Pipeline(tracking_context or pipeline.tracking_context, method or pipeline.method)
    restored.restore_checkpoint(np.load(io.BytesIO(file.getvalue())))
    return restored


def track_in_one_batch(tracking_context, readings):
    """Return the positions and ended visits of a single step over all `readings`."""
    step = Pipeline(tracking_context).process_readings(readings, np.inf)
    return step.positions, step.ended_visits


def split_randomly(readings, rng, cut_count):
    """Yield shuffled batches with their watermarks. Some readings arrive in an earlier batch."""
    times = readings["time"]
    cut_times = [
        *rng.uniform(times.min(), times.max(), cut_count // 2),
        *rng.choice(times, cut_count // 2),
    ]
    watermarks = np.sort([*cut_times, np.inf])
    batch_indexes = np.searchsorted(watermarks, times - rng.exponential(0.5, len(times)), "right")
    for index, watermark in enumerate(watermarks):
        yield readings[rng.permutation(np.flatnonzero(batch_indexes == index))], float(watermark)


def track_in_random_batches(
    tracking_context, readings, seed, cut_count=60, restart_probability=0.0
):
    """Like `track_in_one_batch`, with random batches and random restarts from a checkpoint."""
    rng, pipeline, steps = np.random.default_rng(seed), Pipeline(tracking_context), []
    for batch, watermark in split_randomly(readings, rng, cut_count):
        steps.append(pipeline.process_readings(batch, watermark))
        if rng.random() < restart_probability:
            pipeline = restart_pipeline(pipeline)
    ended_visits = np.concatenate([step.ended_visits for step in steps], dtype=POSITION)
    return np.concatenate([step.positions for step in steps]), ended_visits[
        np.argsort(ended_visits["visit"])
    ]


def assert_same_rows(actual, expected):
    assert len(actual) == len(expected) > 0
    for name in POSITION.names:
        if POSITION[name].kind == "f" and name != "time":
            np.testing.assert_allclose(
                actual[name], expected[name], rtol=0, atol=1e-3, err_msg=name
            )
        else:
            np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)
