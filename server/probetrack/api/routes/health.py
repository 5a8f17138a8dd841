"""Whether the server is ready, and each site's tracking status and metrics."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from pydantic import BaseModel, Field

from probetrack.analytics.metrics.privacy_policy import PrivacyPolicy
from probetrack.api.auth import Viewer
from probetrack.api.dependencies import SITE_PREFIX, CurrentBackend, CurrentSite
from probetrack.api.privacy_policy import CurrentPolicy
from probetrack.application.sniffer_health import has_any_time_fault
from probetrack.connections import Backend
from probetrack.store.leases import has_worker
from probetrack.store.refined import load_refined_fraction
from probetrack.store.run_documents import LATENCY_BOUNDS_S, RunStatus
from probetrack.store.runs import LIVE, load_run_state
from probetrack.store.sites import StoredSite, list_sites
from probetrack.stream.entries import read_backlog_age_s

router = APIRouter(tags=["operations"])


class Status(BaseModel):
    worker: bool = Field(description="Whether a worker holds the site")
    watermark: float | None = Field(description="The site's time: every earlier burst is stored")
    lag_s: float = Field(description="How long the oldest unread stream entry has waited")
    readings: int | None = Field(description="Accepted so far")
    dropped: dict[str, int] | None = Field(
        description="Readings and batches left out so far, by cause"
    )
    positions: int | None
    passers_by: int | None = Field(description="Bursts from outside")
    refined_share: float | None = Field(description="Of the ended visits with several positions")


@router.get("/healthz")
def check_health(backend: CurrentBackend) -> dict[str, str]:
    """200 when Redis and Postgres answer, else 503. It needs no token.

    `status` is `degraded` while any sniffer's readings are dropped for their time, else `ok`.
    """
    return {"status": "degraded" if has_any_time_fault(backend) else "ok"}


@router.get(f"{SITE_PREFIX}/status")
def read_status(policy: CurrentPolicy, backend: CurrentBackend, site: CurrentSite) -> Status:
    """The state of the site's live tracking. For viewers, the counts are null."""
    return _load_status(backend, site, policy)[0]


@router.get("/metrics", response_class=Response)
def read_metrics(backend: CurrentBackend, token: Viewer, policy: CurrentPolicy) -> Response:
    """Prometheus metrics of the token's sites. Every API process gives the same."""
    with backend.database.connect() as connection:
        sites = [site for site in list_sites(connection) if token.site in (None, site.id)]
    metrics = _MetricsCollector({site.id: _load_status(backend, site, policy) for site in sites})
    return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)


def _load_status(
    backend: Backend, site: StoredSite, policy: PrivacyPolicy
) -> tuple[Status, RunStatus]:
    """Return the response and the stored status, without the values that `policy` withholds."""
    with backend.database.connect() as connection:
        run = load_run_state(connection, site.key, LIVE)
        is_leased = has_worker(connection, site.key)
        refined_fraction = load_refined_fraction(connection, site.key)
    run_status = run.status if run else RunStatus()
    sniffers = run_status.get("sniffers", {}).values()
    counts = sum((Counter(sniffer["counts"]) for sniffer in sniffers), Counter())
    status = Status(
        worker=is_leased,
        watermark=run_status.get("watermark"),
        lag_s=read_backlog_age_s(
            backend.redis, site.id, site.plan.sniffer_ids, run_status.get("offsets", {})
        ),
        readings=counts.pop("accepted", 0),
        dropped=counts,
        positions=run_status.get("positions", 0),
        passers_by=run_status.get("passers_by", 0),
        refined_share=refined_fraction,
    )
    if policy.shows_exact_values:
        return status, run_status
    # A subsecond lag would reveal the arrival of a single reading.
    status.lag_s //= 1
    return policy.redact_fields(status, {"worker", "watermark", "lag_s"}), {}


@dataclass
class _MetricsCollector:
    sites: dict[str, tuple[Status, RunStatus]]

    def collect(self) -> Iterator[Metric]:
        for family_class, name, field in (
            (GaugeMetricFamily, "worker_up", "worker"),
            (GaugeMetricFamily, "watermark_timestamp_seconds", "watermark"),
            (GaugeMetricFamily, "lag_seconds", "lag_s"),
            (GaugeMetricFamily, "refined_ratio", "refined_share"),
            (CounterMetricFamily, "readings", "readings"),
            (CounterMetricFamily, "positions", "positions"),
            (CounterMetricFamily, "passers_by", "passers_by"),
        ):
            description = Status.model_fields[field].description or name
            family = family_class(f"probetrack_{name}", description, labels=["site"])
            for site, (status, _) in self.sites.items():
                if (value := getattr(status, field)) is not None:
                    family.add_metric([site], value)
            yield family
        dropped = CounterMetricFamily(
            "probetrack_dropped", "Input left out", labels=["site", "cause"]
        )
        latency = HistogramMetricFamily(
            "probetrack_latency_seconds",
            "From a burst's last reading to its position",
            labels=["site"],
        )
        for site, (status, run_status) in self.sites.items():
            for cause, count in (status.dropped or {}).items():
                dropped.add_metric([site, cause], count)
            if counts := run_status.get("latency_counts"):
                buckets = zip(
                    [*map(str, LATENCY_BOUNDS_S), "+Inf"], accumulate(counts), strict=True
                )
                latency.add_metric([site], list(buckets), run_status["latency_sum_s"])
        yield from (dropped, latency)
