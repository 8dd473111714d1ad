"""Keeping the control characters of labels, texts, file names and servers' replies away from the terminal."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

# These are all control characters but the tab and the newline, and the marks that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escaped(text: str) -> str:
    """The escapes are those of JSON, so a line of JSON keeps its meaning."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class OutputFailed(Exception):
    """The standard output cannot be written. Its cause is the system's error."""


class StandardOutput:
    """The stream of a command's results. Only `exact` lets control characters through, for a file or a pipe."""

    def __init__(self, stream: TextIO, exact: bool) -> None:
        self._stream = stream
        self._exact = exact and not stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._failing():
            return self._stream.write(text if self._exact else escaped(text))

    def flush(self) -> None:
        with self._failing():
            self._stream.flush()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python would fail again as it exits, on what is left in the buffer.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            raise OutputFailed(f"Could not write the output: {error.strerror}.") from error


class EscapingHandler(logging.Handler):
    """The first handler of the package's logger, which escapes each message for all the handlers after it."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg = escaped(record.getMessage())
        record.args = None
        # Python prints warnings by itself only where it finds no handler at all, and it has found this one.
        is_alone = logging.getLogger("promptopt").handlers == [self] and not logging.root.handlers
        if is_alone and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)
