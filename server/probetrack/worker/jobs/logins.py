"""Synchronise the sniffers' Redis users with Postgres, for example after a Redis restart."""

from probetrack.stream.logins import sync_logins
from probetrack.worker.job import Job

JOB = Job(2, sync_logins)
