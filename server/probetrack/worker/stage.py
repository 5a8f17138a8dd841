"""The interface between a run and the stages that store or publish its results."""

from collections.abc import Callable
from dataclasses import dataclass, field

import sqlalchemy as sa

from probetrack.analytics.categories import DeviceCategories
from probetrack.common.identifiers import Labels
from probetrack.common.records import CheckpointArrays, Ints, ReadingArray
from probetrack.connections import Backend, Redis
from probetrack.radio.tracking_context import TrackingContext
from probetrack.store.run_documents import RunStatus
from probetrack.store.runs import LIVE
from probetrack.store.sites import StoredSite
from probetrack.track.pipeline import Step


@dataclass(frozen=True)
class RunContext:
    """A run's fixed inputs. The run is reloaded when the site or its model changes."""

    backend: Backend
    site: StoredSite
    tracking_context: TrackingContext
    run_id: str
    epoch: int
    labels: Labels = field(default_factory=dict)
    # The names of enrolled devices, whose readings have `device_number(name)`, not a pseudonym.
    enrolled_names: Labels = field(default_factory=dict)
    categories: DeviceCategories = field(default_factory=dict)  # `Run` loads them
    # False for a deferred replay, whose positions and roll-ups come from a recomputation.
    stores_results: bool = True

    @property
    def is_live(self) -> bool:
        return self.run_id == LIVE


@dataclass
class Outbox:
    """The queued effects of the next commit, which runs on another thread."""

    writes: list[Callable[[sa.Connection], object]] = field(default_factory=list)
    post_commit_actions: list[Callable[[Redis], object]] = field(default_factory=list)


class Stage:
    # When a run's state expires, each stage that holds any about devices is replaced by a new one.
    holds_device_state = True

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def process_step(self, step: Step, outbox: Outbox) -> None:
        """Queue the effects of `step`. Its writes commit exactly once, together with the step.

        After a restart the steps since the checkpoint are repeated, and their outbox is dropped.
        """

    def process_readings(
        self, readings: ReadingArray, reading_statuses: Ints, outbox: Outbox
    ) -> None:
        """Like `process_step`, for the step's input readings, each with its ReadingStatus."""

    def flush_buffers(self, outbox: Outbox) -> None:
        """Queue what the stage has buffered and does not checkpoint. A checkpoint follows."""

    def erase_devices(self, devices: Ints) -> None:
        """Drop all of the stage's state about `devices`."""

    def get_status(self) -> RunStatus:
        """Return the stage's fields of the run's stored status."""
        return {}

    def create_checkpoint(self) -> CheckpointArrays:
        return {}

    def restore_checkpoint(self, saved: CheckpointArrays) -> list[str]:
        """Load arrays that may be of an earlier plan, and describe each part that is dropped."""
        return []
