"""The schema of a site file: floors, sniffers, zones and stairs."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple, Self
from zoneinfo import ZoneInfo

import shapely
from pydantic import (
    AfterValidator,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from probetrack.common.errors import InputError
from probetrack.site.days import DEFAULT_DAY_START_HOUR, DaySchedule, FormerSchedule
from probetrack.site.opening_hours import OpeningHours
from probetrack.site.privacy import Privacy
from probetrack.site.strict_model import Name, StrictModel, Text
from probetrack.site.tracking import Tracking

MAX_FLOORS = 64
MAX_SNIFFERS = 2_000
MAX_ZONES = 2_000
MAX_SHAPES = 10_000  # walls or obstacles on one floor
MAX_CORNERS = 5_000
MAX_SPAN_M = 5_000.0

Coordinate = Annotated[float, Field(ge=-2e7, le=2e7)]
Point = tuple[Coordinate, Coordinate]
Capacity = Annotated[int, Field(ge=1, le=10_000_000)]


def _validate_polygon(vertices: list[Point]) -> list[Point]:
    polygon = shapely.Polygon(vertices)
    if polygon.convex_hull.area == 0:
        raise ValueError("the polygon has no area")
    if not polygon.is_valid:
        raise ValueError(f"the polygon crosses itself: {shapely.is_valid_reason(polygon)}")
    return vertices


Polygon = Annotated[
    list[Point], Field(min_length=3, max_length=MAX_CORNERS), AfterValidator(_validate_polygon)
]
Polyline = Annotated[list[Point], Field(min_length=2, max_length=MAX_CORNERS)]


class Floor(StrictModel):
    id: Name
    elevation_m: float = Field(ge=-1_000, le=10_000)
    outline: list[Polygon] = Field(min_length=1, max_length=100)
    name: Text | None = None
    obstacles: list[Polygon] = Field(default=[], max_length=MAX_SHAPES)
    walls: list[Polyline] = Field(default=[], max_length=MAX_SHAPES)
    plan_image: Text | None = None
    plan_bounds: tuple[Coordinate, Coordinate, Coordinate, Coordinate] | None = None

    @model_validator(mode="after")
    def _validate_plan_bounds(self) -> Self:
        if self.plan_image is not None and self.plan_bounds is None:
            raise ValueError("plan_image needs plan_bounds")
        if self.plan_bounds is not None:
            x0, y0, x1, y1 = self.plan_bounds
            if x1 <= x0 or y1 <= y0:
                raise ValueError("plan_bounds must be x0, y0, x1, y1 with x0 < x1 and y0 < y1")
        return self


class Sniffer(StrictModel):
    id: Name
    floor: Name | None = None
    x: Coordinate | None = None
    y: Coordinate | None = None
    height_m: float | None = Field(default=None, ge=-10, le=100)

    @model_validator(mode="after")
    def _validate_position(self) -> Self:
        if (self.x is None) != (self.y is None):
            raise ValueError("give both x and y, or neither")
        return self


class Zone(StrictModel):
    id: Name
    floor: Name
    polygon: Polygon
    name: Text | None = None
    capacity: Capacity | None = None
    private: bool = False
    entrance: bool = Field(default=False, description="Visitors enter and leave the site here")


class Stairs(StrictModel):
    floors: list[Name] = Field(min_length=2, max_length=MAX_FLOORS)
    polygon: Polygon


class SiteHistory(NamedTuple):
    """What a server derives from a site's earlier plans. It is not part of a site file."""

    # The stored key of each floor and zone whose key differs from its id.
    floor_keys: Mapping[str, str] = {}
    zone_keys: Mapping[str, str] = {}
    former_schedules: tuple[FormerSchedule, ...] = ()


class Site(StrictModel):
    name: Text
    timezone: Text
    floors: list[Floor] = Field(min_length=1, max_length=MAX_FLOORS)
    sniffers: list[Sniffer] = Field(default=[], max_length=MAX_SNIFFERS)
    zones: list[Zone] = Field(default=[], max_length=MAX_ZONES)
    stairs: list[Stairs] = Field(default=[], max_length=500)
    channel: int = Field(default=1, ge=1, le=233, description="The channel that sniffers lock to")
    capacity: Capacity | None = None
    opening_hours: OpeningHours | None = Field(
        default=None, description="Ranges such as 09:00-17:00. A weekday that is omitted is closed."
    )
    day_start_hour: int = Field(
        default=DEFAULT_DAY_START_HOUR,
        ge=0,
        le=23,
        description="The local hour at which visits are cut and hashing keys change",
    )
    tracking: Tracking = Tracking()
    privacy: Privacy = Privacy()
    _history: SiteHistory = PrivateAttr(default=SiteHistory())

    def with_history(self, history: SiteHistory) -> Self:
        site = self.model_copy()
        site._history = history
        return site

    def get_floor_key(self, floor_id: str) -> str:
        """Return the floor's identifier in stored data, which outlives a change of its id."""
        return self._history.floor_keys.get(floor_id, floor_id)

    def get_zone_key(self, zone_id: str) -> str:
        """Return the zone's identifier in stored data, which no other zone ever has."""
        return self._history.zone_keys.get(zone_id, zone_id)

    @property
    def floor_keys(self) -> list[str]:
        return [self.get_floor_key(floor.id) for floor in self.floors]

    @property
    def zone_keys(self) -> list[str]:
        return [self.get_zone_key(zone.id) for zone in self.zones]

    @property
    def day_schedule(self) -> DaySchedule:
        return DaySchedule(self.timezone, self.day_start_hour, self._history.former_schedules)

    @property
    def floor_ids(self) -> list[str]:
        return [floor.id for floor in self.floors]

    @property
    def sniffer_ids(self) -> list[str]:
        return [sniffer.id for sniffer in self.sniffers]

    @property
    def bounds_m(self) -> tuple[float, float, float, float]:
        """The bounding box (x0, y0, x1, y1) around every floor's outline."""
        xs, ys = zip(
            *(point for floor in self.floors for ring in floor.outline for point in ring),
            strict=True,
        )
        return min(xs), min(ys), max(xs), max(ys)

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except KeyError, ValueError, OSError:
            raise ValueError(f"{name!r} is not a time zone such as 'Europe/Paris'") from None
        return name

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        _require_unique("floors", self.floor_ids)
        _require_unique("sniffers", self.sniffer_ids)
        _require_unique("zones", (zone.id for zone in self.zones))
        floor_references = [(f"sniffers[{i}].floor", s.floor) for i, s in enumerate(self.sniffers)]
        floor_references += [(f"zones[{i}].floor", zone.floor) for i, zone in enumerate(self.zones)]
        floor_references += [
            (f"stairs[{i}].floors", f) for i, s in enumerate(self.stairs) for f in s.floors
        ]
        floor_ids = self.floor_ids
        for key, floor in floor_references:
            if floor is not None and floor not in floor_ids:
                raise ValueError(f"{key}: there is no floor {floor!r}")
        x0, y0, x1, y1 = self.bounds_m
        if (span_m := max(x1 - x0, y1 - y0)) > MAX_SPAN_M:
            raise ValueError(
                f"floors: the outlines span {span_m:,.0f} m, and the limit is {MAX_SPAN_M:,.0f} m;"
                " lengths must be in metres"
            )
        return self


def _require_unique(key: str, ids: Iterable[str]) -> None:
    for name, count in Counter(ids).items():
        if count > 1:
            raise ValueError(f"{key}: the id {name!r} is used {count} times")


def parse_site(document: dict[str, Any], source: str) -> Site:
    """Validate `document`, or raise an InputError whose message starts with `source`."""
    try:
        return Site.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{source}: {format_validation_errors(error.errors())}") from None


def format_validation_errors(errors: Iterable[Any]) -> str:
    """Format the first three pydantic errors as `key: cause`, without their input values."""
    messages = []
    for error in list(errors)[:3]:
        key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"])
        cause = error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            cause = "unknown key"
        messages.append(f"{key.lstrip('.')}: {cause}" if key else cause)
    return "; ".join(messages)
