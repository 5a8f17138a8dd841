"""The stages that store and publish each pipeline step, in the order in which they run."""

from probetrack.worker.stage import RunContext, Stage
from probetrack.worker.stages.analytics import AnalyticsStage
from probetrack.worker.stages.archive import ArchiveStage
from probetrack.worker.stages.enrolled import EnrolledStage
from probetrack.worker.stages.events import EventStage
from probetrack.worker.stages.positions import PositionStage
from probetrack.worker.stages.refinement import RefinementStage
from probetrack.worker.stages.totals import TotalsStage

# Each name is the stage's key in a checkpoint, and so part of the stored format.
STAGES: dict[str, type[Stage]] = {
    "analytics": AnalyticsStage,
    "archive": ArchiveStage,
    "enrolled": EnrolledStage,
    "events": EventStage,
    "positions": PositionStage,
    "refinement": RefinementStage,
    "totals": TotalsStage,
}


def create_stages(context: RunContext) -> dict[str, Stage]:
    return {key: stage_class(context) for key, stage_class in STAGES.items()}
