"""Site plans for simulation: a two-floor museum of any size, and an empty room."""

from itertools import pairwise

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from probetrack.site.plan import Floor, Point, Site, Sniffer, Stairs, Zone

STOREY_HEIGHT_M = 4.5
DOOR_WIDTH_M = 3.0
AREA_PER_SEAT_M2 = 4.0
# The hall spans each floor between these fractions of its depth, with rooms on both sides.
_HALL_DEPTH_FRACTIONS = (0.37, 0.63)
# Each side's rooms, in the order in which they are used, from the middle outward.
_ROOM_NAMES = (
    (
        ("Entrance", "Cafe", "Shop", "Workshop", "Cinema", "Playroom", "Garden room"),
        ("Sculpture", "Fossils", "Ocean", "Minerals", "Birds", "Insects", "Forest"),
    ),
    (
        ("Portraits", "Library", "Prints", "Textiles", "Ceramics", "Coins", "Maps"),
        ("Space", "Machines", "Light", "Sound", "Flight", "Clocks", "Robots"),
    ),
)
_HALL_NAMES = ("Great hall", "Upper hall")
_FLOOR_IDS = ("Ground", "Upper")


def build_venue(people: float, timezone: str = "UTC") -> Site:
    """Return a museum whose area and sniffer count suit an occupancy of `people`."""
    area_m2 = max(360.0, 14 * people**0.9)
    width_m, depth_m = round((area_m2 * 1.7) ** 0.5), round((area_m2 / 1.7) ** 0.5)
    column_count = 3 if width_m < 45 else 5 if width_m < 90 else 7
    storeys = [
        _build_floor(level, width_m, depth_m, column_count) for level in range(len(_FLOOR_IDS))
    ]
    middle_m = depth_m / 2
    stairs = [
        Stairs(
            floors=list(_FLOOR_IDS),
            polygon=_build_rectangle(x, middle_m - 1.5, x + 3, middle_m + 1.5),
        )
        for x in (0.5, width_m - 3.5)
    ]
    return Site(
        name="Simulated museum",
        timezone=timezone,
        floors=[floor for floor, _ in storeys],
        zones=[zone for _, zones in storeys for zone in zones],
        sniffers=_build_sniffers(width_m, depth_m, shapely.Polygon(storeys[-1][0].outline[0])),
        stairs=stairs,
    )


def build_empty_room(width_m: float = 10.0, depth_m: float = 8.0) -> Site:
    """Return one room with a sniffer in each corner."""
    corners = _build_rectangle(0.3, 0.3, width_m - 0.3, depth_m - 0.3)
    return Site(
        name="Simulated room",
        timezone="UTC",
        floors=[Floor(id="0", elevation_m=0, outline=[_build_rectangle(0, 0, width_m, depth_m)])],
        sniffers=[Sniffer(id=f"s{i}", floor="0", x=x, y=y) for i, (x, y) in enumerate(corners)],
    )


def _build_floor(
    level: int, width_m: float, depth_m: float, column_count: int
) -> tuple[Floor, list[Zone]]:
    floor_id = _FLOOR_IDS[level]
    south_m, north_m = (round(fraction * depth_m, 1) for fraction in _HALL_DEPTH_FRACTIONS)
    edges_m = np.linspace(0, width_m, column_count + 1).round(1).tolist()
    bevel_m = round(depth_m / 12, 1)
    outline: BaseGeometry = shapely.box(
        bevel_m, bevel_m, width_m - bevel_m, depth_m - bevel_m
    ).buffer(bevel_m, join_style="bevel")
    if level == 0:
        outline = outline.union(shapely.box(width_m / 2 - 2.5, -2, width_m / 2 + 2.5, 1))
    rooms = [(_HALL_NAMES[level], shapely.box(0, south_m, width_m, north_m))]
    walls: list[list[Point]] = []
    obstacles: list[list[Point]] = []
    sides = ((south_m, 0.0), (north_m, depth_m))
    for names, (front_m, back_m) in zip(_ROOM_NAMES[level], sides, strict=True):
        for column, (left_m, right_m) in enumerate(pairwise(edges_m)):
            offset = column - column_count // 2
            name = names[2 * abs(offset) - (offset < 0)]
            rooms.append((name, shapely.box(left_m, front_m, right_m, back_m or -2)))
            if name != "Entrance":
                walls += _build_wall_with_door((left_m, front_m), (right_m, front_m))
                obstacles += _build_obstacles(
                    left_m, right_m, front_m, back_m, variant=column + level
                )
            if column:
                ends = (left_m, front_m), (left_m, back_m)
                # The galleries on the north side open into each other.
                walls += (
                    _build_wall_with_door(*ends) if back_m and column_count > 3 else [list(ends)]
                )
    floor = Floor(
        id=floor_id,
        elevation_m=level * STOREY_HEIGHT_M,
        outline=[_get_corners(outline)],
        walls=walls,
        obstacles=obstacles,
    )
    return floor, [_build_zone(name, floor_id, room.intersection(outline)) for name, room in rooms]


def _build_zone(name: str, floor_id: str, shape: shapely.Geometry) -> Zone:
    return Zone(
        id=name.lower().replace(" ", "-"),
        name=name,
        floor=floor_id,
        polygon=_get_corners(shape),
        capacity=5 * max(1, round(shapely.area(shape) / AREA_PER_SEAT_M2 / 5)),
        entrance=name == "Entrance",
    )


def _build_wall_with_door(start: Point, end: Point) -> list[list[Point]]:
    wall = shapely.LineString([start, end])
    parts = wall.difference(wall.centroid.buffer(DOOR_WIDTH_M / 2, cap_style="square"))
    return [_get_points(part) for part in shapely.get_parts(parts)]


def _build_obstacles(
    left_m: float, right_m: float, front_m: float, back_m: float, variant: int
) -> list[list[Point]]:
    """Return obstacles (tables or display cases) on a regular grid in a room."""
    xs_m, ys_m = (
        np.linspace(start_m, end_m, 2 * max(1, int(abs(end_m - start_m) / 5.2)) + 1)[1::2].tolist()
        for start_m, end_m in ((left_m, right_m), (front_m, back_m))
    )
    half_x, half_y = ((1.1, 0.4), (0.6, 0.6), (0.4, 1.0))[variant % 3]
    return [
        _build_rectangle(x - half_x, y - half_y, x + half_x, y + half_y) for x in xs_m for y in ys_m
    ]


def _build_sniffers(width_m: float, depth_m: float, outline: BaseGeometry) -> list[Sniffer]:
    spacing_m = min(max(width_m / 4, 11.0), 20.0)
    xs_m, ys_m = (
        np.linspace(2.2, span_m - 2.2, round(span_m / spacing_m) + 1).round(1).tolist()
        for span_m in (width_m, depth_m)
    )
    # A large venue's bevelled corners would leave sniffers in the street.
    positions_m = [
        _get_points(shapely.shortest_line(outline, shapely.Point(x, y)))[0]
        for y in ys_m
        for x in xs_m
    ]
    return [
        Sniffer(id=f"{floor.lower()}-{i + 1:02}", floor=floor, x=x, y=y, height_m=2.6)
        for floor in _FLOOR_IDS
        for i, (x, y) in enumerate(positions_m)
    ]


def _build_rectangle(x0: float, y0: float, x1: float, y1: float) -> list[Point]:
    return _get_corners(shapely.box(x0, y0, x1, y1))


def _get_corners(polygon: shapely.Geometry) -> list[Point]:
    return _get_points(polygon)[:-1]


def _get_points(shape: shapely.Geometry) -> list[Point]:
    return [(x, y) for x, y in shapely.get_coordinates(shape).round(2).tolist()]
