"""The checkpoint format: an .npz archive of a JSON header and each component's arrays.

An array is stored as "COMPONENT/NAME", where COMPONENT is PIPELINE_KEY or a key of STAGES.
"""

import io
import json
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from probetrack.common.errors import ProbetrackError
from probetrack.common.records import CheckpointArrays
from probetrack.store.run_documents import SourceState, StreamOffsets

# Increase this when an earlier release would misread a new checkpoint or its journal.
FORMAT_VERSION = 1
PIPELINE_KEY = "pipeline"
_HEADER_KEY = "header"
_VERSION_KEY = "version"


class CheckpointVersionError(ProbetrackError):
    """The checkpoint was written in a format that this release cannot read."""


class CheckpointHeader(TypedDict):
    offsets: StreamOffsets
    intake: SourceState
    labels: list[tuple[int, str]]  # (device, name)
    # When input last advanced the watermark; None with no state. Absent up to release 0.2.0.
    active_at: NotRequired[float | None]


class Checkpoint(NamedTuple):
    header: CheckpointHeader
    components: dict[str, CheckpointArrays]


def serialize_checkpoint(checkpoint: Checkpoint) -> bytes:
    header_json = json.dumps({_VERSION_KEY: FORMAT_VERSION, **checkpoint.header})
    arrays: dict[str, Any] = {_HEADER_KEY: np.frombuffer(header_json.encode(), np.uint8)}
    for component_key, component_arrays in checkpoint.components.items():
        arrays |= {f"{component_key}/{name}": array for name, array in component_arrays.items()}
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **arrays)
    # Not getbuffer(): collecting it with a failed commit's traceback raises BufferError.
    return file.getvalue()


def parse_checkpoint(data: bytes) -> Checkpoint:
    """Raise CheckpointVersionError if its version is greater than FORMAT_VERSION."""
    components: dict[str, dict[str, Any]] = {}
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        header = json.loads(archive[_HEADER_KEY].tobytes())
        version = header.pop(_VERSION_KEY, 1)  # Absent up to release 0.2.0.
        if version > FORMAT_VERSION:
            raise CheckpointVersionError(
                f"the checkpoint has format version {version}, and this release reads up to"
                f" version {FORMAT_VERSION}; upgrade probetrack on this worker"
            )
        for key in archive:
            if key != _HEADER_KEY:
                component_key, _, name = key.partition("/")
                components.setdefault(component_key, {})[name] = archive[key]
    return Checkpoint(header, dict(components))
