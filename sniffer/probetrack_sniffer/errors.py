"""Errors whose message is meant for the user."""


class SnifferError(Exception):
    """An expected failure. The command prints its message without a traceback."""
