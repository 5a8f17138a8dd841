"""Refit each site's radio model to its live traffic, and detect displaced sniffers."""

from probetrack.application.calibration import run_self_calibration
from probetrack.worker.job import Job

JOB = Job(pause_s=60, run=run_self_calibration)
