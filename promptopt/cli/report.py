"""Write an HTML page about a run or sweep."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from promptopt.cli.arguments import add_folder


def add_arguments(parser: ArgumentParser) -> None:
    add_folder(parser)
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: report.html in that folder")


def run(arguments: Namespace) -> int:
    from promptopt.workflows.reporting import write_report

    print(write_report(arguments.path, arguments.output))
    return 0
