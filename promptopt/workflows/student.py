"""`predict --student`: the rows of a large file teach a cheap head, which then answers those that it is sure of."""

import heapq
import logging
import random
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from promptopt.data.examples import Example
from promptopt.heads.fitting import Fitter
from promptopt.heads.head import BATCH_ROWS, Head
from promptopt.heads.names import Names
from promptopt.heads.pseudo_labels import PseudoLabels
from promptopt.heads.readers import NgramReader, Reader
from promptopt.heads.windows import excerpts
from promptopt.predictor import Answer, is_empty
from promptopt.progress import RowProgress
from promptopt.runs.formatting import counted, percent
from promptopt.tasks.classifiers import HeadClassifier
from promptopt.workflows.inference import SavedPredictor

log = logging.getLogger(__name__)

# The full classifier labels this many rows. Four sixths fit the student, one sets its margin and one checks it.
TAUGHT_ROWS = 3000
FEWEST_TEXTS = 300
# The margin is set for the first agreement. The student is dropped if the check finds less than the second.
WANTED_AGREEMENT = 0.97
LEAST_AGREEMENT = 0.94


class StudentPredictor(SavedPredictor):
    """Until it is taught, or if its student fails the check, the full classifier answers every row."""

    _student: HeadClassifier | None = None
    _margin = np.inf
    # The full classifier's probabilities for the texts that it has labelled already.
    _known: Mapping[tuple[str, ...], np.ndarray] = {}

    def teach(self, rows: Iterable[Example], total: int, file: Path | None) -> None:
        """The same rows give the same student. `file` keeps their labels for a job that is started again."""
        sample = self._sample(rows)
        if total <= TAUGHT_ROWS or len(sample) < FEWEST_TEXTS:
            log.info("There are too few texts for a student to save time, so the full classifier answers every row.")
            return
        pool = self._labelled(sample, file)
        self._known = dict(zip(map(_key, sample), pool.probabilities, strict=True))
        # The vectors that labelling left in memory would be missing in a job that is started again.
        self._store.keep_for(None)
        choosing = len(sample) * 4 // 6
        checking = len(sample) * 5 // 6
        log.info(f"Fitting a student to {counted(choosing, 'row')}.")
        student = self._fit(PseudoLabels(sample[:choosing], pool.labels, pool.probabilities[:choosing]))

        def compare(part: slice) -> tuple[np.ndarray, np.ndarray]:
            found = student.probabilities(sample[part])
            return student.margin(found), found.argmax(1) == pool.probabilities[part].argmax(1)

        margin = least_margin(*compare(slice(choosing, checking)))
        margins, agrees = compare(slice(checking, None))
        is_sure = margins >= margin
        if not is_sure.any():
            log.warning("The student is never sure enough, so the full classifier answers every row.")
            return
        agreement = agrees[is_sure].mean()
        measured = (
            f"The student was sure of {is_sure.sum():,} of {counted(len(is_sure), 'other row')}, "
            f"and agreed with the full classifier on {percent(agreement)}% of those."
        )
        if agreement < LEAST_AGREEMENT:
            log.warning(f"{measured} That is too little, so the full classifier answers every row.")
            return
        log.info(f"{measured} The full classifier answers the rest.")
        self._student = student
        self._margin = margin

    @property
    def _teacher(self) -> Head:
        assert isinstance(self.predictor, HeadClassifier)
        return self.predictor.head

    def _sample(self, rows: Iterable[Example]) -> list[Example]:
        """Return distinct texts from all over the file, in an order that is random but always the same."""
        shortened = (excerpts([row], self._teacher.windows.excerpt)[0] for row in rows if not is_empty(row))
        lots = random.Random(0)
        drawn = heapq.nsmallest(TAUGHT_ROWS, shortened, key=lambda _: lots.random())
        return list({_key(row): row for row in drawn}.values())

    def _labelled(self, rows: Sequence[Example], file: Path | None) -> PseudoLabels:
        labels = self.export.labels
        pool = PseudoLabels.load(file) if file and file.exists() else PseudoLabels([], labels, np.empty(0))
        found = pool.probabilities.tolist()
        size = self.predictor.batch_rows
        with closing(RowProgress("Labelling rows for the student", True, len(rows) - len(found))) as progress:
            for start in range(len(found), len(rows), size):
                batch = rows[start : start + size]
                self._store.keep_for(batch)
                found += [list(answer.probabilities.values()) for answer in self.predictor.predict(batch)]
                pool = PseudoLabels(rows[: len(found)], labels, np.array(found))
                if file:
                    pool.save(file)
                progress.advance(len(batch))
        return pool

    def _fit(self, pool: PseudoLabels) -> HeadClassifier:
        """The student reads n-grams, and uses the embedder too unless that is the teacher's only model."""
        models = [reader for reader in self._teacher.readers if reader.model]
        embedders = [reader for reader in models if reader.kind == "embedding" and len(models) > 1]
        names = Names({label: [f" {label}"] for label in pool.labels}, {})
        fitter = _PoolFitter(names, [], "accuracy", several=False)
        fitter.windows = self._teacher.windows
        head = fitter.student([*embedders, NgramReader(tuple(self.export.slots))], pool)
        return HeadClassifier(self.predictor.prompt, pool.labels, head)

    def _predict(self, rows: Sequence[Example]) -> list[Answer]:
        keys = enumerate(map(_key, rows))
        found = {row: self._answer_of(self._known[key]) for row, key in keys if key in self._known}
        if self._student:
            guesses = self._student.probabilities(rows)
            sure = np.flatnonzero(self._student.margin(guesses) >= self._margin).tolist()
            found = {row: self._answer_of(guesses[row], by_student=True) for row in sure} | found
        if rest := [row for row in range(len(rows)) if row not in found]:
            found |= zip(rest, super()._predict([rows[row] for row in rest]), strict=True)
        return [found[row] for row in range(len(rows))]

    def _answer_of(self, probabilities: np.ndarray, by_student: bool = False) -> Answer:
        labels = self.export.labels
        by_label = dict(zip(labels, probabilities.tolist(), strict=True))
        return Answer(labels[probabilities.argmax()], by_label, by_student=by_student)


def least_margin(margins: np.ndarray, agrees: np.ndarray) -> float:
    """Return the lowest margin from which the rows agree often enough. One more miss is assumed, for caution."""
    order = np.argsort(-margins, kind="stable")
    agreement = np.cumsum(agrees[order]) / np.arange(2, len(order) + 2)
    return float(margins[order][agreement >= WANTED_AGREEMENT].min(initial=np.inf))


class _PoolFitter(Fitter):
    """It has no labelled rows. Its weights are never stored, so it keeps the rare n-grams too."""

    def features(self, reader: Reader, more: Sequence[Example] = ()) -> np.ndarray:
        """The windows of many long texts would not fit in memory at once."""
        batches = (more[start : start + BATCH_ROWS] for start in range(0, len(more), BATCH_ROWS))
        return np.vstack([self.windows.features(reader, batch) for batch in batches])


def _key(row: Example) -> tuple[str, ...]:
    return tuple(row.fields.values())
