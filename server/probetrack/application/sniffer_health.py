"""Diagnose each sniffer's state and the likely fix, from the status that the worker stores."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from probetrack.connections import Backend
from probetrack.site.plan import Site
from probetrack.store.run_documents import AgentStatus, SnifferState
from probetrack.store.runs import LIVE, load_live_statuses, load_run_state
from probetrack.store.sites import StoredSite
from probetrack.store.sniffers import list_logins
from probetrack.stream.entries import read_latest_arrivals, read_redis_time
from probetrack.stream.status import (
    CURRENT_S,
    compute_median_last_accepted,
    get_down_cause,
    get_last_arrival,
    get_status_number,
    get_time_fault,
    has_capture_fault,
    has_heartbeat,
    is_idle,
)
from probetrack.track.silence import IDLE_TIMEOUT_S

HealthState = Literal["healthy", "deaf", "lagging", "offline", "unknown"]

HEARTBEAT_TIMEOUT_S = 15.0
# Skipped readings are diagnosed if none was accepted in this window before the last arrival.
SKIP_WINDOW_S = 60.0
# A sniffer that the plan does not list is reported for this long after its last entry.
UNKNOWN_SNIFFER_TIMEOUT_S = 3_600


class Diagnosis(NamedTuple):
    state: HealthState
    fix: str | None = None


class SnifferReport(NamedTuple):
    id: str
    diagnosis: Diagnosis
    has_joined: bool
    state: SnifferState | None  # None if no worker has read an entry from it


class SiteBaseline(NamedTuple):
    """The values that each of a site's sniffers is compared with."""

    now: float
    channel: int
    median_last_accepted: float  # over the plan's sniffers, of the last accepted reading's arrival
    watermark: float

    @classmethod
    def from_states(
        cls, plan: Site, states: Mapping[str, SnifferState], now: float, watermark: float
    ) -> SiteBaseline:
        median_last_accepted = compute_median_last_accepted(plan.sniffer_ids, states)
        return cls(now, plan.channel, median_last_accepted, watermark)


_RUN_DOCTOR = "Run `probetrack-sniffer doctor` on it."
_NOT_IN_PLAN = Diagnosis("unknown", "The site has no sniffer of this id. Add it to the plan.")
_UNREAD = Diagnosis("lagging", "It is sending, but no worker has read that yet. Check the workers.")
_BEHIND = Diagnosis("lagging", "It is behind the other sniffers. Check its clock and its link.")
_NO_PROBES = f"It hears no probe requests while the others do. {_RUN_DOCTOR}"
_DIAGNOSIS_BY_SKIP_CAUSE = {
    "impossible_rssi": Diagnosis(
        "deaf", "Its frames have no signal in dBm. Use another adapter or driver."
    ),
    "impossible_time": Diagnosis(
        "deaf", "Its times are in the future. Set its clock, and send seconds."
    ),
    "damaged_batch": Diagnosis(
        "deaf", "Its entries cannot be read. Check their format and its version."
    ),
    "late": Diagnosis(
        "lagging", "Its readings come too late to be used. Check its clock and its link."
    ),
    "unplaced_sniffer": Diagnosis(
        "healthy", "It has no position. Place it on the plan, or calibrate."
    ),
}


def load_sniffer_reports(backend: Backend, site: StoredSite) -> list[SnifferReport]:
    """Report the plan's sniffers, then any other that has credentials or a recent entry."""
    with backend.database.connect() as connection:
        run = load_run_state(connection, site.key, LIVE)
        joined_ids = {login.sniffer for login in list_logins(connection, site.id)}
    states = run.status.get("sniffers", {}) if run else {}
    now = read_redis_time(backend.redis)
    watermark = (run.status.get("watermark") if run else None) or 0.0
    baseline = SiteBaseline.from_states(site.plan, states, now, watermark)
    diagnoses = {
        name: diagnose_sniffer(states.get(name), baseline, has_joined=name in joined_ids)
        for name in site.plan.sniffer_ids
    }
    offline_ids = [name for name, diagnosis in diagnoses.items() if diagnosis.state == "offline"]
    for name, arrival in read_latest_arrivals(backend.redis, site.id, offline_ids).items():
        state = states.get(name)
        is_unread = state is None or arrival > state["arrival"]
        if is_unread and now - arrival <= _get_offline_timeout_s(state):
            diagnoses[name] = _UNREAD
    recent_ids = {
        name for name, state in states.items() if now - state["arrival"] < UNKNOWN_SNIFFER_TIMEOUT_S
    }
    diagnoses |= dict.fromkeys(sorted((recent_ids | joined_ids) - diagnoses.keys()), _NOT_IN_PLAN)
    return [
        SnifferReport(name, diagnosis, name in joined_ids, states.get(name))
        for name, diagnosis in diagnoses.items()
    ]


def has_any_time_fault(backend: Backend) -> bool:
    """Return whether the readings of any site's sniffer are being rejected for their time."""
    now = read_redis_time(backend.redis)
    with backend.database.connect() as connection:
        statuses = load_live_statuses(connection)
    sniffers = (sniffer for status in statuses for sniffer in status.get("sniffers", {}).values())
    return any(get_time_fault(sniffer, now) for sniffer in sniffers)


def compute_lag_s(sniffer: SnifferState) -> float | None:
    """Return how far its newest batch was behind when it arrived."""
    return round(max(sniffer["arrival"] - sniffer["until"], 0), 3) if "until" in sniffer else None


def diagnose_sniffer(
    sniffer: SnifferState | None, baseline: SiteBaseline, *, has_joined: bool
) -> Diagnosis:
    """Return the first diagnosis that applies. `sniffer` is None if it has never sent an entry."""
    if sniffer is None or baseline.now - sniffer["arrival"] > _get_offline_timeout_s(sniffer):
        return Diagnosis("offline", _get_offline_fix(sniffer, has_joined))
    status = sniffer["status"]
    if status.get("ended"):
        return Diagnosis("offline", "It has sent its capture file to the end.")
    if has_capture_fault(status):
        no_frames = "its radio hears nothing at all; check the antenna, or replug the adapter"
        problem = str(status.get("problem") or no_frames)
        return Diagnosis("deaf", f"{problem[0].upper()}{problem[1:]}.")
    if (lag_s := compute_lag_s(sniffer) or 0) > CURRENT_S + sniffer["delay_s"]:
        lag_text = f"It is {lag_s:,.0f} s behind"
        if get_status_number(status, "spool_bytes"):
            return Diagnosis("lagging", f"{lag_text}, and sending what it spooled.")
        return Diagnosis("lagging", f"{lag_text}. Check its clock and its link.")
    down_cause = get_down_cause(sniffer, baseline.watermark, baseline.median_last_accepted)
    if down_cause in _DIAGNOSIS_BY_SKIP_CAUSE:
        return _DIAGNOSIS_BY_SKIP_CAUSE[down_cause]
    window_start = sniffer["arrival"] - SKIP_WINDOW_S
    if get_last_arrival(sniffer, "accepted") < window_start:
        for cause in "damaged_batch", "unplaced_sniffer":
            if get_last_arrival(sniffer, cause) >= window_start:
                return _DIAGNOSIS_BY_SKIP_CAUSE[cause]
    if down_cause == "silent":
        if has_heartbeat(sniffer):
            return Diagnosis("deaf", _NO_PROBES)
        return Diagnosis("offline", _get_offline_fix(sniffer, has_joined))
    if down_cause:
        return _BEHIND
    if is_idle(sniffer, baseline.median_last_accepted):  # The site is too quiet to be certain.
        return Diagnosis("healthy", _NO_PROBES)
    return Diagnosis("healthy", _get_warning(status, baseline.channel))


def _get_offline_timeout_s(sniffer: SnifferState | None) -> float:
    return HEARTBEAT_TIMEOUT_S if sniffer is None or has_heartbeat(sniffer) else IDLE_TIMEOUT_S


def _get_offline_fix(sniffer: SnifferState | None, has_joined: bool) -> str:
    if sniffer is None:
        if has_joined:
            return "It has joined but sent nothing. Run `sudo probetrack-sniffer install` on it."
        return "Make a join line for it, and run that on the sniffer."
    if source := sniffer["status"].get("source"):
        return f"The source {source} has stopped reporting it. Check that system."
    if has_joined:
        return f"Check its power and network. {_RUN_DOCTOR}"
    return "Check its power and network. If it was revoked, make a new join line."


def _get_warning(status: AgentStatus, site_channel: int) -> str | None:
    channel = get_status_number(status, "channel")
    if channel and channel != site_channel and not status.get("channel_varies"):
        cause = f" ({status['warning']})" if status.get("warning") else ""
        return (
            f"It is on channel {channel:.0f}{cause} and the site on {site_channel}, so it hears"
            " other probe requests than the rest."
        )
    if get_status_number(status, "kernel_drops") > 0.01 * get_status_number(status, "frames"):
        return "It drops frames. Stop other work on it, or use a faster machine."
    if get_status_number(status, "dropped_spool_full"):
        return "An outage overflowed its spool. Raise --spool-mb."
    return f"It reports: {status['warning']}." if status.get("warning") and not channel else None
