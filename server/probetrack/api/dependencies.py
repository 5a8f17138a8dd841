"""Path prefixes, and the dependencies that many routes share."""

import math
import re
from typing import Annotated, NamedTuple

from fastapi import Depends, Path, Query, Request
from starlette.requests import HTTPConnection

from probetrack.common.errors import InputError
from probetrack.common.timestamps import parse_timestamp
from probetrack.connections import Backend
from probetrack.network import NetworkSettings
from probetrack.store.sites import StoredSite, load_site

API_PREFIX = "/api/v1"
SITE_PREFIX = f"{API_PREFIX}/sites/{{site}}"
MAX_TIMESTAMP = 2.0**33


async def _get_backend(request: HTTPConnection) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


CurrentBackend = Annotated[Backend, Depends(_get_backend)]


def _load_current_site(
    site: Annotated[str, Path(description="The site's id")], backend: CurrentBackend
) -> StoredSite:
    with backend.database.connect() as connection:
        return load_site(connection, site)


CurrentSite = Annotated[StoredSite, Depends(_load_current_site)]


async def _get_public_url(request: Request) -> str:
    return NetworkSettings.from_environment().get_external_url(str(request.base_url))


# The server's URL as other machines must use it.
PublicUrl = Annotated[str, Depends(_get_public_url)]


class TimeInterval(NamedTuple):
    """The range [start, end) in Unix seconds. The defaults are 0 and MAX_TIMESTAMP."""

    start: float
    end: float


_TIMESTAMP_DESCRIPTION = "Unix seconds or ISO 8601; with no offset, the site's local time"


async def _parse_time_range(
    site: CurrentSite,
    start: Annotated[str | None, Query(alias="from", description=_TIMESTAMP_DESCRIPTION)] = None,
    end: Annotated[str | None, Query(alias="to", description=_TIMESTAMP_DESCRIPTION)] = None,
) -> TimeInterval:
    interval = TimeInterval(
        _parse_query_timestamp("from", start, site.plan.timezone) if start else 0.0,
        _parse_query_timestamp("to", end, site.plan.timezone) if end else MAX_TIMESTAMP,
    )
    if interval.end < interval.start:
        raise InputError("the range is reversed: `to` is before `from`")
    return interval


TimeRange = Annotated[TimeInterval, Depends(_parse_time_range)]


def _parse_query_timestamp(name: str, text: str, timezone: str) -> float:
    # An unescaped "+01:00" arrives as " 01:00". A space at index 10 separates date and time.
    restored = text[:11] + re.sub(r" (?=\d)", "+", text[11:])
    try:
        seconds = parse_timestamp(restored, timezone, allow_clock_change=True)
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise InputError(f"{name}: {text[:40]!r} is neither Unix seconds nor an ISO 8601 time")
    if 1e12 <= seconds < 5e12:
        raise InputError(f"{name}: {text} looks like milliseconds; give Unix seconds")
    return min(max(seconds, 0.0), MAX_TIMESTAMP)
