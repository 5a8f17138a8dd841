"""The FastAPI application."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from probetrack.api.live.hub import Hub
from probetrack.api.middleware import RequestLimitsMiddleware
from probetrack.api.routes import (
    analytics,
    dashboard,
    destinations,
    events,
    head_counts,
    health,
    history,
    joining,
    live,
    models,
    plans,
    positions,
    privacy,
    replays,
    session,
    sites,
    sniffers,
    sources,
    survey,
    tokens,
    uplink,
)
from probetrack.common.errors import ConflictError, InputError, NotFoundError, ServiceError
from probetrack.connections import TRANSIENT_ERRORS, Backend
from probetrack.site.plan import format_validation_errors

# A request goes to the first route that matches, so the order matters where paths overlap.
ROUTERS = (
    analytics.router,
    dashboard.router,
    destinations.router,
    events.router,
    head_counts.router,
    health.router,
    history.router,
    joining.router,
    live.router,
    models.router,
    plans.router,
    positions.router,
    privacy.router,
    replays.router,
    session.router,
    sites.router,
    sniffers.router,
    sources.router,
    survey.router,
    tokens.router,
    uplink.router,
)
DASHBOARD_DIRECTORY = Path(__file__).parents[1] / "dashboard"
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data: blob:; style-src 'self' 'unsafe-inline';"
    " frame-ancestors 'none'; base-uri 'none'"
)


def create_app(backend: Backend) -> FastAPI:
    app: FastAPI = FastAPIOffline(title="probetrack", version=version("probetrack"), redoc_url=None)
    app.state.backend, app.state.hub = backend, Hub(backend)
    for router in ROUTERS:
        app.include_router(router)

    @app.get("/", include_in_schema=False)
    def read_dashboard() -> FileResponse:
        headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY}
        return FileResponse(DASHBOARD_DIRECTORY / "index.html", headers=headers)

    app.mount("/static", StaticFiles(directory=DASHBOARD_DIRECTORY))
    app.add_middleware(RequestLimitsMiddleware)
    for error_type, status_code in ((InputError, 422), (NotFoundError, 404), (ConflictError, 409)):
        app.add_exception_handler(error_type, _build_error_handler(status_code, str))
    app.add_exception_handler(ServiceError, _build_error_handler(503, str))
    app.add_exception_handler(
        RequestValidationError, _build_error_handler(422, _format_request_error)
    )
    for transient_type in TRANSIENT_ERRORS:
        app.add_exception_handler(
            transient_type, _build_error_handler(503, lambda _: "Redis or Postgres is unavailable")
        )
    return app


def _build_error_handler(
    status_code: int, format_error: Callable[[Exception], str]
) -> Callable[[Request, Exception], Awaitable[Response]]:
    async def handle_error(request: Request, error: Exception) -> Response:
        # The message can quote a lone surrogate from the request, which UTF-8 cannot encode.
        detail = format_error(error).encode(errors="replace").decode()
        return JSONResponse({"detail": detail}, status_code)

    return handle_error


def _format_request_error(error: Exception) -> str:
    assert isinstance(error, RequestValidationError)
    # Drop the first element of each location, such as "body", unless it is the only one.
    return format_validation_errors(
        {**detail, "loc": detail["loc"][1:] or detail["loc"]} for detail in error.errors()
    )
