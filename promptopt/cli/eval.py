"""Score prompts on the test split."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from promptopt.cli import add_config, add_overrides, count, overrides_of
from promptopt.config.compose import amend, compose
from promptopt.config.overrides import DATA_SOURCES, Overrides
from promptopt.data.examples import Example, Remarks, Splits, fingerprint
from promptopt.data.files import read_lines
from promptopt.data.sameness import unseen
from promptopt.data.splitting import unseen_test
from promptopt.data.table import ReadOptions
from promptopt.errors import UserError
from promptopt.interrupts import holding
from promptopt.progress import RowProgress
from promptopt.report.tables import ScoreRow, judge_lines, score_rows, score_table
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder, append_lines, fresh_path
from promptopt.runs.formatting import quoted
from promptopt.runs.intervals import score_interval
from promptopt.runs.loading import top_exports
from promptopt.runs.migrate import FORMAT
from promptopt.runs.records import Manifest
from promptopt.runs.storage import read_record
from promptopt.settings import DataSettings, Settings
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
    folder = RunFolder(Path(words.pop(0))) if words and ("=" not in words[0] or Path(words[0]).exists()) else None
    given = overrides_of(arguments)
    prompts = _prompts_in(arguments.prompt_file, given) if arguments.prompt_file else arguments.prompt
    if folder is None and arguments.top:
        raise UserError("--top needs a run: promptopt eval RUN --top K")
    if arguments.save and arguments.save.exists():
        raise UserError(f"{arguments.save} already exists, and eval never overwrites anything. Choose another name.")
    request = _of_a_run(folder, given, prompts, arguments) if folder else _of_prompts(given, prompts, arguments.outputs)
    generates = request.settings.task.generates
    if (arguments.outputs or arguments.save) and not generates:
        raise UserError("--outputs and --save are for task=style, generate and custom. For labels, use `predict`.")
    save = arguments.save
    # Generated text is always saved, since it is slow to make again.
    if generates and not (save or arguments.outputs):
        save = (folder.path / fresh_path("eval").name if folder else fresh_path("eval")).with_suffix(".jsonl")
    rows: list[ScoreRow] = []
    # On the run's own rows, the scores of another model stand beside those of the run's.
    if folder and (result := folder.finished_result()) and not any(key.split(".")[0] == "data" for key in given):
        trained = folder.manifest().settings.task_lm.name
        if trained != request.settings.task_lm.name and "task" not in given:
            own = score_rows(result, request.exports[0], request.split).values()
            rows = [replace(row, task_lm=trained, lead=None, rows_a_second=None) for row in own]
    _evaluate(request, rows, save, arguments.json)
    return 0


def _evaluate(request: "EvalRequest", rows: list[ScoreRow], save: Path | None, as_json: bool) -> None:
    """Score each predictor, and print its line of JSON at once, or else the table of these rows and the new ones."""
    from promptopt.tasks.evaluating import predictors

    if not request.rows:
        raise UserError("This run had no labelled rows, so there is nothing to score it on. Set data.test.")
    if not request.splits.test:
        log.warning("There is no test split, so these scores are on dev.")
    for predictor, refitted in predictors(request):
        with closing(RowProgress("Evaluating", True, len(request.rows))) as progress:
            found = predictor.evaluate(request.rows, request.split, progress.advance)
        if save:
            append_lines(save, [{"format": FORMAT, **each.model_dump(exclude_unset=True)} for each in found.records])
        scores = found.row_scores
        spread = score_interval(scores, found.metrics.headline) if scores is not None and len(scores) > 2 else None
        name = quoted(found.prompt) if found.prompt is not None else str(request.outputs or "(one for each input)")
        row = ScoreRow(name, found.split, found.metrics, spread, found.reading or "")
        rows.append(replace(row, task_lm=request.settings.task_lm.name, refitted=refitted))
        if as_json:
            line: dict[str, object] = {"prompt": found.prompt, "split": found.split, "examples": found.metrics.examples}
            optional = {"judges": found.judges, "reading": found.reading, "interval": spread and spread.model_dump()}
            line |= {"metrics": found.metrics.scores, "refitted": refitted} | {k: v for k, v in optional.items() if v}
            print(json.dumps(line, ensure_ascii=False), flush=True)
    if save:
        log.info("The outputs are in %s", save)
    if not as_json:
        print("\n".join([score_table(rows), *judge_lines(found.judges)]))


def _prompts_in(file: Path, given: Overrides) -> list[str]:
    options = ReadOptions(DataSettings(encoding=given.get("data.encoding")))
    if not (prompts := read_lines(file, options)):
        raise UserError(f"{file} is empty. It should hold one prompt a line.")
    for warning in options.remarks.warnings:
        log.warning(warning)
    return prompts


def _of_prompts(overrides: Overrides, prompts: Sequence[str] | None, outputs: Path | None) -> "EvalRequest":
    """Without prompts or outputs, the empty and manual prompts are scored."""
    settings = compose(overrides)
    # Without a run or messages, a chat model's prompt is an instruction.
    if settings.prompt.style == "chat" and not (settings.task.messages or "prompt.style" in overrides):
        settings = compose(overrides | {"prompt.style": "instruction"})
    splits = read_splits(settings, test_is_enough=True).splits
    prompts = prompts or ([""] if settings.task.manual is None else ["", settings.task.manual])
    with holding():
        from promptopt.tasks.evaluating import EvalRequest
        from promptopt.workflows.starting import probed

    return EvalRequest(settings if outputs else probed(settings), splits, prompts, outputs)


def _of_a_run(
    folder: RunFolder, overrides: Overrides, prompts: Sequence[str] | None, arguments: Namespace
) -> "EvalRequest":
    if "experiment" in overrides:
        raise UserError("experiment= is a recipe for training. To score a run on another model, set task_lm=.")
    outputs = arguments.outputs
    exports = top_exports(folder, arguments.top or 1)
    manifest = folder.manifest()
    with holding():
        from promptopt.heads.pseudo_labels import PseudoLabels, priors_in_use
        from promptopt.tasks.evaluating import EvalRequest
        from promptopt.workflows.starting import pinned, probed

    trained = pinned(manifest.settings, manifest.revisions).having("data", teacher=None)
    if trained.search.layouts:
        trained = trained.having("task", template=exports[0].source_template)
        if "task.template" not in overrides:
            log.info("The search chose the layout %r. Set task.template for another.", exports[0].source_template)
    settings = amend(trained, _resets(overrides, trained) | overrides)
    if settings.task.kind != trained.task.kind:
        raise UserError(f"That is a run of task={trained.task.name}. For another kind, leave it out and give --prompt.")
    changed = {key for key, value in settings.task if value != getattr(trained.task, key)}
    if changed.isdisjoint(EvalRequest.LABEL_KEYS):
        settings = settings.having("task", labels=manifest.labels)
        trained = trained.having("task", labels=manifest.labels)
    new_slots = not set(template_slots(settings.task)) <= set(template_slots(trained.task))
    new_data = settings.data != trained.data or new_slots or bool(changed & DATA_KEYS)
    kept = stored_splits(folder)
    splits = _new_splits(kept, settings, outputs is not None) if new_data else _own_splits(kept, manifest, settings)
    revisions = {key: each for key, each in manifest.revisions.items() if key.removeprefix("task.") not in changed}
    held_out = read_record(folder.held_out_export_file, Export) if folder.held_out_export_file.is_file() else None
    pool = PseudoLabels.load(folder.pool_file) if folder.pool_file.is_file() else None
    pool = pool if pool and list(pool.labels) == list(splits.labels) else None
    taught = pool if pool and pool.from_teacher and not new_slots else None
    alone = top_exports(folder, arguments.top or 1, by_words=True) if settings.task.kind == "classify" else exports
    priors = priors_in_use(pool, settings.task, splits.labels)
    if settings.task_lm != trained.task_lm and not outputs:
        settings = probed(settings)
    request = EvalRequest(settings, splits, prompts, outputs, trained, exports, revisions, kept.test, held_out, taught)
    # Programs count on the lines of `--json`, so only the table has the manual prompt.
    return replace(request, priors=priors, with_manual=not arguments.json, alone=alone)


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
    judge = settings.task.judge or ("fitted" if kept.styles else None)
    read = read_splits(settings.having("task", judge=judge), test_is_enough=True).splits
    read = replace(read, styles=read.styles or kept.styles)
    slots = template_slots(settings.task)
    shared = [slot for slot in slots if slot in (kept.train or kept.unlabelled)[0].fields]
    if shared and not has_outputs:
        read = replace(read, test=_unseen_by_run(read.test, kept, shared))
    # The run's training rows serve for fitting a verbalizer, and for the length of a generated answer.
    if read.labels == kept.labels and shared == slots and not read.train:
        return replace(read, train=kept.train, dev=kept.dev, unlabelled=kept.unlabelled)
    return read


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
