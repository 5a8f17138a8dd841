"""Several workers on one Postgres, and sites on a Redis cluster."""

import signal
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager

import pytest
import redis
import sqlalchemy as sa

from probetrack.runtime.binaries import ensure_executable
from probetrack.store import leases
from tests.support.load_generator import LoadGenerator
from tests.support.processes import run_server_process, start_probetrack
from tests.support.servers import wait_until
from tests.support.tcp_postgres import find_free_port

pytestmark = pytest.mark.slow

CLUSTER_SLOT_COUNT, NODE_COUNT = 16_384, 3


def count_leases_by_pid(server):
    """Return the number of site leases of each worker, by process id."""
    with server.backend.database.connect() as connection:
        worker_names = connection.scalars(sa.select(leases.leases.c.worker)).all()
    return Counter(int(name.split()[2].partition("@")[0]) for name in worker_names if name)


@contextmanager
def run_worker(data_dir):
    with start_probetrack("worker", "--data-dir", data_dir) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)
            process.terminate()


def test_workers_share_sites_and_take_over_from_one_that_pauses_or_dies(tmp_path):
    with (
        run_server_process(tmp_path, "--no-worker") as (_, server),
        run_worker(tmp_path) as first_worker,
        run_worker(tmp_path) as second_worker,
    ):
        loads = [LoadGenerator(server, f"site-{index}", seed=index) for index in range(2)]

        def wait_for_leases(expected_counts):
            wait_until(lambda: count_leases_by_pid(server) == expected_counts)
            for load in loads:
                load.wait_for_progress()

        wait_for_leases({first_worker.pid: 1, second_worker.pid: 1})
        first_worker.send_signal(signal.SIGSTOP)
        wait_for_leases({second_worker.pid: 2})
        first_worker.send_signal(signal.SIGCONT)
        wait_for_leases({first_worker.pid: 1, second_worker.pid: 1})
        second_worker.kill()
        wait_for_leases({first_worker.pid: 2})
        for load in loads:
            load.stop_and_verify()


def is_cluster_ready(node):
    return node.execute_command("CLUSTER INFO")["cluster_state"] == "ok"


@pytest.fixture
def cluster(tmp_path):
    """Three Valkey primaries on loopback."""
    with ExitStack() as stack:
        nodes = []
        for index in range(NODE_COUNT):
            port, bus_port = find_free_port(), find_free_port()
            options = (
                f"--bind 127.0.0.1 --port {port} --cluster-enabled yes --cluster-port {bus_port}"
                f" --cluster-config-file {index}"
            )
            command = [ensure_executable("valkey-server"), *options.split()]
            process = stack.enter_context(
                subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.kill)
            next(line for line in process.stdout if "Ready to accept" in line)
            node = redis.Redis("127.0.0.1", port)
            first_slot = index * CLUSTER_SLOT_COUNT // NODE_COUNT
            last_slot = (index + 1) * CLUSTER_SLOT_COUNT // NODE_COUNT - 1
            node.execute_command("CLUSTER ADDSLOTSRANGE", first_slot, last_slot)
            for peer in nodes:
                peer.execute_command("CLUSTER MEET", "127.0.0.1", port, bus_port)
            nodes.append(node)
        wait_until(lambda: all(map(is_cluster_ready, nodes)))
        yield f"redis://127.0.0.1:{port}", nodes


def test_sites_are_sharded_across_a_redis_cluster(tmp_path, cluster):
    url, nodes = cluster
    with run_server_process(tmp_path / "data", PROBETRACK_REDIS_URL=url) as (_, server):
        loads = [LoadGenerator(server, site_id, seed=1) for site_id in "abc"]
        for load in loads:
            load.wait_for_progress()
            assert wait_until(lambda load=load: server.list_items(f"/sites/{load.site_id}/devices"))
        for load in loads:
            load.stop_and_verify()

        assert all(node.keys("probetrack:{?}:readings:*") for node in nodes)
        metrics = server.api.get(f"{server.url}/metrics").text
        burst_count = len(loads[0].sent_bursts)
        assert f'probetrack_latency_seconds_count{{site="a"}} {burst_count}.0' in metrics
        assert 'probetrack_lag_seconds{site="b"} 0.0' in metrics
        assert server.api.delete("/sites/a").status_code == 204
        assert not any(node.keys("probetrack:{a}:readings:*") for node in nodes)
