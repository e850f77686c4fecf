"""The one exception that stands for a mistake in the user's input."""


class UserError(Exception):
    """A mistake that the user can fix. Commands print its message, which names cause and fix, with no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
