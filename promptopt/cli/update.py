"""Add or correct labels, and refit a run with the same prompt."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from promptopt.cli.arguments import add_overrides, overrides_of
from promptopt.interrupts import holding


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  promptopt update RUN next.csv run.dir=NEW_RUN"
    parser.add_argument("path", type=Path, metavar="RUN", help="a run's folder, which stays as it is")
    parser.add_argument("file", metavar="FILE", help="texts with their labels")
    add_overrides(parser, "run.dir for the new run, task.labels to add a class, data.label and the like, or device")


def run(arguments: Namespace) -> int:
    from promptopt import report
    from promptopt.runs.folder import RunFolder
    from promptopt.workflows.updating import planned_update

    parent = RunFolder(arguments.path)
    settings, loaded = planned_update(parent, arguments.file, overrides_of(arguments))
    with holding():
        from promptopt.workflows.starting import start
    with report.showing_best_so_far():
        report.show_run(start(settings, loaded, started=arguments.started, parent=parent))
    return 0
