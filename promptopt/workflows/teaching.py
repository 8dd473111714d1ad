"""`data.teacher` at work: it labels the student's pool, and in the end the two are compared."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from promptopt.data.examples import Example, Splits
from promptopt.errors import RunError
from promptopt.predictor import Answer
from promptopt.progress import RowProgress
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import counted, percent
from promptopt.runs.records import Result, Student
from promptopt.runs.storage import read_record, to_json, write_atomically
from promptopt.search.context import Context
from promptopt.search.pool import Pool
from promptopt.settings import Settings
from promptopt.workflows.inference import Cache, SavedPredictor
from promptopt.workflows.teachers import teacher_of

log = logging.getLogger(__name__)

TAUGHT_ROWS = 1000
TIMED_ROWS = 32


def taught_pool(context: Context, folder: RunFolder) -> Pool | None:
    """None without a teacher."""
    settings, labels, rows = context.settings, context.splits.labels, context.splits.unlabelled[:TAUGHT_ROWS]
    if not settings.data.teacher:
        return None
    teacher = _teacher(context, folder, Cache(settings.cache, writes=True))
    answers: list[Answer] = []
    log.info("The teacher is labelling %s.", counted(len(rows), "row"))
    with closing(RowProgress("Labelling", context.show_progress, len(rows))) as progress:
        for start in range(0, len(rows), teacher.predictor.batch_rows):
            batch = rows[start : start + teacher.predictor.batch_rows]
            answers += teacher.answer(batch)
            progress.advance(len(batch))
    answered = [(row, answer) for row, answer in zip(rows, answers, strict=True) if not answer.unanswered]
    if not answered:
        raise RunError("The teacher gave no label for any unlabelled row. Try it with `promptopt predict`.")
    if missed := len(rows) - len(answered):
        context.warn(f"Left out {counted(missed, 'unlabelled row')} for which the teacher gave no label.")
    probabilities = np.array([[answer.probabilities[label] for label in labels] for _, answer in answered])
    pool = Pool([row for row, _ in answered], labels, probabilities, settings.data.teacher, from_teacher=True)
    pool.save(folder.pool_file)
    return pool


def beside_teacher(context: Context, folder: RunFolder, result: Result) -> Result:
    """The result with the teacher as a baseline, and with both their speeds."""
    settings, rows = context.settings, context.splits.test
    if not (settings.data.teacher and rows):
        return result
    teacher = _teacher(context, folder, Cache(settings.cache, writes=True))
    theirs = teacher.predictor.evaluate(rows, "test")
    said = zip(folder.predictions(), (dict(record)["prediction"] for record in theirs.records), strict=True)
    agreement = float(np.mean([ours.prediction == label for ours, label in said]))
    del teacher
    student = SavedPredictor(folder.path, read_record(folder.export_file, Export), settings.device, None)
    own = Student(
        agreement=agreement,
        rows_a_second=_speed(student, rows),
        teacher_rows_a_second=_speed(_teacher(context, folder), rows),
    )
    note = (
        f"The student agrees with its teacher on {percent(agreement)}% of the test rows. It predicts "
        f"{own.rows_a_second:,.1f} rows a second here, and the teacher {own.teacher_rows_a_second:,.1f}."
    )
    baselines = result.baselines | {"teacher": {"test": theirs.metrics}}
    readings = result.readings | {"teacher": theirs.reading or ""}
    return result.model_copy(
        update={"baselines": baselines, "readings": readings, "student": own, "notes": [*result.notes, note]}
    )


def keep_teacher(folder: RunFolder, settings: Settings, splits: Splits) -> None:
    """The student keeps a copy of its teacher's export, so that it can finish wherever the teacher's run has gone."""
    if settings.data.teacher and not folder.teacher_export_file.is_file():
        write_atomically(folder.teacher_export_file, to_json(teacher_of(settings, splits).with_scope(None)))


def _teacher(context: Context, folder: RunFolder, cache: Cache | None = None) -> SavedPredictor:
    export = read_record(folder.teacher_export_file, Export)
    return SavedPredictor(folder.path, export, context.settings.device, None, cache)


def _speed(predictor: SavedPredictor, rows: Sequence[Example]) -> float:
    predictor.answer([Example(dict.fromkeys(rows[0].fields, "."), "")])
    started = time.perf_counter()
    return len(predictor.answer(rows[:TIMED_ROWS])) / (time.perf_counter() - started)
