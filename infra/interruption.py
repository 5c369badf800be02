"""How a command is stopped from outside."""


class Interrupted(BaseException):
    """Raised with a signal's number, so that jobs are stopped and servers released on the way out."""
