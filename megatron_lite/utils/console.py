"""Printing that cannot fail a run, and cannot drive the terminal."""

import os
import re
import sys
from collections.abc import Callable
from typing import TextIO

from megatron_lite.utils.errors import UserError

Notify = Callable[[str], object]  # takes a notice for the user

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints a line, by default to standard output. A stream that fails is silent from then on."""
    stream = stream or sys.stdout
    try:
        _print(text, stream)
    except OSError as error:
        if stream is not sys.stderr:
            warn(f"Cannot write to standard output ({error.strerror}), so the run goes on without it.")


def print_result(text: str) -> None:
    """Prints a line that the command exists to print, and raises `UserError` if that fails."""
    try:
        _print(text, sys.stdout)
    except OSError as error:
        raise UserError(f"Cannot write to standard output: {error.strerror}.") from None


def _print(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"  # a batch job's locale may have only ASCII
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or the flush at exit fails too
        raise


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def printable(text: str) -> str:
    """Returns the text with its control codes spelled out as escapes, except for tabs and line feeds."""
    return _CONTROL_CODES.sub(lambda code: code[0].encode("unicode_escape").decode(), text)
