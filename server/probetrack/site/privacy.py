"""The `[privacy]` table of a site file."""

from typing import Literal

from pydantic import Field

from probetrack.site.strict_model import StrictModel, Text

DAY_S = 86_400
MAX_RETENTION_DAYS = 30
_RETENTION_S = {"standard": MAX_RETENTION_DAYS * DAY_S, "short": DAY_S, "count-only": 0}


class Privacy(StrictModel):
    profile: Literal["standard", "short", "count-only"] = Field(
        default="standard", description="Keep tracks for 30 days, for 24 hours, or not at all"
    )
    operator: Text | None = Field(default=None, description="Who is responsible, for the notice")
    contact: Text | None = Field(default=None, description="Where visitors can ask or object")
    purpose: Text | None = Field(default=None, description="Why the site measures")

    @property
    def retention_s(self) -> int:
        return _RETENTION_S[self.profile]

    @property
    def keeps_tracks(self) -> bool:
        return self.retention_s > 0
