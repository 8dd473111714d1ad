"""Finish a stopped run or sweep, or extend its budget."""

from argparse import ArgumentParser, Namespace

from promptopt.cli.arguments import add_folder, add_overrides, overrides_of
from promptopt.interrupts import holding


def add_arguments(parser: ArgumentParser) -> None:
    add_folder(parser)
    add_overrides(parser, "such as budget.queries=24000 or device=cpu")


def run(arguments: Namespace) -> int:
    from promptopt import report, sweeps
    from promptopt.runs.folder import RunFolder
    from promptopt.runs.sweep import is_sweep

    if is_sweep(arguments.path):
        return sweeps.run_and_show_sweep(arguments.path, overrides_of(arguments))
    folder = RunFolder(arguments.path)
    folder.manifest()

    with holding():
        from promptopt.workflows.starting import resume

    with report.showing_best_so_far():
        resume(folder, overrides_of(arguments), started=arguments.started)
    report.show_run(folder)
    return 0
