"""Device categories: each enrolment's category, and the roll-ups' staff time."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("rollups", sa.Column("staff_s", sa.Double, nullable=False, server_default="0"))
    op.add_column(
        "enrolled", sa.Column("category", sa.Text, nullable=False, server_default="asset")
    )
