"""An outage scenario: real agents and a real server, whose Redis is stopped and restarted."""

import json
import time
from contextlib import ExitStack, closing

import numpy as np

from probetrack.config import Settings
from probetrack.connections import connect_backend
from probetrack.runtime.server import run_server
from probetrack.runtime.valkey import ValkeyEndpoint, run_embedded_valkey
from probetrack.service_directories import get_valkey_password_path
from probetrack_sniffer.protocol.batch import split_batches, unpack_batch
from tests.support.agent_processes import TzspAgentProcess, find_free_port, join_site
from tests.support.frame_builders import find_leaks, make_address
from tests.support.rooms import ROOM, compute_room_rssi_dbm
from tests.support.servers import Server, wait_until

SITE = ROOM.model_copy(update={"sniffers": ROOM.sniffers[:3]})


def count_spooled_readings(directory):
    files = [path.read_bytes() for path in directory.glob("spool-*/*.spool")]
    return sum(
        unpack_batch(packed).reading_count for data in files for packed in split_batches(data)
    )


def run_outage_scenario(directory, outage_s):
    """Send a probe from a new device five times a second while Redis is down for `outage_s`.

    Halfway, one agent is killed and restarted, and another's clock steps from +1 h to -1 h.
    Returns the send times, the stored positions, the sniffers' health, and any leaked identifiers.
    """
    port, send_times = ValkeyEndpoint("127.0.0.1", find_free_port(), None), []
    state_directories, clock_error_file = (
        [directory / name for name in SITE.sniffer_ids],
        directory / "clock-error",
    )
    clock_error_file.write_text("3600")
    with ExitStack() as stack, ExitStack() as valkey:
        valkey.enter_context(run_embedded_valkey(directory / "redis", port))
        password = get_valkey_password_path(directory / "redis").read_text()
        settings = Settings(
            directory / "server", redis_url=f"redis://:{password}@127.0.0.1:{port.port}"
        )
        url, token = stack.enter_context(run_server(settings, "127.0.0.1", 0, discoverable=False))
        server = stack.enter_context(closing(Server(url, token, connect_backend(settings))))
        server.add_site("hall", SITE)

        def start_agent(index) -> TzspAgentProcess:
            error_file = clock_error_file if index == 0 else None
            return stack.enter_context(
                TzspAgentProcess(state_directories[index], clock_error_file=error_file)
            )

        def send_probes(duration_s):
            for _ in range(round(5 * duration_s)):
                for agent, rssi in zip(agents, compute_room_rssi_dbm(8, 3), strict=False):
                    send_time = agent.send_probe(make_address(len(send_times)), rssi)
                send_times.append(send_time)
                time.sleep(0.2)

        def get_health_if_all(condition):
            sniffers = server.list_items("/sites/hall/sniffers")
            return all(map(condition, sniffers)) and sniffers

        for name, state_directory in zip(SITE.sniffer_ids, state_directories, strict=True):
            join_site(server.api, "hall", name, state_directory)
        agents = [agent.wait_until_ready() for agent in [start_agent(index) for index in range(3)]]
        wait_until(lambda: get_health_if_all(lambda sniffer: sniffer["state"] == "healthy"))

        valkey.close()
        send_probes(outage_s / 2)
        wait_until(
            lambda: all(
                count_spooled_readings(state_directory) == len(send_times)
                for state_directory in state_directories
            )
        )
        agents[1].process.kill()
        agents[1].process.wait()
        agents[1] = start_agent(1).wait_until_ready()
        clock_error_file.write_text("-3600")
        send_probes(outage_s / 2)
        wait_until(
            lambda: all(
                count_spooled_readings(state_directory) == len(send_times)
                for state_directory in state_directories
            )
        )
        file_contents = [
            path.read_bytes()
            for state_directory in state_directories
            for path in state_directory.rglob("*")
            if path.is_file()
        ]
        valkey.enter_context(run_embedded_valkey(directory / "redis", port))

        wait_until(
            lambda: len(server.list_items("/sites/hall/positions", limit=999)) >= len(send_times)
        )
        # The restart deleted the Redis users, which the worker recreates.
        wait_until(lambda: len(server.backend.redis.acl_users()) == 1 + len(state_directories))
        health = wait_until(
            lambda: get_health_if_all(
                lambda sniffer: sniffer["state"] == "healthy" and not sniffer["fix"]
            )
        )
        positions = server.list_items("/sites/hall/positions", limit=999)
        file_contents += [path.read_bytes() for path in (directory / "redis").rglob("*.aof")]
        file_contents += [agent.log_file.read_bytes() for agent in agents]
    all_output = b"".join([*file_contents, json.dumps(positions).encode()])
    return (
        np.array(send_times),
        positions,
        health,
        find_leaks(all_output, map(make_address, range(len(send_times)))),
    )
