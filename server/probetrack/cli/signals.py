"""Ctrl-C and SIGTERM for commands that run until they are stopped."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def run_until_interrupted() -> Iterator[None]:
    """Exit the block at the first signal, and ignore later signals during its cleanup."""

    def handle_signal(*_: object) -> None:
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)
        if os.isatty(2):
            os.write(2, b"\nStopping...\n")
        raise KeyboardInterrupt

    for signal_number in _STOP_SIGNALS:
        is_ignored = signal.getsignal(signal_number) == signal.SIG_IGN
        if not (signal_number == signal.SIGHUP and is_ignored):  # nohup ignores SIGHUP.
            signal.signal(signal_number, handle_signal)
    with suppress(KeyboardInterrupt):
        yield
