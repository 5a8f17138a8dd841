"""Plan images, under the names by which floors refer to them."""

from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from probetrack.common.errors import InputError, NotFoundError
from probetrack.files.plan_image import PlanImage
from probetrack.site.plan import MAX_FLOORS
from probetrack.store.policy import declare_policy
from probetrack.store.schema import Timestamp, define_site_column, metadata
from probetrack.store.sites import StoredSite, lock_site

MAX_IMAGES = 3 * MAX_FLOORS
# An image that no floor references may belong to an unsaved plan, so it is kept this long.
UNUSED_IMAGE_TTL = timedelta(days=7)

plan_images = sa.Table(
    "plan_images",
    metadata,
    define_site_column(),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("uploaded", Timestamp, nullable=False),
    sa.Column("media_type", sa.Text, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)


def save_image(connection: sa.Connection, site: StoredSite, name: str, image: PlanImage) -> None:
    lock_site(connection, site.key)
    referenced_names = [
        floor.plan_image for floor in site.plan.floors if floor.plan_image is not None
    ]
    is_expired = plan_images.c.uploaded < sa.func.now() - UNUSED_IMAGE_TTL
    connection.execute(
        plan_images.delete()
        .filter_by(site=site.key)
        .where(is_expired, plan_images.c.name.not_in(referenced_names))
    )
    if len(set(list_image_names(connection, site.key)) | {name}) > MAX_IMAGES:
        raise InputError(
            f"a site holds up to {MAX_IMAGES} images;"
            f" unused ones are deleted after {UNUSED_IMAGE_TTL.days} days"
        )
    content = {**image._asdict(), "uploaded": sa.func.now()}
    row = insert(plan_images).values(site=site.key, name=name, **content)
    connection.execute(row.on_conflict_do_update(index_elements=["site", "name"], set_=content))


def list_image_names(connection: sa.Connection, site_key: int) -> list[str]:
    query = sa.select(plan_images.c.name).filter_by(site=site_key).order_by(plan_images.c.name)
    return list(connection.scalars(query))


def load_image(connection: sa.Connection, site_key: int, name: str) -> PlanImage:
    query = sa.select(plan_images.c.data, plan_images.c.media_type)
    row = connection.execute(query.filter_by(site=site_key, name=name)).first()
    if row is None:
        raise NotFoundError(f"there is no plan image {name!r}")
    return PlanImage(*row)
