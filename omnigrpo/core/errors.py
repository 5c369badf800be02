"""The one error that users are meant to read."""

WATCHDOG_STOP = "The watchdog stopped training"  # begins the refusals that resuming would only repeat


class UserError(Exception):
    """Bad input. The message names the cause and the remedy; it is shown bare and never retried."""
