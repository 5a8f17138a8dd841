"""Errors whose message is meant for the user."""


class ProbetrackError(Exception):
    """An expected failure. The CLI prints its message with no traceback."""


class InputError(ProbetrackError):
    """A file, argument or request that cannot be used."""


class NotFoundError(InputError):
    """The requested resource does not exist."""


class ConflictError(InputError):
    """A change conflicts with the current state, for example because its revision is stale."""


class ServiceError(ProbetrackError):
    """Redis, Postgres or the API cannot be reached or started."""


class SecretKeyError(ServiceError):
    """The key that encrypts stored secrets is missing, invalid or not the one used."""
