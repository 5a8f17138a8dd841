"""The dependency that selects a request's privacy policy from the role of its token."""

from typing import Annotated

from fastapi import Depends

from probetrack.analytics.metrics.privacy_policy import (
    OPERATOR_POLICY,
    VIEWER_POLICY,
    PrivacyPolicy,
)
from probetrack.api.auth import Viewer, has_role


async def select_privacy_policy(token: Viewer) -> PrivacyPolicy:
    return OPERATOR_POLICY if has_role(token, "operator") else VIEWER_POLICY


# It also requires the viewer role.
CurrentPolicy = Annotated[PrivacyPolicy, Depends(select_privacy_policy)]
