"""The analytics routes, on a real server, against a replayed day with known metrics."""

import asyncio
import io
from datetime import datetime
from zoneinfo import ZoneInfo

import httpx
import numpy as np
import polars as pl
import pytest
import sqlalchemy as sa
from fastapi import FastAPI

from probetrack.analytics.areas import WHOLE_SITE
from probetrack.analytics.periods import DAY_S, HOUR_S
from probetrack.api.analytics_query import CurrentAnalyticsRequest
from probetrack.api.dependencies import CurrentBackend, CurrentSite
from probetrack.application.analytics_query import AnalyticsQuery
from probetrack.application.analytics_reports import build_current_report
from probetrack.application.current_occupancy import estimate_current_occupancy
from probetrack.site.plan import Zone
from tests.support.rooms import ROOM, make_room_burst, write_readings

KOLKATA = "Asia/Kolkata"
NOON = datetime(2026, 3, 3, 12, tzinfo=ZoneInfo(KOLKATA)).timestamp()
LEFT, RIGHT, OFFICE = (3, 7), (17, 2), (17, 13)
SHOP = ROOM.model_copy(
    update={
        "timezone": KOLKATA,
        "zones": [
            Zone(id="=left", floor="0", polygon=[(0, 0), (10, 0), (10, 15), (0, 15)], capacity=40),
            Zone(id="right", floor="0", polygon=[(10, 0), (20, 0), (20, 9), (10, 9)]),
            Zone(
                id="office",
                floor="0",
                polygon=[(13, 10), (20, 10), (20, 15), (13, 15)],
                private=True,
            ),
        ],
    }
)


def generate_day(*extra_stays):
    """Return readings for stays of (device, start_s, end_s, position_m), relative to NOON.

    24 devices spend 10 minutes on the left and 20 on the right, and one is in the office for an
    hour. The second hour is an outage. Then two devices stay for 10 minutes.
    """
    stays = [(device, 0, 600, LEFT) for device in range(24)]
    stays += [(device, 600, 1_800, RIGHT) for device in range(24)]
    stays += [(30, 0, HOUR_S, OFFICE)]
    stays += [(device, 2 * HOUR_S, 2 * HOUR_S + 600, LEFT) for device in (40, 41)]
    stays += extra_stays
    return np.concatenate(
        [
            make_room_burst(NOON + time, device, *position_m)
            for device, start_s, end_s, position_m in stays
            for time in np.arange(start_s + device / 10, end_s, 10)
        ]
    )


@pytest.fixture(scope="module")
def query_day(server, tmp_path_factory):
    yield from replay_into_site(server, tmp_path_factory, "analytics-day", generate_day())


@pytest.fixture(scope="module")
def query_variant(server, tmp_path_factory):
    """Adds one device in the office, one on the left, and two guards on the next day."""
    extra_stays = (31, 0, 2_960, OFFICE), (39, 2 * HOUR_S + 10, 2 * HOUR_S + 600, LEFT)
    guards = ((device, DAY_S, DAY_S + 10_000, RIGHT) for device in (50, 51))
    readings = generate_day(*extra_stays, *guards)
    yield from replay_into_site(server, tmp_path_factory, "analytics-other", readings)


def replay_into_site(server, tmp_path_factory, site_id, readings):
    """Yield a function that queries the site's analytics routes, by default as the admin."""
    server.add_site(site_id, SHOP)
    path = write_readings(tmp_path_factory.mktemp("day") / "day.csv", readings)
    server.run_command("replay", path, "--site", site_id)

    def query_route(route, token=server.token, expected_status=200, **parameters):
        response = server.api.get(
            f"/sites/{site_id}/analytics/{route}",
            params={"from": NOON, "to": NOON + 3 * HOUR_S} | parameters,
            headers={"Authorization": f"Bearer {token}"},
        )
        assert response.status_code == expected_status, response.text
        return response.content if parameters.get("format") == "csv" else response.json()

    yield query_route
    server.api.delete(f"/sites/{site_id}")


@pytest.fixture(scope="module")
def viewer_token(server):
    return server.create_token("viewer")


def get_column(response, name):
    return [item[name] for item in response["items"]]


def index_moves(flows):
    return {(row["from_zone"], row["to_zone"]): row["moves"] for row in flows["items"]}


def test_occupancy_follows_local_hours_and_is_null_in_an_outage(query_day):
    hours = query_day("occupancy", interval="1h")
    assert get_column(hours, "time") == [NOON, NOON + HOUR_S, NOON + 2 * HOUR_S]
    busy, outage, quiet = hours["items"]
    assert busy["people"] == pytest.approx(13, abs=0.2)
    assert busy["low"] < busy["people"] < busy["high"]
    assert (busy["peak"], busy["coverage"]) == pytest.approx((25, 1), abs=0.5)
    assert (outage["people"], outage["coverage"], outage["withheld"]) == (None, 0, False)
    assert (quiet["people"], quiet["coverage"]) == pytest.approx((2, 1 / 6), abs=0.05)


def test_zone_occupancy_partitions_the_site(query_day):
    zones = query_day("occupancy", interval="all", by="zone", to=NOON + HOUR_S)
    assert get_column(zones, "zone") == ["=left", "right", "office"]
    assert get_column(zones, "people") == pytest.approx([4, 8, 1], abs=0.5)
    assert (
        query_day("occupancy", interval="all", zone="right", to=NOON + HOUR_S)["items"]
        == zones["items"][1:2]
    )


@pytest.mark.parametrize("interval", ["5m", "15m", "1h", "1d", "1w", "all"])
def test_every_interval_has_the_same_visits(query_day, interval):
    response = query_day(
        "visits", interval=interval, **{"from": NOON - 9 * DAY_S, "to": NOON + 9 * DAY_S}
    )
    assert sum(filter(None, get_column(response, "tracked_visits"))) == 27
    assert sum(filter(None, get_column(response, "visits"))) == pytest.approx(27, abs=0.5)
    assert response["total"]["visits"] == pytest.approx(27, abs=0.5)


def test_dwell_and_flows(query_day):
    (site,) = query_day("dwell")["items"]
    assert (site["visits"], site["share"]) == pytest.approx((27, 1), abs=0.02)
    assert site["median_s"] == pytest.approx(1_800, rel=0.1)
    assert sum(octave["visits"] for octave in query_day("dwell")["histogram"]) == 27
    left, right, office = query_day("dwell", by="zone")["items"]
    assert (left["mean_s"], right["mean_s"]) == pytest.approx((600, 1_200), rel=0.05)
    assert (office["visits"], office["median_s"], office["withheld"]) == (1, None, True)
    moves = index_moves(query_day("flows"))
    assert moves == {
        (None, "=left"): 26,
        ("=left", "right"): 24,
        ("right", None): 24,
        ("=left", None): 2,
        (None, "office"): 1,
        ("office", None): 1,
    }
    after_first_hour = query_day("flows", **{"from": NOON + HOUR_S})
    assert after_first_hour["items"] == []
    assert (after_first_hour["visits"], after_first_hour["withheld"]) == (2, True)


def test_heat_matches_stored_positions_and_excludes_private_zones(query_day, server):
    response = query_day("heatmap")
    heat = pl.DataFrame(response["items"])
    # Positions that may be in the office are excluded from both. Each other position adds 10 s.
    exported = server.api.get("/sites/analytics-day/positions?format=csv").content
    stored = pl.read_csv(io.BytesIO(exported), columns=["x"])
    assert len(stored) / 6 > 0.75 * 740
    for side in pl.col("x") < 10, pl.col("x") > 10:
        minutes = heat.filter(side)["person_minutes"].sum()
        assert minutes == pytest.approx(len(stored.filter(side)) / 6, rel=0.03)
    assert heat.filter(pl.col("x") > 13, pl.col("y") > 10).is_empty()
    assert response["share"] == pytest.approx(len(stored) / 6 / 800, abs=0.02)
    assert min(get_column(query_day("heatmap", zone="right"), "x")) > 10


def test_week_grid_and_current_occupancy(query_day):
    grid = {(row["weekday"], row["hour"]): row["people"] for row in query_day("week")["items"]}
    assert len(grid) == 168
    assert {slot: round(people) for slot, people in grid.items() if people is not None} == {
        (2, 12): 13,
        (2, 14): 2,
    }
    now = query_day("now")
    assert (now["time"], now["stale"]) == (pytest.approx(NOON + 2 * HOUR_S + 594.1), True)
    assert get_column(now, "people") == pytest.approx([2, 2, 2, 0, 0], abs=0.15)
    assert get_column(now, "capacity") == [None, None, 40, None, None]


def test_viewers_see_no_count_under_five(query_day, viewer_token):
    count_fields = {"people", "peak", "devices", "addresses", "fixtures", "visits"}
    count_fields |= {"tracked_visits", "passers_by", "moves", "tracked_moves", "person_minutes"}

    def find_min_count(value, name=None):
        if isinstance(value, dict):
            return min((find_min_count(item, key) for key, item in value.items()), default=np.inf)
        if isinstance(value, list):
            return min(map(find_min_count, value), default=np.inf)
        return value if name in count_fields and value is not None else np.inf

    for route in "now", "occupancy", "week", "visits", "dwell", "flows", "heatmap":
        for parameters in {}, {"by": "zone"}, {"from": NOON + HOUR_S}:
            response = query_day(route, viewer_token, **parameters)
            assert find_min_count(response) >= 5, (route, parameters)
    busy, outage, quiet = query_day("occupancy", viewer_token, interval="1h")["items"]
    assert (busy["people"], busy["peak"], busy["devices"]) == (15, 25, 15)
    assert (quiet["high"], quiet["withheld"], outage["withheld"]) == (None, True, False)


def test_viewer_responses_are_independent_of_counts_under_five(
    query_day, query_variant, viewer_token
):
    """Equal responses for days that differ only in small counts rule out a differencing attack."""
    ranges = [(0, 3 * HOUR_S), (1_500, 2_100), (HOUR_S, 3 * HOUR_S), (-12 * HOUR_S, 12 * HOUR_S)]
    queries = [
        (route, {"interval": interval, **by, "from": NOON + start, "to": NOON + end})
        for route in ("occupancy", "visits")
        for interval in ("5m", "1h", "1d", "all")
        for by in ({}, {"by": "zone"})
        for start, end in ranges
    ]
    queries += [("week", {}), ("dwell", {"by": "zone"}), ("flows", {})]
    for route, parameters in queries:
        expected = query_day(route, viewer_token, **parameters)
        assert query_variant(route, viewer_token, **parameters) == expected, parameters
    for route in "occupancy", "visits", "week", "dwell", "flows":
        assert query_day(route, by="zone") != query_variant(route, by="zone")


@pytest.mark.usefixtures("query_day")
def test_a_route_that_ignores_privacy_gets_suppressed_metrics(server, viewer_token):
    app = FastAPI()
    app.state.backend = server.backend

    def summarize_query(query):
        day_range = int(NOON - 12 * HOUR_S), int(NOON + 12 * HOUR_S)
        return {
            "visits": query.load_total([WHOLE_SITE], *day_range).values["visits"].item(),
            "dwell_visits": query.load_dwell_histograms([WHOLE_SITE], *day_range).sum(),
            "min_moves": query.load_flows(*day_range)["tracked_moves"].min(),
            "people": build_current_report(query).table["people"][0],
        }

    @app.get("/{site}/injected-query")
    def read_injected_query(request: CurrentAnalyticsRequest):
        return summarize_query(request.query)

    @app.get("/{site}/own-query")
    def read_own_query(backend: CurrentBackend, site: CurrentSite):
        with backend.database.connect() as connection:
            return summarize_query(AnalyticsQuery(connection, site))

    @app.get("/{site}/people")
    def read_people(backend: CurrentBackend, site: CurrentSite):
        with backend.database.connect() as connection:
            return estimate_current_occupancy(connection, site).table["people"].to_list()

    def get_json(route, token):
        headers = {"Authorization": f"Bearer {token}"}
        request = httpx.Request("GET", f"http://test/analytics-day/{route}", headers=headers)
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app))
        response = asyncio.run(client.send(request))
        return response.raise_for_status().json()

    operator_token = server.create_token("operator")
    exact = {"visits": 27, "dwell_visits": 27, "min_moves": 1, "people": 2}
    suppressed = {"visits": 25, "dwell_visits": 25, "min_moves": 25, "people": None}
    assert get_json("injected-query", operator_token) == pytest.approx(exact, abs=0.15)
    assert get_json("injected-query", viewer_token) == suppressed
    # A route that passes no policy gets the viewer's, even with an operator's token.
    assert get_json("own-query", operator_token) == suppressed
    assert get_json("people", operator_token) == [None] * 5


def test_viewer_metrics_approximate_the_exact_ones(query_day, viewer_token):
    (site,) = query_day("dwell", viewer_token)["items"]
    assert site["visits"] == 25
    assert (site["median_s"], site["mean_s"]) == pytest.approx((1_800, 1_780), rel=0.1)
    total = query_day("visits", viewer_token, interval="1d")["total"]
    assert total["visits"] == pytest.approx(27, abs=5)
    moves = index_moves(query_day("flows", viewer_token))
    assert moves == {(None, "=left"): 25, ("=left", "right"): 25, ("right", None): 25}
    heat = query_day("heatmap", viewer_token)
    assert (heat["from"], heat["to"]) == (NOON - 12 * HOUR_S, NOON + 12 * HOUR_S)
    exact = sum(get_column(query_day("heatmap"), "person_minutes"))
    assert sum(get_column(heat, "person_minutes")) == pytest.approx(exact, rel=0.1)


def test_a_day_with_two_people_adds_nothing_to_a_viewers_range(query_variant, viewer_token):
    first, both = (
        {"from": NOON - 12 * HOUR_S, "to": NOON - 12 * HOUR_S + days * DAY_S} for days in (1, 2)
    )
    for route in "heatmap", "flows":
        assert (
            query_variant(route, viewer_token, **first)["items"]
            == query_variant(route, viewer_token, **both)["items"]
        )
        assert query_variant(route, **first)["items"] != query_variant(route, **both)["items"]
    visits = (
        query_variant("visits", viewer_token, **time_range)["total"]["visits"]
        for time_range in (first, both)
    )
    assert len(set(visits)) == 1
    second_day = {"from": NOON + DAY_S, "to": NOON + DAY_S + 1}
    assert query_variant("heatmap", viewer_token, **second_day)["items"] == []


@pytest.mark.parametrize(
    "route", ["now", "occupancy", "week", "visits", "dwell", "flows", "heatmap"]
)
def test_csv_has_the_rows_of_json_and_an_empty_site_responds(
    query_day, server, site_id, viewer_token, route
):
    table = pl.read_csv(io.BytesIO(query_day(route, format="csv", by="zone")))
    items = query_day(route, by="zone")["items"]
    assert (table.columns, len(table)) == (list(items[0]), len(items))
    assert b",=left" not in query_day(route, format="csv", by="zone")
    server.add_site(site_id, ROOM)
    for parameters in {}, {"by": "zone"}, {"from": NOON, "to": NOON}, {"to": 0.5}, {"from": 9e9}:
        for token in server.token, viewer_token:
            path = f"/sites/{site_id}/analytics/{route}"
            headers = {"Authorization": f"Bearer {token}"}
            response = server.api.get(path, params=parameters, headers=headers)
            assert response.status_code == 200, (parameters, response.text)
            assert all(item.get("people") is None for item in response.json()["items"])


@pytest.mark.parametrize(
    ("parameters", "status", "expected_message"),
    [
        ({"from": NOON + 4 * HOUR_S}, 422, "reversed"),
        ({"from": NOON - 1e8}, 422, "400 days"),
        ({"from": 0}, 422, "400 days"),
        ({"to": 1e11}, 422, "400 days"),
        ({"from": NOON - 3e7, "interval": "5m"}, 422, "60,000: choose a longer interval"),
        ({"from": NOON - 3e7, "interval": "15m"}, 422, "limit of 60,000 (15m counts as 5m)"),
        ({"zone": "attic"}, 404, "attic"),
        ({"floor": "9"}, 404, "floor '9'"),
        ({"interval": "7m"}, 422, "interval"),
    ],
)
def test_invalid_parameters_get_a_specific_error(query_day, parameters, status, expected_message):
    error = query_day("occupancy", expected_status=status, **parameters)
    assert expected_message in error["detail"]


def select_from_view(server, name, condition):
    query = f"SELECT * FROM analytics.{name} WHERE site = 'analytics-day' AND {condition}"
    with server.backend.database.connect() as connection:
        return connection.execute(sa.text(query)).mappings().all()


def test_head_counts_correct_history_until_they_are_deleted(query_day, server, viewer_token):
    path, before = "/sites/analytics-day/headcounts", query_day("occupancy", interval="1h")
    csv_text = "time,people\n" + "".join(
        f"2026-03-03 12:{minute:02},50\n" for minute in (5, 10, 15)
    )
    for _ in range(2):
        assert server.api.post(f"{path}/upload", content=csv_text).json() == {"added": 3}
    added = server.api.post(path, json={"people": 12, "zone": "right", "time": NOON + 900})
    assert added.json()["estimate"] == pytest.approx(12, rel=0.2)
    after = query_day("occupancy", interval="1h")
    assert after["basis"] == {"fitted": True, "head_counts": 4}
    assert after["items"][0]["people"] == pytest.approx(26, rel=0.05)
    assert after["items"][0]["devices"] == before["items"][0]["devices"]
    (row,) = select_from_view(
        server, "occupancy", f"period_s = 3600 AND floor IS NULL AND time = to_timestamp({NOON})"
    )
    for name in "people", "devices", "addresses", "coverage":
        assert row[name] == pytest.approx(after["items"][0][name], abs=0.01)

    rejected = server.api.post(
        f"{path}/upload", content="time,people,zone\n1772519400,2,\n1772519700,4,attic\n"
    )
    assert rejected.json() == {"detail": "the file, line 3: zone 'attic' is not a known zone"}
    assert server.api.post(path, json={"people": -1}).status_code == 422
    viewer_headers = {"Authorization": f"Bearer {viewer_token}"}
    assert server.api.get(path, headers=viewer_headers).status_code == 403
    listed = server.list_items(path)
    assert sorted(item["people"] for item in listed) == [12, 50, 50, 50]
    for item in listed:
        assert server.api.delete(f"{path}/{item['id']}").status_code == 204
    assert server.api.delete(f"{path}/{item['id']}").status_code == 404
    assert query_day("occupancy", interval="1h") == before


def test_sql_views_and_totals_match_the_replayed_day(query_day, server):
    bins = select_from_view(server, "dwell", "period_s = 86400 AND zone = 'right'")
    assert sum(row["visits"] for row in bins if row["from_s"] < 1_250 and row["to_s"] > 1_150) == 24
    (flow,) = select_from_view(server, "flows", "period_s = 86400 AND to_zone = 'right'")
    assert (flow["from_zone"], flow["moves"]) == ("=left", 24)
    query = (
        "SELECT positions + passer_by_bursts FROM totals JOIN sites ON key = site WHERE id = :id"
    )
    with server.backend.database.connect() as connection:
        assert connection.scalar(sa.text(query), {"id": "analytics-day"}) == len(generate_day()) / 6
