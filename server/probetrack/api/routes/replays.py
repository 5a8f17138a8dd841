"""Upload, list and delete replays."""

import time
from typing import Annotated

from fastapi import APIRouter, Body, Path
from pydantic import BaseModel, Field

from probetrack.api.auth import ADMIN, Admin
from probetrack.api.dependencies import MAX_TIMESTAMP, SITE_PREFIX, CurrentBackend, CurrentSite
from probetrack.api.responses import Page
from probetrack.application.replays import admit_replay, delete_replay
from probetrack.files.value_limit import check_value_count
from probetrack.site.strict_model import FailFastModel, Text
from probetrack.store.recomputations import load_remaining_days
from probetrack.store.refined import count_tasks
from probetrack.store.replays import list_replays
from probetrack.store.runs import RunState, load_run_state
from probetrack.stream.chunks import CHUNK_FIELD, MAX_SPANS, list_time_spans, unpack_chunk
from probetrack.stream.keys import get_replay_key

router = APIRouter(prefix=f"{SITE_PREFIX}/replays", tags=["replays"], dependencies=[ADMIN])

ReplayId = Annotated[str, Path(pattern="^[0-9a-f]{32}$", description="A digest of the recording")]


class Progress(BaseModel):
    finished: bool
    chunks: int = Field(description="How many are stored, and so the index of the next")
    watermark: float | None = Field(description="While unfinished, the time to carry on from")
    skipped: dict[str, int]
    refining: bool = Field(description="Whether some of its visits still wait to be refined")
    remaining_days: float = Field(description="Days shared with other input, yet to be recomputed")


class Replay(BaseModel):
    id: str
    name: str | None = Field(description="The names of its files")
    created: float
    finished: bool
    start: float | None = Field(description="The time of its first stored reading, if known")
    end: float | None


_Time = Annotated[float, Field(ge=0, le=MAX_TIMESTAMP)]


class Recording(FailFastModel):
    name: Text | None = None
    spans: list[tuple[_Time, _Time]] = Field(
        max_length=MAX_SPANS, description="The first and last time of each stretch of readings"
    )


@router.get("")
def read_replays(backend: CurrentBackend, site: CurrentSite) -> Page[Replay]:
    with backend.database.connect() as connection:
        return Page(items=[Replay(**row) for row in list_replays(connection, site.key)])


@router.put("/{replay}")
def start_replay(
    backend: CurrentBackend, site: CurrentSite, replay: ReplayId, recording: Recording
) -> Progress:
    """Declare a recording before its chunks. An overlap that cannot be recomputed gets 409."""
    if not (progress := read_replay(backend, site, replay)).finished:
        with backend.database.begin() as connection:
            admit_replay(connection, site, replay, recording.spans, recording.name)
    return progress


@router.delete("/{replay}", status_code=204)
def remove_replay(
    backend: CurrentBackend, site: CurrentSite, replay: ReplayId, admin: Admin
) -> None:
    """Delete its readings, positions and figures. `GET /reprocess` tracks the days it shared."""
    delete_replay(backend, site, admin, replay)


@router.get("/{replay}")
def read_replay(backend: CurrentBackend, site: CurrentSite, replay: ReplayId) -> Progress:
    with backend.database.connect() as connection:
        finished, status = load_run_state(connection, site.key, replay) or RunState(False, {})
        # In the order in which the worker finishes them, so that none is missed.
        remaining_days = load_remaining_days(connection, site.key, replay)
        refining = count_tasks(connection, site.key, replay) > 0
    return Progress(
        finished=finished,
        refining=refining,
        remaining_days=remaining_days,
        chunks=status.get("chunks", 0),
        watermark=status.get("watermark"),
        skipped=status.get("skipped", {}),
    )


@router.post("/{replay}")
def add_chunk(
    backend: CurrentBackend,
    site: CurrentSite,
    replay: ReplayId,
    chunk: Annotated[bytes, Body(media_type="application/octet-stream")],
) -> Progress:
    """Queue one chunk. One that was already stored changes nothing."""
    check_value_count(chunk, "the replay chunk")
    (header, readings), progress = unpack_chunk(chunk), read_replay(backend, site, replay)
    if not progress.finished and header.index >= progress.chunks:
        with backend.database.begin() as connection:
            admit_replay(connection, site, replay, list_time_spans([readings], time.time()))
        backend.redis.xadd(get_replay_key(site.id, replay), {CHUNK_FIELD: chunk})
    return progress
