"""The failures that promptopt explains, and the escaping that keeps users' control characters out of its messages."""

import logging
import re
from importlib.util import find_spec

# These are all control characters but the tab and the newline, and the marks that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escaped(text: str) -> str:
    """The escapes are those of JSON, so a line of JSON keeps its meaning."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class UserError(ValueError):
    """A mistake in the config, the data or the command. The message names the cause and the fix."""

    def __str__(self) -> str:
        return escaped(super().__str__())


class DamagedFile(UserError):
    """A file that promptopt wrote can no longer be parsed."""


class RunError(RuntimeError):
    """A failure that is not the user's mistake, such as a full disk or a NaN score."""

    def __str__(self) -> str:
        return escaped(super().__str__())


class ServerDown(RunError):
    """An endpoint has failed more often than `task_lm.retries` allows."""


class SeveralLabels(UserError):
    """A row has several labels, where the task takes one."""


class EscapingHandler(logging.Handler):
    """The first handler of the package's logger, which escapes each message for all the handlers after it."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg = escaped(record.getMessage())
        record.args = None
        # Python prints warnings by itself only where it finds no handler at all, and it has found this one.
        is_alone = logging.getLogger("promptopt").handlers == [self] and not logging.root.handlers
        if is_alone and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)


def require(package: str, setting: str, extra: str | None = None) -> None:
    """Refuse a setting whose package is missing. Its extra has the same name by default. Nothing is imported."""
    spec = find_spec(package)
    # A folder of logs with the package's name is found too, as a package with no origin.
    if spec is None or spec.origin is None:
        command = f'pip install ".[{extra or package}]"'
        raise UserError(f"{setting} needs the {package} package. In the checkout, run: {command}")
