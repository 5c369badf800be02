"""The errors that users are meant to read."""


class UserError(Exception):
    """Bad input. The message names the cause and the remedy; it is shown bare and never retried."""


class WatchdogError(UserError):
    """The watchdog stopped a training. Resumed, it would only be stopped again."""
