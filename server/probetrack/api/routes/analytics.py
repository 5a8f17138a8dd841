"""Occupancy, visits, dwell, flows and heat maps. docs/analytics.md defines each metric."""

from fastapi import APIRouter, Response

from probetrack.api.analytics_query import CurrentAnalyticsRequest, Interval, SubareaKind
from probetrack.api.auth import VIEWER
from probetrack.api.dependencies import SITE_PREFIX
from probetrack.application import analytics_reports as reports

router = APIRouter(prefix=f"{SITE_PREFIX}/analytics", tags=["analytics"], dependencies=[VIEWER])


@router.get("/now")
def read_now(request: CurrentAnalyticsRequest) -> Response:
    """People on the site, each floor and each zone, over the last two to five minutes."""
    return request.build_response("now", reports.build_current_report(request.query))


@router.get("/occupancy")
def read_occupancy(
    request: CurrentAnalyticsRequest, interval: Interval = "auto", by: SubareaKind = None
) -> Response:
    """The mean number of people in each interval, with a 90% band, and devices and addresses."""
    report = reports.build_occupancy_report(request.query, interval, by)
    return request.build_response("occupancy", report)


@router.get("/week")
def read_week(request: CurrentAnalyticsRequest) -> Response:
    """The mean number of people by local weekday (1 is Monday) and hour. Default: four weeks."""
    return request.build_response("week", reports.build_week_report(request.query))


@router.get("/visits")
def read_visits(
    request: CurrentAnalyticsRequest, interval: Interval = "auto", by: SubareaKind = None
) -> Response:
    """The visits that began in each interval, with a 90% band, passers-by and the capture rate."""
    return request.build_response("visits", reports.build_visit_report(request.query, interval, by))


@router.get("/dwell")
def read_dwell(request: CurrentAnalyticsRequest, by: SubareaKind = None) -> Response:
    """The duration of tracked visits to the site, a floor or a zone. Withheld under 20 visits."""
    return request.build_response("dwell", reports.build_dwell_report(request.query, by))


@router.get("/flows")
def read_flows(request: CurrentAnalyticsRequest) -> Response:
    """All visitors' moves between adjoining zones; null is outside. Needs 20 tracked visits."""
    return request.build_response("flows", reports.build_flow_report(request.query))


@router.get("/heatmap")
def read_heatmap(request: CurrentAnalyticsRequest) -> Response:
    """The time that people spent in each cell. Cells in private zones are omitted."""
    return request.build_response("heatmap", reports.build_heat_map_report(request.query))
