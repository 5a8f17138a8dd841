"""The webhooks and MQTT brokers that receive a site's events."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path
from pydantic import BaseModel, ConfigDict, Field

from probetrack.api.auth import ADMIN, Admin
from probetrack.api.dependencies import SITE_PREFIX, CurrentBackend, CurrentSite
from probetrack.api.responses import Page
from probetrack.application.destinations import (
    deliver_test_event,
    register_destination,
    validate_endpoint,
)
from probetrack.common.errors import SecretKeyError
from probetrack.config import Settings
from probetrack.notify.network import DeliveryError, parse_url
from probetrack.site.strict_model import Name
from probetrack.store import destinations

router = APIRouter(prefix=f"{SITE_PREFIX}/destinations", tags=["events"], dependencies=[ADMIN])

DestinationId = Annotated[int, Path(ge=0, lt=2**31)]
Prefix = Annotated[str, Field(max_length=100, pattern=r"^[A-Za-z0-9_.-]+(/[A-Za-z0-9_.-]+)*$")]
Credential = Annotated[str, Field(max_length=1_000, pattern=r"^[^\x00-\x1f]*$")]


class DestinationRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name
    url: str = Field(max_length=2_000, description="http(s) for a webhook, mqtt(s) for a broker")
    username: Credential | None = None
    password: Credential | None = None
    topic_prefix: Prefix = "probetrack"
    discovery_prefix: Prefix | None = Field(
        default="homeassistant", description="Null turns Home Assistant's discovery off"
    )


class DestinationInfo(BaseModel):
    id: int
    name: str
    kind: Literal["webhook", "mqtt"]
    target: str = Field(description="The URL's scheme, host and port. The rest may be a secret")
    topic_prefix: str | None
    discovery_prefix: str | None
    state: Literal["new", "ok", "failing"]
    error: str | None
    failures: int = Field(description="Failed attempts since the last success")
    waiting: int
    delivered: int
    dropped: int = Field(description="Events that were discarded undelivered")
    last_success: float | None
    retry_at: float | None


class NewDestination(DestinationInfo):
    secret: str | None = Field(description="A webhook's signing key, shown only this once")


class DestinationTestResult(BaseModel):
    ok: bool
    error: str | None = None


@router.get("")
def list_destinations(backend: CurrentBackend, site: CurrentSite) -> Page[DestinationInfo]:
    with backend.database.connect() as connection:
        rows = destinations.list_destinations(connection, site.key)
    return Page(items=[_to_response(backend.settings, row) for row in rows])


@router.post("", status_code=201)
def add_destination(
    admin: Admin, backend: CurrentBackend, site: CurrentSite, body: DestinationRequest
) -> NewDestination:
    """Send the site's events, from now on, to a webhook or an MQTT broker."""
    endpoint = validate_endpoint(body.url, body.username, body.password)
    destination_id, secret = register_destination(
        backend,
        site,
        admin,
        endpoint,
        name=body.name,
        topic_prefix=body.topic_prefix,
        discovery_prefix=body.discovery_prefix,
    )
    created = next(
        item for item in list_destinations(backend, site).items if item.id == destination_id
    )
    return NewDestination(**dict(created), secret=secret)


@router.post("/{number}/test")
def try_destination(
    backend: CurrentBackend, site: CurrentSite, number: DestinationId
) -> DestinationTestResult:
    """Send a `test` event now. If it is delivered, queued events follow with no backoff."""
    try:
        deliver_test_event(backend, site, number)
    except (DeliveryError, SecretKeyError) as error:
        return DestinationTestResult(ok=False, error=str(error))
    return DestinationTestResult(ok=True)


@router.delete("/{number}", status_code=204)
def delete_destination(backend: CurrentBackend, site: CurrentSite, number: DestinationId) -> None:
    with backend.database.begin() as connection:
        destinations.delete_destination(connection, site.key, number)


def _to_response(settings: Settings, row: dict[str, Any]) -> DestinationInfo:
    endpoint = parse_url(row["origin"])
    error = destinations.find_decryption_error(settings, row["ciphertext"]) or row["error"]
    times = {name: row[name] and row[name].timestamp() for name in ("last_success", "retry_at")}
    return DestinationInfo(
        **row | times | {"error": error},
        kind="mqtt" if endpoint.is_broker else "webhook",
        target=endpoint.origin,
        state="failing" if error else "ok" if row["last_success"] else "new",
    )
