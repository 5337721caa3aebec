"""The errors that everyrank raises on purpose."""


class UserError(ValueError):
    """A fault that the user can mend. The scripts show its message with no traceback."""


class RankFailure(RuntimeError):
    """Another rank failed. The message holds that rank's traceback."""
