"""The `[tracking]` table of a site file."""

from pydantic import Field

from probetrack.site.strict_model import Name, StrictModel


class Tracking(StrictModel):
    method: Name = Field(default="ukf", description="The positioning method of the live server")
    visit_timeout_s: float = Field(
        default=600.0,
        ge=5,
        le=7_200,
        description="The time without a reading after which a visit ends",
    )
    link_addresses: bool = Field(
        default=True, description="Join randomised addresses into one visit on strong evidence"
    )
    self_calibrate: bool = Field(
        default=True, description="Keep improving the radio model from live traffic"
    )
