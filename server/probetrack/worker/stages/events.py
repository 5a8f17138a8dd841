"""Store and publish enrolled devices' enter and leave events."""

from functools import partial

import numpy as np
import polars as pl
import sqlalchemy as sa

from probetrack.analytics.zones.transitions import ZoneTransitionDetector
from probetrack.common.records import CheckpointArrays, Ints
from probetrack.store.events import Event, add_events, delete_device_zones, save_device_zones
from probetrack.stream.feed import publish_events
from probetrack.track.pipeline import Step
from probetrack.worker.expiry import get_state_lifetime_s
from probetrack.worker.stage import Outbox, RunContext, Stage


class EventStage(Stage):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        plan = context.site.plan
        is_enabled = context.is_live and context.enrolled_names and plan.privacy.keeps_tracks
        self._detector = (
            ZoneTransitionDetector(plan, context.enrolled_names) if is_enabled else None
        )
        self._last_online_time = 0.0  # the watermark of the last step with an online sniffer

    def process_step(self, step: Step, outbox: Outbox) -> None:
        if self._detector is None:
            return
        is_online = bool(step.online_mask.any())
        self._expire_current_zones(step, outbox)
        transitions = self._detector.detect_transitions(
            step.positions, step.watermark, is_online=is_online
        )
        if not transitions:
            return
        site, names, epoch = self.context.site, self.context.enrolled_names, self.context.epoch
        new_events = [
            Event(time, "enter" if entered else "leave", zone, device, names[device], visit)
            for time, device, visit, zone, entered in transitions
        ]
        current_zones = self._detector.get_current_zones(
            {transition.device for transition in transitions}
        )
        stored_events: list[pl.DataFrame] = []

        def save_events(connection: sa.Connection) -> None:
            save_device_zones(connection, site.key, current_zones)
            stored_events.append(add_events(connection, site.key, new_events))

        outbox.writes.append(save_events)
        outbox.post_commit_actions.append(
            lambda redis: publish_events(redis, site.id, epoch, stored_events[0])
        )

    def _expire_current_zones(self, step: Step, outbox: Outbox) -> None:
        """The detector's timeout counts only uptime, so it never elapses during an outage."""
        site = self.context.site
        if step.online_mask.any() or len(step.positions):
            self._last_online_time = step.watermark
        elif step.watermark - self._last_online_time > get_state_lifetime_s(site.plan):
            self.erase_devices(np.array(list(self.context.enrolled_names)))
            outbox.writes.append(partial(delete_device_zones, site_key=site.key))
            self._last_online_time = step.watermark

    def erase_devices(self, devices: Ints) -> None:
        if self._detector is not None:
            self._detector.erase_devices(devices)

    def create_checkpoint(self) -> CheckpointArrays:
        if self._detector is None:
            return {}
        return self._detector.create_checkpoint() | {
            "listened_at": np.array(self._last_online_time)
        }

    def restore_checkpoint(self, saved: CheckpointArrays) -> list[str]:
        if self._detector is None:
            return []
        # Up to release 0.2.0 a checkpoint has only the detector's watermark.
        self._last_online_time = float(saved.get("listened_at", saved["clocks"][0]))
        return self._detector.restore_checkpoint(saved)
