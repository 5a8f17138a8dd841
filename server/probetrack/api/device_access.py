"""Access to individual devices: it requires a privacy profile with tracks, and is audited."""

from typing import Any

from fastapi import Depends, HTTPException
from starlette.requests import HTTPConnection

from probetrack.api.auth import Operator
from probetrack.api.dependencies import CurrentBackend, CurrentSite
from probetrack.store import audit
from probetrack_sniffer.protocol.pseudonyms import parse_address


def require_device_access(action: str) -> Any:
    """Return a dependency that authorizes an operator and writes `action` to the audit log."""

    def authorize_and_audit(
        request: HTTPConnection, token: Operator, site: CurrentSite, backend: CurrentBackend
    ) -> None:
        if not site.plan.privacy.keeps_tracks:
            raise HTTPException(403, "this site is count-only, so it serves no devices or tracks")
        subject = request.path_params.get("device")
        if subject is not None:
            subject = "(an address)" if parse_address(subject) else subject[:200]
        with backend.database.begin() as connection:
            audit.record_action(connection, site.key, token, action, subject)

    return Depends(authorize_and_audit)
