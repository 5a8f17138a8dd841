"""The interpretation of a sniffer's reports, shared by the worker and the API."""

import math
from collections.abc import Collection, Mapping
from statistics import median
from typing import Literal

from probetrack.store.run_documents import AgentStatus, SnifferKind, SnifferState
from probetrack.track.silence import IDLE_TIMEOUT_S

# A sniffer is current if its lag, beyond the delay that it declares, is at most this.
CURRENT_S = 2.0
# Access points send ten beacons a second, so a radio with no frame for this long has failed.
NO_FRAME_TIMEOUT_S = 60.0
# A time fault is reported for this long after the last reading that it rejected.
TIME_FAULT_TIMEOUT_S = 60.0
MAX_DELAY_S = 900.0
# Some drivers omit the RSSI of single frames, so fewer consecutive errors are no fault.
MIN_RSSI_ERROR_COUNT = 10

type TimeFault = Literal["late", "impossible_time"]
type DownCause = TimeFault | Literal["behind", "capture_fault", "impossible_rssi", "silent"]


def get_status_number(status: AgentStatus, key: str) -> float:
    """Return 0 for a missing, negative or non-numeric value: any client can write a status."""
    value = status.get(key)
    return float(value) if isinstance(value, int | float) and value > 0 else 0.0


def get_last_arrival(sniffer: SnifferState, outcome: str) -> float:
    """Return the latest arrival of a reading or batch with `outcome`, or 0 if there is none."""
    return sniffer["last"].get(outcome, 0.0)


def has_own_clock(sniffer: SnifferState) -> bool:
    """Return whether it is not an agent, which times its readings by the server's clock."""
    return sniffer["kind"] in (SnifferKind.PLAIN, SnifferKind.POSTED)


def get_clock_offset_s(sniffer: SnifferState) -> float | None:
    """Return the offset that the worker or the agent corrects, or None if it is unknown."""
    if has_own_clock(sniffer):
        return sniffer.get("clock_offset_s")
    offset_s = sniffer["status"].get("clock_offset_s")
    return float(offset_s) if isinstance(offset_s, int | float) else None


def get_time_fault(sniffer: SnifferState, now: float) -> TimeFault | None:
    """Return the cause, if the sniffer's newest readings are rejected for their time."""
    min_arrival = max(get_last_arrival(sniffer, "accepted") + CURRENT_S, now - TIME_FAULT_TIMEOUT_S)
    causes: list[TimeFault] = ["late", "impossible_time"]
    cause = max(causes, key=lambda outcome: get_last_arrival(sniffer, outcome))
    return cause if get_last_arrival(sniffer, cause) > min_arrival else None


def has_capture_fault(status: AgentStatus) -> bool:
    has_timed_out = get_status_number(status, "silent_s") >= NO_FRAME_TIMEOUT_S
    return bool(status.get("problem")) or has_timed_out


def has_heartbeat(sniffer: SnifferState) -> bool:
    return sniffer["kind"] in (SnifferKind.PACKED, SnifferKind.ENDED)


def compute_median_last_accepted(
    sniffer_ids: Collection[str], states: Mapping[str, SnifferState]
) -> float:
    """Return the median over `sniffer_ids` of the last accepted reading's arrival."""
    arrivals = [
        get_last_arrival(states[sniffer_id], "accepted") if sniffer_id in states else 0.0
        for sniffer_id in sniffer_ids
    ]
    return median(arrivals or [0])


def is_idle(sniffer: SnifferState, median_last_accepted: float) -> bool:
    """Return whether most sniffers have had readings for IDLE_TIMEOUT_S longer than this one."""
    idle_since = max(get_last_arrival(sniffer, "accepted"), sniffer["since"])
    return median_last_accepted - idle_since > IDLE_TIMEOUT_S


def find_down_causes(
    sniffer_ids: Collection[str], states: Mapping[str, SnifferState], watermark: float
) -> dict[str, DownCause]:
    """Return the cause for each of `sniffer_ids` that is down, in their order."""
    median_last_accepted = compute_median_last_accepted(sniffer_ids, states)
    return {
        sniffer_id: cause
        for sniffer_id in sniffer_ids
        if (cause := get_down_cause(states.get(sniffer_id), watermark, median_last_accepted))
    }


def get_down_cause(
    sniffer: SnifferState | None, watermark: float, median_last_accepted: float
) -> DownCause | None:
    """Return why a burst at `watermark` would give no usable reading from the sniffer, if so.

    This is the definition of "down" for the tracker, analytics and health.
    """
    if sniffer is None:
        return "behind"
    if has_capture_fault(sniffer["status"]):
        return "capture_fault"
    if time_fault := get_time_fault(sniffer, sniffer["arrival"]):
        return time_fault
    if _has_rssi_fault(sniffer):
        return "impossible_rssi"
    is_silent = sniffer.get("is_silent", False)
    if has_heartbeat(sniffer):
        # Its status shows that the radio works, so an empty area is the likelier cause of silence.
        timeout_s, is_silent = CURRENT_S, is_silent and is_idle(sniffer, median_last_accepted)
    else:
        timeout_s, is_silent = IDLE_TIMEOUT_S, is_silent or sniffer.get("is_site_silent", False)
    if sniffer.get("until", -math.inf) + sniffer["delay_s"] < watermark - timeout_s:
        return "behind"
    return "silent" if is_silent else None


def _has_rssi_fault(sniffer: SnifferState) -> bool:
    last_accepted = get_last_arrival(sniffer, "accepted")
    return get_last_arrival(sniffer, "impossible_rssi") > last_accepted + CURRENT_S and (
        sniffer.get("rssi_error_count", 0) >= MIN_RSSI_ERROR_COUNT or not last_accepted
    )
