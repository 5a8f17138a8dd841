"""Log revocations, and give the database an id, so that a restore need not infer either."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

# Triggers also see cascaded deletions. OR REPLACE: restoring an older backup keeps the functions.
CREATE_TRIGGERS = """
CREATE OR REPLACE FUNCTION log_revoked_credential() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO revocation_log VALUES (OLD.hash) ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE OR REPLACE FUNCTION log_removed_destination() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO revocation_log
    SELECT sha256(convert_to(concat_ws(' ', OLD.id, OLD.origin, OLD.name), 'UTF8'))
    FROM sites WHERE key = OLD.site ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE TRIGGER log_revocation AFTER DELETE ON tokens
FOR EACH ROW EXECUTE FUNCTION log_revoked_credential();
CREATE TRIGGER log_revocation AFTER DELETE ON sources
FOR EACH ROW EXECUTE FUNCTION log_revoked_credential();
CREATE TRIGGER log_revocation AFTER DELETE OR UPDATE OF hash ON join_tokens
FOR EACH ROW EXECUTE FUNCTION log_revoked_credential();
CREATE TRIGGER log_revocation AFTER DELETE ON destinations
FOR EACH ROW EXECUTE FUNCTION log_removed_destination();
"""


def upgrade() -> None:
    op.create_table("revocation_log", sa.Column("hash", sa.LargeBinary, primary_key=True))
    op.execute(CREATE_TRIGGERS)
    op.create_table("database_ids", sa.Column("id", sa.Uuid, primary_key=True))
    op.execute("INSERT INTO database_ids VALUES (gen_random_uuid())")
