"""The schema of a model file. Field names are the file's keys."""

import math
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from probetrack.radio.path_loss import (
    DEFAULT_EXPONENT,
    DEFAULT_FLOOR_LOSS_DB,
    DEFAULT_OUTLINE_LOSS_DB,
    DEFAULT_POWER_DBM,
    DEFAULT_WALL_LOSS_DB,
)
from probetrack.site.plan import MAX_SNIFFERS, Coordinate
from probetrack.site.strict_model import Name, StrictModel

FORMAT_VERSION = 1
MAX_REFERENCE_POINTS = 20_000
MAX_REGIONS = 512
# The residual's cost is quadratic in the reference points that a sniffer detected on one floor.
MAX_POINT_PAIRS = 30_000_000
POWER_RANGE_DBM = (-110.0, 10.0)
EXPONENT_RANGE = (0.8, 6.0)
LOSS_RANGE_DB = (0.0, 40.0)

PowerDbm = Annotated[float, Field(ge=POWER_RANGE_DBM[0], le=POWER_RANGE_DBM[1])]
Exponent = Annotated[float, Field(ge=EXPONENT_RANGE[0], le=EXPONENT_RANGE[1])]
LossDb = Annotated[float, Field(ge=LOSS_RANGE_DB[0], le=LOSS_RANGE_DB[1])]
StdDb = Annotated[float, Field(ge=0.1, le=40)]
Offset = Annotated[float, Field(ge=-60, le=60)]
RssiDbm = Annotated[float, Field(ge=-200, le=60)]
LengthM = Annotated[float, Field(ge=0.1, le=10_000)]
ScanCount = Annotated[float, Field(ge=0.001, le=1e9)]
Index = Annotated[int, Field(ge=0, lt=MAX_REFERENCE_POINTS)]
Note = Annotated[str, Field(max_length=1_000, pattern=r"^\P{Cc}*$")]
MeanError = Annotated[float, Field(ge=0, le=1e6)]


class Spot(StrictModel):
    floor: Name
    x: Coordinate
    y: Coordinate


class ReferencePoint(Spot):
    scans: ScanCount
    surveyed: bool = Field(default=True, description="False if inferred from unlabelled traffic")


class Law(StrictModel):
    power_dbm: PowerDbm = DEFAULT_POWER_DBM
    exponent: Exponent = DEFAULT_EXPONENT
    floor_loss_db: LossDb = DEFAULT_FLOOR_LOSS_DB


class RegionalLaw(Law):
    """Replaces a sniffer's path-loss law and position for devices in one region."""

    region: Index
    x: Coordinate
    y: Coordinate


class SurveyMeasurements(StrictModel):
    """One sniffer's mean RSSI at reference points. `places`, `dbm` and `scans` are parallel."""

    places: list[Index] = Field(default=[], max_length=MAX_REFERENCE_POINTS)
    dbm: list[RssiDbm] = Field(default=[], max_length=MAX_REFERENCE_POINTS)
    scans: list[ScanCount] = Field(default=[], max_length=MAX_REFERENCE_POINTS)
    down: list[Index] = Field(
        default=[],
        max_length=MAX_REFERENCE_POINTS,
        description="Reference points surveyed while the sniffer was offline",
    )

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if not len(set(self.places)) == len(self.places) == len(self.dbm) == len(self.scans):
            raise ValueError(
                "places, dbm and scans must have equal lengths and no duplicate place; they have"
                f" {len(self.places)}, {len(self.dbm)} and {len(self.scans)} items"
            )
        return self


class SnifferModel(Law, Spot):
    id: Name
    height_m: float = Field(ge=-10, le=100)
    stated: Spot | None = Field(default=None, description="Its position in the plan at calibration")
    hearing_logit: Offset = 0.0
    regional: list[RegionalLaw] = Field(default=[], max_length=MAX_REGIONS)
    heard: SurveyMeasurements = SurveyMeasurements()


class Noise(StrictModel):
    """Standard deviations of the components of a reading's residual from the path-loss laws."""

    shadow_db: StdDb = 4.0  # spatially correlated over `shadow_m`
    shadow_m: LengthM = 5.0
    fading_db: StdDb = 3.0  # constant while a device is stationary
    scan_db: StdDb = 4.0  # independent between scans

    @property
    def reading_db(self) -> float:
        return math.hypot(self.fading_db, self.scan_db)


class DetectionModel(StrictModel):
    """The log-odds of detecting a scan are linear in the mean RSSI, range and floors crossed."""

    logit: Offset = 2.0  # at -80 dBm, one metre away
    per_db: float = Field(default=0.2, ge=0, le=5)
    per_range_db: float = Field(default=0.0, ge=-5, le=0)
    per_floor: float = Field(default=0.0, ge=-20, le=0)


class Quality(StrictModel):
    """What calibration reported. Tracking does not read it."""

    held_out_db: MeanError | None = None
    held_out_m: MeanError | None = None
    tried_db: dict[Name, MeanError] = Field(default={}, max_length=32)
    notes: list[Note] = Field(default=[], max_length=2 * MAX_SNIFFERS + 8)


class RadioModel(StrictModel):
    format: Literal[1] = 1
    strategy: Name = "empirical"
    usual: Law = Field(default=Law(), description="For a sniffer that has no fit of its own")
    wall_loss_db: LossDb = DEFAULT_WALL_LOSS_DB
    outline_loss_db: LossDb = DEFAULT_OUTLINE_LOSS_DB
    # Free space alone takes 7 dB more at 5 GHz than at 2.4 GHz, and 8 dB more at 6 GHz.
    band_db: tuple[Offset, Offset, Offset] = (0.0, -7.0, -8.0)
    noise: Noise = Noise()
    hearing: DetectionModel = DetectionModel()
    residual: bool = Field(default=False, description="Whether `heard` corrects the map locally")
    regions: list[Spot] = Field(default=[], max_length=MAX_REGIONS)
    blend_m: LengthM = 5.0
    places: list[ReferencePoint] = Field(default=[], max_length=MAX_REFERENCE_POINTS)
    sniffers: list[SnifferModel] = Field(default=[], max_length=MAX_SNIFFERS)
    quality: Quality = Quality()

    @model_validator(mode="before")
    @classmethod
    def _validate_format(cls, document: Any) -> Any:
        version = document.get("format") if isinstance(document, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(
                f"format={version} is newer than {FORMAT_VERSION}, the newest supported"
            )
        return document

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if len({sniffer.id for sniffer in self.sniffers}) < len(self.sniffers):
            raise ValueError("sniffers: an id is used twice")
        pair_count = 0
        for index, sniffer in enumerate(self.sniffers):
            if max(sniffer.heard.places + sniffer.heard.down, default=-1) >= len(self.places):
                raise ValueError(f"sniffers[{index}].heard: names a place that is not in `places`")
            if any(law.region >= len(self.regions) for law in sniffer.regional):
                raise ValueError(f"sniffers[{index}].regional: names a region not in `regions`")
            counts_by_floor = Counter(self.places[point].floor for point in sniffer.heard.places)
            pair_count += sum(count**2 for count in counts_by_floor.values())
        if pair_count > MAX_POINT_PAIRS:
            raise ValueError(
                f"sniffers: `heard` has {pair_count:,} pairs of places, and the limit is"
                f" {MAX_POINT_PAIRS:,}"
            )
        return self
