"""Whether a head count was confirmed, and the digest of the input of a site's fit."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("people_models", sa.Column("input_digest", sa.Text(), nullable=True))
    # Existing counts are confirmed, so that they remain in the fit.
    op.add_column(
        "head_counts", sa.Column("confirmed", sa.Boolean(), server_default="true", nullable=False)
    )
