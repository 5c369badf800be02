"""The one error that users are meant to read."""


class UserError(Exception):
    """Bad input. The message names the cause and the remedy; it is shown bare and never retried."""
