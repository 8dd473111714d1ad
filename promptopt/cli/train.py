"""The commands that make a run: `train`, `resume` and `update`. `list` shows the presets that they take."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from promptopt.cli import add_config, add_folder, add_overrides, overrides_of
from promptopt.config import documented_keys, presets
from promptopt.errors import UserError
from promptopt.interrupts import holding

EXAMPLES = """examples:
  promptopt train                                      the bundled sample
  promptopt train data.train=reviews.csv
  promptopt train task=style data.train=texts.csv task.target=formal
  promptopt train task=generate data.train=questions.csv
  promptopt train task=custom task.reward=file.py:function
  promptopt train task_lm=endpoint task_lm.url=URL task_lm.name=MODEL
  promptopt train task=sst2 task_lm=roberta-large budget.minutes=30
  promptopt train -m task=sst2,trec seed=0,1           a sweep of four runs

task=, task_lm=, learner= and experiment= pick presets, which `promptopt list` shows.
docs/reference/settings.md has every setting, and those of PPO, style transfer and endpoints under their presets."""


def add_arguments(parser: ArgumentParser) -> None:
    main_keys = [each for each in documented_keys() if each.listing == "main"]
    lines = [f"  {each.key:19}{each.meaning.split('. ')[0].rstrip('.')}" for each in main_keys]
    parser.epilog = "\n".join(["main settings:", *lines, "", EXAMPLES])
    add_overrides(parser, "settings, as Hydra overrides")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    add_config(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the plan and an estimate of its cost, and stop")


def run(arguments: Namespace) -> int:
    from promptopt.config.recipes import Mismatch

    try:
        return _train(arguments)
    except Mismatch as error:
        typed = {each.partition("=")[0].lstrip("+"): each for each in arguments.overrides}
        # The fix is no whole command if a --config file holds a key that must go, or if a sweep varies the key.
        if not error.fix or any("," in typed[key] if key in typed else x is None for key, x in error.fix.items()):
            raise
        words = [each for key, each in typed.items() if key not in error.fix]
        words += [f"{key}={value}" for key, value in error.fix.items() if value is not None]
        words += [f"--config={path}" for path in arguments.config]
        words += ["-m"] * arguments.multirun + ["--dry-run"] * arguments.dry_run
        raise UserError(f"{error} The command is then:\n  promptopt train {shlex.join(words)}") from error


def _train(arguments: Namespace) -> int:
    from promptopt import report, sweeps
    from promptopt.config.compose import compose
    from promptopt.runs.folder import check_unused
    from promptopt.workflows.splits import read_new_run

    overrides = overrides_of(arguments)
    if arguments.dry_run:
        return _dry_run(overrides, arguments.multirun)
    if arguments.multirun:
        return sweeps.start_sweep(overrides)
    settings = compose(overrides)
    if settings.run.dir:
        check_unused(Path(settings.run.dir).expanduser())
    settings, loaded = read_new_run(settings, overrides)
    with holding():
        from promptopt.workflows.starting import start
    with report.showing_best_so_far():
        report.show_run(start(settings, loaded, started=arguments.started))
    return 0


def _dry_run(given: dict[str, str], is_sweep: bool) -> int:
    """It loads no weights, writes nothing and sends no request."""
    from promptopt.config.compose import compose
    from promptopt.sweeps import overrides_of_job, plan_sweep
    from promptopt.workflows.splits import read_new_run

    runs = {"": given}
    if is_sweep:
        _, sweep = plan_sweep(given)
        runs = {f"\nJob {job.name}\n": overrides_of_job(sweep, job) for job in sweep.jobs}
    for title, overrides in runs.items():
        settings, loaded = read_new_run(compose(overrides, is_sweep), overrides)
        with holding():
            from promptopt.workflows.plan import describe
            from promptopt.workflows.starting import new_task
        print(title + describe(new_task(settings, loaded.splits)))
    return 0


def add_resume_arguments(parser: ArgumentParser) -> None:
    add_folder(parser)
    add_overrides(parser, "such as budget.queries=24000 or device=cpu")


def run_resume(arguments: Namespace) -> int:
    from promptopt import report, sweeps
    from promptopt.runs.folder import RunFolder, is_sweep

    if is_sweep(arguments.path):
        return sweeps.resume_sweep(arguments.path, overrides_of(arguments))
    folder = RunFolder(arguments.path)
    folder.manifest()
    with holding():
        from promptopt.workflows.starting import resume
    with report.showing_best_so_far():
        resume(folder, overrides_of(arguments), started=arguments.started)
    report.show_run(folder)
    return 0


def add_update_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "example:\n  promptopt update RUN next.csv run.dir=NEW_RUN"
    parser.add_argument("path", type=Path, metavar="RUN", help="a run's folder, which stays as it is")
    parser.add_argument("file", metavar="FILE", help="texts with their labels")
    add_overrides(parser, "run.dir for the new run, task.labels to add a class, data.label and the like, or device")


def run_update(arguments: Namespace) -> None:
    from promptopt import report
    from promptopt.runs.folder import RunFolder
    from promptopt.workflows.updating import planned_update

    parent = RunFolder(arguments.path)
    settings, loaded = planned_update(parent, arguments.file, overrides_of(arguments))
    with holding():
        from promptopt.workflows.starting import start
    with report.showing_best_so_far():
        report.show_run(start(settings, loaded, started=arguments.started, parent=parent))


def add_list_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run_list(arguments: Namespace) -> None:
    from promptopt.config.overrides import GROUPS
    from promptopt.runs.formatting import aligned

    tables = [[[f"{group}={name}", about] for name, about in presets(group).items()] for group in GROUPS]
    print("\n\n".join(aligned(rows, left=(0, 1)) for rows in tables))
