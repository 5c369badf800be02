"""The errors that are shown to users as messages."""


class UserError(Exception):
    """Bad input. The message gives the cause and the remedy. It has no traceback and is never retried."""


class WatchdogError(UserError):
    """The watchdog stopped a training run. It is not retried, as it would only be stopped again."""
