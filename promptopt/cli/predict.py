"""Label, rewrite or answer the rows of a file."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from promptopt.cli.arguments import add_asking, add_overrides, overrides_of


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="RUN", help="a run's folder or an exported JSON file")
    parser.add_argument("file", metavar="FILE", help="a table or lines of text; - reads standard input")
    add_overrides(parser, "data.text, data.header, data.encoding, data.separator, device or task_lm.url")
    parser.add_argument("--format", choices=["csv", "jsonl"], help="default: jsonl for JSON input, else csv")
    add_asking(parser)
    parser.add_argument("--explain", action="store_true", help="add the three nearest labelled examples")


def run(arguments: Namespace) -> int:
    from promptopt.workflows.asking import Asking
    from promptopt.workflows.predicting import predict

    asking = Asking(arguments.min_confidence, arguments.in_scope, arguments.explain)
    predict(arguments.path, arguments.file, overrides_of(arguments), asking, arguments.format, sys.stdout)
    return 0
