"""Request bodies as temporary files, for parsers that require a path."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from probetrack.common.errors import InputError


@contextmanager
def write_temporary_file(body: bytes) -> Iterator[Path]:
    """Yield a private file that contains `body`. In errors, "the file" replaces its path."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(body)
        file.flush()
        try:
            yield Path(file.name)
        except InputError as error:
            raise InputError(str(error).replace(file.name, "the file")) from None
