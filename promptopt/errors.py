"""The failures that promptopt explains, rather than showing a traceback."""

from promptopt.terminal import escaped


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
