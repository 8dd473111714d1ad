"""`data.teacher` at work: it labels the student's pool, and in the end the two are compared."""

import logging
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from promptopt.data.examples import Example, counted
from promptopt.errors import RunError
from promptopt.heads.pseudo_labels import PseudoLabels
from promptopt.predictor import Answer
from promptopt.progress import RowProgress
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import percent
from promptopt.runs.records import Result, Student
from promptopt.runs.storage import read_record
from promptopt.settings import CacheSettings
from promptopt.tasks.task import Task
from promptopt.workflows.inference import SavedPredictor

log = logging.getLogger(__name__)

TAUGHT_ROWS = 1000
TIMED_ROWS = 32
# Under `budget.minutes`, the teacher may take this share of the time.
LABELLING_SHARE = 0.6


def taught_pool(task: Task, folder: RunFolder) -> PseudoLabels | None:
    """Return the teacher's labels for the pool, or None in a run without a teacher."""
    settings = task.settings
    labels = task.splits.labels
    if not settings.data.teacher:
        return None
    rows = task.splits.unlabelled[:TAUGHT_ROWS]
    answers: list[Answer] = []

    def label(count: int) -> None:
        while batch := rows[len(answers) : count][: teacher.predictor.batch_rows]:
            answers.extend(teacher.answer(batch))
            progress.advance(len(batch))

    log.info("The teacher is labelling %s.", counted(len(rows), "row"))
    progress = RowProgress("Labelling", task.show_progress, len(rows))
    with _opened(task, folder.teacher_export_file, task.settings.cache) as teacher, closing(progress):
        task.deadline.as_many_as_fit("rows that the teacher labels", len(rows), label, LABELLING_SHARE, TIMED_ROWS)
    answered = [(row, answer) for row, answer in zip(rows, answers, strict=False) if not answer.unanswered]
    if not answered:
        raise RunError("The teacher gave no label for any unlabelled row. Try it with `promptopt predict`.")
    if missed := len(answers) - len(answered):
        task.warn(f"Left out {counted(missed, 'unlabelled row')} for which the teacher gave no label.")
    probabilities = np.array([[answer.probabilities[label] for label in labels] for _, answer in answered])
    pool = PseudoLabels([row for row, _ in answered], labels, probabilities, settings.data.teacher, from_teacher=True)
    pool.save(folder.pool_file)
    return pool


def beside_teacher(task: Task, folder: RunFolder, result: Result) -> Result:
    """Return the result with the teacher as a baseline, and with both their speeds."""
    settings = task.settings
    rows = task.reported_rows.get("test")
    if not (settings.data.teacher and rows):
        return result
    with _opened(task, folder.teacher_export_file, settings.cache) as teacher:
        theirs = teacher.predictor.evaluate(rows, "test")
    said = zip(folder.predictions(), (dict(record)["prediction"] for record in theirs.records), strict=True)
    agreement = float(np.mean([ours.prediction == label for ours, label in said]))
    own = Student(
        agreement=agreement,
        rows_a_second=_speed(task, folder.export_file),
        teacher_rows_a_second=_speed(task, folder.teacher_export_file),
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


def _opened(task: Task, file: Path, cache: CacheSettings | None = None) -> closing[SavedPredictor]:
    export = read_record(file, Export)
    return closing(SavedPredictor(file.parent, export, task.settings.device, None, cache, writes=True))


def _speed(task: Task, file: Path) -> float:
    """Return the rows a second that an export predicts, once its models have loaded."""
    rows = task.splits.test[:TIMED_ROWS]
    with _opened(task, file) as predictor:
        predictor.answer([Example(dict.fromkeys(rows[0].fields, "."), "")])
        started = time.perf_counter()
        return len(predictor.answer(rows)) / (time.perf_counter() - started)
