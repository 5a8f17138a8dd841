"""Logging and status messages, both on standard error."""

import logging
import sys


def start_logging() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("probetrack").setLevel(logging.INFO)


def print_status(message: str) -> None:
    """Print a message for the user. Standard output is reserved for a command's result."""
    print(message, file=sys.stderr, flush=True)
