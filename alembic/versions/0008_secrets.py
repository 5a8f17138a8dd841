"""Encrypt destinations' secrets, revoke deleted sniffers' credentials, and log erasures."""

import sqlalchemy as sa
from alembic import context, op

from probetrack.config import Settings
from probetrack.encryption import encrypt_secrets
from probetrack.notify.network import parse_url

revision = "0008"
down_revision = "0007"

# As in any revocation, the hashing keys that the sniffer could have fetched ahead are renewed.
REVOKE_ORPHANED_CREDENTIALS = """
WITH planned AS (
    SELECT key, id, s ->> 'id' AS sniffer FROM sites, jsonb_array_elements(plan -> 'sniffers') AS s
), unused AS (
    DELETE FROM join_tokens WHERE (site, sniffer) NOT IN (SELECT key, sniffer FROM planned)
), revoked AS (
    DELETE FROM tokens WHERE role = 'sniffer'
    AND (site, name) NOT IN (SELECT id, sniffer FROM planned)
    RETURNING site
)
DELETE FROM site_keys WHERE start > extract(epoch FROM now()) + 300
AND site IN (SELECT key FROM sites JOIN revoked ON revoked.site = sites.id)
"""


def upgrade() -> None:
    encrypt_destinations()
    op.execute(REVOKE_ORPHANED_CREDENTIALS)
    op.create_table(
        "erasure_log",
        sa.Column("site_id", sa.Text, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column(
            "erased", sa.DateTime(timezone=True), primary_key=True, server_default=sa.func.now()
        ),
    )


def encrypt_destinations() -> None:
    settings = context.config.attributes.get("settings") or Settings.from_environment()
    connection = op.get_bind()
    for column in "origin", "ciphertext":
        op.add_column("destinations", sa.Column(column, sa.Text))
    update = sa.text("UPDATE destinations SET origin = :origin, ciphertext = :text WHERE id = :id")
    for row in connection.execute(sa.text("SELECT id, url, secret FROM destinations")).all():
        text = encrypt_secrets(settings, {"url": row.url, "secret": row.secret})
        connection.execute(
            update, {"id": row.id, "origin": parse_url(row.url).origin, "text": text}
        )
    for column in "origin", "ciphertext":
        op.alter_column("destinations", column, nullable=False)
    for column in "url", "secret":
        op.drop_column("destinations", column)
    # Dropped columns stay in the table's file until it is rewritten.
    op.execute("CLUSTER destinations USING destinations_pkey")
    op.execute("ALTER TABLE destinations SET WITHOUT CLUSTER")
