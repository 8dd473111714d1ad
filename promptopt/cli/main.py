"""The entry point, its output and its exit codes.

Only the command that is named is imported, so help is instant. It imports torch only once the settings and the data
have been accepted, and holds signals meanwhile, since that import swallows them.
"""

import argparse
import atexit
import gc
import io
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any, NoReturn, TextIO

from promptopt import __version__
from promptopt.errors import RunError, UserError, escaped
from promptopt.interrupts import catching_signals

COMMANDS = {
    "train": "Learn a prompt, a classifier or a request for a chat model.",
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
# A command's file has `add_arguments` and `run`. These are in train.py, as `add_NAME_arguments` and `run_NAME`.
BESIDE_TRAIN = ("resume", "update", "list")
# These write the user's own rows, which a file or a pipe must get unchanged.
WRITE_ROWS = ("predict", "suggest")

# Python would spend seconds at exit on collecting the objects of torch and transformers.
atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    # torch and transformers make millions of objects as they are imported, which each collection would go through.
    gc.set_threshold(100_000)
    # Whatever the system's own encoding is, it may lack a letter of the user's text.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # A process may be started with no standard output at all.
    output: Any = _StandardOutput(sys.stdout or io.StringIO(), exact=bool(argv) and argv[0] in WRITE_ROWS)
    log = logging.getLogger("promptopt")
    handler = _Messages()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        try:
            with redirect_stdout(output), catching_signals():
                return _run(argv)
        finally:
            output.flush()
    except (UserError, RunError, _OutputFailed) as error:
        # A reader that closes its pipe, such as `head`, has all that it wants.
        if not (isinstance(error, _OutputFailed) and isinstance(error.__cause__, BrokenPipeError)):
            log.error("%s", error)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as interrupt:
        return getattr(interrupt, "exit_code", 130)
    finally:
        log.removeHandler(handler)


def _run(argv: Sequence[str]) -> int:
    parser = _Parser(
        prog="promptopt",
        description="Improve the text that you send to a frozen language model.",
        epilog="Start with `promptopt train task=messages_chat`, which improves a chat request on a bundled sample.",
    )
    parser.set_defaults(started=time.monotonic(), run=lambda arguments: parser.print_help())
    parser.add_argument("--version", action="version", version=f"promptopt {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name, about in COMMANDS.items():
        each = commands.add_parser(name, help=about, description=about)
        each.formatter_class = argparse.RawDescriptionHelpFormatter
        if name in argv[:1]:
            own = f"_{name}" if name in BESIDE_TRAIN else ""
            file = import_module(f"promptopt.cli.{'train' if own else name}")
            getattr(file, f"add{own}_arguments")(each)
            each.set_defaults(run=getattr(file, f"run{own}"))
    # Overrides may stand on both sides of a flag, which argparse alone refuses.
    arguments, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest
    return arguments.run(arguments) or 0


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


class _OutputFailed(Exception):
    """The standard output cannot be written. Its cause is the system's error."""


class _StandardOutput:
    """The stream of a command's results. Only `exact` lets control characters through, for a file or a pipe."""

    def __init__(self, stream: TextIO, exact: bool) -> None:
        self._stream = stream
        self._exact = exact and not stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> Any:
        return self._attempt(self._stream.write, text if self._exact else escaped(text))

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, method: Callable[..., Any], *arguments: str) -> Any:
        try:
            return method(*arguments)
        except OSError as error:
            # Python would fail again as it exits, on what is left in the buffer.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            raise _OutputFailed(f"Could not write the output: {error.strerror}.") from error
