"""A self-contained HTML report: score table, error CDFs, and tracks and errors by floor."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative
from plotly.offline import get_plotlyjs

from probetrack.common.identifiers import Labels
from probetrack.common.records import PositionArray
from probetrack.common.tabular import format_device_names
from probetrack.evaluate.scores import UNLOCATED_ERROR_M, WRONG_FLOOR_PENALTY_M, TruthArray
from probetrack.evaluate.trials import TABLE_COLUMNS, Trial, format_table_rows
from probetrack.site.plan import Site

# These bound the page's size, however long the recording is.
CURVE_POINTS = 400
MAX_TRACK_POINTS = 2_000
MAX_NAMED_DEVICES = 12
HEATMAP_BIN_COUNT = 20

_COLOURS = [*qualitative.D3, *qualitative.Dark2]
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1200px;
       margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .8rem; text-align: right; border-bottom: 1px solid #d8dde3; }
th:first-child, td:first-child { text-align: left; }
"""
_SCORING_RULES = (
    "Each true position is compared with the device's newest position at or before its time."
    f" One with no position yet counts as {UNLOCATED_ERROR_M:.0f} m, and a wrong floor adds"
    f" {WRONG_FLOOR_PENALTY_M:.0f} m. Live methods use only the past; refined uses the whole visit."
)


def render_report_html(
    site: Site, truth: TruthArray, trials: Sequence[Trial], labels: Labels
) -> str:
    parts = [
        _render_element("h1", f"Accuracy at {site.name}"),
        _render_element(
            "p", f"{len(truth):,} true positions of {len(np.unique(truth['device'])):,} devices."
        ),
        _render_table(trials),
        _render_element("p", _SCORING_RULES),
        _render_element("h2", "Error curves"),
        _render_figure(plot_error_cdfs(trials)),
    ]
    for floor in np.unique(truth["floor"]).tolist():
        name = site.floor_ids[floor]
        parts += [
            _render_element("h2", f"Tracks on floor {name}"),
            _render_element("p", "Choose a device in the menu, and methods in the legend."),
            _render_figure(plot_tracks(site, floor, truth, trials, labels)),
            _render_element("h2", f"Where the error is large on floor {name}"),
            _render_element("p", "The mean error of the true positions in each square."),
            _render_figure(plot_error_heatmap(site, floor, truth, trials)),
        ]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"{_render_element('title', f'Accuracy at {site.name}')}<style>{_STYLE}</style>"
        f"<script>{get_plotlyjs()}</script></head><body>{''.join(parts)}</body></html>"
    )


def plot_error_cdfs(trials: Sequence[Trial]) -> go.Figure:
    figure, quantile_levels = _create_figure(height=440), np.linspace(0, 1, CURVE_POINTS + 1)
    for index, trial in enumerate(trials):
        figure.add_scatter(
            x=np.quantile(trial.errors_m, quantile_levels),
            y=quantile_levels,
            name=trial.name,
            line_color=_COLOURS[index % len(_COLOURS)],
            hovertemplate="%{y:.0%} within %{x:.2f} m",
        )
    max_error_m = max(np.quantile(trial.errors_m, 0.98) for trial in trials)
    figure.update_xaxes(title="Error (m)", range=[0, 1.05 * max_error_m])
    figure.update_yaxes(title="Share of true positions", tickformat=".0%", range=[0, 1.01])
    return figure


def plot_tracks(
    site: Site, floor: int, truth: TruthArray, trials: Sequence[Trial], labels: Labels
) -> go.Figure:
    rows_by_trace = [
        rows[rows["floor"] == floor] for rows in (truth, *(t.positions for t in trials))
    ]
    devices, counts = np.unique(rows_by_trace[0]["device"], return_counts=True)
    most_frequent = np.argsort(-counts, kind="stable")[:MAX_NAMED_DEVICES]
    menu_devices = devices[most_frequent[counts[most_frequent] > 1]]
    # plotly interprets HTML tags in labels, and unescapes entities.
    names = [html.escape(name, quote=False) for name in format_device_names(menu_devices, labels)]
    menu_options = [*zip(names, menu_devices[:, np.newaxis], strict=True), ("All devices", devices)]
    # views[menu option][trace] is (x, y). Trace 0 is the truth, and the trials follow.
    views = [
        [
            _build_track_lines(rows[np.isin(rows["device"], selected_devices)])
            for rows in rows_by_trace
        ]
        for _, selected_devices in menu_options
    ]
    figure = _create_figure(height=680)
    colours = ["black", *(_COLOURS[index % len(_COLOURS)] for index in range(len(trials)))]
    for index, name in enumerate(["truth", *(trial.name for trial in trials)]):
        x_m, y_m = views[0][index]
        figure.add_scatter(
            x=x_m,
            y=y_m,
            name=name,
            mode="lines+markers",
            line={"color": colours[index], "width": 1.2 if index else 2.5},
            marker_size=4,
            zorder=int(name == "truth"),
            visible=True if index < 3 else "legendonly",
        )
    restyle_args = [
        [{"x": [x for x, _ in view], "y": [y for _, y in view]}, list(range(len(rows_by_trace)))]
        for view in views
    ]
    _add_menu(figure, [name for name, _ in menu_options], restyle_args)
    return _add_plan(figure, site, floor)


def plot_error_heatmap(
    site: Site, floor: int, truth: TruthArray, trials: Sequence[Trial]
) -> go.Figure:
    on_floor = truth["floor"] == floor
    x0, y0, x1, y1 = site.bounds_m
    bin_size_m = max(x1 - x0, y1 - y0) / HEATMAP_BIN_COUNT
    x_edges, y_edges = (np.arange(a, b + bin_size_m, bin_size_m) for a, b in ((x0, x1), (y0, y1)))
    yx_m = truth["y"][on_floor].clip(y0, y1), truth["x"][on_floor].clip(x0, x1)
    counts = np.histogram2d(*yx_m, (y_edges, x_edges))[0]
    means_m = [
        np.histogram2d(*yx_m, (y_edges, x_edges), weights=trial.errors_m[on_floor])[0]
        / np.where(counts, counts, np.nan)
        for trial in trials
    ]
    figure = _create_figure(height=680)
    figure.add_heatmap(
        x=x_edges,
        y=y_edges,
        z=means_m[0].round(2).tolist(),
        customdata=counts,
        # All methods share one colour scale, so that their heatmaps are comparable.
        zmin=0,
        zmax=np.nanquantile(means_m, 0.9),
        colorscale="YlOrRd",
        colorbar_title="m",
        opacity=0.85,
        hoverongaps=False,
        hovertemplate="%{z:.2f} m over %{customdata} true positions<extra></extra>",
    )
    restyle_args = [[{"z": [mean_m.round(2).tolist()]}, [0]] for mean_m in means_m]
    _add_menu(figure, [trial.name for trial in trials], restyle_args)
    return _add_plan(figure, site, floor)


def _build_track_lines(rows: TruthArray | PositionArray) -> tuple[list[float], list[float]]:
    """Return x and y along each device's track, with a gap between devices."""
    rows = rows[np.lexsort((rows["time"], rows["device"]))]
    rows = rows[:: len(rows) // MAX_TRACK_POINTS + 1]
    gaps = np.flatnonzero(rows["device"][1:] != rows["device"][:-1]) + 1
    x_m, y_m = (np.insert(rows[axis].round(2), gaps, np.nan).tolist() for axis in "xy")
    return x_m, y_m


def _add_plan(figure: go.Figure, site: Site, floor: int) -> go.Figure:
    plan = site.floors[floor]
    line_style = {"color": "#66707d", "width": 1.5}
    for shapes, closed, style in (
        (plan.outline, True, {"line": line_style}),
        (plan.obstacles, True, {"line_width": 0, "fillcolor": "rgba(102,112,125,.15)"}),
        (plan.walls, False, {"line": line_style}),
    ):
        path = "".join(f"M{'L'.join(f'{x},{y}' for x, y in s)}{'Z' * closed}" for s in shapes)
        figure.add_shape(type="path", path=path, layer="below", **style)
    positioned_sniffers = [
        sniffer
        for sniffer in site.sniffers
        if sniffer.x is not None and (sniffer.floor or site.floors[0].id) == plan.id
    ]
    figure.add_scatter(
        x=[sniffer.x for sniffer in positioned_sniffers],
        y=[sniffer.y for sniffer in positioned_sniffers],
        hovertext=[html.escape(sniffer.id, quote=False) for sniffer in positioned_sniffers],
        hoverinfo="text",
        name="sniffers",
        mode="markers",
        marker={"symbol": "triangle-up", "size": 11, "color": "#39424e"},
    )
    x0, y0, x1, y1 = site.bounds_m
    margin_m = max(x1 - x0, y1 - y0) / 30
    axis = {"showgrid": False, "zeroline": False, "constrain": "domain"}
    figure.update_xaxes(title="x (m)", range=[x0 - margin_m, x1 + margin_m], **axis)
    figure.update_yaxes(
        title="y (m)", range=[y0 - margin_m, y1 + margin_m], scaleanchor="x", **axis
    )
    return figure


def _add_menu(figure: go.Figure, names: list[str], restyle_args: list[Any]) -> None:
    buttons = [
        {"label": name, "method": "restyle", "args": args}
        for name, args in zip(names, restyle_args, strict=True)
    ]
    menu_position = {"x": 0, "xanchor": "left", "y": 1.01, "yanchor": "bottom"}
    figure.update_layout(updatemenus=[{"buttons": buttons, **menu_position}])


def _create_figure(height: int) -> go.Figure:
    return go.Figure(layout={"template": "plotly_white", "height": height, "margin": {"t": 40}})


def _render_figure(figure: go.Figure) -> str:
    config = {"displaylogo": False, "responsive": True, "showSendToCloud": False}
    return str(figure.to_html(config=config, include_plotlyjs=False, full_html=False))


def _render_table(trials: Sequence[Trial]) -> str:
    rows = ["".join(_render_element("th", name) for name in TABLE_COLUMNS)]
    rows += [
        "".join(_render_element("td", text) for text in row) for row in format_table_rows(trials)
    ]
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _render_element(name: str, text: str) -> str:
    return f"<{name}>{html.escape(text)}</{name}>"
