"""The reading archive, the record of each window's input, replays and recomputation requests."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.create_table(
        "reading_blocks",
        sa.Column("stored", sa.DateTime(timezone=True), nullable=False),
        sa.Column("id", sa.Uuid(), nullable=False),
        sa.Column("time", sa.BigInteger(), nullable=False),
        sa.Column("site", sa.Integer(), nullable=False),
        sa.Column("run", sa.Text(), nullable=False),
        sa.Column("devices", sa.LargeBinary(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        postgresql_partition_by="RANGE (stored)",
    )
    # These values are random or already compressed, so Postgres must not try to compress them.
    for column in "devices", "data":
        op.execute(f"ALTER TABLE reading_blocks ALTER {column} SET STORAGE EXTERNAL")
    op.create_index(op.f("reading_blocks_site_time_idx"), "reading_blocks", ["site", "time"])
    op.create_index(
        op.f("reading_blocks_stored_idx"), "reading_blocks", ["stored"], postgresql_using="brin"
    )
    _create_site_table(
        "input_windows",
        ["time", "run"],
        sa.Column("time", sa.BigInteger(), nullable=False),
        sa.Column("run", sa.Text(), nullable=False),
        sa.Column("first", sa.Double(), nullable=False),
        sa.Column("last", sa.Double(), nullable=False),
        sa.Column("block_count", sa.Integer(), nullable=False),
        sa.Column("positions", sa.BigInteger(), nullable=False),
        sa.Column("passer_by_bursts", sa.BigInteger(), nullable=False),
    )
    op.create_index(
        op.f("input_windows_site_run_time_idx"), "input_windows", ["site", "run", "time"]
    )
    _create_site_table(
        "replays",
        ["id"],
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column(
            "created", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False
        ),
        sa.Column("name", sa.Text(), nullable=True),
        sa.Column("deferred", sa.Boolean(), nullable=False),
        sa.Column("predates_archive", sa.Boolean(), server_default="false", nullable=False),
    )
    _create_site_table(
        "recomputations",
        ["id"],
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("start", sa.Double(), nullable=False),
        sa.Column("end", sa.Double(), nullable=False),
        sa.Column("changed_until", sa.Double(), nullable=False),
        sa.Column("due", sa.DateTime(timezone=True), nullable=False),
        sa.Column("min_watermark", sa.Double(), nullable=True),
        sa.Column("awaits_input", sa.Boolean(), nullable=False),
        sa.Column("progress", sa.Double(), server_default="0", nullable=False),
    )
    # Each existing window lacks one block, which keeps its figures from being replaced. The newest
    # one ends where its input did, so that a recording can continue from there.
    op.execute("""
        INSERT INTO input_windows
        SELECT site, time, '', time,
            greatest(time, least(time + 300, greatest(live_until, replayed_until))), 1, 0, 0
        FROM (SELECT DISTINCT site, time FROM rollups WHERE period = 300) AS windows
        LEFT JOIN totals USING (site)
    """)
    op.execute("""
        INSERT INTO replays (site, id, created, deferred, predates_archive)
        SELECT site, id, requested, false, true FROM runs WHERE id <> 'live'
    """)


def _create_site_table(name: str, key_names: list[str], *columns: sa.Column[Any]) -> None:
    op.create_table(
        name,
        sa.Column("site", sa.Integer(), nullable=False),
        *columns,
        sa.ForeignKeyConstraint(
            ["site"], ["sites.key"], name=op.f(f"{name}_site_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("site", *key_names, name=op.f(f"{name}_pkey")),
    )
