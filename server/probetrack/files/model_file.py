"""Model files: versioned JSON."""

from pathlib import Path

from pydantic import ValidationError

from probetrack.common.errors import InputError
from probetrack.files.disk import decode_text, read_prefix, write_atomically
from probetrack.files.value_limit import check_value_count
from probetrack.radio.model import RadioModel
from probetrack.site.plan import format_validation_errors

MAX_MODEL_BYTES = 64 * 2**20


def read_model(path: Path) -> RadioModel:
    data = read_prefix(path, MAX_MODEL_BYTES + 1)
    text = decode_text(data, str(path), MAX_MODEL_BYTES)
    check_value_count(data, str(path))
    try:
        model = RadioModel.model_validate_json(text)
    except ValidationError as error:
        raise InputError(
            f"{path}: not a model file: {format_validation_errors(error.errors())}"
        ) from None
    if "format" not in model.model_fields_set:
        raise InputError(f"{path}: not a model file: format: the key is missing")
    return model


def write_model(path: Path, model: RadioModel) -> None:
    with write_atomically(path) as file:
        file.write(model.model_dump_json().encode())
