"""Reading a run's exports, which users may have edited, and checking what is asked of them."""

import difflib
import logging
from dataclasses import dataclass
from pathlib import Path

from promptopt.errors import UserError
from promptopt.models.checks import check_url
from promptopt.prompts.prompt import Template
from promptopt.runs.export import Export, HeadExport, ScopeExport
from promptopt.runs.folder import RunFolder, is_sweep
from promptopt.runs.storage import read_record

log = logging.getLogger(__name__)

KINDS = ("classify", "multilabel", "generate", "style", "custom")


def read_export(path: Path) -> Export:
    """Return the checked export of a run's folder or of an exported file."""
    if is_sweep(path):
        raise UserError(f"{path} is a sweep. Name one of its jobs, such as {path / '0'}.")
    export = read_record(path, Export) if path.is_file() else RunFolder(path).export()
    _check_kind(export, path)
    if export.endpoint:
        check_url(export.endpoint.url)
    if export.with_prompt(export.prompt).template != export.template:
        raise UserError(f"In {path}, `template` is not `source_template` with `prompt` filled in. Edit them together.")
    for warning in unfinished(path, export):
        log.warning(warning)
    return export


def unfinished(path: Path, export: Export) -> list[str]:
    """Return a warning if the export was saved before the end of its run."""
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
        raise UserError(
            "--in-scope needs the folder of a run whose head was fitted on 8 labelled rows or more, or a file from "
            "`promptopt export RUN --format json --in-scope`. `promptopt update` gives an older run that check."
        )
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


@dataclass(frozen=True)
class Asking:
    """These options are shared by the command line, Python and the server."""

    min_confidence: float | None = None
    in_scope: bool = False
    explain: bool = False

    def check(self, path: Path, export: Export) -> None:
        has_one_label = export.labels and not export.thresholds
        if self.min_confidence is not None and not (has_one_label and 0 <= self.min_confidence <= 1):
            raise UserError(
                "--min-confidence is for one label a row, and takes a probability from 0 to 1, such as 0.8."
            )
        if self.min_confidence is not None and not (export.head and export.head.labelled_rows > 0):
            raise UserError(
                f"--min-confidence needs calibrated probabilities, and those of {path} are not. Only a head that was "
                "fitted on labelled rows has them. Train on labelled rows with task.verbalizer=fitted, or add some "
                "to a run that has a head with `promptopt update`."
            )
        portable(path, export, self.in_scope)
        if self.explain and not (export.labels and path.is_dir() and RunFolder(path).manifest().data_rows["train"]):
            raise UserError("--explain shows labelled examples, so it needs the folder of a run that had some.")


def _check_kind(export: Export, path: Path) -> None:
    """Refuse an export that lacks what its kind of task needs."""
    if export.task not in KINDS:
        raise UserError(f"task.kind is {export.task!r}. Expected one of: {', '.join(KINDS)}.")
    if export.task in ("classify", "multilabel"):
        _check_classifier(export, path)
    elif export.generation is None:
        raise UserError(f"{path} needs `generation`, which says how outputs are written.")
    if export.task == "multilabel":
        thresholds = export.thresholds or {}
        if export.head is None or set(thresholds) != set(export.labels):
            raise UserError(f"{path} needs a `head`, and `thresholds` for each of its `labels`.")
        if wrong := [least for least in thresholds.values() if not 0 <= least <= 1]:
            raise UserError(
                f"In {path}, `thresholds` has {wrong[0]:g}. Each is a probability from 0 to 1, such as 0.5."
            )


def _check_classifier(export: Export, path: Path) -> None:
    Template.parse(export.source_template)
    if len(export.labels) < 2:
        raise UserError(f"{path} needs two `labels` or more.")
    for key, value in (export.model_extra or {}).items():
        if meant := difflib.get_close_matches(key.lower(), Export.model_fields, 1, 0.7):
            raise UserError(f"{path} has a field `{key}`, which promptopt would ignore. Did you mean `{meant[0]}`?")
        if isinstance(value, dict) and {"weights", "bias"} <= set(value):
            raise UserError(f"{path} has a head under the name `{key}`, which promptopt would ignore. Call it `head`.")
    if export.thresholds and export.task != "multilabel":
        raise UserError(f"{path} has `thresholds`, which are for the `task` multilabel.")
    if head := export.head:
        _check_head(head, export, path)
        return
    for name, entries in (("words", export.words), ("offsets", export.offsets or export.words)):
        if set(entries) != set(export.labels) or not all(export.words.values()):
            raise UserError(f"{path} needs a `head`, or `{name}` for each of its labels, {export.labels}.")


def _check_head(head: HeadExport, export: Export, path: Path) -> None:
    if (head.labels, head.template) != (export.labels, export.template):
        raise UserError(f"In {path}, `head` was fitted for another prompt or other `labels`. Undo the edit.")
    if head.kinds != [reader.kind for reader in head.readers]:
        raise UserError(f"In {path}, `head` was fitted with the readers {head.kinds}. Undo the edit.")
    for reader in head.readers:
        if {len(reader.weights), len(head.bias)} != {len(export.labels)} or len(set(map(len, reader.weights))) > 1:
            raise UserError(f"In {path}, `head` needs a bias and a row of weights for each of the `labels`.")
    shapes = [list(map(len, reader.weights)) for reader in head.readers]
    for each in head.exits:
        own = [list(map(len, weights)) for weights in each.weights]
        last = head.readers[: len(own)][-1]
        if last.kind == "entailment" and not last.shortlist and len(set(own[-1])) == 1 and own[-1][0]:
            own[-1] = [max(width, len(last.claims)) for width in own[-1]]
        if export.thresholds or own != shapes[: len(own)] or len(each.bias) != len(head.bias):
            raise UserError(f"In {path}, the `exits` of `head` do not fit its readers. Undo the edit, or delete them.")
