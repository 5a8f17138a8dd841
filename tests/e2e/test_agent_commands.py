"""The `run` and `install` commands, as real processes."""

import subprocess
import time

import numpy as np
import pytest

from probetrack_sniffer.protocol.batch import format_stream_key
from tests.support.agent_processes import (
    AGENT_PYTHON,
    AgentProcess,
    make_standalone_options,
    read_batches,
    read_latest_status,
    read_stream_readings,
    run_sniffer_command,
)
from tests.support.frame_builders import (
    build_pcap,
    build_pcap_header,
    build_pcap_record,
    build_probe,
    make_address,
)
from tests.support.outage_scenario import run_outage_scenario
from tests.support.rooms import START_TIME_S
from tests.support.servers import wait_until


def test_every_reading_is_stored_once_through_an_outage_a_kill_and_a_wrong_clock(tmp_path):
    send_times, positions, health, leaked_identifiers = run_outage_scenario(tmp_path, outage_s=4)

    # One position for each device means that the three sniffers agreed on its time.
    assert len({position["device"] for position in positions}) == len(positions) == len(send_times)
    np.testing.assert_allclose([position["time"] for position in positions], send_times, atol=0.25)
    assert [(entry["readings"], entry["skipped"].get("late", 0)) for entry in health] == [
        (len(send_times), 0)
    ] * 3
    assert health[0]["status"]["clock_offset_s"] == pytest.approx(-3_600, abs=1)
    assert not leaked_identifiers


@pytest.mark.parametrize("input_mode", ["named", "redirected", "piped"])
def test_a_recording_keeps_its_times(backend, site_id, tmp_path, input_mode):
    times, path = START_TIME_S + np.arange(6_000) * 30.0, tmp_path / "in.pcap"
    path.write_bytes(build_pcap([(timestamp, build_probe(make_address(1))) for timestamp in times]))
    options = make_standalone_options(backend.settings, site_id, "s0", tmp_path)

    with path.open("rb") as file:
        if input_mode == "named":
            result = run_sniffer_command("run", *options, "--capture", path)
        else:
            stdin_options = (
                {"stdin": file} if input_mode == "redirected" else {"input": file.read()}
            )
            result = run_sniffer_command("run", *options, **stdin_options)

    readings = read_stream_readings(backend.redis, format_stream_key(site_id, "s0"))
    np.testing.assert_array_equal(readings["time"], times)
    assert len(set(readings["device"])) == 3  # It spans three key days.
    assert "sent 6,000 readings" in result.stderr


def test_a_live_pipe_with_a_wrong_clock_is_converted_to_server_time(backend, site_id, tmp_path):
    options = make_standalone_options(backend.settings, site_id, "s0", tmp_path)
    stream = format_stream_key(site_id, "s0")
    with (
        AgentProcess(tmp_path, *options, stdin=subprocess.PIPE) as agent,
        agent.process.stdin as pipe,
    ):
        wait_until(lambda: read_latest_status(backend.redis, stream))
        now = time.time()
        records = [
            build_pcap_record(946_684_800 + i / 2, build_probe(make_address(i))) for i in range(3)
        ]
        pipe.write(build_pcap_header() + b"".join(records))
        pipe.close()
        assert agent.process.wait(60) == 0

    times = read_stream_readings(backend.redis, stream)["time"]
    assert np.diff(times) == pytest.approx([0.5, 0.5], abs=0.01)
    assert now - 0.1 < times[-1] < time.time()
    assert read_batches(backend.redis, stream)[-1].until > times[-1] - 0.1
    assert read_latest_status(backend.redis, stream)["delay_s"] >= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "has not joined a site"),
        (["run", "--site", "a"], "also give --redis-url, --sniffer, --key-file"),
        (["run", "--channel", "15"], "not a Wi-Fi channel"),
        (["join", "example", "pt_a"], "not a server's URL"),
    ],
)
def test_invalid_arguments_print_an_error_without_a_traceback(tmp_path, arguments, message):
    result = run_sniffer_command(*arguments, "--state-dir", tmp_path, check=False, input=b"")

    assert result.returncode != 0
    assert message in result.stderr


def test_the_service_runs_with_the_options_given_to_install():
    unit_text = run_sniffer_command(
        "install", "--print", "--interface", "wlan%1", "--hop", "1, 6"
    ).stdout

    exec_start = f'{AGENT_PYTHON} -P -m probetrack_sniffer run --interface "wlan%%1" --hop "1, 6"'
    assert f"\nExecStart={exec_start}\n" in unit_text
    assert "\nCapabilityBoundingSet=CAP_NET_RAW CAP_NET_ADMIN\n" in unit_text
