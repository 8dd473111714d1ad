"""The entry point, its logging and its exit codes.

Only the command that is named is imported, so help is instant. It imports torch only once the settings and the data
have been accepted, and holds signals meanwhile, since that import swallows them.
"""

import argparse
import io
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from promptopt.errors import RunError, UserError
from promptopt.interrupts import catching_signals
from promptopt.terminal import OutputFailed, StandardOutput, escaped

COMMANDS = {
    "train": "Learn a prompt.",
    "resume": "Finish a stopped run or sweep, or extend its budget.",
    "eval": "Score prompts on the test split.",
    "predict": "Label, rewrite or answer the rows of a file.",
    "serve": "Answer requests over HTTP, as Text Embeddings Inference does.",
    "suggest": "Pick the rows of a file that are most worth labelling.",
    "update": "Add or correct labels, and refit a run with the same prompt.",
    "export": "Print the best prompts.",
    "report": "Write an HTML page about a run or sweep, or one that compares runs.",
    "list": "Show the tasks, models, learners and other presets.",
}
# These write the user's own rows, which a file or a pipe must get unchanged.
WRITE_ROWS = ("predict", "suggest")


def main(argv: Sequence[str] | None = None) -> int:
    # Whatever the system's own encoding is, it may lack a letter of the user's text.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    log = logging.getLogger("promptopt")
    handler = _Messages()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with _printing(exact=False):
            arguments = _parse(sys.argv[1:] if argv is None else argv)
        if arguments.command is None:
            return 0
        with _printing(exact=arguments.command in WRITE_ROWS), catching_signals():
            return int(arguments.run(arguments))
    except (UserError, RunError, OutputFailed) as error:
        # A reader that closes its pipe, such as `head`, has all that it wants.
        if not (isinstance(error, OutputFailed) and isinstance(error.__cause__, BrokenPipeError)):
            log.error("%s", error)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as interrupt:
        return getattr(interrupt, "exit_code", 130)
    finally:
        log.removeHandler(handler)


@contextmanager
def _printing(exact: bool) -> Iterator[None]:
    # A process may be started with no standard output at all.
    with redirect_stdout(StandardOutput(sys.stdout or io.StringIO(), exact)) as output:
        try:
            yield
        finally:
            output.flush()


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    started = time.monotonic()
    parser = _parser(argv[0] if argv else None)
    parser.set_defaults(started=started)
    # Overrides may stand on both sides of a flag, which argparse alone refuses.
    arguments, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest
    if arguments.command is None:
        parser.print_help()
    return arguments


class _Parser(argparse.ArgumentParser):
    """A parser whose errors, which quote the arguments, hold no control characters."""

    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))


class _Messages(logging.Handler):
    """It prints the log on stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        try:
            tqdm.write(prefix + escaped(self.format(record)), file=sys.stderr)
        except OSError:
            self.handleError(record)


def _parser(named: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="promptopt",
        description="Learn a short text prompt for a frozen language model.",
        epilog="Start with `promptopt train`, which learns a prompt on a bundled sample.",
    )
    parser.add_argument("--version", action="version", version=f"promptopt {version('promptopt')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name, about in COMMANDS.items():
        each = commands.add_parser(
            name, help=about, description=about, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name == named:
            command = import_module(f"promptopt.cli.{name}")
            command.add_arguments(each)
            each.set_defaults(run=command.run)
    return parser
