"""The immutable inputs of a positioning method: site, radio model, cells and radio map."""

from dataclasses import dataclass

from probetrack.radio.model import RadioModel
from probetrack.radio.radio_map import RadioMap, build_radio_map
from probetrack.site.cells import Cells, build_cells
from probetrack.site.plan import Site


@dataclass(frozen=True, eq=False)
class TrackingContext:
    site: Site
    model: RadioModel
    cells: Cells
    radio: RadioMap


def build_tracking_context(site: Site, model: RadioModel | None = None) -> TrackingContext:
    """If `model` is None, every sniffer has the default path-loss parameters."""
    model = model or RadioModel()
    cells = build_cells(site)
    return TrackingContext(site, model, cells, build_radio_map(site, model, cells))
