"""What each command does. Torch is imported only once the settings and the data have been accepted."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from promptopt.config import overrides
from promptopt.config.compose import compose
from promptopt.config.overrides import Overrides
from promptopt.config.presets import presets
from promptopt.errors import UserError
from promptopt.runs.folder import RunFolder, RunInterrupted, check_unused
from promptopt.runs.formatting import aligned, quoted, score_name, score_text
from promptopt.runs.summary import judge_lines, run_summary
from promptopt.runs.sweep import is_sweep, sweep_table
from promptopt.sweeps.running import plan_sweep, run_sweep
from promptopt.sweeps.tuning import best_trial
from promptopt.workflows.exports import export_lines
from promptopt.workflows.predicting import predict as predict_file
from promptopt.workflows.splits import read_splits


def train(arguments: Namespace) -> int:
    given = _overrides(arguments)
    if arguments.multirun:
        return _sweep(plan_sweep(given), {})
    settings = compose(given)
    if settings.run.dir:
        check_unused(Path(settings.run.dir).expanduser())
    loaded = read_splits(settings)

    from promptopt.workflows import training

    with _showing_best_so_far():
        _show(training.start(settings, loaded))
    return 0


def resume(arguments: Namespace) -> int:
    if is_sweep(arguments.path):
        return _sweep(arguments.path, _overrides(arguments))
    folder = RunFolder(arguments.path)
    folder.manifest()

    from promptopt.workflows import training

    with _showing_best_so_far():
        training.resume(folder, _overrides(arguments))
    _show(folder)
    return 0


def evaluate(arguments: Namespace) -> int:
    words = arguments.overrides
    run = Path(words.pop(0)) if words and ("=" not in words[0] or Path(words[0]).exists()) else None
    given, prompts = _overrides(arguments), _prompts(arguments)
    if run is None and arguments.top:
        raise UserError("--top needs a run: promptopt eval RUN --top K")
    if run is None:
        compose(given)

    from promptopt.workflows.evaluating import evaluate_prompts, evaluate_run

    files = (arguments.outputs, arguments.save)
    found = (
        evaluate_run(run, given, prompts, arguments.top or 1, *files)
        if run
        else evaluate_prompts(given, prompts, *files)
    )
    rows = []
    for each in found:
        scores, examples = each.metrics.scores, each.metrics.examples
        if arguments.json:
            line = {"prompt": each.prompt, "split": each.split, "examples": examples, "metrics": scores}
            print(json.dumps(line | ({"judges": each.judges} if each.judges else {}), ensure_ascii=False), flush=True)
        name = quoted(each.prompt) if each.prompt is not None else str(arguments.outputs or "(one for each input)")
        rows.append([name, each.split, str(examples), *(score_text(*item) for item in scores.items())])
    if not arguments.json:
        print(aligned([["prompt", "split", "examples", *map(score_name, scores)], *rows], left=(0, 1)))
        print("".join(f"\n{line}" for line in judge_lines(each.judges or {})), end="\n" * bool(each.judges))
    return 0


def predict(arguments: Namespace) -> int:
    predict_file(arguments.path, arguments.file, _overrides(arguments), arguments.format, sys.stdout)
    return 0


def export(arguments: Namespace) -> int:
    for line in export_lines(arguments.path, arguments.top, arguments.format):
        print(line)
    return 0


def report(arguments: Namespace) -> int:
    from promptopt.runs.report import write_report

    print(write_report(arguments.path, arguments.output))
    return 0


def list_presets(arguments: Namespace) -> int:
    tables = [[[f"{group}={name}", about] for name, about in presets(group).items()] for group in overrides.GROUPS]
    print("\n\n".join(aligned(rows, left=(0, 1)) for rows in tables))
    return 0


def _overrides(arguments: Namespace) -> Overrides:
    file = getattr(arguments, "config", None)
    return (overrides.from_file(file) if file else {}) | overrides.from_arguments(arguments.overrides)


def _prompts(arguments: Namespace) -> list[str] | None:
    if arguments.prompt_file is None:
        return list(arguments.prompt) if arguments.prompt else None
    try:
        content = arguments.prompt_file.read_bytes()
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Could not read {arguments.prompt_file} as UTF-8 or UTF-16 text: {error}") from error
    if not text:
        raise UserError(f"{arguments.prompt_file} is empty. It should hold one prompt a line.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")


def _sweep(path: Path, changes: Overrides) -> int:
    try:
        succeeded = run_sweep(path, changes)
    except KeyboardInterrupt:
        _show_sweep(path, f"To finish the sweep: promptopt resume {path}")
        raise
    _show_sweep(path, f"Saved in {path}")
    return 0 if succeeded else 1


def _show_sweep(path: Path, last_line: str) -> None:
    print("\n\n".join(filter(None, [sweep_table(path), best_trial(path), last_line])))


def _show(folder: RunFolder) -> None:
    print(f"{run_summary(folder.result())}\nSaved in {folder.path}")


@contextmanager
def _showing_best_so_far() -> Iterator[None]:
    try:
        yield
    except RunInterrupted as interrupt:
        _show(interrupt.folder)
        raise
