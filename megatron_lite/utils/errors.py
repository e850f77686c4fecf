"""Errors that commands print as a message, without a traceback of their own."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake that the user can fix. Commands print its message, which names cause and fix, with no traceback."""


class JobFailed(UserError):
    """A rank in another process failed. The message is that rank's own."""


class NotFinite(UserError):
    """A step's loss or gradient is not finite, and the run cannot go on."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def exiting_on_mistakes() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
