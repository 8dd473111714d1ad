"""Pick the rows of a file that are most worth labelling."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from promptopt.cli.arguments import add_overrides, count, overrides_of
from promptopt.interrupts import holding


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  promptopt suggest RUN texts.csv --count 40 > next.csv"
    parser.add_argument("path", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument("file", metavar="FILE", help="a table or lines of text; - reads standard input")
    add_overrides(parser, "data.text, data.header, data.encoding, data.separator, device or task_lm.url")
    parser.add_argument("--count", type=count, default=32, metavar="N", help="the rows to write as CSV (default: 32)")


def run(arguments: Namespace) -> int:
    with holding():
        from promptopt.workflows.suggesting import suggest

    suggest(arguments.path, arguments.file, arguments.count, overrides_of(arguments), sys.stdout)
    return 0
