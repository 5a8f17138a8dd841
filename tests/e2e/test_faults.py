"""Exactly-once storage while each service is killed, and while Redis is out of memory."""

import os
import signal
import time

import httpx
import numpy as np
import pytest

from tests.support.load_generator import LoadGenerator
from tests.support.processes import (
    SERVICE_PATTERNS,
    is_running,
    run_server_process,
    wait_for_service_pid,
)
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow


def kill_service(server_pid, service):
    pid = wait_for_service_pid(server_pid, service)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


@pytest.mark.timeout(600)
def test_every_accepted_burst_is_stored_once_when_any_service_is_killed(tmp_path):
    rng = np.random.default_rng(8)
    with run_server_process(tmp_path) as (process, server):
        load = LoadGenerator(server, "room", seed=8)
        for service in list(SERVICE_PATTERNS) * 5:
            load.wait_for_progress()
            time.sleep(rng.uniform(0, 0.4))
            kill_service(process.pid, service)
        load.wait_for_progress()

        redis, worker_pid = server.backend.redis, wait_for_service_pid(process.pid, "worker")
        initial_retry_count = load.retry_count
        os.kill(worker_pid, signal.SIGSTOP)
        try:
            redis.config_set("maxmemory", redis.info("memory")["used_memory"] + 500_000)
            wait_until(lambda: load.retry_count > initial_retry_count + 3)
        finally:
            os.kill(worker_pid, signal.SIGCONT)
        # Progress requires the worker to free memory by trimming the entries that it has stored.
        load.wait_for_progress()
        redis.config_set("maxmemory", 0)

        load.stop_and_verify()
        assert httpx.get(f"{server.url}/healthz").status_code == 200
