"""The survey: readings taken while a device stood at known points."""

import time
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Body, Path, Query
from pydantic import BaseModel, Field, model_validator

from probetrack.api.auth import ADMIN
from probetrack.api.dependencies import MAX_TIMESTAMP, SITE_PREFIX, CurrentBackend, CurrentSite
from probetrack.api.responses import Page
from probetrack.api.uploads import write_temporary_file
from probetrack.application.surveys import (
    import_survey,
    load_enrolled_readings,
    record_survey_point,
    summarize_signals,
)
from probetrack.files.survey_file import read_survey
from probetrack.radio.model import Spot
from probetrack.site.strict_model import Name
from probetrack.store import surveys

MAX_DURATION_S = 300

router = APIRouter(prefix=f"{SITE_PREFIX}/survey", tags=["calibration"], dependencies=[ADMIN])


class SurveyPointRequest(Spot):
    device: Name = Field(description="The enrolled name of the device that stood there")
    seconds: float = Field(default=10, ge=1, le=MAX_DURATION_S, description="Counted back from now")
    start: float | None = Field(default=None, ge=0, le=MAX_TIMESTAMP, description="Unix seconds")
    end: float | None = Field(default=None, ge=0, le=MAX_TIMESTAMP)

    @model_validator(mode="after")
    def _validate_interval(self) -> Self:
        if (self.start is None) != (self.end is None):
            raise ValueError("give both start and end, or neither")
        if self.start is not None and not 0 < (self.end or 0) - self.start <= MAX_DURATION_S:
            raise ValueError(
                f"end={self.end} must be after start={self.start},"
                f" by at most {MAX_DURATION_S} seconds"
            )
        return self


class Signal(BaseModel):
    sniffer: str
    rssi: float
    readings: int


class Entry(BaseModel):
    id: int
    kind: Literal["point", "file"]
    created: float
    floor: str | None = None
    x: float | None = None
    y: float | None = None
    readings: int
    heard: list[Signal]


@router.get("/signal")
def read_signal(
    backend: CurrentBackend,
    site: CurrentSite,
    device: Annotated[Name, Query(description="An enrolled name")],
    seconds: Annotated[float, Query(ge=1, le=MAX_DURATION_S)] = 10,
) -> Page[Signal]:
    """Each sniffer's mean RSSI of an enrolled device in the last `seconds`, strongest first."""
    readings = load_enrolled_readings(backend, site, device, time.time() - seconds, MAX_TIMESTAMP)
    return Page(items=[Signal(**signal) for signal in summarize_signals(site.plan, readings)])


@router.get("")
def list_entries(backend: CurrentBackend, site: CurrentSite) -> Page[Entry]:
    with backend.database.connect() as connection:
        return Page(items=[Entry(**entry) for entry in surveys.list_entries(connection, site.key)])


@router.post("", status_code=201)
def add_point(backend: CurrentBackend, site: CurrentSite, point: SurveyPointRequest) -> Entry:
    """Record that an enrolled device stood at a point, within the last ten minutes."""
    now = time.time()
    start = now - point.seconds if point.start is None else point.start
    return Entry(**record_survey_point(backend, site, point.device, point, start, point.end or now))


@router.post("/upload", status_code=201)
def upload_survey(
    backend: CurrentBackend, site: CurrentSite, body: Annotated[bytes, Body(media_type="text/csv")]
) -> Entry:
    """Add a survey CSV file as one entry. Its `device` column is replaced by plain numbers."""
    with write_temporary_file(body) as path:
        survey = read_survey(path, site.plan)
    return Entry(**import_survey(backend, site, survey))


@router.delete("/{entry}", status_code=204)
def delete_entry(
    backend: CurrentBackend, site: CurrentSite, entry: Annotated[int, Path(ge=0, le=2**62)]
) -> None:
    with backend.database.begin() as connection:
        surveys.delete_entry(connection, site.key, entry)
