"""Count the floors, walls and building outlines on the path from a sniffer to a device."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import shapely

from probetrack.common.records import Bools, Floats, Ints
from probetrack.radio.path_loss import DEVICE_HEIGHT_M
from probetrack.site.plan import Site

# Wall loss saturates at this count, because an indirect path then dominates.
MAX_WALLS = 8
# Plans are imprecise, so a point this close outside the outline counts as inside.
OUTLINE_TOLERANCE_M = 0.2
# A sniffer this close outside the outline is assumed to be mounted on the wall's inner side.
MOUNTING_TOLERANCE_M = 1.0
OUTDOORS = -1
MAX_PAIRS_PER_CHUNK = 1_000_000


class Points(NamedTuple):
    """Positions in site coordinates, all (N,). `floor` indexes the site's floors."""

    x_m: Floats
    y_m: Floats
    floor: Ints

    def select_rows(self, selection: Any) -> Points:
        return Points(self.x_m[selection], self.y_m[selection], self.floor[selection])

    @property
    def xy_m(self) -> Floats:
        return np.column_stack([self.x_m, self.y_m])


class Building:
    """A site's geometry. A part is one connected polygon of the footprint: a separate building."""

    def __init__(self, site: Site) -> None:
        self.elevation_m = np.array([floor.elevation_m for floor in site.floors])
        self.device_z_m = self.elevation_m + DEVICE_HEIGHT_M
        # Floors at the same elevation share a storey number.
        self.storey = np.unique(self.elevation_m, return_inverse=True)[1]
        self.walls = [_split_into_segments(floor.walls) for floor in site.floors]
        outlines = [shapely.Polygon(ring) for floor in site.floors for ring in floor.outline]
        self.footprint = shapely.union_all(outlines)
        shapely.prepare(self.footprint)
        padded_footprint = self.footprint.buffer(OUTLINE_TOLERANCE_M, join_style="mitre")
        self._parts = shapely.get_parts(padded_footprint)

    def project_to_footprint(self, x_m: Floats, y_m: Floats) -> tuple[Floats, Floats, Floats]:
        """Return x and y of the footprint's nearest point to each point, and the distance to it."""
        projected_m = np.column_stack([x_m, y_m]).astype(np.float64)
        is_outside = ~shapely.intersects_xy(self.footprint, x_m, y_m)
        polylines = shapely.shortest_line(self.footprint, shapely.points(projected_m[is_outside]))
        projected_m[is_outside] = shapely.get_coordinates(polylines)[::2]
        return (
            projected_m[:, 0],
            projected_m[:, 1],
            np.hypot(projected_m[:, 0] - x_m, projected_m[:, 1] - y_m),
        )

    def count_wall_crossings(self, x_m: float, y_m: float, devices: Points) -> Ints:
        """Count the walls of each device's floor that lie between it and a sniffer at (x, y)."""
        counts = np.zeros(len(devices.x_m), np.int64)
        for floor in np.flatnonzero(np.bincount(devices.floor)):
            if len(self.walls[floor]):
                on_floor = devices.floor == floor
                counts[on_floor] = _count_segment_crossings(
                    x_m, y_m, devices.select_rows(on_floor), self.walls[floor]
                )
        return np.minimum(counts, MAX_WALLS)

    def find_parts(self, x_m: Floats, y_m: Floats) -> Ints:
        """Return the index of the part that contains each point, or OUTDOORS."""
        parts = np.full(len(x_m), OUTDOORS)
        for index, part in enumerate(self._parts):
            parts[shapely.intersects_xy(part, x_m, y_m)] = index
        return parts

    def find_sniffer_parts(self, xy_m: Floats, is_stated: Bools) -> Ints:
        """Return each sniffer's nearest part. Only a stated position can be OUTDOORS."""
        x_m, y_m, outside_distance_m = self.project_to_footprint(xy_m[:, 0], xy_m[:, 1])
        return np.where(
            is_stated & (outside_distance_m > MOUNTING_TOLERANCE_M),
            OUTDOORS,
            self.find_parts(x_m, y_m),
        )


def count_outline_crossings(sniffer_part: Ints, device_part: Ints) -> Ints:
    """Return 0 within a part or outdoors, 1 from a part to outdoors, and 2 between parts."""
    indoor_count = (sniffer_part != OUTDOORS).astype(np.int8) + (device_part != OUTDOORS)
    crossed: Ints = indoor_count * (sniffer_part != device_part)
    return crossed


def _split_into_segments(polylines: Sequence[Sequence[tuple[float, ...]]]) -> Floats:
    """Return the segments of `polylines`, with shape (segments, endpoints, xy) = (N, 2, 2)."""
    return np.array([pair for line in polylines for pair in pairwise(line)], float).reshape(
        -1, 2, 2
    )


def _count_segment_crossings(x_m: float, y_m: float, devices: Points, segments: Floats) -> Ints:
    """Count the `segments` between (x_m, y_m) and each device, by an angular sweep.

    Devices are sorted by bearing, and each segment is tested only against the candidates: the
    devices within the angle that it subtends.
    """
    east_m, north_m = devices.x_m - x_m, devices.y_m - y_m
    bearing = np.arctan2(north_m, east_m)
    order = np.argsort(bearing)
    ends_m = segments - (x_m, y_m)
    # Orient every segment anticlockwise about the sniffer.
    segment_cross = ends_m[:, 0, 0] * ends_m[:, 1, 1] - ends_m[:, 0, 1] * ends_m[:, 1, 0]
    ends_m = np.where((segment_cross < 0)[:, np.newaxis, np.newaxis], ends_m[:, ::-1], ends_m)
    segment_cross = np.abs(segment_cross)
    direction_m = ends_m[:, 1] - ends_m[:, 0]
    start_bearing, end_bearing = np.arctan2(ends_m[..., 1], ends_m[..., 0]).T
    first, last = np.searchsorted(bearing[order], [start_bearing, end_bearing])
    wraps_around = end_bearing < start_bearing
    # A segment that is collinear with the sniffer occludes nothing.
    candidate_counts = (last - first + len(order) * wraps_around) * (segment_cross > 1e-9)
    counts = np.zeros(len(order), np.int64)
    chunk_starts = np.flatnonzero(np.diff(np.cumsum(candidate_counts) // MAX_PAIRS_PER_CHUNK)) + 1
    for chunk in np.split(np.arange(len(ends_m)), chunk_starts):
        # Expand the chunk into (segment, candidate device) pairs.
        sizes = candidate_counts[chunk]
        segment = np.repeat(chunk, sizes)
        offsets = np.repeat(first[chunk] + sizes - np.cumsum(sizes), sizes)
        device = np.take(order, offsets + np.arange(len(segment)), mode="wrap")
        device_cross = (
            east_m[device] * direction_m[segment, 1] - north_m[device] * direction_m[segment, 0]
        )
        is_behind = device_cross > segment_cross[segment]
        counts += np.bincount(device[is_behind], minlength=len(order))
    return counts
