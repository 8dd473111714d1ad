"""Score prompts on the test split."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from promptopt.cli.arguments import add_config, add_overrides, count, overrides_of
from promptopt.config.compose import amend, compose
from promptopt.config.overrides import DATA_SOURCES, Overrides, render
from promptopt.data.examples import Example, Remarks, Splits, fingerprint
from promptopt.data.files import read_lines
from promptopt.data.sameness import unseen
from promptopt.data.splitting import unseen_test
from promptopt.data.table import ReadOptions
from promptopt.errors import UserError
from promptopt.interrupts import holding
from promptopt.predictor import Evaluation
from promptopt.progress import RowProgress
from promptopt.report.tables import ScoreRow, eval_table, judge_lines, transfer_rows
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder, fresh_path
from promptopt.runs.formatting import quoted
from promptopt.runs.intervals import score_interval
from promptopt.runs.loading import top_exports
from promptopt.runs.migrate import FORMAT
from promptopt.runs.records import Manifest
from promptopt.runs.storage import private, read_record, writing
from promptopt.settings import DataSettings, Settings, TaskSettings
from promptopt.workflows.splits import read_splits, stored_splits, template_slots

if TYPE_CHECKING:
    from promptopt.tasks.evaluating import EvalRequest

log = logging.getLogger(__name__)

# A change in one of these keys of the task calls for its data to be read again.
DATA_KEYS = {"name", "labels", "target", "source"}
EPILOG = """examples:
  promptopt eval RUN --top 3
  promptopt eval RUN data.test=new.csv
  promptopt eval RUN task_lm=roberta-large
  promptopt eval task=sst2 data.dir=DIR --prompt 'It was' --json"""


class Scored(NamedTuple):
    """This is one line of `eval`."""

    evaluation: Evaluation
    task_lm: str
    refitted: bool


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
    words = arguments.overrides
    path = Path(words.pop(0)) if words and ("=" not in words[0] or Path(words[0]).exists()) else None
    given = overrides_of(arguments)
    prompts = (
        _prompts_in(arguments.prompt_file, given.get("data.encoding")) if arguments.prompt_file else arguments.prompt
    )
    if path is None and arguments.top:
        raise UserError("--top needs a run: promptopt eval RUN --top K")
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
    options = ReadOptions(DataSettings(encoding=encoding))
    if not (prompts := read_lines(file, options)):
        raise UserError(f"{file} is empty. It should hold one prompt a line.")
    for warning in options.remarks.warnings:
        log.warning(warning)
    return prompts


def evaluate_prompts(
    overrides: Overrides, prompts: Sequence[str] | None, outputs: Path | None = None, save: Path | None = None
) -> Iterator[Scored]:
    """Without prompts or outputs, the empty and manual prompts are scored."""
    settings = compose(overrides)
    # Without a run or messages, a chat model's prompt is an instruction.
    if settings.prompt.style == "chat" and not (settings.task.messages or "prompt.style" in overrides):
        settings = compose(overrides | {"prompt.style": "instruction"})
    save = _where_to_save(settings.task, outputs, save, fresh_path("eval").with_suffix(".jsonl"))
    splits = read_splits(settings, test_is_enough=True).splits
    prompts = prompts or ([""] if settings.task.manual is None else ["", settings.task.manual])
    with holding():
        from promptopt.tasks.evaluating import EvalRequest
        from promptopt.workflows.starting import probed

    return _evaluate(EvalRequest(settings if outputs else probed(settings), splits, prompts, outputs), save)


def evaluate_run(
    path: Path,
    overrides: Overrides,
    prompts: Sequence[str] | None,
    top: int,
    outputs: Path | None = None,
    save: Path | None = None,
    with_manual: bool = False,
) -> Iterator[Scored]:
    if "experiment" in overrides:
        raise UserError("experiment= is a recipe for training. To score a run on another model, set task_lm=.")
    folder = RunFolder(path)
    exports = top_exports(folder, top)
    manifest = folder.manifest()
    with holding():
        from promptopt.heads.pseudo_labels import PseudoLabels, priors_in_use
        from promptopt.tasks.evaluating import EvalRequest
        from promptopt.workflows.starting import pinned, probed

    trained = pinned(manifest.settings, manifest.revisions)
    if trained.search.layouts:
        trained = amend(trained, {"task.template": render(exports[0].source_template)})
        if "task.template" not in overrides:
            log.info("The search chose the layout %r. Set task.template for another.", exports[0].source_template)
    trained = trained.model_copy(update={"data": trained.data.model_copy(update={"teacher": None})})
    settings = amend(trained, _resets(overrides, trained) | overrides)
    save = _where_to_save(settings.task, outputs, save, path / f"{fresh_path('eval').name}.jsonl")
    if settings.task.kind != trained.task.kind:
        raise UserError(
            f"{path} is a run of task={trained.task.name}. For another kind, leave it out and give --prompt."
        )
    changed = {key for key, value in settings.task if value != getattr(trained.task, key)}
    if changed.isdisjoint(EvalRequest.LABEL_KEYS):
        settings = _with_labels(settings, manifest.labels)
        trained = _with_labels(trained, manifest.labels)
    new_slots = not set(template_slots(settings.task)) <= set(template_slots(trained.task))
    new_data = settings.data != trained.data or new_slots or bool(changed & DATA_KEYS)
    kept = stored_splits(folder)
    splits = _new_splits(kept, settings, outputs is not None) if new_data else _own_splits(kept, manifest, settings)
    revisions = {key: each for key, each in manifest.revisions.items() if key.removeprefix("task.") not in changed}
    held_out = read_record(folder.held_out_export_file, Export) if folder.held_out_export_file.is_file() else None
    pool = PseudoLabels.load(folder.pool_file) if folder.pool_file.is_file() else None
    pool = pool if pool and list(pool.labels) == list(splits.labels) else None
    taught = pool if pool and pool.from_teacher and not new_slots else None
    alone = top_exports(folder, top, by_words=True) if settings.task.kind == "classify" else exports
    priors = priors_in_use(pool, settings.task, splits.labels)
    if settings.task_lm != trained.task_lm and not outputs:
        settings = probed(settings)
    request = EvalRequest(settings, splits, prompts, outputs, trained, exports, revisions, kept.test, held_out, taught)
    return _evaluate(replace(request, priors=priors, with_manual=with_manual, alone=alone), save)


def _evaluate(request: "EvalRequest", save: Path | None) -> Iterator[Scored]:
    from promptopt.tasks.evaluating import predictors

    if not request.rows:
        raise UserError("This run had no labelled rows, so there is nothing to score it on. Set data.test.")
    if not request.splits.test:
        log.warning("There is no test split, so these scores are on dev.")
    for predictor, refitted in predictors(request):
        with closing(RowProgress("Evaluating", True, len(request.rows))) as progress:
            found = predictor.evaluate(request.rows, request.split, progress.advance)
        if save:
            _append(save, found)
        yield Scored(found, request.settings.task_lm.name, refitted)
    if save:
        log.info("The outputs are in %s", save)


def _with_labels(settings: Settings, labels: list[str]) -> Settings:
    return settings.model_copy(update={"task": settings.task.model_copy(update={"labels": labels})})


def _resets(overrides: Overrides, trained: Settings) -> Overrides:
    """New data replaces all of the run's sources, and a new model what was known of the old. Workers are opt-in."""
    resets = {"workers": "none", "workers.count": "null", "workers.threads": "null", "workers.address": "null"}
    resets |= {"budget.tokens": "null", "budget.queries": "auto"}
    if overrides.get("prompt.style") == "words":
        resets |= {"prompt.shots": "0", "proposer": "none"}
    if "task" in overrides or any(key in overrides for key in DATA_SOURCES):
        resets |= dict.fromkeys(DATA_SOURCES, "null")
    if "task_lm" in overrides or "task_lm.name" in overrides:
        resets |= {"task_lm.revision": "null", "task_lm.chat": "auto", "task_lm.logprobs": "auto"}
        resets |= {"task_lm.extra": "null"}
    to_endpoint = overrides.get("task_lm.url", "null") != "null" and trained.task_lm.url is None
    if to_endpoint or overrides.get("task.verbalizer") == "words":
        resets |= {"task.verbalizer": "words", "task.readers": "auto", "task.question": "null", "task.shares": "auto"}
    return resets


def _where_to_save(task: TaskSettings, outputs: Path | None, save: Path | None, default: Path) -> Path | None:
    """Generated text is always saved, since it is slow to make again."""
    if (outputs or save) and not task.generates:
        raise UserError("--outputs and --save are for task=style, generate and custom. For labels, use `predict`.")
    if save and save.exists():
        raise UserError(f"{save} already exists, and eval never overwrites anything. Give --save another name.")
    return save or (default if task.generates and not outputs else None)


def _append(path: Path, evaluation: Evaluation) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a", encoding="utf-8", opener=private) as file:
            for record in evaluation.records:
                print(json.dumps({"format": FORMAT, **record.model_dump()}, ensure_ascii=False), file=file)


def _own_splits(kept: Splits, manifest: Manifest, settings: Settings) -> Splits:
    """Return the run's rows. A test split that it kept only a sample of is read again, if it is still the same."""
    if len(kept.test) == manifest.data_rows["test"]:
        return kept
    reason = "they did not come from a file"
    if settings.task.hub is not None or any(getattr(settings.data, key[5:]) for key in DATA_SOURCES):
        try:
            test = read_splits(settings, test_is_enough=True).splits.test
            if settings.task.generates:
                test = unseen(test, [*kept.train, *kept.dev])
            if fingerprint(test) == manifest.data_hashes["test"]:
                return replace(kept, test=test)
            reason = "the data has changed since"
        except UserError as error:
            reason = f"they cannot be read again ({error})"
    log.warning(
        f"Using the {len(kept.test):,} test rows that the run kept, and not all {manifest.data_rows['test']:,}, "
        f"because {reason}. Set data.test to use others."
    )
    return kept


def _new_splits(kept: Splits, settings: Settings, has_outputs: bool) -> Splits:
    """Return the rows that the settings name. Ready-made outputs need every test row, since they match by line."""
    # A judge that the run fitted stays its judge, so the new data need not hold examples for one.
    task = (
        settings.task.model_copy(update={"judge": "fitted"})
        if kept.styles and not settings.task.judge
        else settings.task
    )
    read = read_splits(settings.model_copy(update={"task": task}), test_is_enough=True).splits
    read = replace(read, styles=read.styles or kept.styles)
    slots = template_slots(settings.task)
    shared = [slot for slot in slots if slot in (kept.train or kept.unlabelled)[0].fields]
    if shared and not has_outputs:
        read = replace(read, test=_unseen_by_run(read.test, kept, shared))
    # The run's training rows serve for fitting a verbalizer, and for the length of a generated answer.
    usable = read.labels == kept.labels and shared == slots
    return (
        replace(read, train=kept.train, dev=kept.dev, unlabelled=kept.unlabelled) if usable and not read.train else read
    )


def _unseen_by_run(test: Sequence[Example], kept: Splits, slots: Sequence[str]) -> list[Example]:
    """Rows are compared in the slots that both have. The run's own test rows stay, since `eval` holds them out."""

    def narrowed(rows: Sequence[Example]) -> list[Example]:
        return [replace(row, fields={slot: row.fields[slot] for slot in slots}) for row in rows]

    remarks = Remarks()
    compared = narrowed(test)
    learned = narrowed([*kept.train, *kept.dev, *kept.unlabelled])
    stayed = set(map(id, unseen_test(compared, learned, "the run's train, dev or pool", remarks)))
    for warning in remarks.warnings:
        log.warning(warning)
    return [row for row, narrow in zip(test, compared, strict=True) if id(narrow) in stayed]
