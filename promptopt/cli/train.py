"""Learn a prompt."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from promptopt.cli.arguments import add_config, add_overrides, overrides_of
from promptopt.config import documented_keys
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
        return _dry_run(arguments) if arguments.dry_run else _train(arguments)
    except Mismatch as error:
        typed = {each.partition("=")[0].lstrip("+"): each for each in arguments.overrides}
        # The fix is no whole command if a --config file holds a key that must go, or if a sweep varies the key.
        if any("," in typed[key] if key in typed else value is None for key, value in error.fix.items()):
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
    if arguments.multirun:
        return sweeps.run_and_show_sweep(sweeps.plan_sweep(overrides), {})
    settings = compose(overrides)
    if settings.run.dir:
        check_unused(Path(settings.run.dir).expanduser())
    settings, loaded = read_new_run(settings, overrides)

    with holding():
        from promptopt.workflows.starting import start

    with report.showing_best_so_far():
        report.show_run(start(settings, loaded, started=arguments.started))
    return 0


def _dry_run(arguments: Namespace) -> int:
    """It loads no weights, writes nothing and sends no request."""
    from promptopt.config.compose import compose
    from promptopt.sweeps import planned_jobs
    from promptopt.workflows.splits import read_new_run

    given = overrides_of(arguments)
    for title, overrides in planned_jobs(given) if arguments.multirun else [("", given)]:
        settings = compose(overrides, in_sweep=arguments.multirun)
        settings, loaded = read_new_run(settings, overrides)
        with holding():
            from promptopt.workflows.checks import describe
            from promptopt.workflows.starting import new_task
        if title:
            print(f"\nJob {title}")
        print(describe(new_task(settings, loaded.splits)))
    return 0
