"""`predict --student`: the rows of a large file teach a head new exits, which start from cheaper readers."""

import heapq
import logging
import random
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import special

from promptopt.data.examples import Example, counted
from promptopt.errors import UserError
from promptopt.heads.cascade import expected_losses, with_exits
from promptopt.heads.head import BATCH_ROWS, Head
from promptopt.heads.models import DEFAULT_EMBEDDER
from promptopt.heads.readers import EmbeddingReader, NgramReader, Reader
from promptopt.heads.windows import excerpts
from promptopt.models.embedder import Embedder
from promptopt.models.lowering import reader_precision
from promptopt.predictor import Answer, is_empty
from promptopt.progress import RowProgress
from promptopt.runs.export import Export, HeadExport
from promptopt.runs.formatting import percent
from promptopt.settings import CacheSettings
from promptopt.tasks.classifiers import HeadClassifier
from promptopt.workflows.inference import SavedPredictor

log = logging.getLogger(__name__)

SMALL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
# Every reader reads this fraction of the file, within these limits. One in `CHECKED` of those rows checks the student.
TAUGHT_FRACTION = 0.1
TAUGHT_ROWS = 3000
FEWEST_TEXTS = 300
CHECKED = 6
# The student is fitted to lose this much accuracy or macro-F1. It is dropped if the check finds more than the second.
ALLOWED_LOSS = 0.012
LARGEST_LOSS = 0.03


class StudentClassifier(HeadClassifier):
    """Its head has a student's exits, so it marks the rows that take one."""

    def predict(self, rows: Sequence[Example]) -> list[Answer]:
        scores, are_early = self.head.read(rows)
        return [
            Answer(self.labels[own.argmax()], dict(zip(self.labels, own.tolist(), strict=True)), by_student=is_early)
            for own, is_early in zip(special.softmax(scores, 1), are_early.tolist(), strict=True)
        ]


class StudentPredictor(SavedPredictor):
    """It predicts with an export that has a student's exits."""

    @cached_property
    def predictor(self) -> StudentClassifier:
        return StudentClassifier(**vars(super().predictor))


def with_student(saved: SavedPredictor, rows: Iterable[Example], total: int, cache: Path | None) -> SavedPredictor:
    """Return a student's predictor, or else `saved`. The folder `cache` serves a job that is started again."""
    settings = CacheSettings(enabled=True, dir=str(cache), max_mb=1000) if cache else None
    with closing(SavedPredictor(saved.path, saved.export, saved.device, saved.url, settings, writes=True)) as teacher:
        export = _taught(teacher, rows, total)
    return StudentPredictor(saved.path, export, saved.device, saved.url) if export else saved


def _taught(saved: SavedPredictor, rows: Iterable[Example], total: int) -> Export | None:
    """Return the export with a student's exits, if one passes the check. The same rows give the same student."""
    assert isinstance(saved.predictor, HeadClassifier)
    head = replace(saved.predictor.head, exits=())
    shortened = (excerpts([row], head.windows.excerpt)[0] for row in rows if not is_empty(row))
    lots = random.Random(0)
    drawn = heapq.nsmallest(min(TAUGHT_ROWS, int(TAUGHT_FRACTION * total)), shortened, key=lambda _: lots.random())
    sample = sorted({tuple(row.fields.values()): row for row in drawn}.values(), key=lambda row: row.size)
    if len(sample) < FEWEST_TEXTS:
        log.info("There are too few texts for a student to save time, so the run's classifier answers every row.")
        return None
    cheap = _cheap_readers(saved, head)
    readers = [*cheap, *head.readers]
    features = _features(head, readers, sample)
    # The cheap readers serve only the exits.
    weights = [*(np.zeros((len(head.bias), each.shape[1])) for each in features[: len(cheap)]), *head.weights]
    scores = np.hstack(features) @ np.hstack(weights).T + head.bias
    checks = np.arange(len(sample)) % CHECKED == 0
    characters = float(np.mean([row.size for row in sample]))
    fitted = [each[~checks] for each in features]
    student = replace(head, readers=readers, weights=weights)
    student = with_exits(student, fitted, scores[~checks], characters, ALLOWED_LOSS, fixed=len(cheap))
    found, are_early = student.read(sample[::CHECKED])
    loss = expected_losses(special.softmax(scores[checks], 1), found.argmax(1)).mean()
    agreement = np.mean(found.argmax(1) == scores[checks].argmax(1))
    measured = (
        f"On {counted(len(found), 'other row')}, the student answered {percent(are_early.mean())}%, and "
        f"{percent(agreement)}% got the full classifier's label. That should cost {percent(loss)} points of accuracy"
    )
    if loss > LARGEST_LOSS:
        log.warning(f"{measured}, which is too much. The run's classifier answers every row.")
        return None
    log.info(f"{measured}.")
    export = saved.export
    assert export.head and saved.lm
    fields = dict(export.head) | student.exported(saved.lm, export.labels)
    return export.model_copy(update={"head": HeadExport.model_validate(fields)})


def _cheap_readers(saved: SavedPredictor, head: Head) -> list[Reader]:
    """The small embedder knows only English, so it goes only before the default one."""
    slots = tuple(saved.export.slots)
    readers: list[Reader] = [NgramReader(slots)]
    if any(model.name == DEFAULT_EMBEDDER for model in head.models):
        try:
            model = Embedder(SMALL_EMBEDDER, None, saved.device, saved.store, key=None)
            model.precision = reader_precision(model)
            model.load()
            readers.append(EmbeddingReader(model, slots))
        except UserError as error:
            log.warning(f"The student goes without {SMALL_EMBEDDER}, and may be slower. {error}")
    return readers


def _features(head: Head, readers: Sequence[Reader], rows: Sequence[Example]) -> list[np.ndarray]:
    found = []
    with closing(RowProgress("Teaching the student", True, len(rows))) as progress:
        for start in range(0, len(rows), BATCH_ROWS):
            batch = rows[start : start + BATCH_ROWS]
            found.append([head.windows.features(reader, batch) for reader in readers])
            progress.advance(len(batch))
    return [np.vstack(own) for own in zip(*found, strict=True)]
