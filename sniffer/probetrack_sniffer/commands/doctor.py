"""`probetrack-sniffer doctor`. It does not modify the radio, so it can run with the agent."""

import struct
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from probetrack_sniffer.capture import adapters, interfaces
from probetrack_sniffer.capture.capture_socket import CaptureSocket
from probetrack_sniffer.capture.channels import get_channel_number
from probetrack_sniffer.capture.radio_headers import HEADER_PARSERS, MalformedFrameError
from probetrack_sniffer.commands.run import load_site_connection, make_channel_selector
from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.transport.clock import compute_wall_clock_error_s, measure_offset
from probetrack_sniffer.transport.site_connection import JoinedConnection, SiteConnection

CAPTURE_DURATION_S = 3.0
MAX_FRAME_COUNT = 200
MAX_CLOCK_ERROR_S, MAX_ROUND_TRIP_S = 2.0, 0.3

# Bit positions in the capability mask.
_CAPABILITIES = {"CAP_NET_RAW": 13, "CAP_NET_ADMIN": 12}

OK, WARN, FAIL = "ok", "warn", "FAIL"


class CheckResult(NamedTuple):
    severity: str
    check: str
    message: str


class Reception(NamedTuple):
    rssi_dbm: int
    frequency_mhz: int


def main(arguments: Namespace) -> None:
    connection = None
    try:
        connection = load_site_connection(arguments)
        results = list(_check_server(connection))
    except SnifferError as error:
        results = [CheckResult(FAIL, "server", str(error))]
    if all(result.check != "clock" for result in results):
        results.append(CheckResult(WARN, "clock", "not checked: the server's time is unavailable"))
    has_failure = False
    radio_results = () if arguments.tzsp else _check_radios(arguments, connection)
    for result in chain(results, radio_results):
        print(f"{result.severity:<5}{result.check:<14}{result.message}", flush=True)
        has_failure |= result.severity == FAIL
    sys.exit(int(has_failure))


def _check_server(connection: SiteConnection) -> Iterator[CheckResult]:
    try:
        connection.refresh_config()
        if isinstance(connection, JoinedConnection) and connection.redis_transport:
            try:
                connection.redis_transport.fetch_time()
            except SnifferError as error:
                yield CheckResult(WARN, "redis", f"{error}; open that port, or it will use the API")
                connection.switch_transport()
        offset_s, error_s = measure_offset(connection.transport.fetch_time)
    except SnifferError as error:
        has_hint = ";" in str(error)
        hint = "" if has_hint else "; check that it runs, and this machine's network"
        yield CheckResult(FAIL, "server", f"{error}{hint}")
        return
    latency_message = f"reached through {connection.transport.name} in {2000 * error_s:.0f} ms"
    if 2 * error_s > MAX_ROUND_TRIP_S:
        yield CheckResult(
            WARN, "server", f"{latency_message}, which can make readings late; use a cable"
        )
    else:
        yield CheckResult(OK, "server", latency_message)
    clock_error_s = compute_wall_clock_error_s(offset_s)
    direction = "ahead of" if clock_error_s > 0 else "behind"
    clock_message = f"{abs(clock_error_s):,.3f} s {direction} the server"
    if abs(clock_error_s) > MAX_CLOCK_ERROR_S:
        hint = "readings are corrected, but TLS needs the date: run `timedatectl set-ntp true`"
        yield CheckResult(WARN, "clock", f"{clock_message}; {hint}")
    else:
        yield CheckResult(OK, "clock", clock_message)


def _check_radios(arguments: Namespace, connection: SiteConnection | None) -> Iterator[CheckResult]:
    process_status = Path("/proc/self/status").read_text()
    capability_mask = int(process_status.partition("CapEff:")[2].split()[0], 16)
    if missing_capabilities := [
        name for name, bit in _CAPABILITIES.items() if not capability_mask >> bit & 1
    ]:
        message = (
            f"the process lacks {' and '.join(missing_capabilities)}; {interfaces.PERMISSION_HINT}"
        )
        yield CheckResult(FAIL, "permissions", message)
    else:
        yield CheckResult(OK, "permissions", "the process may capture and configure radios")
    for radio_index, (requested_name, _) in enumerate(arguments.interface or [(None, None)]):
        try:
            name = adapters.find_interface(requested_name, arguments.state_dir)
            link_type = interfaces.get_monitor_link_type(name)
            if not link_type or not interfaces.is_up(name):
                raise SnifferError(
                    f"{name} is {'down' if link_type else 'not in monitor mode'}; start the agent"
                    f" with `probetrack-sniffer run --interface {name}`, which sets it up"
                )
        except SnifferError as error:
            yield CheckResult(FAIL, "monitor mode", str(error))
            continue
        yield CheckResult(OK, "monitor mode", f"{name} is in monitor mode")
        expected_channel = None
        if connection and not arguments.hop:
            expected_channel = make_channel_selector(arguments, connection, radio_index)(0)
        try:
            yield from _check_reception(name, _sample_receptions(name, link_type), expected_channel)
        except SnifferError as error:
            yield CheckResult(FAIL, "signal", str(error))


def _sample_receptions(name: str, link_type: int) -> list[Reception]:
    """Capture frames of every type, up to MAX_FRAME_COUNT or for CAPTURE_DURATION_S."""
    receptions: list[Reception] = []
    with closing(CaptureSocket(name, link_type)) as capture_socket:
        deadline = time.monotonic() + CAPTURE_DURATION_S
        while time.monotonic() < deadline and len(receptions) < MAX_FRAME_COUNT:
            time.sleep(0.05)
            for _, _, frame in capture_socket.drain_frames():
                with suppress(MalformedFrameError, IndexError, struct.error):
                    _, _, rssi_dbm, frequency_mhz = HEADER_PARSERS[link_type](frame)
                    receptions.append(Reception(rssi_dbm, frequency_mhz))
    return receptions


def _check_reception(
    name: str, receptions: list[Reception], expected_channel: int | None
) -> Iterator[CheckResult]:
    rssi_values_dbm = [rssi_dbm for rssi_dbm, _ in receptions if -128 < rssi_dbm < -1]
    if not receptions:
        hint = "check its antenna, replug it, or try a powered USB hub"
        yield CheckResult(
            FAIL, "signal", f"{name} received no frame in {CAPTURE_DURATION_S:.0f} s; {hint}"
        )
    elif not rssi_values_dbm:
        hint = "use another adapter or driver"
        yield CheckResult(FAIL, "signal", f"{name} gives no signal strength in dBm; {hint}")
    elif len(rssi_values_dbm) >= 20 and len(set(rssi_values_dbm)) == 1:
        hint = "if that stays so with a phone beside it, use another adapter"
        yield CheckResult(
            WARN, "signal", f"every frame on {name} has {rssi_values_dbm[0]} dBm; {hint}"
        )
    else:
        yield CheckResult(
            OK,
            "signal",
            f"{len(receptions)} frames, {min(rssi_values_dbm)} to {max(rssi_values_dbm)} dBm",
        )
    channel_counts = Counter(
        get_channel_number(frequency_mhz) for _, frequency_mhz in receptions if frequency_mhz
    )
    if not channel_counts:
        yield CheckResult(
            WARN, "channel", f"no frame reports its frequency; see `iw dev {name} info`"
        )
    elif expected_channel in (None, channel := channel_counts.most_common(1)[0][0]):
        yield CheckResult(OK, "channel", f"{name} is on channel {channel}")
    else:
        yield CheckResult(
            FAIL,
            "channel",
            f"{name} is on channel {channel}, not {expected_channel}; start the agent, and stop"
            f" other programs that use the radio: `nmcli device set {name} managed no`",
        )
