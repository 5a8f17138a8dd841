"""A stored site's tracking context, cached for each plan and model."""

import sqlalchemy as sa
from cachetools import LRUCache

from probetrack.radio.tracking_context import TrackingContext, build_tracking_context
from probetrack.store.sites import StoredSite, load_model

_MAX_CACHED_CONTEXTS = 16
# Not thread-safe: the worker's main thread and the refinement job are in separate processes.
_cache: LRUCache[tuple[int, int], TrackingContext] = LRUCache(_MAX_CACHED_CONTEXTS)


def load_tracking_context(connection: sa.Connection, site: StoredSite) -> TrackingContext:
    key = site.key, site.model_version
    context = _cache.get(key)
    if context is None or context.site != site.plan:
        model = load_model(connection, site.key, site.model_version)
        context = _cache[key] = build_tracking_context(site.plan, model)
    return context
