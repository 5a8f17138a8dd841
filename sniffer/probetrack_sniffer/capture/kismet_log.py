"""A reader of Kismet's kismetdb logs: SQLite databases that hold whole frames."""

import io
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from probetrack_sniffer.capture.capture_file import MAX_INTERFACES, CaptureReader, Frame
from probetrack_sniffer.capture.radio_headers import HEADER_PARSERS
from probetrack_sniffer.errors import SnifferError

_SQLITE_MAGIC = b"SQLite format 3\0"
# The casts fix the types, which SQLite does not enforce.
_FRAMES_QUERY = """
    SELECT ts_sec + ts_usec / 1e6, CAST(datasource AS TEXT), CAST(dlt AS INT), CAST(packet AS BLOB)
    FROM packets
    WHERE error IS NOT 1 AND ts_sec + ts_usec IS NOT NULL AND dlt IS NOT NULL
    ORDER BY rowid
"""


def has_sqlite_magic(file: io.BufferedReader) -> bool:
    return file.peek(len(_SQLITE_MAGIC)).startswith(_SQLITE_MAGIC)


def create_capture_reader(
    file: io.BufferedReader, path: Path, warn: Callable[[str], None]
) -> CaptureReader:
    """Return the reader of `file`, which is `path` opened: a kismetdb log, pcap or pcapng."""
    reader_class = KismetLogReader if has_sqlite_magic(file) else CaptureReader
    return reader_class(file, str(path), warn)


class KismetLogReader(CaptureReader):
    """Each Kismet data source is an interface. The reader's name must be the file's path."""

    def _read_records(self) -> Iterator[Frame]:
        path = Path(self._name)
        if not path.is_file():
            raise SnifferError(f"{path}: a kismetdb log must be a file, not a pipe")
        try:
            uri = f"{path.resolve().as_uri()}?mode=ro"
            with closing(sqlite3.connect(uri, uri=True)) as connection:
                yield from self._read_packets(connection)
        except sqlite3.Error as error:
            raise SnifferError(f"{path}: not readable as a kismetdb log: {error}") from None

    def _read_packets(self, connection: sqlite3.Connection) -> Iterator[Frame]:
        # Kismet writes `datasources` periodically, so a source can be missing from it.
        sources = connection.execute(
            "SELECT CAST(datasource AS TEXT), CAST(coalesce(name, datasource, '') AS TEXT)"
            " FROM (SELECT DISTINCT datasource FROM packets"
            f" WHERE dlt IN ({', '.join(map(str, HEADER_PARSERS))}))"
            " LEFT JOIN datasources ON uuid = datasource ORDER BY 2, 1 LIMIT ?",
            (MAX_INTERFACES,),
        ).fetchall()
        self.interface_names = [name for _, name in sources]
        index_by_uuid = {uuid: index for index, (uuid, _) in enumerate(sources)}
        has_frames = False
        for timestamp, uuid, link_type, frame in connection.execute(_FRAMES_QUERY):
            self._link_types.add(link_type)
            if frame and link_type in HEADER_PARSERS and uuid in index_by_uuid:
                has_frames, self.interface_index = True, index_by_uuid[uuid]
                yield timestamp, link_type, frame
        if sources and not has_frames:
            raise SnifferError(f"{self._name}: the log has no frame contents; was it stripped?")
