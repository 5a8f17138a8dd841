"""Live capture on a tap device. A tap cannot be tuned, so a logging script replaces `iw`."""

import os
import signal
import threading
import time
from contextlib import closing, contextmanager

import pytest

from probetrack_sniffer.capture import interfaces, radio
from probetrack_sniffer.capture.capture_socket import CaptureSocket
from probetrack_sniffer.capture.radio import ChannelSchedule, Radio
from probetrack_sniffer.protocol.batch import format_stream_key
from tests.support.agent_processes import (
    AgentProcess,
    make_standalone_options,
    read_latest_status,
    read_stream_readings,
    run_sniffer_command,
)
from tests.support.frame_builders import (
    build_bare_probe,
    build_data_frame,
    build_probe,
    build_radiotap_header,
    make_address,
)
from tests.support.network_namespaces import ARPHRD_ETHER, ARPHRD_RADIOTAP, TapDevice
from tests.support.network_namespaces import in_namespace as in_namespace
from tests.support.servers import wait_until

BEACON = build_radiotap_header(-30) + build_bare_probe(make_address(9), frame_control=b"\x80\x00")


@pytest.fixture
def iw_calls(tmp_path, monkeypatch):
    script, calls = tmp_path / "iw", tmp_path / "iw-calls"
    script.write_text(f'#!/bin/sh\necho "$@" >> {calls}\n')
    script.chmod(0o755)
    calls.touch()
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return lambda: calls.read_text().splitlines()


def test_an_interface_that_is_deleted_and_restored_is_reopened(
    in_namespace, iw_calls, backend, site_id, tmp_path
):
    options = make_standalone_options(backend.settings, site_id, "s0", tmp_path)
    stream, tap, clock_error_file = (
        format_stream_key(site_id, "s0"),
        in_namespace(TapDevice),
        tmp_path / "error",
    )
    # The kernel's timestamps then disagree with the agent's clock, as after a step.
    clock_error_file.write_text("-3600")
    with in_namespace(
        AgentProcess, tmp_path, *options, "--channel", 6, clock_error_file=clock_error_file
    ) as agent:
        agent.wait_for_log("listening on mon0")
        start_time = time.time()
        tap.write_frame(build_probe(make_address(1), -41))
        wait_until(lambda: len(read_stream_readings(backend.redis, stream)))
        tap.close()
        problem = wait_until(lambda: read_latest_status(backend.redis, stream).get("problem"))
        tap = in_namespace(TapDevice)
        agent.wait_for_log("listening on mon0", count=2)
        tap.write_frame(BEACON)
        tap.write_frame(build_probe(make_address(2), -42))
        wait_until(lambda: "problem" not in read_latest_status(backend.redis, stream))
        wait_until(lambda: len(read_stream_readings(backend.redis, stream)) == 2)
    tap.close()

    readings = read_stream_readings(backend.redis, stream)
    assert readings["rssi"].tolist() == [-41, -42]
    assert start_time - 1 < readings["time"][0] < readings["time"][1] < time.time()
    assert "plug" in problem
    assert iw_calls() == ["dev mon0 set freq 2437"] * 2
    assert agent.process.returncode == 0


@pytest.mark.parametrize("with_data", [False, True])
def test_the_kernel_passes_only_probes_and_the_headers_of_data(in_namespace, with_data):
    tap = in_namespace(TapDevice)
    capture_socket = in_namespace(
        CaptureSocket, "mon0", in_namespace(interfaces.start_monitoring, "mon0")
    )
    capture_socket.attach_filter(with_data)
    long_header = b"\0\0\x04\x01" + bytes(256) + build_bare_probe(make_address(3))
    data = build_data_frame(make_address(1))
    for frame in (
        BEACON,
        build_probe(make_address(1)),
        build_data_frame(make_address(2), direction=2),
        long_header,
        data,
    ):
        tap.write_frame(frame)

    frames = [frame for _, _, frame in capture_socket.drain_frames()]

    assert frames == [build_probe(make_address(1)), long_header, *[data[: 15 + 24]] * with_data]
    capture_socket.close()
    tap.close()


def test_a_managed_radio_is_put_in_monitor_mode_while_it_is_down(in_namespace, monkeypatch):
    tap, calls = in_namespace(TapDevice, ARPHRD_ETHER), []
    in_namespace(interfaces.set_link_state, "mon0", True)

    def run_iw(name, *arguments):
        calls.append(arguments)
        if "monitor" in arguments:
            tap.set_hardware_type(
                ARPHRD_RADIOTAP
            )  # Fails while the interface is up, as with a real driver.

    monkeypatch.setattr(interfaces, "_run_iw_on_interface", run_iw)

    assert in_namespace(interfaces.start_monitoring, "mon0") == 127
    assert in_namespace(interfaces.is_up, "mon0")
    assert calls[-1] == ("set", "type", "monitor")
    tap.close()


def test_a_radio_is_reset_only_when_it_receives_no_frames(
    in_namespace, iw_calls, monkeypatch, caplog, tmp_path
):
    monkeypatch.setattr(radio, "IDLE_TIMEOUT_S", 1.0)
    tap, schedule = (
        in_namespace(TapDevice),
        ChannelSchedule(time.time, lambda slot: (1, 6, 11)[slot % 3]),
    )
    with in_namespace(open_radio, schedule, tmp_path):
        with inject_frames(tap, [BEACON]):
            wait_until(lambda: len(iw_calls()) >= 5)
            assert "resetting" not in caplog.text
        wait_until(lambda: "resetting" in caplog.text)
    tap.close()

    assert {call.split()[-1] for call in iw_calls()} == {"2412", "2437", "2462"}


def open_radio(schedule, state_directory):
    return closing(Radio("mon0", schedule, state_directory, with_data=False))


@contextmanager
def inject_frames(tap, frames):
    stop = threading.Event()

    def write_frames():
        while not stop.wait(0.01):
            for frame in frames:
                tap.write_frame(frame)

    thread = threading.Thread(target=write_frames)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    ("hardware_type", "frames", "expected_failures"),
    [
        (ARPHRD_RADIOTAP, [BEACON, build_probe(make_address(1))], {}),
        (
            ARPHRD_RADIOTAP,
            [build_radiotap_header(0, 2437) + build_bare_probe(make_address(1))] * 2,
            {"signal": "dBm", "channel": "6, not 1"},
        ),
        (ARPHRD_ETHER, [], {"monitor mode": "run --interface mon0"}),
    ],
    ids=["healthy", "no signal, wrong channel", "managed"],
)
def test_doctor_reports_each_failed_check_with_a_fix(
    in_namespace, backend, site_id, tmp_path, hardware_type, frames, expected_failures
):
    options = make_standalone_options(backend.settings, site_id, "s0", tmp_path)
    tap = in_namespace(TapDevice, hardware_type)
    in_namespace(interfaces.set_link_state, "mon0", True)

    with inject_frames(tap, frames):
        result = in_namespace(
            run_sniffer_command, "doctor", *options, "--interface", "mon0", check=False
        )
    tap.close()

    lines = result.stdout.splitlines()
    failure_lines = {line[5:19].strip(): line for line in lines if line.startswith("FAIL")}
    assert failure_lines.keys() == expected_failures.keys()
    assert all(text in failure_lines[check] for check, text in expected_failures.items())
    assert result.returncode == bool(expected_failures)
    assert {"server", "clock", "permissions"} <= {line.split()[1] for line in lines}


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_the_agent_restores_the_interface_on_exit(
    in_namespace, iw_calls, backend, site_id, tmp_path, stop_signal
):
    options, tap = (
        make_standalone_options(backend.settings, site_id, "s0", tmp_path),
        in_namespace(TapDevice),
    )
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # pytest may run under nohup.
    agent = in_namespace(AgentProcess, tmp_path, *options, "--interface", "mon0")
    signal.signal(signal.SIGHUP, previous_handler)
    with agent:
        agent.wait_for_log("listening on mon0")
        assert in_namespace(interfaces.is_up, "mon0")

        agent.process.send_signal(stop_signal)

        assert agent.process.wait(30) == 0
    assert not in_namespace(interfaces.is_up, "mon0")
    tap.close()
