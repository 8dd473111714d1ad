"""The rows that `eval` scores: a run's own, or new ones."""

import logging
from dataclasses import replace

from promptopt.config.overrides import DATA_SOURCES
from promptopt.data.examples import Splits, fingerprint
from promptopt.errors import UserError
from promptopt.runs.records import Manifest
from promptopt.settings import Settings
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


def new_splits(kept: Splits, settings: Settings) -> Splits:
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
    seen = {tuple(example.fields[slot] for slot in shared) for example in [*kept.train, *kept.dev]}
    if shared and (count := sum(tuple(each.fields[slot] for slot in shared) in seen for each in read.test)):
        log.warning(
            f"{count:,} of these {len(read.test):,} test rows were in the run's train or dev, so scores are optimistic."
        )
    # The run's training rows serve for fitting a verbalizer, and for the length of a generated answer.
    usable = read.labels == kept.labels and shared == slots
    return (
        replace(read, train=kept.train, dev=kept.dev, unlabelled=kept.unlabelled) if usable and not read.train else read
    )
