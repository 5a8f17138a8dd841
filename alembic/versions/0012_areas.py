"""Register floors and zones under stable keys, and record former key schedules."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import INT8MULTIRANGE, JSONB

revision = "0012"
down_revision = "0011"

# Each key is the id that stored rows already hold, so none of them changes.
REGISTER_AREAS = """
INSERT INTO areas (site, kind, key, id)
SELECT key, kind, area ->> 'id', area ->> 'id'
FROM sites, unnest(ARRAY['floor', 'zone']) AS kind,
    jsonb_array_elements(plan -> (kind || 's')) AS area;

INSERT INTO areas (site, kind, key)
SELECT site, split_part(place, ':', 1), substr(place, strpos(place, ':') + 1)
FROM (
    SELECT site, place FROM rollups WHERE period = 604800
    UNION SELECT site, place FROM head_counts
) AS stored
WHERE place <> 'site'
ON CONFLICT DO NOTHING;
"""

VIEWS = """
CREATE OR REPLACE VIEW analytics_places AS
SELECT key AS site_key, id AS site, 'site' AS place, NULL AS floor, NULL AS zone,
    'site' AS heard_by, '{(,)}'::int8multirange AS validity
FROM sites
UNION ALL
SELECT sites.key, sites.id, 'floor:' || f.key, f.id, NULL, 'floor:' || f.key, '{(,)}'
FROM sites JOIN areas AS f ON f.site = sites.key AND f.kind = 'floor' AND f.id IS NOT NULL
UNION ALL
SELECT sites.key, sites.id, 'zone:' || z.key, f.id, z.id, 'floor:' || f.key, z.validity
FROM sites CROSS JOIN jsonb_array_elements(plan -> 'zones') AS entry
JOIN areas AS z ON (z.site, z.kind, z.id) = (sites.key, 'zone', entry ->> 'id')
JOIN areas AS f ON (f.site, f.kind, f.id) = (sites.key, 'floor', entry ->> 'floor');

CREATE VIEW analytics_zone_ids AS
SELECT site AS site_key, key, coalesce(id, CASE
    WHEN EXISTS (SELECT FROM areas AS a WHERE (a.site, a.kind, a.id) = (z.site, 'zone', z.key))
    THEN left(key, 54) || ' (removed)' ELSE key
END) AS id
FROM areas AS z WHERE kind = 'zone';

CREATE OR REPLACE VIEW analytics.occupancy AS
SELECT p.site, heard.period AS period_s, to_timestamp(heard.time) AS time, p.floor, p.zone,
    (w[1] * scan_s + w[2] * steady + w[3] * coalesce(r.signature_s, 0)) / listened AS people,
    (scan_s + steady + coalesce(r.fixture_s, 0)) / listened AS devices,
    coalesce(r.addresses, 0) / greatest(ceil(round(listened) / 300), 1) AS addresses,
    coalesce(r.fixture_s, 0) / listened AS fixtures,
    CASE WHEN p.place = 'site' THEN r.passers END AS passers_by,
    coalesce(r.visits, 0) AS tracked_visits,
    r.visit_s / nullif(r.visits, 0) AS mean_dwell_s,
    least(heard.covered_s / heard.period, 1) AS coverage
FROM analytics_places AS p
JOIN rollups AS heard ON heard.site = p.site_key AND heard.place = p.heard_by
    AND p.validity @> int8range(heard.time, heard.time + heard.period)
LEFT JOIN rollups AS r
    ON (r.site, r.period, r.place, r.time) = (heard.site, heard.period, p.place, heard.time)
LEFT JOIN people_models AS own ON own.site = p.site_key AND own.place = p.place
LEFT JOIN people_models AS whole ON whole.site = p.site_key AND whole.place = 'site',
LATERAL (
    SELECT coalesce(own.weights, whole.weights, '{1.15, 1, 0}') AS w, heard.listened_s AS listened,
        40 * coalesce(r.scans, 0) AS scan_s, coalesce(r.steady_s, 0) AS steady
) AS terms
WHERE listened > CASE WHEN scan_s > 0 THEN 20 ELSE 0 END;

CREATE OR REPLACE VIEW analytics.flows AS
SELECT sites.id AS site, period AS period_s, to_timestamp(time) AS time,
    coalesce(origin.id, nullif(from_zone, '')) AS from_zone,
    coalesce(target.id, nullif(to_zone, '')) AS to_zone, moves
FROM flow_rollups JOIN sites ON sites.key = flow_rollups.site
LEFT JOIN analytics_zone_ids AS origin ON (origin.site_key, origin.key) = (sites.key, from_zone)
LEFT JOIN analytics_zone_ids AS target ON (target.site_key, target.key) = (sites.key, to_zone);
"""


def upgrade() -> None:
    site_key = sa.ForeignKey("sites.key", ondelete="CASCADE")
    op.create_table(
        "areas",
        sa.Column("site", sa.Integer, site_key, primary_key=True),
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("id", sa.Text),
        sa.Column("validity", INT8MULTIRANGE, nullable=False, server_default="{(,)}"),
    )
    op.add_column(
        "sites", sa.Column("former_schedules", JSONB, nullable=False, server_default="[]")
    )
    op.execute(REGISTER_AREAS)
    op.execute(VIEWS)
