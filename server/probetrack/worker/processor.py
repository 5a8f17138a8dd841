"""A run's in-memory state and its transitions. `Run` does the stream and database I/O."""

import json
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from probetrack.common.records import READING, Ints, ReadingArray
from probetrack.common.tabular import build_position_table
from probetrack.store.run_documents import JournalStep, RunStatus, StreamOffsets
from probetrack.stream.batches import MAX_AHEAD_S
from probetrack.stream.entries import START_OFFSET, Entries, Entry, limit_arrivals
from probetrack.track.pipeline import Pipeline
from probetrack.worker.checkpoint import PIPELINE_KEY, Checkpoint, CheckpointHeader
from probetrack.worker.expiry import get_state_lifetime_s
from probetrack.worker.live_clocks import apply_offsets
from probetrack.worker.live_source import LiveReadingSource
from probetrack.worker.privacy_filter import PositionPrivacyFilter
from probetrack.worker.reading_source import ReadingSource, WatermarkUpdate
from probetrack.worker.stage import Outbox, RunContext, Stage
from probetrack.worker.stages import create_stages

log = logging.getLogger(__name__)


class RunProcessor:
    """Steps the pipeline and the stages over stream entries, and queues the results.

    The caller commits `outbox` together with either `journal_steps` or a checkpoint. It must be a
    checkpoint if `requires_checkpoint` is set, since the journal cannot repeat what happened.
    """

    def __init__(
        self,
        context: RunContext,
        source: ReadingSource[Any],
        apply_enrolments: Callable[[ReadingArray], ReadingArray] | None = None,
    ) -> None:
        self.source = source
        self.pipeline = Pipeline(context.tracking_context)
        self.offsets: StreamOffsets = {}
        self.outbox = Outbox()
        self.journal_steps: list[JournalStep] = []
        self.requires_checkpoint = False
        self.reading_count = 0
        self._context, self._plan = context, context.site.plan
        self._apply_enrolments = apply_enrolments
        self._stages = create_stages(context)
        self._privacy_filter = PositionPrivacyFilter(self._plan)
        self._latest_arrival = 0.0
        # The wall-clock time of the input that last advanced the watermark. None with no state.
        self._active_at: float | None = None

    @property
    def is_finished(self) -> bool:
        return self.pipeline.watermark == math.inf

    @property
    def _components(self) -> dict[str, Pipeline | Stage]:
        return {PIPELINE_KEY: self.pipeline, **self._stages}

    def get_read_offsets(self) -> StreamOffsets:
        return {key: self.offsets.get(key, START_OFFSET) for key in self.source.list_stream_keys()}

    def get_open_visits(self, now: float) -> pl.DataFrame:
        """Return no rows once the watermark has not advanced for the visit timeout."""
        positions = self.pipeline.get_open_visits()
        idle_s = 0.0 if self._active_at is None else now - self._active_at
        is_current = idle_s <= self._plan.tracking.visit_timeout_s
        visible = positions.compress(self._privacy_filter.get_allowed_mask(positions) & is_current)
        return build_position_table(visible, self._plan.floor_ids, self._context.labels)

    def get_status(self) -> RunStatus:
        """Return a deep copy, which the commit thread can read during later steps."""
        watermark = self.pipeline.watermark
        status = {
            **self.source.state,
            "watermark": watermark if 0 < watermark < math.inf else None,
            "offsets": self.offsets,
        }
        for stage in self._stages.values():
            status |= stage.get_status()
        status_copy: RunStatus = json.loads(json.dumps(status))  # Much faster than deepcopy.
        return status_copy

    def process_entries(
        self,
        entries: Entries,
        now: float,
        backlogged_keys: set[str],
        max_arrival: float | None = None,
    ) -> None:
        """Take and journal one step, unless there is no entry and the watermark cannot advance."""
        # By arrival times, so that the result does not depend on the worker's backlog.
        self._expire_state_if_idle(min([now, *(stream[0].arrival for stream in entries.values())]))
        readings = self._decode_entries(limit_arrivals(entries, max_arrival))
        update = self.source.compute_watermark(now, backlogged_keys)
        if entries or update.watermark > self.pipeline.watermark:
            self._process_readings(readings, update)
            step = JournalStep(
                ends={key: stream[-1].id for key, stream in entries.items()},
                max_arrival=max_arrival,
                watermark=update.watermark,
                down=update.offline_sniffers,
            )
            if isinstance(self.source, LiveReadingSource):
                sniffers = self.source.state["sniffers"]
                if offsets_s := self.source.clocks.estimate_offsets(sniffers, now):
                    apply_offsets(sniffers, offsets_s)
                    step["clock_offsets_s"] = offsets_s
            self.journal_steps.append(step)
        if self._active_at is not None:
            self._active_at = min(self._active_at, now)  # The clock may have been set back.

    def repeat_step(self, step: JournalStep, entries: Entries) -> None:
        """Repeat a committed step over its `entries`, and drop its output, which is stored."""
        readings = self._decode_entries(limit_arrivals(entries, step.get("max_arrival")))
        self._process_readings(readings, WatermarkUpdate(step["watermark"], step["down"]))
        if "clock_offsets_s" in step:
            apply_offsets(self.source.state["sniffers"], step["clock_offsets_s"])
        self.offsets |= step["ends"]
        self.outbox = Outbox()

    def expire_state(self, cause: str) -> None:
        """End every visit and discard all state about devices, but keep the watermark."""
        self._log_discarded_state(f"all device state, because {cause}")
        watermark = self.pipeline.watermark
        # Open bursts are dropped: their positions would start a new retention period.
        self.pipeline.erase_devices(self.pipeline.get_known_devices())
        # As at the end of a recording, so that the stages store their remaining counts.
        final_update = WatermarkUpdate(math.inf, self._plan.sniffer_ids)
        self._process_readings(np.zeros(0, READING), final_update)
        self.pipeline = Pipeline(self._context.tracking_context)
        self.pipeline.watermark = watermark
        new_stages = create_stages(self._context)
        self._stages |= {key: new for key, new in new_stages.items() if new.holds_device_state}
        self._context.labels.clear()
        self._clear_clock_sample()
        self._active_at, self.requires_checkpoint = None, True

    def rewind_if_ahead(self, now: float) -> None:
        """After the clock stepped back, drop the state that would make every reading late."""
        if not isinstance(self.source, LiveReadingSource):
            return
        max_time, watermark = now + MAX_AHEAD_S, self.pipeline.watermark
        if watermark > max_time:
            self.expire_state(f"the clock is {watermark - now:.0f} s behind the watermark")
            self.pipeline.watermark = -math.inf
        elif not self.source.is_ahead_of(max_time):
            return
        self.source.rewind_state(now, max(self.pipeline.watermark, 0.0))
        self.requires_checkpoint = True

    def erase_devices(self, devices: Ints) -> None:
        self.pipeline.erase_devices(devices)
        # The pipeline ends the erased tracks at its next step.
        same_watermark = WatermarkUpdate(max(self.pipeline.watermark, 0), [])
        self._process_readings(np.zeros(0, READING), same_watermark)
        for stage in self._stages.values():
            stage.erase_devices(devices)
        self._clear_clock_sample()
        self.requires_checkpoint = True

    def flush_stages(self) -> None:
        """Queue the stages' buffered writes. The next commit must be a checkpoint."""
        for stage in self._stages.values():
            stage.flush_buffers(self.outbox)

    def create_checkpoint(self) -> Checkpoint:
        """Return the state, after dropping the labels of devices that are no longer tracked."""
        labels = self._context.labels
        if labels:
            for device in labels.keys() - set(self.pipeline.get_known_devices().tolist()):
                del labels[device]
        header = CheckpointHeader(
            offsets=self.offsets,
            intake=self.source.state,
            labels=[*labels.items()],
            active_at=self._active_at,
        )
        components = self._components.items()
        return Checkpoint(header, {key: part.create_checkpoint() for key, part in components})

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Load `checkpoint` into a new processor, and log each part that cannot be used."""
        header = checkpoint.header
        self.offsets, self.source.state = header["offsets"], header["intake"]
        self._context.labels.update(header["labels"])
        for key, arrays in checkpoint.components.items():
            component = self._components.get(key)
            used_names = set(component.create_checkpoint()) if component else set()
            if unused_names := sorted(arrays.keys() - used_names):
                cause = "this release does not use them with the site's settings"
                self._log_discarded_state(f"the {key} arrays {unused_names}, because {cause}")
            if component and arrays:
                for description in component.restore_checkpoint(arrays):
                    self._log_discarded_state(description)
        arrivals = (Entry(offset, {}).arrival for offset in self.offsets.values())
        self._latest_arrival = max(arrivals, default=0.0)
        self._active_at = header.get("active_at", self._get_input_time())

    def _clear_clock_sample(self) -> None:
        if isinstance(self.source, LiveReadingSource):
            self.source.clocks.clear_sample()

    def _expire_state_if_idle(self, timestamp: float) -> None:
        lifetime_s = get_state_lifetime_s(self._plan)
        if self._active_at is not None and timestamp - self._active_at > lifetime_s:
            self.expire_state(f"the watermark did not advance for over {lifetime_s:.0f} s")

    def _decode_entries(self, entries: Entries) -> ReadingArray:
        self.offsets |= {key: stream[-1].id for key, stream in entries.items()}
        if entries:
            self._latest_arrival = max(stream[-1].arrival for stream in entries.values())
        readings = self.source.decode_entries(entries)
        return self._apply_enrolments(readings) if self._apply_enrolments else readings

    def _process_readings(self, readings: ReadingArray, update: WatermarkUpdate) -> None:
        offline_sniffers = set(update.offline_sniffers)
        is_online = [sniffer_id not in offline_sniffers for sniffer_id in self._plan.sniffer_ids]
        has_advanced = update.watermark > self.pipeline.watermark
        # A recording has no status, so the pipeline infers which of its sniffers are offline.
        has_status = self._context.is_live or offline_sniffers
        online_mask = np.array(is_online, np.bool_) if has_status else None
        step = self.pipeline.process_readings(readings, update.watermark, online_mask=online_mask)
        if isinstance(self.source, LiveReadingSource):
            self.source.record_silence(self.pipeline.get_silence())
        if has_advanced or (self._active_at is None and len(readings)):
            self._active_at = self._get_input_time()
        self.source.count_readings(readings, step.reading_statuses)
        self.reading_count += len(readings)
        for stage in self._stages.values():
            stage.process_readings(readings, step.reading_statuses, self.outbox)
            stage.process_step(step, self.outbox)

    def _get_input_time(self) -> float | None:
        """Return None before any input. A live watermark may also advance with no new entry."""
        watermark = self.pipeline.watermark if self._context.is_live else 0
        return max(self._latest_arrival, watermark, 0) or None

    def _log_discarded_state(self, description: str) -> None:
        site_id, run_id = self._context.site.id, self._context.run_id
        log.warning("site %s, run %s: discarded %s", site_id, run_id, description)
