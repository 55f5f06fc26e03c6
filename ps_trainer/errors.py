"""The failures that are reported as one message, without a traceback."""


class Failure(Exception):
    """The run cannot go on, and restarting its processes would not help. The message names the cause."""

    exit_status = 1


class UserError(Failure):
    """The command, config or input is wrong. The message names the place and the fix."""

    exit_status = 2


class OutageError(Failure):
    """A store fails in a way that may pass. The same request is worth trying later."""


class DamageError(Failure):
    """A stored file is missing, or is not what was committed."""
