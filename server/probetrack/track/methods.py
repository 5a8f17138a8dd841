"""The registry of positioning methods."""

from collections.abc import Sequence
from pkgutil import resolve_name

from probetrack.common.errors import InputError
from probetrack.radio.tracking_context import TrackingContext
from probetrack.track.locator_adapter import LocatorTrackerAdapter
from probetrack.track.tracker import Tracker

# Classes are imported on first use, because some take a second to import. Each constructor takes a
# TrackingContext.
LOCATORS = {
    "fingerprint": "probetrack.locate.fingerprint:FingerprintLocator",
    "nearest": "probetrack.locate.nearest:NearestLocator",
    "partitions": "probetrack.locate.partitions:PartitionsLocator",
    "circles": "probetrack.locate.circles:CirclesLocator",
    "circles-pairs": "probetrack.locate.circles:PairsLocator",
    "circles-centres": "probetrack.locate.circles:CentresLocator",
    "simplex": "probetrack.locate.simplex:SimplexLocator",
}
TRACKERS = {
    "ukf": "probetrack.track.imm_ukf.tracker:UkfTracker",
    "ukf-filterpy": "probetrack.track.baselines.filterpy_ukf:FilterpyTracker",
    "ekf": "probetrack.track.baselines.ekf:EkfTracker",
    "range-kalman": "probetrack.track.baselines.range_kalman:RangeKalmanTracker",
    "hmm": "probetrack.track.baselines.hmm:HmmTracker",
    "particle": "probetrack.track.baselines.particle:ParticleTracker",
}


def require_known_method(
    method: str, known_methods: Sequence[str] = (*TRACKERS, *LOCATORS)
) -> None:
    if method not in known_methods:
        raise InputError(f"there is no method {method!r}; choose one of {', '.join(known_methods)}")


def make_tracker(method: str, tracking_context: TrackingContext) -> Tracker:
    """Create the tracker for `method`, or raise InputError naming what the site or model lacks."""
    require_known_method(method)
    if method in LOCATORS:
        return LocatorTrackerAdapter(resolve_name(LOCATORS[method])(tracking_context))
    tracker: Tracker = resolve_name(TRACKERS[method])(tracking_context)
    return tracker
