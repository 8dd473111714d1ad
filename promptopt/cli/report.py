"""Write an HTML page about a run or sweep, or one that compares runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from promptopt.cli import add_folder


def add_arguments(parser: ArgumentParser) -> None:
    add_folder(parser)
    parser.add_argument("others", type=Path, nargs="*", metavar="RUN", help="runs to compare with the first")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: report.html or comparison.html in the first folder"
    )


def run(arguments: Namespace) -> int:
    from promptopt.report import write_report

    print(write_report(arguments.path, arguments.output, arguments.others))
    return 0
