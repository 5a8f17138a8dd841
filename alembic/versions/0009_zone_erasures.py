"""Erasures of the earlier positions in private zones."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.create_table(
        "zone_erasures",
        sa.Column("site", sa.Integer(), nullable=False),
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("zones", postgresql.ARRAY(sa.Text()), nullable=False),
        sa.Column("plan", postgresql.JSONB(), nullable=True),
        sa.Column("bounds", postgresql.JSONB(), nullable=False),
        sa.Column("stored_before", sa.DateTime(timezone=True), nullable=True),
        sa.Column("scanned_until", sa.Double(), server_default="-1", nullable=False),
        sa.Column("position_count", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("finished", sa.Boolean(), server_default="false", nullable=False),
        sa.ForeignKeyConstraint(
            ["site"], ["sites.key"], name=op.f("zone_erasures_site_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("site", "id", name=op.f("zone_erasures_pkey")),
    )
