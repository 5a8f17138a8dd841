"""The `--model` option of commands that work on a site."""

from pathlib import Path

from probetrack.common.errors import InputError
from probetrack.common.logs import print_status
from probetrack.files.model_file import read_model
from probetrack.radio.matching import check_model
from probetrack.radio.model import RadioModel
from probetrack.site.plan import Site


def load_model(path: Path | None, site: Site) -> RadioModel:
    """Read a model, reject one fitted to another site, and report the sniffers missing from it."""
    if path is None:
        return RadioModel()
    model = read_model(path)
    try:
        warnings = check_model(site, model)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for warning in warnings:
        print_status(warning)
    return model
