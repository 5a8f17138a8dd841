"""All the runs of one site."""

import time
from concurrent.futures import Executor, Future

import polars as pl

from probetrack.connections import Backend
from probetrack.store.enrolled import list_pending_erasures
from probetrack.store.leases import SiteLease
from probetrack.store.runs import LIVE, find_unpurged_replay, mark_replay_purged
from probetrack.store.sites import load_site
from probetrack.store.zone_erasures import list_unstarted_erasures, start_zone_erasures
from probetrack.stream.entries import read_redis_time
from probetrack.stream.feed import FeedMessage, publish_message
from probetrack.stream.keys import get_replay_key
from probetrack.worker.expiry import get_state_lifetime_s
from probetrack.worker.live_source import LiveReadingSource
from probetrack.worker.run import Commit, Run
from probetrack.worker.stage import RunContext
from probetrack.worker.tracking_contexts import load_tracking_context

# Snapshots also restore the feed after Redis has lost it.
SNAPSHOT_INTERVAL_S = 10.0
MAX_REPLAYS = 4


class SiteWorker:
    def __init__(self, backend: Backend, lease: SiteLease, commit_executor: Executor) -> None:
        self.lease = lease
        self._backend, self._commit_executor = backend, commit_executor
        with backend.database.connect() as connection:
            # Before the plan, so that the plan is at least as new as each erasure.
            site_key = load_site(connection, lease.site_id).key
            erasure_ids = [erasure.id for erasure in list_unstarted_erasures(connection, site_key)]
            erased_devices = list_pending_erasures(connection, site_key)
            self._site = load_site(connection, lease.site_id)
            self._tracking_context = load_tracking_context(connection, self._site)
        self._pending_commit: Future[None] | None = None
        self._runs = {LIVE: self._load_run(LIVE)}
        self._finished_replay_ids: set[str] = set()
        self._next_snapshot_time = 0.0
        if erasure_ids or erased_devices:
            snapshot = FeedMessage(
                True, self._runs[LIVE].processor.get_open_visits(read_redis_time(backend.redis)), []
            )
            publish_message(backend.redis, lease.site_id, lease.epoch, snapshot, erase_history=True)
            with backend.database.begin() as connection:
                start_zone_erasures(connection, site_key, erasure_ids)

    def _load_run(self, run_id: str) -> Run:
        return Run(
            RunContext(self._backend, self._site, self._tracking_context, run_id, self.lease.epoch)
        )

    def sync_inputs(self, replay_ids: set[str], sniffer_streams: set[str]) -> None:
        """Load or drop runs to match `replay_ids`, and record which sniffers have a stream."""
        if isinstance(source := self._runs[LIVE].processor.source, LiveReadingSource):
            source.discovered_sniffers = sniffer_streams
        for run_id in self._runs.keys() - replay_ids - {LIVE}:
            self.wait_for_commit()
            del self._runs[run_id]
        self._finished_replay_ids &= replay_ids
        for run_id in sorted(replay_ids - self._runs.keys() - self._finished_replay_ids):
            if len(self._runs) <= MAX_REPLAYS:
                self._runs[run_id] = self._load_run(run_id)

    def step_runs(self, now: float) -> bool:
        """Step each run once, and return whether any has unread entries."""
        if self._pending_commit is not None and self._pending_commit.done():
            self.wait_for_commit()
        for run_id, run in list(self._runs.items()):
            run.poll_streams(now)
            self._submit_commit(run.prepare_commit(checkpoint=run.is_checkpoint_due()))
            if run.processor.is_finished:
                self._finished_replay_ids.add(run_id)
                del self._runs[run_id]
        if time.monotonic() >= self._next_snapshot_time:
            self._next_snapshot_time = time.monotonic() + SNAPSHOT_INTERVAL_S
            open_visits = pl.concat(
                run.processor.get_open_visits(now) for run in self._runs.values()
            )
            redis, site_id, epoch = self._backend.redis, self._site.id, self.lease.epoch
            self._submit_commit(
                lambda: publish_message(redis, site_id, epoch, FeedMessage(True, open_visits, []))
            )
            self._purge_idle_replay()
        return any(run.has_backlog for run in self._runs.values())

    def _purge_idle_replay(self) -> None:
        """Discard one idle replay's state and chunks. Its progress stays, so it can be resumed."""
        database, site = self._backend.database, self._site
        with database.connect() as connection:
            replay = find_unpurged_replay(connection, site.key, get_state_lifetime_s(site.plan))
        if replay is None:
            return
        run_id, is_finished = replay
        if run_id in self._runs:
            return
        if not is_finished:
            run = self._load_run(run_id)
            run.processor.expire_state("the replay was abandoned")
            self._submit_commit(run.prepare_commit(checkpoint=True))
            self.wait_for_commit()
        self._backend.redis.delete(get_replay_key(site.id, run_id))
        with database.begin() as connection:
            mark_replay_purged(connection, site.key, run_id)

    def save_checkpoints(self) -> None:
        """Checkpoint every run, so that the site's next holder has no journal to repeat."""
        for run in self._runs.values():
            self._submit_commit(run.prepare_commit(checkpoint=True))
        self.wait_for_commit()

    def _submit_commit(self, commit: Commit | None) -> None:
        """Start `commit` in the background once the previous one has succeeded."""
        if commit is not None:
            self.wait_for_commit()
            self._pending_commit = self._commit_executor.submit(commit)

    def wait_for_commit(self) -> None:
        pending_commit, self._pending_commit = self._pending_commit, None
        if pending_commit is not None:
            pending_commit.result()
