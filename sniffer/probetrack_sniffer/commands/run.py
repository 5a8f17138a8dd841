"""`probetrack-sniffer run`."""

import hashlib
import logging
import os
import signal
import stat
import threading
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from probetrack_sniffer.capture.capture_file import STANDARD_INPUT, open_capture
from probetrack_sniffer.capture.frame_source import FrameSource
from probetrack_sniffer.capture.pipe import PipeInput
from probetrack_sniffer.capture.radio import ChannelSchedule, Radio
from probetrack_sniffer.capture.tzsp import TzspInput
from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.live_agent import LiveAgent
from probetrack_sniffer.protocol.keys import make_daily_key_lookup, read_key_file
from probetrack_sniffer.recording import send_recording
from probetrack_sniffer.transport.clock import ServerClock
from probetrack_sniffer.transport.site_connection import (
    JoinedConnection,
    SiteConnection,
    StandaloneConnection,
)
from probetrack_sniffer.transport.spool import Spool

STOP_TIMEOUT_S = 3.0
NON_OVERLAPPING_CHANNELS = (1, 6, 11)

log = logging.getLogger(__name__)


def main(arguments: Namespace) -> None:
    connection, capture_path = load_site_connection(arguments), _get_capture_path(arguments)
    if capture_path is None:
        return _run_live(arguments, connection, None)
    frames = open_capture(capture_path).read_frames()
    file_status = os.fstat(0) if capture_path == STANDARD_INPUT else capture_path.stat()
    if not stat.S_ISREG(file_status.st_mode):
        log.info("reading frames from a pipe")
        pipe_input = PipeInput(frames)
        if not pipe_input.is_recording():
            return _run_live(arguments, connection, pipe_input)
        frames = pipe_input.read_original_frames()
    reading_count = send_recording(frames, connection)
    return log.info("sent %s readings", f"{reading_count:,}")


def load_site_connection(arguments: Namespace) -> SiteConnection:
    options = {
        "--redis-url": arguments.redis_url,
        "--site": arguments.site,
        "--sniffer": arguments.sniffer,
        "--key-file": arguments.key_file,
    }
    # PROBETRACK_REDIS_URL alone does not select standalone mode: it may be set for a server on this
    # machine.
    if not (arguments.site or arguments.sniffer or arguments.key_file):
        return JoinedConnection(arguments.state_dir, api_only=arguments.api_only)
    if missing_options := [option for option, value in options.items() if not value]:
        raise SnifferError(f"to run without joining, also give {', '.join(missing_options)}")
    get_key = make_daily_key_lookup(read_key_file(arguments.key_file), arguments.key_hour * 3_600)
    return StandaloneConnection(arguments.redis_url, arguments.site, arguments.sniffer, get_key)


def _get_capture_path(arguments: Namespace) -> Path | None:
    """Return the capture file or pipe to read, or None if the input is a radio or TZSP."""
    if arguments.capture or arguments.interface or arguments.tzsp:
        return arguments.capture and Path(arguments.capture)
    mode = os.fstat(0).st_mode
    return STANDARD_INPUT if stat.S_ISFIFO(mode) or stat.S_ISREG(mode) else None


def _run_live(
    arguments: Namespace, connection: SiteConnection, pipe_input: FrameSource | None
) -> None:
    stop_signals: list[int] = []
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for signal_number in (signal.SIGINT, signal.SIGTERM, *([] if is_nohup else [signal.SIGHUP])):
        signal.signal(signal_number, lambda received, _: stop_signals.append(received))
    radios: list[Radio] = []
    threading.excepthook = partial(_exit_on_thread_error, radios)
    # One spool per stream, so that spooled readings are never sent as another sniffer's.
    spool_name = f"spool-{hashlib.sha256(connection.stream.encode()).hexdigest()[:12]}"
    spool_directory = (arguments.spool_dir or arguments.state_dir) / spool_name
    with ExitStack() as stack:
        spool = stack.enter_context(
            closing(Spool(spool_directory, int(arguments.spool_mb * 2**20)))
        )
        clock = ServerClock(spool_directory / "clock.json")
        agent = LiveAgent(connection, spool, clock, arguments.enrolled)
        agent.uplink.start()
        stack.callback(agent.uplink.stop, STOP_TIMEOUT_S)
        sources: list[FrameSource] = [pipe_input] if pipe_input else []
        if arguments.tzsp:
            sources.append(TzspInput(arguments.tzsp, arguments.tzsp_port))
            log.info("listening for TZSP from %s", arguments.tzsp)
        for source in sources:
            stack.callback(source.close)
        if not sources:
            for radio_index, (interface, _) in enumerate(arguments.interface or [(None, None)]):
                schedule = ChannelSchedule(
                    clock.get_time, make_channel_selector(arguments, connection, radio_index)
                )
                radio = Radio(
                    interface, schedule, arguments.state_dir, with_data=arguments.enrolled
                )
                radios.append(stack.enter_context(closing(radio)))
        agent.run([*sources, *radios], partial(bool, stop_signals))


def _exit_on_thread_error(radios: list[Radio], hook_arguments: threading.ExceptHookArgs) -> None:
    """Exit after an uncaught exception in a thread, so that the service is restarted.

    Otherwise the process would keep running without capturing or sending.
    """
    log.error("exiting after an uncaught exception in a thread", exc_info=hook_arguments.exc_value)
    try:
        for radio in radios:
            radio.close()
    finally:
        os._exit(1)


def make_channel_selector(
    arguments: Namespace, connection: SiteConnection, radio_index: int
) -> Callable[[int], int]:
    """Return a function from a time slot's index to the channel of radio `radio_index`."""
    _, fixed_channel = arguments.interface[radio_index] if arguments.interface else (None, None)

    def get_slot_channel(slot: int) -> int:
        if fixed_channel:
            return int(fixed_channel)
        if arguments.hop:
            return int(arguments.hop[(slot + radio_index) % len(arguments.hop)])
        primary_channel: int = arguments.channel or connection.channel
        channels = [
            primary_channel,
            *(channel for channel in NON_OVERLAPPING_CHANNELS if channel != primary_channel),
        ]
        return channels[radio_index % len(channels)]

    return get_slot_channel
