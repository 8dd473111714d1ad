"""The command line: its grammar, its logging and its exit codes. It imports nothing heavy, so help is instant."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from promptopt.errors import RunError, UserError

TRAIN_HELP = """examples:
  promptopt train                                      the bundled sample
  promptopt train task=classify data.train=reviews.csv
  promptopt train task=style data.train=texts.csv task.target=formal
  promptopt train task=generate data.train=questions.csv
  promptopt train task=custom task.reward=file.py:function
  promptopt train task_lm=endpoint task_lm.url=URL task_lm.name=MODEL
  promptopt train task=sst2 task_lm=roberta-large budget.minutes=30
  promptopt train -m task=sst2,trec seed=0,1           a sweep of four runs

common keys (docs/configuration.md has them all, and `promptopt list` the presets):
  task=, task_lm=, learner=, experiment=, workers=     presets
  data.train, data.dev, data.test, data.dir, data.hub  where the data is
  data.text, data.label                                its columns
  task.template, task.words, task.manual               '{text} {prompt} {mask} .', [bad,good], 'It was'
  task_lm.name                                         any hub id or folder
  budget.queries, .minutes, .steps, .patience          the first one reached ends the run
  prompt.length, seed, device, run.dir"""

EVAL_HELP = """examples:
  promptopt eval RUN --top 3
  promptopt eval RUN data.test=new.csv
  promptopt eval RUN task_lm=roberta-large
  promptopt eval task=sst2 data.dir=DIR --prompt 'It was' --json"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # Overrides may stand on both sides of a flag, which argparse alone refuses.
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command is None and not rest:
        parser.print_help()
        return 0
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest

    log = logging.getLogger("promptopt")
    handler = _Messages()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        from promptopt.cli import commands
        from promptopt.interrupts import catching_signals

        with catching_signals():
            return int(getattr(commands, arguments.command)(arguments))
    except (UserError, RunError) as error:
        log.error("%s", error)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as interrupt:
        return getattr(interrupt, "exit_code", 130)
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        log.removeHandler(handler)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        try:
            tqdm.write(prefix + self.format(record), file=sys.stderr)
        except OSError:
            self.handleError(record)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="promptopt",
        description="Learn a short text prompt for a frozen language model.",
        epilog="Start with `promptopt train`, which learns a prompt on a bundled sample.",
    )
    parser.add_argument("--version", action="version", version=f"promptopt {version('promptopt')}")
    parser.set_defaults(command=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, function: str, about: str, epilog: str | None = None) -> argparse.ArgumentParser:
        formatter = argparse.RawDescriptionHelpFormatter
        each = commands.add_parser(name, help=about, description=about, epilog=epilog, formatter_class=formatter)
        each.set_defaults(command=function)
        return each

    def overrides(each: argparse.ArgumentParser, about: str, metavar: str = "KEY=VALUE") -> None:
        each.add_argument("overrides", nargs="*", default=[], metavar=metavar, help=about)

    train = command("train", "train", "learn a prompt", TRAIN_HELP)
    overrides(train, "settings, as Hydra overrides")
    train.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    train.add_argument("--config", type=Path, metavar="FILE", help="your own YAML file of settings")

    resume = command("resume", "resume", "finish a stopped run or sweep, or extend its budget")
    resume.add_argument("path", type=Path, metavar="RUN_OR_SWEEP", help="its folder")
    overrides(resume, "such as budget.queries=24000 or device=cpu")

    evaluate = command("eval", "evaluate", "score prompts on the test split", EVAL_HELP)
    overrides(evaluate, "a run's folder, if any, then KEY=VALUE settings", "RUN_OR_SETTING")
    which = evaluate.add_mutually_exclusive_group()
    which.add_argument("--top", type=_count, metavar="K", help="the run's K best prompts")
    which.add_argument("--prompt", action="append", metavar="TEXT", help="this prompt; may be repeated")
    which.add_argument("--prompt-file", type=Path, metavar="FILE", help="one prompt a line")
    which.add_argument("--outputs", type=Path, metavar="FILE", help="score ready-made outputs, one a line")
    evaluate.add_argument("--save", type=Path, metavar="FILE", help="where generated outputs go, as JSON Lines")
    evaluate.add_argument("--config", type=Path, metavar="FILE", help="your own YAML file of settings")
    evaluate.add_argument("--json", action="store_true", help="print one JSON line a prompt")

    predict = command("predict", "predict", "label, rewrite or answer the rows of a file")
    predict.add_argument("path", type=Path, metavar="RUN", help="a run's folder or an exported JSON file")
    predict.add_argument("file", metavar="FILE", help="a table or lines of text; - reads standard input")
    overrides(predict, "data.text, data.header, data.encoding, device or task_lm.url")
    predict.add_argument("--format", choices=["csv", "jsonl"], help="default: jsonl for JSON input, else csv")

    export = command("export", "export", "print the best prompts")
    export.add_argument("path", type=Path, metavar="RUN_OR_SWEEP", help="its folder")
    export.add_argument("--top", type=_count, default=1, metavar="K", help="the K best, one a line (up to 20)")
    forms = ["text", "template", "json"]
    export.add_argument("--format", choices=forms, default="text", help="json has all that is needed to use it")

    report = command("report", "report", "write an HTML page about a run or sweep")
    report.add_argument("path", type=Path, metavar="RUN_OR_SWEEP", help="its folder")
    report.add_argument("--output", type=Path, metavar="FILE", help="default: report.html in that folder")

    command("list", "list_presets", "show the tasks, models, learners and other presets")
    return parser
