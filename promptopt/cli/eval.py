"""Score prompts on the test split."""

import json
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
    from promptopt.runs.formatting import aligned, quoted, score_name, score_text
    from promptopt.runs.summary import judge_lines

    words = arguments.overrides
    path = Path(words.pop(0)) if words and ("=" not in words[0] or Path(words[0]).exists()) else None
    given, prompts = (
        overrides_of(arguments),
        _lines(arguments.prompt_file) if arguments.prompt_file else arguments.prompt,
    )
    if path is None and arguments.top:
        raise UserError("--top needs a run: promptopt eval RUN --top K")
    if path is None:
        compose(given)

    with holding():
        from promptopt.workflows.evaluating import evaluate_prompts, evaluate_run

    files, top, rows = (arguments.outputs, arguments.save), arguments.top or 1, []
    for each in evaluate_run(path, given, prompts, top, *files) if path else evaluate_prompts(given, prompts, *files):
        scores, examples = each.metrics.scores, each.metrics.examples
        if arguments.json:
            line = {"prompt": each.prompt, "split": each.split, "examples": examples, "metrics": scores}
            optional = {key: value for key, value in (("judges", each.judges), ("reading", each.reading)) if value}
            print(json.dumps({**line, **optional}, ensure_ascii=False), flush=True)
        name = quoted(each.prompt) if each.prompt is not None else str(arguments.outputs or "(one for each input)")
        rows.append(
            [name, each.split, str(examples), *(score_text(*item) for item in scores.items()), each.reading or ""]
        )
    if not arguments.json:
        print(
            aligned(
                [["prompt", "split", "examples", *map(score_name, scores), "read with" * bool(each.reading)], *rows],
                left=(0, 1, 3 + len(scores)),
            )
        )
        print("".join(f"\n{line}" for line in judge_lines(each.judges)), end="\n" * bool(each.judges))
    return 0


def _lines(file: Path) -> list[str]:
    try:
        content = file.read_bytes()
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Could not read {file} as UTF-8 or UTF-16 text: {error}") from error
    if not text:
        raise UserError(f"{file} is empty. It should hold one prompt a line.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
