"""Score prompts on the test split."""

import json
import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from promptopt.cli.arguments import add_config, add_overrides, count, overrides_of
from promptopt.errors import UserError
from promptopt.interrupts import holding

EPILOG = """examples:
  promptopt eval RUN --top 3
  promptopt eval RUN data.test=new.csv
  promptopt eval RUN task_lm=roberta-large
  promptopt eval task=sst2 data.dir=DIR --prompt 'It was' --json"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = EPILOG
    add_overrides(parser, "a run's folder, if any, then KEY=VALUE settings", "RUN_OR_SETTING")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--top", type=count, metavar="K", help="the run's K best prompts")
    which.add_argument("--prompt", action="append", metavar="TEXT", help="this prompt; may be repeated")
    which.add_argument("--prompt-file", type=Path, metavar="FILE", help="one prompt a line")
    which.add_argument("--outputs", type=Path, metavar="FILE", help="score ready-made outputs, one a line")
    parser.add_argument("--save", type=Path, metavar="FILE", help="where generated outputs go, as JSON Lines")
    add_config(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON line a prompt")


def run(arguments: Namespace) -> int:
    from promptopt.config.compose import compose
    from promptopt.report.tables import ScoreRow, eval_table, judge_lines, transfer_rows
    from promptopt.runs.folder import RunFolder
    from promptopt.runs.formatting import quoted

    words = arguments.overrides
    path = Path(words.pop(0)) if words and ("=" not in words[0] or Path(words[0]).exists()) else None
    given = overrides_of(arguments)
    prompts = (
        _prompts_in(arguments.prompt_file, given.get("data.encoding")) if arguments.prompt_file else arguments.prompt
    )
    if path is None and arguments.top:
        raise UserError("--top needs a run: promptopt eval RUN --top K")
    if path is None:
        compose(given)

    with holding():
        from promptopt.runs.intervals import score_interval
        from promptopt.workflows.evaluating import evaluate_prompts, evaluate_run
    files = (arguments.outputs, arguments.save)
    lines = []
    if path:
        # Programs count on the lines of `--json`, so only the table has the manual prompt.
        scored = evaluate_run(path, given, prompts, arguments.top or 1, *files, with_manual=not arguments.json)
    else:
        scored = evaluate_prompts(given, prompts, *files)
    for each, task_lm, refitted in scored:
        rows = each.row_scores
        spread = score_interval(rows, each.metrics.headline) if rows is not None and len(rows) > 2 else None
        if arguments.json:
            line: dict[str, object] = {"prompt": each.prompt, "split": each.split, "examples": each.metrics.examples}
            optional = {"judges": each.judges, "reading": each.reading, "interval": spread and spread.model_dump()}
            line |= {"metrics": each.metrics.scores, "refitted": refitted} | {k: v for k, v in optional.items() if v}
            print(json.dumps(line, ensure_ascii=False), flush=True)
        name = quoted(each.prompt) if each.prompt is not None else str(arguments.outputs or "(one for each input)")
        lines.append(ScoreRow(name, each.split, each.metrics, spread, each.reading or "", task_lm, refitted))
    if arguments.json:
        return 0
    if path and (result := RunFolder(path).finished_result()):
        trained = RunFolder(path).manifest().settings.task_lm.name
        if trained != task_lm and not any(key.startswith("data.") or key == "task" for key in given):
            lines = transfer_rows(result, trained, each.split) + lines
    print("\n\n".join(filter(None, [eval_table(lines), "\n".join(judge_lines(each.judges))])))
    return 0


def _prompts_in(file: Path, encoding: str | None) -> list[str]:
    from promptopt.data.files import read_lines
    from promptopt.data.table import ReadOptions

    options = ReadOptions(encoding=encoding)
    if not (prompts := read_lines(file, options)):
        raise UserError(f"{file} is empty. It should hold one prompt a line.")
    for warning in options.remarks.warnings:
        logging.getLogger(__name__).warning(warning)
    return prompts
