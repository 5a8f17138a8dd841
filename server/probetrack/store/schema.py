"""The metadata that each module of the store adds its tables to."""

from importlib import import_module

import sqlalchemy as sa

# The modules that define tables. They import this module, so it imports them on demand.
TABLE_MODULES = (
    "probetrack.store.areas",
    "probetrack.store.audit",
    "probetrack.store.calibration",
    "probetrack.store.destinations",
    "probetrack.store.enrolled",
    "probetrack.store.erasure_log",
    "probetrack.store.events",
    "probetrack.store.head_counts",
    "probetrack.store.input_windows",
    "probetrack.store.keys",
    "probetrack.store.leases",
    "probetrack.store.lineage",
    "probetrack.store.plan_images",
    "probetrack.store.positions",
    "probetrack.store.reading_blocks",
    "probetrack.store.recomputations",
    "probetrack.store.refined",
    "probetrack.store.replays",
    "probetrack.store.revocation_log",
    "probetrack.store.rollups",
    "probetrack.store.runs",
    "probetrack.store.sites",
    "probetrack.store.sniffers",
    "probetrack.store.sources",
    "probetrack.store.surveys",
    "probetrack.store.tokens",
    "probetrack.store.zone_erasures",
)

metadata = sa.MetaData(
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "ix": "%(table_name)s_%(column_0_N_name)s_idx",
        "uq": "%(table_name)s_%(column_0_N_name)s_key",
        "fk": "%(table_name)s_%(column_0_N_name)s_fkey",
    }
)
Timestamp = sa.DateTime(timezone=True)


def define_site_column(*, primary_key: bool = True) -> sa.Column[int]:
    """Return the column that references a row's site, with ON DELETE CASCADE."""
    key = sa.ForeignKey("sites.key", ondelete="CASCADE")
    return sa.Column("site", sa.Integer, key, primary_key=primary_key, nullable=False)


def match_any(column: sa.ColumnElement[int], values: list[int]) -> sa.ColumnElement[bool]:
    """Return `column IN values`, with one array parameter however many values there are."""
    return column == sa.any_(sa.literal(values, sa.ARRAY(sa.BigInteger)))


def load_schema() -> sa.MetaData:
    """Return the metadata with every table defined."""
    for module_name in TABLE_MODULES:
        import_module(module_name)
    return metadata
