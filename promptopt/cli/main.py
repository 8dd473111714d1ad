"""The entry point, its logging and its exit codes.

A command imports what it needs when it runs, so help is instant. It imports torch only once the settings and the data
have been accepted, and holds signals meanwhile, since that import swallows them.
"""

import argparse
import io
import logging
import os
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version

from promptopt.cli import eval as evaluate
from promptopt.cli import export, predict, presets, report, resume, serve, suggest, train, update
from promptopt.errors import RunError, UserError
from promptopt.interrupts import catching_signals

COMMANDS = {
    "train": train,
    "resume": resume,
    "eval": evaluate,
    "predict": predict,
    "serve": serve,
    "suggest": suggest,
    "update": update,
    "export": export,
    "report": report,
    "list": presets,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    parser.set_defaults(started=time.monotonic())
    # Overrides may stand on both sides of a flag, which argparse alone refuses.
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command is None and not rest:
        parser.print_help()
        return 0
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest

    # Whatever the system's own encoding is, it may lack a letter of the user's text.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    log = logging.getLogger("promptopt")
    handler = _Messages()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with catching_signals():
            return int(arguments.command.run(arguments))
    except (UserError, RunError) as error:
        log.error("%s", error)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as interrupt:
        return getattr(interrupt, "exit_code", 130)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        log.removeHandler(handler)


class _Messages(logging.Handler):
    """It prints the log on stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        try:
            tqdm.write(prefix + self.format(record), file=sys.stderr)
        except OSError:
            self.handleError(record)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="promptopt",
        description="Learn a short text prompt for a frozen language model.",
        epilog="Start with `promptopt train`, which learns a prompt on a bundled sample.",
    )
    parser.add_argument("--version", action="version", version=f"promptopt {version('promptopt')}")
    parser.set_defaults(command=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in COMMANDS.items():
        about, formatter = command.__doc__, argparse.RawDescriptionHelpFormatter
        each = commands.add_parser(name, help=about, description=about, formatter_class=formatter)
        each.set_defaults(command=command)
        command.add_arguments(each)
    return parser
