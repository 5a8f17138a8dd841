"""Keep enrolled devices' readings for a few minutes, for surveys."""

import time

import numpy as np

from probetrack.common.records import Ints, ReadingArray
from probetrack.stream.enrolled import save_enrolled_readings
from probetrack.track.validation import ReadingStatus
from probetrack.worker.stage import Outbox, Stage

# A survey can use these: their time and RSSI are valid.
_VALID_STATUSES = [ReadingStatus.ACCEPTED, ReadingStatus.UNPLACED_SNIFFER, ReadingStatus.LATE]


class EnrolledStage(Stage):
    def process_readings(
        self, readings: ReadingArray, reading_statuses: Ints, outbox: Outbox
    ) -> None:
        site, enrolled = self.context.site, self.context.enrolled_names
        if not (enrolled and len(readings)):
            return
        is_enrolled = np.isin(readings["device"], list(enrolled))
        is_selected = is_enrolled & np.isin(reading_statuses, _VALID_STATUSES)
        if len(selected_readings := readings.compress(is_selected)):
            outbox.post_commit_actions.append(
                lambda redis: save_enrolled_readings(redis, site, selected_readings, time.time())
            )
