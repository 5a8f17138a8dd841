"""How long a run keeps its state about devices while it has no input.

That state expires as the watermark passes it, and an outage stops the watermark. Advancing it by
the wall clock would make all spooled readings late, so the state is discarded without that.
"""

from probetrack.site.plan import Site
from probetrack.stream.status import MAX_DELAY_S

# With the longest visit timeout, this is still within the `short` profile's 24 hours.
MAX_OUTAGE_S = 20 * 3_600.0


def get_state_lifetime_s(plan: Site) -> float:
    """Return the longest outage across which open visits continue."""
    if plan.privacy.keeps_tracks:
        return MAX_OUTAGE_S
    # A working source may be silent for MAX_DELAY_S between two deliveries.
    return plan.tracking.visit_timeout_s + MAX_DELAY_S
