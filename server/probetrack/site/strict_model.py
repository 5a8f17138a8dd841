"""Base models and string types for validating site files, model files and requests."""

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    GetCoreSchemaHandler,
    StringConstraints,
    model_validator,
)
from pydantic_core import CoreSchema

from probetrack.common.identifiers import has_control_characters


def _reject_control_characters(text: str) -> str:
    if has_control_characters(text):
        raise ValueError("control characters are not allowed")
    return text


Text = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=200),
    AfterValidator(_reject_control_characters),
]
Name = Annotated[Text, StringConstraints(max_length=64)]

# A site's id is part of URLs and Redis keys.
SITE_ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"


_MAX_KEYS = 50


def _enable_fail_fast(schema: Any) -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for child_schema in schema.values():
            _enable_fail_fast(child_schema)


class FailFastModel(BaseModel):
    """Reports only the first invalid item of each list: millions of errors would take gigabytes."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _enable_fail_fast(handler.resolve_ref_schema(schema))
        return schema


class StrictModel(FailFastModel):
    # Unknown keys are rejected, to catch misspellings. `id = 0` is coerced to "0".
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _validate_key_count(cls, table: Any) -> Any:
        """Bound the error count, since pydantic reports each unknown key separately."""
        if isinstance(table, dict) and len(table) > _MAX_KEYS:
            raise ValueError(f"it has {len(table):,} keys, most of them unknown")
        return table
