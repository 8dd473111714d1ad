"""A run's prompts, in the forms that `export` prints."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

from promptopt.errors import UserError
from promptopt.models.checks import check_url
from promptopt.prompts.prompt import Template
from promptopt.runs.export import Export, ScopeExport
from promptopt.runs.folder import RunFolder
from promptopt.runs.storage import read_record
from promptopt.runs.sweep import is_sweep, job_name, read_sweep
from promptopt.tasks import task_of

log = logging.getLogger(__name__)

OPTIONAL = (
    "fingerprint",
    "unfinished",
    "offsets",
    "endpoint",
    "generation",
    "policy",
    "head",
    "thresholds",
    "reply",
    "outcome",
)


def read_export(path: Path) -> Export:
    """From a run's folder or an exported file."""
    if is_sweep(path):
        raise UserError(f"{path} is a sweep. Name one of its jobs, such as {path / '0'}.")
    export = read_record(path, Export) if path.is_file() else RunFolder(path).export()
    task_of(export.task_kind).check_export(export, path)
    if export.endpoint:
        check_url(export.endpoint.url)
    if export.with_prompt(export.prompt).template != export.template:
        raise UserError(f"In {path}, `template` is not `source_template` with `prompt` filled in. Edit them together.")
    for warning in unfinished(path, export):
        log.warning(warning)
    return export


def unfinished(path: Path, export: Export) -> list[str]:
    """A warning, if the export was saved before the end of its run."""
    if export.unfinished is None:
        return []
    how = f" If it has stopped, go on with: promptopt resume {path}" if path.is_dir() else ""
    return [f"The run of {path} is unfinished. This is its best result so far, from {export.unfinished}.{how}"]


def scope_of(path: Path, export: Export) -> ScopeExport | None:
    """Return the scope check that an export holds, or that lies beside it in its run's folder."""
    return (export.head.scope or RunFolder(path).scope()) if export.head else None


def portable(path: Path, export: Export, in_scope: bool) -> Export:
    """Return the export that may be passed on. It holds embeddings of labelled rows only with `in_scope`."""
    scope = scope_of(path, export) if in_scope else None
    if in_scope and scope is None:
        raise UserError(f"{path} has no scope check. That needs a head which was fitted on 8 labelled rows or more.")
    return export.with_scope(scope)


def top_exports(folder: RunFolder, count: int, by_words: bool = False) -> list[Export]:
    """Return the run's export and those of its runners-up. With `by_words`, a head gives way to its prompt alone."""
    best = read_export(folder.path)
    if best.thresholds and count > 1:
        raise UserError("With several labels a row, only the best prompt has a head. Leave out --top.")
    listed = folder.result().candidates[:count] if folder.result_file.is_file() and (count > 1 or by_words) else []
    alone = [
        best.with_prompt(each.prompt).model_copy(
            update={"words": each.words or best.words, "offsets": each.offsets, "head": None}
        )
        for each in listed
    ]
    return alone if by_words and best.head and alone and alone[0].words else [best, *alone[1:]]


def export_lines(path: Path, count: int, form: str, in_scope: bool = False) -> Iterator[str]:
    if not is_sweep(path):
        yield from (_line(export, form, None) for export in _to_print(RunFolder(path), count, form, in_scope))
        return
    jobs = read_sweep(path).jobs
    failures = 0
    for job in jobs:
        try:
            exports = _to_print(RunFolder(path / job.folder), count, form, in_scope)
        except UserError as error:
            log.warning("Job %s has no prompt: %s", job_name(job), job.error or error)
            failures += 1
        else:
            yield from (_line(export, form, job_name(job)) for export in exports)
    if failures == len(jobs):
        raise UserError(f"No job in {path} has a prompt.")


def _to_print(folder: RunFolder, count: int, form: str, in_scope: bool) -> list[Export]:
    exports = top_exports(folder, count)
    exports[0] = portable(folder.path, exports[0], in_scope)
    if exports[0].policy is None:
        if form != "json" and (needs := _needs(exports[0], form)):
            log.warning("This text alone does not give the score of %s, which needs %s.", folder.path, needs)
        return exports
    if form != "json":
        log.warning(
            "%s writes a prompt for each input. These are only its commonest on dev; --format json exports the policy.",
            folder.path,
        )
    return exports[:1] if form == "json" else exports


def _needs(export: Export, form: str) -> str:
    """What a user who pastes the text must do beside letting the model write."""
    if form == "messages" and export.kind in ("masked", "entailment"):
        raise UserError(f"{export.task_lm} takes no messages, as no {export.kind} model does. Use --format json.")
    needs = {
        "its fitted head": export.head,
        "the probabilities of its label words": export.words and not export.reply,
        "its calibration offsets": export.offsets,
        "the best of several samples": export.generation and export.generation.style and export.generation.samples > 1,
        "the model's chat template": export.chat and form != "messages" and not export.endpoint,
    }
    found = " and ".join(filter(needs.get, needs))
    return found and f"{found}. --format {'messages' if export.reply else 'json'} has all that it takes"


def _line(export: Export, form: str, job: str | None) -> str:
    if form == "json":
        content = export.model_dump(exclude={name for name in OPTIONAL if getattr(export, name) is None})
        return json.dumps(content | ({"job": job} if job else {}), ensure_ascii=False)
    text = export.template if form == "template" else export.prompt
    if form == "messages":
        asked = Template.unchecked(export.source_template).before_answer().text(export.prompt)
        text = json.dumps([{"role": "user", "content": asked.removesuffix(" ")}], ensure_ascii=False)
    return (f"{job}\t" if job else "") + text
