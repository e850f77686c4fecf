"""Errors that commands print as a message, without a traceback of their own."""


class UserError(Exception):
    """A mistake that the user can fix. Commands print its message, which names cause and fix, with no traceback."""


class JobFailed(UserError):
    """A rank in another process failed. The message is that rank's own."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
