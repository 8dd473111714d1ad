"""The rows that `eval` scores: a run's own, or new ones."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from promptopt.config.overrides import DATA_SOURCES
from promptopt.data.examples import Example, Splits, fingerprint
from promptopt.data.remarks import Remarks
from promptopt.data.sameness import unseen
from promptopt.data.splitting import unseen_test
from promptopt.errors import UserError
from promptopt.runs.records import Manifest
from promptopt.settings import Settings
from promptopt.tasks import task_of
from promptopt.workflows.splits import read_splits, template_slots

log = logging.getLogger(__name__)


def own_splits(kept: Splits, manifest: Manifest, settings: Settings) -> Splits:
    """The run's rows. A test split that it kept only a sample of is read again, if it is still the same."""
    if len(kept.test) == manifest.data_rows["test"]:
        return kept
    reason = "they did not come from a file"
    if settings.task.hub is not None or any(getattr(settings.data, key[5:]) for key in DATA_SOURCES):
        try:
            test = read_splits(settings, test_is_enough=True).splits.test
            if task_of(settings.task.kind).generates:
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


def new_splits(kept: Splits, settings: Settings, has_outputs: bool = False) -> Splits:
    """Returns the rows that the settings name. Ready-made outputs need every test row, since they match by line."""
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
