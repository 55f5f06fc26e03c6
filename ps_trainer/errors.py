"""The failures that are reported as one message, without a traceback."""


class Failure(Exception):
    """The run cannot go on, and a restart would not help. The message names the cause."""

    exit_status = 1


class UserError(Failure):
    """The command, config or input is wrong. The message names the place and the fix."""

    exit_status = 2


class DamageError(Failure):
    """A stored file is missing, or is not what was committed."""
