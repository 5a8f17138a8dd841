"""The roll-ups' time that offline sniffers missed, and time with no calibrated model."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    for name in "missed_s", "uncalibrated_s":
        op.add_column("rollups", sa.Column(name, sa.Double, nullable=False, server_default="0"))
