"""A run's I/O: it reads the streams, commits each result exactly once, and recovers."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import redis.exceptions
import sqlalchemy as sa

from probetrack.application.enrolment import load_device_categories
from probetrack.store import runs
from probetrack.store.enrolled import finish_erasure, list_pending_erasures
from probetrack.store.keys import SitePseudonyms
from probetrack.store.leases import LeaseLostError, require_lease
from probetrack.store.replays import is_replay_deferred
from probetrack.stream.enrolled import delete_enrolled_readings
from probetrack.stream.entries import (
    read_entries_after,
    read_entries_between,
    read_redis_time,
    trim_streams,
)
from probetrack.worker.checkpoint import parse_checkpoint, serialize_checkpoint
from probetrack.worker.enrolment import EnrolmentMapper
from probetrack.worker.live_source import LiveReadingSource
from probetrack.worker.processor import RunProcessor
from probetrack.worker.replay_source import ReplayReadingSource
from probetrack.worker.stage import Outbox, RunContext

# With no results to store, the status with the sniffers' health is committed at this interval.
STATUS_INTERVAL_S = 1.0
# A checkpoint lets the streams be trimmed, and bounds the work after a restart.
CHECKPOINT_INTERVAL_S = 10.0
MAX_READINGS_PER_CHECKPOINT = 10_000_000
# The interval grows with the checkpoint's size, so that the write rate stays below this.
CHECKPOINT_BYTES_PER_S = 4e6
# An entry id this far after the start of a step is checked against Redis's clock.
ARRIVAL_TOLERANCE_S = 0.1

type Commit = Callable[[], None]


class Run:
    """After any exception it must be dropped: a new instance resumes from the last commit."""

    def __init__(self, context: RunContext) -> None:
        self.processor = _create_processor(context)
        self.has_backlog = False
        self._context, self._backend = context, context.backend
        self._last_commit_time = 0.0
        # The first commit is a checkpoint: only the trim after one frees memory in a full Redis.
        self._last_checkpoint_time = -math.inf
        self._checkpointed_reading_count = 0
        self._checkpoint_interval_s = CHECKPOINT_INTERVAL_S
        self._recover_state()
        if context.is_live:
            self._finish_erasures()

    def poll_streams(self, now: float) -> None:
        """Take one step over the new entries. `now` is Redis's time, from before this call."""
        processor, client = self.processor, self._backend.redis
        processor.rewind_if_ahead(now)
        read_count = processor.source.get_read_count()
        entries = read_entries_after(client, processor.get_read_offsets(), read_count)
        backlogged_keys = {key for key, stream in entries.items() if len(stream) == read_count}
        self.has_backlog = bool(backlogged_keys)
        has_future_entry = any(
            stream[-1].arrival > now + ARRIVAL_TOLERANCE_S for stream in entries.values()
        )
        max_arrival = read_redis_time(client) if has_future_entry else None
        processor.process_entries(entries, now, backlogged_keys, max_arrival)

    def is_checkpoint_due(self) -> bool:
        processor = self.processor
        is_overdue = time.monotonic() - self._last_checkpoint_time > self._checkpoint_interval_s
        has_journal = self._last_commit_time > self._last_checkpoint_time
        new_reading_count = processor.reading_count - self._checkpointed_reading_count
        return (
            processor.is_finished
            or new_reading_count > MAX_READINGS_PER_CHECKPOINT
            or (is_overdue and (has_journal or bool(processor.journal_steps)))
        )

    def prepare_commit(self, *, checkpoint: bool) -> Commit | None:
        """Return a function that makes the steps so far durable, or None if none is needed yet.

        The function shares no mutable state with the run, so another thread may call it.
        """
        processor, now = self.processor, time.monotonic()
        outbox, steps = processor.outbox, processor.journal_steps
        is_status_due = steps and now - self._last_commit_time > STATUS_INTERVAL_S
        if checkpoint or processor.requires_checkpoint:
            processor.flush_stages()
            self._queue_checkpoint(outbox)
            self._last_checkpoint_time = now
        elif is_status_due or outbox.writes or outbox.post_commit_actions:
            site_key, run_id = self._context.site.key, self._context.run_id
            status = processor.get_status()
            outbox.writes.append(
                lambda connection: runs.save_steps(connection, site_key, run_id, steps, status)
            )
        else:
            return None
        processor.outbox, processor.journal_steps = Outbox(), []
        self._last_commit_time = now
        return partial(self._commit_outbox, outbox)

    def commit_checkpoint(self) -> None:
        """Commit a checkpoint on the calling thread."""
        if commit := self.prepare_commit(checkpoint=True):
            commit()

    def _queue_checkpoint(self, outbox: Outbox) -> None:
        processor, site_key, run_id = self.processor, self._context.site.key, self._context.run_id
        status, offsets = processor.get_status(), processor.offsets
        stream_keys = processor.source.list_stream_keys()
        outbox.post_commit_actions.insert(0, partial(trim_streams, offsets=offsets))
        processor.offsets = {key: offsets[key] for key in stream_keys if key in offsets}
        data = None
        if processor.is_finished:
            outbox.post_commit_actions.append(lambda client: client.delete(*stream_keys))
        else:
            data = memoryview(serialize_checkpoint(processor.create_checkpoint()))
            min_interval_s = len(data) / CHECKPOINT_BYTES_PER_S
            self._checkpoint_interval_s = max(CHECKPOINT_INTERVAL_S, min_interval_s)
        outbox.writes.append(
            lambda connection: runs.save_checkpoint(connection, site_key, run_id, data, status)
        )
        processor.requires_checkpoint = False
        self._checkpointed_reading_count = processor.reading_count

    def _commit_outbox(self, outbox: Outbox) -> None:
        with self._backend.database.begin() as connection:
            self._require_lease(connection)
            site_key, run_id = self._context.site.key, self._context.run_id
            if not (self._context.is_live or runs.lock_run(connection, site_key, run_id)):
                raise LeaseLostError  # The replay has been deleted.
            for write in outbox.writes:
                write(connection)
        for action in outbox.post_commit_actions:
            # A full Redis must not stop the steps that empty it.
            with suppress(redis.exceptions.OutOfMemoryError):
                action(self._backend.redis)

    def _require_lease(self, connection: sa.Connection) -> None:
        require_lease(connection, self._context.site.key, self._context.epoch)

    def _recover_state(self) -> None:
        processor, site_key, run_id = self.processor, self._context.site.key, self._context.run_id
        with self._backend.database.begin() as connection:
            self._require_lease(connection)
            if self._context.is_live:
                runs.request_run(connection, site_key, run_id)
            checkpoint_data, steps = runs.load_checkpoint_and_journal(connection, site_key, run_id)
        if checkpoint_data is not None:
            processor.restore_checkpoint(parse_checkpoint(checkpoint_data))
        for step in steps:
            entries = read_entries_between(self._backend.redis, processor.offsets, step["ends"])
            processor.repeat_step(step, entries)

    def _finish_erasures(self) -> None:
        """Remove erased devices from every run's state, and from the rows stored meanwhile."""
        site = self._context.site
        with self._backend.database.connect() as connection:
            devices = list_pending_erasures(connection, site.key)
            replay_ids = runs.list_checkpointed_replays(connection, site.key) if devices else []
        if not devices:
            return
        # Replays come first, because the live run's commit marks the erasure as finished.
        for replay_id in replay_ids:
            replay = Run(replace(self._context, run_id=replay_id, labels={}, enrolled_names={}))
            replay.processor.erase_devices(np.array(devices))
            replay.commit_checkpoint()
        delete_enrolled_readings(self._backend.redis, site.id, devices)
        self.processor.erase_devices(np.array(devices))
        finish = partial(finish_erasure, site_key=site.key, devices=devices)
        self.processor.outbox.writes.append(finish)
        self.commit_checkpoint()


def _create_processor(context: RunContext) -> RunProcessor:
    with context.backend.database.begin() as connection:
        categories = load_device_categories(connection, context.site, time.time())
    context = replace(context, categories=categories)
    if not context.is_live:
        with context.backend.database.connect() as connection:
            is_deferred = is_replay_deferred(connection, context.site.key, context.run_id)
        context = replace(context, stores_results=not is_deferred)
        return RunProcessor(context, ReplayReadingSource(context))
    pseudonyms = SitePseudonyms(context.backend.database, context.site)
    source = LiveReadingSource(context.site, context.labels, pseudonyms.get_pseudonyms)
    return RunProcessor(context, source, EnrolmentMapper(context).apply_enrolments)
