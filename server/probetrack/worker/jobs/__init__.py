"""Background jobs. Each module defines a `JOB`, which is listed in `scheduler.JOBS`."""
